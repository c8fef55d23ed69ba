//! Watches replication, to tell which writes each failover lost. A guess from the schedule of faults would not do:
//! replicas lag by any amount, and servers also fail over unasked.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{JoinHandle, sleep};
use std::time::Duration;

use redis::{Client, Connection, InfoDict};

use super::LONGEST_LIFE;
use super::history::now;
use crate::server::{Server, calls_in};

const INTERVAL: Duration = Duration::from_millis(10);
/// A primary that the processes have not used for this long is one that they have left.
const DESERTED_AFTER: u64 = 250_000_000;
/// Processes must have left a deposed primary by then, or the drill would excuse a cache that never does.
const LONGEST_OVERLAP: u64 = 3_000_000_000;

pub struct Witness {
    is_over: Arc<AtomicBool>,
    watchers: Vec<JoinHandle<Vec<Look>>>,
}

/// What a server said of itself.
#[derive(Clone, Default)]
struct Look {
    /// From the question to the end of the next one, answered or not.
    span: Range<u64>,
    is_primary: bool,
    /// The id of its stream of writes, and how many bytes of that it has.
    stream: String,
    offset: u64,
    /// After a promotion: the stream that it had followed, and the first byte of that which it lacks.
    former_stream: String,
    fork: u64,
    /// Commands that only the processes send.
    calls: u64,
    /// Times that a sentinel has given it a role.
    orders: u64,
}

impl Witness {
    pub fn of(servers: &[Server]) -> Self {
        let is_over = Arc::new(AtomicBool::new(false));
        let start = |server: &Server| {
            let (client, is_over) = (Client::open(server.url()).expect("a URL"), Arc::clone(&is_over));
            std::thread::spawn(move || watch(&client, &is_over))
        };
        Self { watchers: servers.iter().map(start).collect(), is_over }
    }

    /// For each failover, the span in which a write may have missed the primary that prevailed.
    pub fn losses(mut self) -> Vec<Range<u64>> {
        self.is_over.store(true, Ordering::Relaxed);
        losses(&self.watchers.drain(..).map(|watcher| watcher.join().expect("no panic")).collect::<Vec<_>>())
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
    }
}

fn watch(client: &Client, is_over: &AtomicBool) -> Vec<Look> {
    let (mut looks, mut connection, mut was_answered) = (Vec::<Look>::new(), None, false);
    while !is_over.load(Ordering::Relaxed) {
        connection = connection.or_else(|| client.get_connection().ok());
        let look = connection.as_mut().and_then(look);
        if was_answered && let Some(last) = looks.last_mut() {
            last.span.end = now();
        }
        was_answered = look.is_some();
        connection = connection.filter(|_| was_answered);
        looks.extend(look);
        sleep(INTERVAL);
    }
    looks
}

fn look(connection: &mut Connection) -> Option<Look> {
    let asked_at = now();
    let (replication, commands): (InfoDict, InfoDict) =
        redis::pipe().cmd("INFO").arg("replication").cmd("INFO").arg("commandstats").query(connection).ok()?;
    let calls = |name: &str| calls_in(&commands.get::<String>(name).unwrap_or_default());
    Some(Look {
        span: asked_at..now(),
        is_primary: replication.get::<String>("role")? == "master",
        stream: replication.get("master_replid")?,
        offset: replication.get("master_repl_offset")?,
        former_stream: replication.get("master_replid2")?,
        fork: replication.get("second_repl_offset").unwrap_or(0),
        calls: ["cmdstat_get", "cmdstat_mget", "cmdstat_eval"].into_iter().map(calls).sum(),
        orders: calls("cmdstat_slaveof") + calls("cmdstat_replicaof"),
    })
}

