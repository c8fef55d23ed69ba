//! The analyses that a pool keeps, and when one may be used.
//!
//! DDL can give a statement another meaning. So an analysis counts only if it was made *after* the follower had taken the
//! fingerprints of all that it names, and only while those stay the same.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::analyst::{Analyst, Answer, Question};
use crate::analysis::Analysis;
use crate::base::CoarseInstant;
use crate::follow::dependency::TableName;
use crate::follow::status::derived::Server;
use crate::state::Derivation;
use crate::state::derivation::Obstacle;

const MAX_KEPT: usize = 4096;
/// No fingerprint watches over a refusal, or over the indexes that a probe could use.
const REFUSAL_TTL: Duration = Duration::from_secs(300);
const ANALYSIS_TTL: Duration = Duration::from_secs(3600);
const TOO_MANY: &str =
    "it has run too many different statements: bind values as parameters, and do not write them into the SQL";

/// A hash of a statement, of its parameters' types, and of which of them are null.
pub(super) type StatementId = [u8; 32];

pub(super) struct Analyses {
    kept: Mutex<HashMap<StatementId, Arc<Kept>>>,
    pub analyst: Analyst,
}

pub(super) struct Kept {
    analysis: Result<Analysis, String>,
    pub type_ids: Vec<u32>,
    /// Those of its definitions from before it was made. `None` if there were none yet.
    pub fingerprints: Option<Vec<u64>>,
    /// A new table hides one that the statement used to read. PostgreSQL goes on reading the old one wherever the statement is
    /// prepared, so the connections disagree.
    hidden: Option<TableName>,
    made_at: CoarseInstant,
}

impl Kept {
    /// For a function with these `trusts`.
    pub fn analysis(&self, trusts: &[&str]) -> Result<&Analysis, String> {
        if let Some(table) = &self.hidden {
            return Err(format!(
                "a new table hides {table}, which prepared statements go on reading: restart the process"
            ));
        }
        let analysis = self.analysis.as_ref().map_err(String::clone)?;
        match analysis.doubts.iter().find(|doubt| !trusts.contains(&&*doubt.name)) {
            Some(doubt) => Err(format!(
                "it {}: pass the value as an argument, or if the key, `reads` and `ttl` cover it, write `trusts = [{}]`",
                doubt.what, doubt.name
            )),
            None => Ok(analysis),
        }
    }

    pub fn is_expired(&self, trusts: &[&str]) -> bool {
        let age = self.made_at.elapsed();
        age > REFUSAL_TTL && (age > ANALYSIS_TTL || self.analysis(trusts).is_err())
    }

    fn relations(&self) -> &[TableName] {
        self.analysis.as_ref().map_or(&[], |analysis| &analysis.relations)
    }
}

impl Analyses {
    pub fn new(url: Box<dyn Fn() -> String + Send + Sync>) -> Self {
        Self { kept: Mutex::default(), analyst: Analyst::new(url) }
    }

    pub fn get(&self, id: &StatementId) -> Option<Arc<Kept>> {
        self.kept.lock().get(id).cloned()
    }

    /// Analyses the statement, unless another call has just replaced `earlier`. `fingerprints` are those of the definitions
    /// that `earlier` names. `check` is asked whether the analysing server will do.
    pub async fn renew(
        &self,
        derivation: &Derivation,
        (id, question): (&StatementId, Question<'_>),
        (earlier, fingerprints): (Option<&Arc<Kept>>, Option<Vec<u64>>),
        check: impl FnOnce(Server) -> Result<(), Obstacle>,
    ) -> Result<Arc<Kept>, Obstacle> {
        let config = &derivation.cache.inner.config;
        let renewal = async {
            let desk = self.analyst.queue().await;
            if let Some(newer) = self.get(id).filter(|kept| earlier.is_none_or(|earlier| !Arc::ptr_eq(earlier, kept))) {
                return Ok(newer);
            }
            let turn = self.analyst.begin(desk).await.map_err(Obstacle::Lasting)?;
            let type_ids = question.type_ids.to_vec();
            let Answer { analysis, server } = turn.analyse(question).await.map_err(|problem| {
                let may_quote = config.logs_keys || derivation.is_explained();
                let problem = if may_quote { problem.to_string() } else { "set `log_keys` to see why".to_owned() };
                Obstacle::Lasting(format!("PostgreSQL did not parse a statement for its analysis: {problem}"))
            })?;
            // DDL is rare, so what it makes necessary is not counted.
            if fingerprints.is_none() && !derivation.is_explained() {
                derivation.function().deriving.count_analysis(config.clock.now());
            }
            check(server)?;
            let mut kept = Kept { analysis, type_ids, fingerprints: None, hidden: None, made_at: CoarseInstant::now() };
            if let Some(earlier) = earlier {
                let (old, new) = (earlier.relations(), kept.relations());
                let is_hidden = |table: &&TableName| {
                    !new.contains(table) && new.iter().any(|other| other.name == table.name && !old.contains(other))
                };
                let (hidden, is_same) = (earlier.hidden.as_ref().or(old.iter().find(is_hidden)).cloned(), old == new);
                (kept.hidden, kept.fingerprints) = (hidden, fingerprints.filter(|_| is_same));
            }
            Ok(self.keep(*id, kept))
        };
        timeout(config.first_wait * 2, renewal).await.unwrap_or(Err(Obstacle::Passing))
    }

    /// Call it before the work for a new analysis begins.
    pub fn check_share(derivation: &Derivation) -> Result<(), Obstacle> {
        let has_room = derivation.function().deriving.may_analyse(derivation.cache.inner.config.clock.now());
        if has_room || derivation.is_explained() { Ok(()) } else { Err(Obstacle::lasting(TOO_MANY)) }
    }

    fn keep(&self, id: StatementId, kept: Kept) -> Arc<Kept> {
        let (mut all, kept) = (self.kept.lock(), Arc::new(kept));
        if all.len() >= MAX_KEPT
            && let Some(oldest) = all.iter().min_by_key(|(_, kept)| kept.made_at).map(|(id, _)| *id)
        {
            all.remove(&oldest);
        }
        all.insert(id, Arc::clone(&kept));
        kept
    }
}
