//! The rules of the storage interface. Each test runs against Redis, memory and the simulated store.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use testkit::server::Server;
use testkit::until;

use super::redis::{Access, Location, Redis};
use super::simulated::{Network, Process, Simulated};
use super::*;
use crate::base::{CoarseInstant, Tasks};
use crate::config::Config;
use crate::entry::{Declared, EntrySpec, Loaded};
use crate::function::{Policy, Registry, Site};
use crate::inputs::{Dependencies, Inputs};
use crate::key::{HiddenTag, Key};
use crate::table::Table;
use crate::value::{Codec, Comparison, Erased, Typed};

const HOUR: Duration = Duration::from_secs(3600);
const LOAD: LockRequest<'_> = LockRequest::Load { rejected: None, will_wait: false, respects_cooldown: false };
const RELOAD: LockRequest<'_> = LockRequest::Load { rejected: None, will_wait: false, respects_cooldown: true };

fn config() -> Config {
    Config { lease: HOUR, max_hold: HOUR, redis_timeout: testkit::PATIENCE, ..Config::default() }
}

fn with_lag() -> Config {
    Config { replica_lag: HOUR, ..config() }
}

fn trusting(store: Store) -> Store {
    store.primaries().iter().for_each(|primary| store.set_trust(primary, Trust::Trusted));
    store
}

/// Each test gets the store as two processes see it.
macro_rules! on_every_store {
    ($config:ident: $($test:ident),+ $(,)?) => {$(
        mod $test {
            use super::*;

            #[tokio::test]
            async fn redis() {
                let (server, tasks) = (Server::start(), Tasks::with_own_thread().unwrap());
                let location = Location::Url(server.url());
                let connect = async || Redis::connect(&location, Access::default(), "t", &$config(), &tasks).await.unwrap();
                $test(&trusting(Store::Redis(connect().await)), &trusting(Store::Redis(connect().await))).await;
            }

            #[tokio::test]
            async fn memory() {
                let table = Arc::new(Table::new(1 << 20, config().clock, Default::default()));
                let store = Store::Memory(Arc::new(MemoryStore::new(table, &$config())));
                $test(&store, &store).await;
            }

            #[tokio::test(start_paused = true)]
            async fn simulated() {
                let (network, tasks) = (Network::start(1, 3), Tasks::new());
                let connect = || Store::Simulated(Simulated::connect(&Process::start(&network), &$config(), &tasks));
                $test(&trusting(connect()), &trusting(connect())).await;
            }
        }
    )+};
}

on_every_store!(config:
    a_stored_value_is_found_by_a_read_and_in_place_of_the_lock,
    a_lock_has_one_holder_until_it_is_dropped,
    a_removal_takes_the_lock_away,
    a_put_takes_the_lock_and_leaves_nothing_if_it_loses_it,
    expiring_keeps_the_backup_and_evicting_does_not,
    a_removed_tag_voids_its_entries_and_its_loads,
    an_entry_ends_with_the_key_that_it_used,
    only_a_removal_outside_all_namespaces_reaches_the_tenants,
    a_hold_outlasts_removals_and_then_lapses,
    a_removal_comes_before_later_requests_even_if_nobody_awaits_it,
    a_cooldown_stops_only_the_loads_that_respect_it,
    only_the_current_write_is_removed,
    a_ttl_can_be_extended_or_set,
    a_clear_removes_entries_and_locks,
    other_processes_hear_of_removals,
    a_primary_in_doubt_takes_removals_and_answers_no_read,
    the_register_keeps_each_position_and_a_reported_loss_voids_older_entries,
    a_lease_has_one_holder_and_outlasts_a_clear,
    a_hash_has_a_version_and_a_capacity,
    a_reload_goes_to_one_worker,
    a_filter_in_doubt_lets_everything_through,
);
on_every_store!(with_lag: a_removal_and_a_put_leave_a_mark);
on_every_store!(config: the_head_of_the_record_is_read_and_written_alone);

