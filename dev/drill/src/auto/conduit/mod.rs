//! A service in the shape of RealWorld, on two instances. Each way of caching gets the same requests.

mod declared;
mod derived;
pub mod instance;
mod queries;
mod requests;

use std::collections::HashSet;
use std::process;

use cacheable_runtime::Stats;
use serde_json::json;
use testkit::postgres::{FOLLOWABLE, Postgres};
use testkit::process::Process;
use testkit::topology::{Kind, Topology};

use self::instance::{Caching, Command};
use self::requests::{Action, Clients, Read, Request, Write};

/// For each instance, between two comparisons.
const BURST: usize = 250;

struct Service {
    instances: [Process; 2],
    clients: Clients,
    wrong_answers: usize,
    missed_writes: usize,
    _servers: (Postgres, Topology),
}

pub fn run(requests: usize, seed: u64) -> anyhow::Result<bool> {
    println!("| Writes | Caching | Hit rate | Wrong answers | Missed own writes |\n|--:|---|--:|--:|--:|");
    let mut is_clean = true;
    for percent in [1, 5] {
        let mut rates = Vec::new();
        for caching in [Caching::Declared, Caching::Derived, Caching::DerivedAtOnce] {
            let mut service = Service::start(caching, Clients::new(seed, f64::from(percent) / 100.0))?;
            let rate = *rates.push_mut(service.serve_in_turn(requests));
            service.serve_at_once(requests / 2);
            let Service { wrong_answers, missed_writes, .. } = service;
            println!("| {percent}% | {caching:?} | {:.2}% | {wrong_answers} | {missed_writes} |", rate * 100.0);
            is_clean &= wrong_answers + missed_writes == 0;
        }
        is_clean &= rates[1] >= rates[0];
    }
    Ok(is_clean)
}

impl Service {
    fn start(caching: Caching, clients: Clients) -> anyhow::Result<Self> {
        let (postgres, topology) = (Postgres::with(FOLLOWABLE), Topology::start(Kind::Single));
        postgres.sql(include_str!("schema.sql"));
        let mut settings = topology.settings();
        (settings["follow"], settings["default_ttl"]) = (postgres.url().into(), "1h".into());
        let (program, settings) = (std::env::current_exe()?, json!([settings, caching]).to_string());
        let instances =
            [(); 2].map(|()| Process::converse(process::Command::new(&program).args(["auto", "instance", &settings])));
        Ok(Self { instances, clients, wrong_answers: 0, missed_writes: 0, _servers: (postgres, topology) })
    }

    /// One request at a time, so that every answer must be right, and the hits do not depend on timing. After a write, its
    /// client also looks on the other instance. Gives the hit rate.
    fn serve_in_turn(&mut self, requests: usize) -> f64 {
        for turn in 0..requests {
            match self.clients.next() {
                Request::Read(page) => {
                    self.wrong_answers += self.instances[turn % 2].ask::<usize>(&Command::Compare(vec![page]))
                }
                Request::Write(write) => {
                    self.missed_writes +=
                        self.instances[turn % 2].ask::<usize>(&Command::Serve(vec![Request::Write(write)]));
                    self.missed_writes +=
                        self.instances[1 - turn % 2].ask::<usize>(&Command::Compare(vec![write.page()]));
                }
            }
        }
        let [one, other] = self.instances.each_mut().map(|instance| instance.ask::<Stats>(&Command::Report));
        (one.hits + other.hits) as f64 / (one.calls() + other.calls()) as f64
    }

    /// Reads race with writes. When all have returned, each page that was read must be right on both instances.
    fn serve_at_once(&mut self, requests: usize) {
        for _ in 0..requests.div_ceil(2 * BURST) {
            let (mut pages, mut busy) = (HashSet::<Read>::new(), HashSet::new());
            for instance in &mut self.instances {
                let mut burst: Vec<Request> = (0..BURST).map(|_| self.clients.next()).collect();
                burst.retain(|request| match request {
                    Request::Read(page) => {
                        pages.insert(page.clone());
                        true
                    }
                    Request::Write(write) => busy.insert(subject_of(write)),
                });
                instance.send(&Command::Serve(burst));
            }
            self.missed_writes += self.instances.iter_mut().map(Process::receive::<usize>).sum::<usize>();
            let compare = Command::Compare(pages.into_iter().collect());
            self.instances.iter_mut().for_each(|instance| instance.send(&compare));
            self.wrong_answers += self.instances.iter_mut().map(Process::receive::<usize>).sum::<usize>();
        }
    }
}

/// Of two writes with one subject, one could undo the other before its client looks.
fn subject_of(write: &Write) -> i64 {
    match write.action {
        Action::Edit { article } | Action::Delete { article } => -article,
        Action::Publish => -write.serial,
        _ => write.user,
    }
}
