//! What `#[cacheable_batch]` calls.

use std::convert::Infallible;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::Deref;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::read::{LookupResult, MissOptions, Shedding};
use crate::base::Overloaded;
use crate::base::wakes::expected;
use crate::call::read::local_hit::{self, Reader};
use crate::call::read::many::{self, Resolved};
use crate::call::read::{Load, Request, Waiting, run_body};
use crate::entry::{Declared, HidesErrors, WithRules};
use crate::function::{Policy, RequiredForm, Shape, Site};
use crate::key::Key;
use crate::state::Target;
use crate::value::{Typed, Value};

#[diagnostic::on_unimplemented(
    message = "a batch returns a map from ids to values, or a `Result` of one",
    label = "`{Self}` is not such a map"
)]
pub trait Map: IntoIterator<Item = (Self::Id, Self::Value)> + FromIterator<(Self::Id, Self::Value)> {
    type Id;
    type Value;
}

#[diagnostic::do_not_recommend]
impl<M: IntoIterator<Item = (Id, T)> + FromIterator<(Id, T)>, Id, T> Map for M {
    type Id = Id;
    type Value = T;
}

pub struct Batch<'a, F, Id, T: 'static, Shed = Infallible> {
    reader: Reader<'a, T>,
    target: Target<'a>,
    asked: Asked<Id>,
    seen_keys: HashSet<Key>,
    found: Vec<(Id, T)>,
    /// Those without a request go to the body, and are not stored.
    missed: Vec<(Id, MissOptions)>,
    /// Takes the options of an id that needs none.
    spare: MissOptions,
    marks: PhantomData<(Shape<F>, Shed)>,
}

/// Each id of a call, with its place in the caller's list.
type Asked<Id> = HashMap<Id, usize>;

pub struct BatchPermit<F, Id, T> {
    asked: Asked<Id>,
    found: Vec<(Id, T)>,
    /// In the caller's order.
    missing: Vec<Id>,
    /// With places in `missing`.
    resolved: Resolved,
    shape: PhantomData<Shape<F>>,
}

type Permitted<F, Id, T> = WithRules<BatchPermit<F, Id, T>, T>;

impl<F> Shape<F> {
    /// As [`no_value`](Self::no_value), for one id's value.
    pub fn no_row<'a, T>(self) -> Option<&'a T>
    where
        F: RequiredForm<Value: Map<Value = T>>,
    {
        None
    }

    pub fn batch<'a, Id, T>(self, site: &'static Site, policy: &'a Policy, target: Target<'a>) -> Batch<'a, F, Id, T>
    where
        F: RequiredForm<Value: Map<Id = Id, Value = T>>,
        T: Value,
    {
        Batch {
            reader: Reader { site, policy, typed: Typed::OF },
            target,
            asked: Asked::default(),
            seen_keys: HashSet::default(),
            found: Vec::new(),
            missed: Vec::new(),
            spare: MissOptions(None),
            marks: PhantomData,
        }
    }
}

/// As for a single read, method resolution finds this if the values are `Arc`s, and otherwise [`NoShortcut`]'s.
impl<F, Id, T: Send + Sync + 'static> Batch<'_, F, Id, Arc<T>>
where
    Arc<T>: Value,
{
    pub fn allow_shortcuts(&mut self) {
        self.reader.typed = Typed::WITH_SHORTCUT;
    }
}

pub struct NoShortcut;

impl NoShortcut {
    pub fn allow_shortcuts(&self) {}
}

impl<F, Id, T> Deref for Batch<'_, F, Id, T> {
    type Target = NoShortcut;

    fn deref(&self) -> &NoShortcut {
        &NoShortcut
    }
}

impl<'a, F, Id, T, Shed> Batch<'a, F, Id, T, Shed>
where
    F: RequiredForm<Value: Map<Id = Id, Value = T>>,
    Id: Clone + Eq + Hash,
    T: Clone,
    Shed: Shedding,
{
    pub fn want(&mut self, id: &Id, key: &Key, tags: &[Key]) -> &mut MissOptions {
        let place = self.asked.len();
        if *self.asked.entry(id.clone()).or_insert(place) != place {
            return &mut self.spare;
        }
        let Reader { site, policy, typed } = self.reader;
        let options = match local_hit::get(self.target, self.reader, key, tags, Some) {
            Ok(value) => {
                self.found.extend(value.map(|value| (id.clone(), value)));
                return &mut self.spare;
            }
            // Of two ids that make one key, the second would wait for the first.
            Err(_) if !self.seen_keys.insert(key.clone()) => MissOptions(None),
            Err(purpose) => {
                let declared = Declared { key, tags, policy, value_type: &typed.erased, can_be_absent: true };
                MissOptions(Request::new(self.target, site, declared, purpose))
            }
        };
        &mut self.missed.push_mut((id.clone(), options)).1
    }

    pub fn shedding(mut self) -> Batch<'a, F, Id, T, Overloaded> {
        self.missed.iter_mut().for_each(|(_, options)| options.allow_shedding());
        let Self { reader, target, asked, seen_keys, found, missed, spare, .. } = self;
        Batch { reader, target, asked, seen_keys, found, missed, spare, marks: PhantomData }
    }

    pub async fn lookup(self) -> LookupResult<F::Output, Permitted<F, Id, T>, Shed> {
        let Self { reader: Reader { typed, .. }, asked, mut found, missed, .. } = self;
        let (mut ids, options): (Vec<Option<Id>>, Vec<MissOptions>) =
            missed.into_iter().map(|(id, options)| (Some(id), options)).unzip();
        let requests =
            options.into_iter().enumerate().filter_map(|(place, options)| Some((place, options.0?))).collect();
        let mut resolved = match expected(many::read(requests).as_mut()).await.map_err(Shed::shed) {
            Ok(resolved) => resolved,
            Err(Some(shed)) => return LookupResult::Shed(shed),
            Err(None) => Resolved::default(),
        };
        for (place, value) in resolved.answers.drain(..) {
            found.extend(ids[place].take().zip(typed.restore(value).flatten()));
        }
        let mut missing = Vec::new();
        let mut new_places = Vec::with_capacity(ids.len());
        for id in ids {
            new_places.push(missing.len());
            missing.extend(id);
        }
        if missing.is_empty() {
            return LookupResult::Answer(in_order::<F, _, _>(&asked, found));
        }
        resolved.places.iter_mut().for_each(|place| *place = new_places[*place]);
        let runner = BatchPermit { asked, found, missing, resolved, shape: PhantomData };
        LookupResult::Load(WithRules::new(runner, typed))
    }
}