fn spec(key: &str, tags: &[&str]) -> EntrySpec {
    static SITE: Site = Site::new(|| "conformance");
    let tags: Vec<Key> = tags.iter().map(|tag| Key::verbatim(tag)).collect();
    let (key, policy) = (Key::verbatim(key), Policy::new().ttl(HOUR).fallback(HOUR));
    let declared = Declared {
        key: &key,
        tags: &tags,
        policy: &policy,
        value_type: &Typed::<u32>::OF.erased,
        can_be_absent: false,
    };
    EntrySpec::new(declared, None, Registry::new(Vec::new(), false).of(&SITE), &config()).unwrap()
}

async fn locked(store: &Store, spec: &EntrySpec, request: LockRequest<'_>) -> Lock {
    match store.lock(spec, request).await.unwrap() {
        LockAttempt::Granted(lock) => lock,
        LockAttempt::Found(Seen::Unusable { id, .. }) => {
            let request = LockRequest::Load { rejected: Some(&id), will_wait: false, respects_cooldown: false };
            Box::pin(locked(store, spec, request)).await
        }
        _ => panic!("the lock was not granted"),
    }
}

async fn save_as(writer: Writer, lock: Lock, spec: &EntrySpec, value: u32) -> bool {
    save_with(Inputs::default(), writer, lock, spec, value).await
}

async fn save_with(inputs: Inputs, writer: Writer, lock: Lock, spec: &EntrySpec, value: u32) -> bool {
    let survey = spec.value_type.survey(&value, Codec::default()).unwrap();
    let loaded = Loaded {
        derived_tags: Vec::new(),
        value: Ok(Some((survey, Arc::new(value) as Erased))),
        comparison: Comparison::default(),
        ttl: None,
        ttl_of_value: None,
        result_tags: Vec::new(),
        is_excluded: false,
        inputs,
    };
    lock.store(spec, &loaded, writer).await.unwrap().is_accepted
}

async fn save(lock: Lock, spec: &EntrySpec, value: u32) -> bool {
    save_as(Writer::Load { began_at: CoarseInstant::now() }, lock, spec, value).await
}

async fn load(store: &Store, spec: &EntrySpec, value: u32) -> bool {
    save(locked(store, spec, LOAD).await, spec, value).await
}

async fn found(store: &Store, spec: &EntrySpec, part: Part) -> Option<Found> {
    if let Seen::Usable(found) = store.get(spec, part).await.unwrap()? { Some(found) } else { None }
}

async fn read(store: &Store, spec: &EntrySpec, part: Part) -> Option<u32> {
    found(store, spec, part).await?.value?.downcast_ref().copied()
}

async fn a_stored_value_is_found_by_a_read_and_in_place_of_the_lock(one: &Store, other: &Store) {
    let spec = spec("a", &[]);
    assert_eq!(read(other, &spec, Part::Value).await, None);
    assert!(load(one, &spec, 1).await);
    assert_eq!(read(other, &spec, Part::Value).await, Some(1));
    let LockAttempt::Found(seen) = other.lock(&spec, LOAD).await.unwrap() else { panic!("the entry was not found") };

    let rejecting = LockRequest::Load { rejected: Some(seen.id()), will_wait: false, respects_cooldown: false };
    assert!(save(locked(other, &spec, rejecting).await, &spec, 2).await);
    assert!(matches!(other.lock(&spec, rejecting).await, Ok(LockAttempt::Found(Seen::Usable(_)))));
}

async fn a_lock_has_one_holder_until_it_is_dropped(one: &Store, other: &Store) {
    let spec = spec("a", &[]);
    let lock = locked(one, &spec, LOAD).await;
    assert!(matches!(other.lock(&spec, LOAD).await, Ok(LockAttempt::Held(left)) if left > HOUR / 2));
    drop(lock);
    assert!(load(one, &spec, 1).await);
}

async fn a_removal_takes_the_lock_away(one: &Store, other: &Store) {
    let spec = spec("a", &[]);
    for removal in [Removal::Evict, Removal::Expire] {
        other.remove(&spec.key, Removal::Evict).await.unwrap();
        let early = locked(one, &spec, LOAD).await;
        other.remove(&spec.key, removal).await.unwrap();
        let late = locked(other, &spec, LOAD).await;
        assert!(!save(early, &spec, 1).await);
        assert_eq!(read(one, &spec, Part::Value).await, None);
        assert!(save(late, &spec, 2).await);
    }
}

