//! The faults that strike a process.

use std::time::Duration;

use cacheable_runtime::__private::simulation::Process;

#[derive(PartialEq)]
pub enum Blow {
    /// It cannot reach a server for this long.
    CutOff(Duration),
    Hindered,
    Killed,
}

pub fn server_count(seed: u64) -> usize {
    if seed.is_multiple_of(4) { 1 } else { 3 }
}

pub fn strike(random: &mut fastrand::Rng, servers: usize, process: &Process) -> Blow {
    let server = random.usize(..servers);
    // Either shorter or longer than the time-out, the lease and the life of a heartbeat.
    let longest = if random.bool() { 200 } else { 1500 };
    let time = Duration::from_millis(random.u64(1..longest));
    match random.u8(..8) {
        0 | 1 => {
            process.cut(server, time);
            return Blow::CutOff(time);
        }
        2 => {
            (0..servers).for_each(|server| process.cut(server, time));
            process.drop_messages();
            return Blow::CutOff(time);
        }
        3 => process.slow_down(server, time),
        4 => process.drop_replies(server, time),
        5 => process.drop_messages(),
        6 => process.pause(time),
        _ => {
            process.kill();
            return Blow::Killed;
        }
    }
    Blow::Hindered
}