fn losses(servers: &[Vec<Look>]) -> Vec<Range<u64>> {
    let reign = |stream: &str| -> Vec<&Look> {
        servers.iter().flatten().filter(|look| look.is_primary && look.stream == stream).collect()
    };
    let loss = |promoted: &Look| {
        let (old, new) = (reign(&promoted.former_stream), reign(&promoted.stream));
        let last_replicated = old.iter().rfind(|look| look.offset < promoted.fork).or(old.first())?;
        // Until one of the two is left, each misses the other's writes.
        let end = end_of_use(&old)?.min(end_of_use(&new)?).min(promoted.span.start + LONGEST_OVERLAP);
        Some(last_replicated.span.start..end)
    };
    let changes = servers.iter().flat_map(|looks| looks.array_windows()).filter(|[_, after]| after.is_primary);
    let mut losses: Vec<Range<u64>> = changes
        .filter_map(|[before, after]| match before.is_primary {
            false => loss(after),
            // A sentinel can promote a restarted server that it has yet to demote, and that lacks every write.
            true => (after.orders > before.orders).then(|| {
                after.span.start.saturating_sub(LONGEST_LIFE.as_nanos() as u64)..after.span.start + LONGEST_OVERLAP
            }),
        })
        .collect();
    losses.retain(|loss| !loss.is_empty());
    losses.sort_by_key(|loss| loss.start);
    losses
}

fn end_of_use(reign: &[&Look]) -> Option<u64> {
    let last = reign.last()?;
    let last_used = reign.iter().find(|look| look.calls == last.calls)?;
    Some(last.span.end.min(last_used.span.end + DESERTED_AFTER))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// A look each second. The stream grows by 10 bytes a second, and the processes call until `used_until`.
    fn primary(stream: &str, seconds: Range<u64>, used_until: u64) -> Vec<Look> {
        let look = |second: u64| Look {
            span: second * SECOND..(second + 1) * SECOND,
            is_primary: true,
            stream: stream.into(),
            offset: second * 10,
            calls: second.min(used_until),
            ..Look::default()
        };
        seconds.map(look).collect()
    }

    fn heir(fork: u64, seconds: Range<u64>, used_until: u64) -> Vec<Look> {
        let promoted = |look| Look { former_stream: "old".into(), fork, ..look };
        [Look::default()].into_iter().chain(primary("new", seconds, used_until).into_iter().map(promoted)).collect()
    }

    #[test]
    fn a_dead_primary_loses_what_its_replica_lacked() {
        let found = |fork| losses(&[primary("old", 0..9, 9), heir(fork, 11..20, 20)]).pop();
        assert_eq!(found(51), Some(5 * SECOND..9 * SECOND));
        assert_eq!(found(50), Some(4 * SECOND..9 * SECOND));
    }

    #[test]
    fn a_primary_that_lives_on_loses_writes_until_it_is_left() {
        let found = losses(&[primary("old", 0..15, 7), heir(51, 6..20, 20)]).pop();
        assert_eq!(found, Some(5 * SECOND..8 * SECOND + DESERTED_AFTER));
    }

    #[test]
    fn processes_that_stay_with_a_deposed_primary_are_not_excused() {
        let found = losses(&[primary("old", 0..15, 15), heir(51, 6..20, 20)]).pop();
        assert_eq!(found, Some(5 * SECOND..6 * SECOND + LONGEST_OVERLAP));
    }

    #[test]
    fn a_promotion_that_is_undone_loses_writes_until_then() {
        assert_eq!(losses(&[primary("old", 0..20, 20), heir(51, 6..9, 9)]).pop(), Some(5 * SECOND..9 * SECOND));
    }

    #[test]
    fn a_restarted_primary_that_is_promoted_loses_all_that_could_still_be_cached() {
        let mut restarted = primary("restarted", 18..30, 30);
        restarted[2..].iter_mut().for_each(|look| look.orders = 1);
        assert_eq!(losses(&[restarted]).pop(), Some(12 * SECOND..20 * SECOND + LONGEST_OVERLAP));
    }

    #[test]
    fn a_restart_from_saved_data_is_no_failover() {
        let restarted = heir(11, 9..20, 20).split_off(1);
        assert_eq!(losses(&[[primary("old", 0..9, 9), restarted].concat()]), []);
    }
}