async fn a_put_takes_the_lock_and_leaves_nothing_if_it_loses_it(one: &Store, other: &Store) {
    let spec = spec("a", &[]);
    let load = locked(one, &spec, LOAD).await;
    let first = locked(other, &spec, LockRequest::Put).await;
    let second = locked(one, &spec, LockRequest::Put).await;
    assert!(save_as(Writer::Put, second, &spec, 3).await);
    assert!(!save(load, &spec, 1).await);
    assert_eq!(read(one, &spec, Part::Value).await, Some(3));
    assert!(!save_as(Writer::Put, first, &spec, 2).await);
    assert_eq!(read(one, &spec, Part::Value).await, None);
}

async fn expiring_keeps_the_backup_and_evicting_does_not(one: &Store, other: &Store) {
    let spec = spec("a", &[]);
    assert!(load(one, &spec, 1).await);
    other.remove(&spec.key, Removal::Expire).await.unwrap();
    assert_eq!((read(one, &spec, Part::Value).await, read(one, &spec, Part::Backup).await), (None, Some(1)));
    other.remove(&spec.key, Removal::Evict).await.unwrap();
    assert_eq!(read(one, &spec, Part::Backup).await, None);
}

async fn a_removed_tag_voids_its_entries_and_its_loads(one: &Store, other: &Store) {
    let (stored, loading, unrelated) = (spec("a", &["x", "y"]), spec("b", &["x"]), spec("c", &["y"]));
    assert!(load(one, &stored, 1).await && load(one, &unrelated, 1).await);
    let lock = locked(one, &loading, LOAD).await;
    other.remove(&Key::verbatim("x"), Removal::Tag).await.unwrap();
    assert!(!save(lock, &loading, 1).await);
    assert!(load(one, &loading, 2).await);
    assert_eq!((read(one, &stored, Part::Value).await, read(one, &stored, Part::Backup).await), (None, None));
    assert_eq!(read(one, &unrelated, Part::Value).await, Some(1));
}

/// What a nested call reports for these tags.
async fn depending_on(store: &Store, tags: &[Key]) -> Inputs {
    let cells = if let Store::Memory(memory) = store { memory.table.tags.capture(tags) } else { Default::default() };
    let tags = tags.iter().cloned().zip(store.take_tokens(tags).await.unwrap().tokens).collect();
    Inputs { dependencies: Some(Arc::new(Dependencies { tags, followed: Vec::new(), cells })), ..Inputs::default() }
}

async fn load_with(inputs: Inputs, store: &Store, spec: &EntrySpec) -> bool {
    save_with(inputs, Writer::Load { began_at: CoarseInstant::now() }, locked(store, spec, LOAD).await, spec, 1).await
}

async fn an_entry_ends_with_the_key_that_it_used(one: &Store, other: &Store) {
    let (outer, inner) = (spec("outer", &[]), spec("inner", &[]));
    let used = [HiddenTag::Used.of(&inner.key)];
    for removal in [Some(Removal::Evict), Some(Removal::Expire), Some(Removal::SharedEntry), None] {
        let inputs = depending_on(one, &used).await;
        other.remove(&inner.key, Removal::Tag).await.unwrap();
        if read(other, &inner, Part::Value).await.is_none() {
            assert!(load(other, &inner, 1).await);
        }
        assert!(load_with(inputs.clone(), one, &outer).await, "neither a load nor a tag of that name ends it");
        assert_eq!(read(other, &outer, Part::Value).await, Some(1));
        match removal {
            Some(removal) => other.remove(&inner.key, removal).await.unwrap(),
            None => assert!(save_as(Writer::Put, locked(other, &inner, LockRequest::Put).await, &inner, 2).await),
        }
        assert_eq!((read(one, &outer, Part::Value).await, read(one, &outer, Part::Backup).await), (None, None));
        assert!(!load_with(inputs, one, &outer).await);
    }
}