impl<F, Id, T, Ttl, Unless, Hides> WithRules<BatchPermit<F, Id, T>, T, Ttl, Unless, Hides>
where
    F: RequiredForm<Value: Map<Id = Id, Value = T>>,
    Id: Clone + Eq + Hash,
    Ttl: Fn(&T) -> Duration,
    Unless: Fn(&T) -> bool,
    Hides: HidesErrors<F>,
{
    pub fn with_missing<Ids: FromIterator<Id>>(self) -> (Ids, Self) {
        (self.runner.missing.iter().cloned().collect(), self)
    }

    /// The counterpart of [`read::load`](crate::call::read::load).
    pub async fn load<Body: Future<Output = F::Output>>(self, body: Pin<&mut Body>) -> F::Output {
        let Self { runner: BatchPermit { asked, mut found, missing, resolved, .. }, rules, hides } = self;
        let Resolved { places, permits, room, bare_context, .. } = resolved;
        let mut loads: Vec<Load> = permits.into_iter().map(|permit| permit.begin(Waiting::Caller)).collect();
        // Without a load, what the body waits for counts for the body around it.
        let is_own = !loads.is_empty();
        let outcome = {
            let run = pin!(run_body::<F>(&mut loads, room, bare_context, body, hides));
            if is_own { expected(run).await } else { run.await }
        };
        let (mut loaded, inputs): (HashMap<Id, T>, _) = match outcome {
            Ok((success, inputs)) => (F::into_value(success).into_iter().collect(), inputs),
            Err(error) => {
                let stale: Vec<_> =
                    places.iter().zip(&mut loads).filter_map(|(&place, load)| Some((place, load.fail()?))).collect();
                // A map with gaps would pass for an answer in which those ids do not exist.
                if stale.len() < missing.len() {
                    return error;
                }
                let row = |(place, stale): (usize, _)| Some((missing[place].clone(), rules.typed.restore(stale)??));
                found.extend(stale.into_iter().filter_map(row));
                return in_order::<F, _, _>(&asked, found);
            }
        };
        // A row under an id that the body was not given may be the answer to an id without a row, as "ada" is to "Ada".
        // No entry can say that, so then nothing is stored. Otherwise such a row is left out, as it is on a hit.
        let given: HashSet<&Id> = missing.iter().collect();
        if loaded.keys().any(|id| !given.contains(id)) && missing.iter().any(|id| !loaded.contains_key(id)) {
            for mut load in loads {
                load.refuse(&"the body returned a row under an id that it was not given");
            }
            found.retain(|(id, _)| !loaded.contains_key(id));
            found.extend(loaded);
            return in_order::<F, _, _>(&asked, found);
        }
        drop(given);
        // The same can hold for a row under an id that it was given. So a text is absent only if there is no row at all.
        let is_certain =
            |place: &usize| loaded.is_empty() || loaded.contains_key(&missing[*place]) || !has_text(&missing[*place]);
        let with_value = |(load, place): (Load, usize)| {
            let loaded = rules.apply(load.spec(), loaded.get(&missing[place]), inputs.clone());
            (load, loaded)
        };
        let (certain, uncertain): (Vec<_>, Vec<_>) =
            loads.into_iter().zip(places).partition(|(_, place)| is_certain(place));
        // An old entry of such an id may be that of a deleted row.
        uncertain.into_iter().for_each(|(mut load, _)| load.discard_stale());
        let mut stored = many::finish_all(certain.into_iter().map(with_value).collect());
        expected(stored.as_mut()).await;
        found.extend(missing.into_iter().filter_map(|id| loaded.remove(&id).map(|value| (id, value))));
        in_order::<F, _, _>(&asked, found)
    }
}

/// Whether an id holds more than numbers, so that a database may take two spellings of it for one.
fn has_text(id: &impl Hash) -> bool {
    /// Numbers come through methods of their own, and all else as bytes.
    struct Finder(bool);

    macro_rules! no_text {
        ($($method:ident($number:ty))*) => { $(fn $method(&mut self, _: $number) {})* };
    }

    impl Hasher for Finder {
        no_text!(write_u8(u8) write_u16(u16) write_u32(u32) write_u64(u64) write_u128(u128) write_usize(usize));

        fn write(&mut self, _: &[u8]) {
            self.0 = true;
        }

        fn finish(&self) -> u64 {
            self.0.into()
        }
    }

    let mut finder = Finder(false);
    id.hash(&mut finder);
    finder.0
}

/// The rows in the order of the caller's ids, so that a map that keeps order is the same on a hit and on a miss.
fn in_order<F, Id: Eq + Hash, T>(asked: &Asked<Id>, mut rows: Vec<(Id, T)>) -> F::Output
where
    F: RequiredForm<Value: Map<Id = Id, Value = T>>,
{
    rows.sort_by_cached_key(|(id, _)| asked.get(id).copied().unwrap_or(usize::MAX));
    F::from_value(rows.into_iter().collect())
}