async fn only_a_removal_outside_all_namespaces_reaches_the_tenants(one: &Store, other: &Store) {
    let (entry, name) = (spec("a", &["%tenants:x"]), Key::verbatim("x"));
    for removal in [Removal::Evict, Removal::Expire, Removal::Tag] {
        assert!(load(one, &entry, 1).await);
        for shared in [Removal::SharedEntry, Removal::SharedTag] {
            other.remove(&name, shared).await.unwrap();
        }
        assert_eq!(read(one, &entry, Part::Value).await, Some(1));
        other.remove(&name, removal).await.unwrap();
        assert_eq!(read(one, &entry, Part::Value).await, None);
    }
}

async fn a_hold_outlasts_removals_and_then_lapses(one: &Store, other: &Store) {
    let is_held = async |key, tags: &[&str]| locked(one, &spec(key, tags), LOAD).await.short_ttl().is_some();
    for (name, removal) in [("wide", Removal::Evict), ("shared", Removal::SharedTag)] {
        other.hold(&Key::verbatim(name), removal, HOUR).await.unwrap();
        other.hold(&Key::verbatim(name), removal, Duration::from_millis(1)).await.unwrap();
        other.remove(&Key::verbatim(name), Removal::Evict).await.unwrap();
    }
    other.hold(&Key::verbatim("brief"), Removal::Evict, Duration::from_millis(20)).await.unwrap();
    until("the brief hold lapses", async || !is_held("brief", &[]).await).await;
    other.clear(&other.slots()).await;
    assert!(is_held("wide", &[]).await && is_held("a", &["shared"]).await && is_held("a", &["%used:wide"]).await);
    assert!(is_held("a", &["%tenants:wide"]).await && !is_held("a", &["%tenants:shared"]).await);
}

async fn a_removal_comes_before_later_requests_even_if_nobody_awaits_it(one: &Store, _: &Store) {
    let spec = spec("a", &[]);
    for value in 0..20 {
        assert!(load(one, &spec, value).await);
        let _unawaited = one.remove(&spec.key, Removal::Evict);
        assert_eq!(read(one, &spec, Part::Value).await, None);
    }
}

async fn a_cooldown_stops_only_the_loads_that_respect_it(one: &Store, _: &Store) {
    let spec = spec("a", &[]);
    locked(one, &spec, LOAD).await.cool_down(HOUR);
    assert!(matches!(one.lock(&spec, RELOAD).await, Ok(LockAttempt::CoolingDown(left)) if left > HOUR / 2));
    locked(one, &spec, LOAD).await.cool_down(HOUR);
    one.remove(&spec.key, Removal::Evict).await.unwrap();
    assert!(matches!(one.lock(&spec, RELOAD).await, Ok(LockAttempt::Granted(_))));
}

async fn only_the_current_write_is_removed(one: &Store, other: &Store) {
    let spec = spec("a", &["x"]);
    assert!(load(one, &spec, 1).await);
    let old = found(one, &spec, Part::Value).await.unwrap().id;
    assert!(save_as(Writer::Put, locked(other, &spec, LockRequest::Put).await, &spec, 2).await);
    assert!(!one.remove_if_current(&spec, &old).await.unwrap());
    let new = found(one, &spec, Part::Value).await.unwrap().id;
    assert!(one.remove_if_current(&spec, &new).await.unwrap());
    assert_eq!(read(other, &spec, Part::Value).await, None);
}

async fn a_ttl_can_be_extended_or_set(one: &Store, other: &Store) {
    let spec = spec("a", &[]);
    assert!(!one.change_ttl(&spec.key, TtlChange::Set(HOUR)).await.unwrap());
    assert!(load(one, &spec, 1).await);
    assert!(!one.change_ttl(&spec.key, TtlChange::Extend { ttl: HOUR / 2, max_age: 9 * HOUR }).await.unwrap());
    assert!(one.change_ttl(&spec.key, TtlChange::Extend { ttl: 9 * HOUR, max_age: 3 * HOUR }).await.unwrap());
    let ttl = found(other, &spec, Part::Value).await.unwrap().ttl;
    assert!(ttl.abs_diff(3 * HOUR) < Duration::from_secs(1), "{ttl:?}");

    assert!(one.change_ttl(&spec.key, TtlChange::Set(Duration::from_millis(1))).await.unwrap());
    until("the value expires", async || read(other, &spec, Part::Value).await.is_none()).await;
    assert_eq!(read(other, &spec, Part::Backup).await, Some(1));
}

async fn a_clear_removes_entries_and_locks(one: &Store, other: &Store) {
    let (stored, loading) = (spec("a", &[]), spec("b", &[]));
    assert!(load(one, &stored, 1).await);
    let lock = locked(one, &loading, LOAD).await;
    assert_eq!(other.clear(&other.slots()).await.cleared, other.slots());
    assert!(!save(lock, &loading, 1).await);
    assert_eq!((read(one, &stored, Part::Value).await, read(one, &stored, Part::Backup).await), (None, None));
}

#[derive(Default)]
struct Heard(Mutex<Vec<String>>);

impl Listener for Heard {
    fn removed(&self, key: &Key, removal: Removal) {
        self.0.lock().push(format!("{} {key}", removal.name()));
    }

    fn cleared(&self) {}

    fn has_copies(&self) -> bool {
        true
    }

    fn coherent_until(&self, _: CoarseInstant) {}
}

async fn other_processes_hear_of_removals(one: &Store, other: &Store) {
    let (heard, key) = (Arc::new(Heard::default()), Key::verbatim("a"));
    one.subscribe(Arc::downgrade(&heard) as Weak<dyn Listener>).await;
    until("it has subscribed", async || one.health().is_subscribed == one.is_shared()).await;
    // Its own removal is not passed on.
    one.remove(&key, Removal::Evict).await.unwrap();
    for removal in [Removal::Evict, Removal::Tag, Removal::SharedEntry, Removal::SharedTag] {
        other.remove(&key, removal).await.unwrap();
    }
    let all = ["evict a", "evict tag a", "evict shared a", "evict shared tag a"];
    let expected: &[&str] = if one.is_shared() { &all } else { &[] };
    until("the messages arrive", async || heard.0.lock().len() >= expected.len()).await;
    assert_eq!(*heard.0.lock(), expected);
}

async fn a_primary_in_doubt_takes_removals_and_answers_no_read(one: &Store, other: &Store) {
    let spec = spec("a", &[]);
    assert!(load(one, &spec, 1).await);
    one.primaries().iter().for_each(|primary| one.set_trust(primary, Trust::InDoubt));
    assert_eq!(one.get(&spec, Part::Value).await.is_err(), one.is_shared());
    assert_eq!(one.lock(&spec, LOAD).await.is_err(), one.is_shared());
    assert_eq!(one.health().is_degraded, one.is_shared());
    one.remove(&spec.key, Removal::Evict).await.unwrap();
    assert_eq!(read(other, &spec, Part::Value).await, None);
}

async fn the_register_keeps_each_position_and_a_reported_loss_voids_older_entries(one: &Store, other: &Store) {
    let spec = spec("a", &[]);
    for primary in one.primaries() {
        let check_in = async |store: &Store, era: Option<&str>, expected, position, purpose| {
            store.check_in(&primary, CheckIn { era: era.map(Into::into), expected, position, purpose }).await.unwrap()
        };
        let era = check_in(one, None, 0, 5, CheckInPurpose::Stay).await.era;
        for (known, expected, is_in_step) in [("other", 5, false), (&era, 6, false), (&era, 5, true)] {
            let receipt = check_in(one, Some(known), expected, 9, CheckInPurpose::Stay).await;
            assert_eq!((receipt.is_in_step, receipt.position, receipt.awaits_others), (is_in_step, Some(5), false));
        }
        assert!(load(one, &spec, 1).await);
        until("the entry is older than the loss", async || {
            check_in(other, None, 0, 1, CheckInPurpose::ReportLoss).await;
            check_in(one, Some(&era), 9, 9, CheckInPurpose::Stay).await;
            read(one, &spec, Part::Value).await.is_none()
        })
        .await;
        assert_eq!(read(other, &spec, Part::Backup).await, None);
        check_in(one, Some(&era), 9, 9, CheckInPurpose::Leave).await;
        assert_eq!(check_in(one, None, 0, 9, CheckInPurpose::Stay).await.position, None);
    }
}

async fn a_removal_and_a_put_leave_a_mark(one: &Store, other: &Store) {
    let has_mark =
        async |spec: EntrySpec| other.lag_left(&spec.key, &spec.tags, HOUR).await.is_some_and(|left| left > HOUR / 2);
    assert!(load(one, &spec("loaded", &[]), 1).await && !has_mark(spec("loaded", &[])).await);
    one.remove(&Key::verbatim("evicted"), Removal::Evict).await.unwrap();
    one.remove(&Key::verbatim("tag"), Removal::Tag).await.unwrap();
    let put = spec("put", &[]);
    assert!(save_as(Writer::Put, locked(one, &put, LockRequest::Put).await, &put, 1).await);
    assert!(has_mark(spec("evicted", &[])).await && has_mark(spec("tagged", &["tag"])).await && has_mark(put).await);
}

async fn a_lease_has_one_holder_and_outlasts_a_clear(one: &Store, other: &Store) {
    let key = Key::verbatim("job");
    let mut first = one.try_lease(&key).await.unwrap().unwrap();
    one.remove(&key, Removal::Evict).await.unwrap();
    one.clear(&one.slots()).await;
    assert!(other.try_lease(&key).await.unwrap().is_err());
    first.release().await.unwrap();
    let number = first.number;
    drop(first);
    assert!(other.lease(&key).await.unwrap().number > number);
}

async fn a_hash_has_a_version_and_a_capacity(store: &Store, _: &Store) {
    let hash = SharedMap::Reports;
    let write = async |name: usize| {
        store.write_field(hash, Field { name: name.to_string(), ttl: HOUR, text: "text".to_owned() }).await.unwrap()
    };
    assert_eq!(write(0).await, Some(false));
    let (version, fields) = store.read_map(hash, "").await.unwrap().unwrap();
    assert!(fields.len() == 1 && store.read_map(hash, &version).await.unwrap().is_none());
    for name in 1..hash.capacity() {
        write(name).await;
    }
    assert_eq!([write(hash.capacity()).await, write(0).await], [None, Some(true)]);
    assert_eq!(store.read_map(hash, &version).await.unwrap().unwrap().1.len(), hash.capacity());
}

/// A simulated process keeps its queues to itself.
async fn a_reload_goes_to_one_worker(store: &Store, _: &Store) {
    store.post_reload("queue", b"7").await.unwrap();
    let taken = store.take_reloads("queue", 9, HOUR).await.unwrap();
    assert!(taken.len() == 1 && taken[0].argument == b"7");
    assert!(store.take_reloads("queue", 9, HOUR).await.unwrap().is_empty());
}

async fn a_filter_in_doubt_lets_everything_through(store: &Store, _: &Store) {
    let filter = FilterRef { name: "ids", layout: Layout::Bitmap, max_age: HOUR };
    let contains = async |code| store.filter_contains(filter, code).await.unwrap();
    assert!(contains(2).await);
    let members =
        async { store.change_filter(filter, 1, Membership::Add).await.map(|()| Members::new()).map_err(Into::into) };
    store.rebuild_filter(filter, members).await.unwrap();
    assert!(contains(1).await && !contains(2).await, "an id that is added during a rebuild stays");
    store.reset_filter(filter).await.unwrap();
    assert!(contains(2).await);
}

async fn the_head_of_the_record_is_read_and_written_alone(store: &Store, _: &Store) {
    let answers = "a".repeat(RecordCopy::VERSION_BYTES);
    let head = |version: u64| format!("{version:016}{answers:<0$}", RecordCopy::HEAD_BYTES - RecordCopy::VERSION_BYTES);
    for bytes in [head(1) + "answers", head(2)] {
        let copies = store.read_record(RecordPart::Head).await.unwrap();
        let replace = |bytes: &str| store.replace_record(copies.iter().map(|copy| (copy, bytes.into())).collect());
        assert!(replace(&bytes).await.unwrap().is_some() && replace(&head(9)).await.unwrap().is_none());
    }
    for (known, expected) in [(&*answers, head(2)), ("other", head(2) + "answers")] {
        assert_eq!(store.read_record(RecordPart::Changes(known)).await.unwrap()[0].bytes, expected.as_bytes());
    }
}
