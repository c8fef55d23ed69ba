//! From one statement of a load to the tags of its rows. All of it happens before the statement is sent.
//!
//! A token promises to evict only for changes that come after it. So this process must have a dependency's token before it
//! sends the statement, and before it probes that table. A probe needs no snapshot in common with the statement: if a row
//! changes between the two, its own tag is evicted.

use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::analyses::{Analyses, Kept, StatementId};
use super::analyst::Question;
use super::probe::Prober;
use super::rows::RowFinder;
use super::statement::has_moving_literal;
use super::{Database, Link, Parameters};
use crate::analysis::{Analysis, Given};
use crate::follow::dependency::{Subject, TableName};
use crate::follow::status::derived::{Server, Standing, Ticket};
use crate::follow::{Dependency, FollowStatus};
use crate::key::table_tag;
use crate::state::Derivation;
use crate::state::derivation::Obstacle;

/// Each analysis puts several times as much in the server's log.
const MAX_STATEMENT_BYTES: usize = 32 << 10;
/// One for the first analysis, one to confirm it, and one for DDL in between.
const MAX_ANALYSES: usize = 3;

/// The follower, as one statement sees it.
#[derive(Clone, Copy)]
pub(super) struct Tokens<'a> {
    pub derivation: &'a Derivation,
    /// In a transaction, the generation of the tokens when it began. Later tokens may be newer than its snapshot.
    generation: Option<u64>,
}

/// The follower's word for a dependency.
#[derive(Clone, Copy, Default)]
pub(super) struct Grant {
    pub token: u64,
    fingerprint: u64,
    pub is_widened: bool,
}

impl Tokens<'_> {
    fn following(&self) -> &FollowStatus {
        &self.derivation.cache.inner.following
    }

    fn ask(&self, dependency: &Dependency) -> Ticket {
        self.following().ask_derived(dependency, self.derivation.function().name)
    }

    /// One for each dependency. It waits a moment for those that are new, except in a transaction.
    pub async fn get(&self, dependencies: &[Dependency]) -> Vec<Result<Grant, Obstacle>> {
        if self.derivation.is_explained() {
            return vec![Ok(Grant::default()); dependencies.len()];
        }
        let tickets: Vec<Ticket> = dependencies.iter().map(|dependency| self.ask(dependency)).collect();
        if self.generation.is_none() {
            self.following().wait_for_places(&tickets.iter().map(|ticket| ticket.place).collect::<Vec<_>>()).await;
        }
        let grant = |ticket: &Ticket| match self.following().standing(ticket.place) {
            _ if self.generation.is_some_and(|generation| generation != self.following().generation()) => {
                Err(Obstacle::Passing)
            }
            Standing::Followed { token, fingerprint } => {
                Ok(Grant { token, fingerprint, is_widened: ticket.is_widened })
            }
            Standing::Unfollowed(reason) => Err(Obstacle::Lasting(reason)),
            Standing::Undecided => Err(Obstacle::Passing),
        };
        tickets.iter().map(grant).collect()
    }

    fn check_server(&self, server: &Server) -> Result<(), Obstacle> {
        let unfollowed = if self.derivation.is_explained() { None } else { self.following().why_not_read(server) };
        unfollowed.map_or(Ok(()), |unfollowed| Err(Obstacle::lasting(unfollowed.reason())))
    }
}

pub(super) async fn derive<L: Link>(
    database: &Database,
    derivation: &Derivation,
    prober: &mut Prober<'_, L>,
    text: &str,
    arguments: Option<&mut L::Arguments>,
    generation: Option<u64>,
) -> Result<(), Obstacle> {
    derivation.explain(|| format!("  {}", text.split_whitespace().collect::<Vec<_>>().join(" ")));
    if derivation.is_obstructed() && !derivation.is_explained() {
        return Err(Obstacle::Passing);
    } else if text.len() > MAX_STATEMENT_BYTES {
        return Err(Obstacle::lasting("it runs a statement of over 32 KiB: bind lists as arrays"));
    }
    let tokens = Tokens { derivation, generation };
    // 1. The connection must be like the pool's others, and on a server that is followed.
    let server = database.check(prober).await?;
    tokens.check_server(&server)?;
    // 2. Get an analysis that holds under the present definitions.
    let mut statement = Statement::<L>::new(text, arguments)?;
    let (kept, mut grants) = statement.analysed(database, tokens, prober, &server).await?;
    let analysis = kept.analysis(derivation.trusts()).map_err(Obstacle::Lasting)?;
    // 3. Find the values of each table's conditions, and make their tags.
    let of_rows = grants.split_off(analysis.relations.len() + 1);
    let values: Vec<Option<&[u8]>> = statement.parameters.values.iter().map(Option::as_deref).collect();
    let mut finder = RowFinder::new(&analysis.references, &values, tokens);
    for grant in of_rows {
        finder.add_next(prober, grant).await?;
    }
    let (tags, mut held) = finder.finish();
    held.extend(grants.into_iter().flatten().map(|grant| grant.token));
    derivation.add_statement(tags, held);
    Ok(())
}

struct Statement<'a, L: Link> {
    text: &'a str,
    arguments: Option<&'a mut L::Arguments>,
    parameters: Parameters,
    are_null: Vec<bool>,
    id: StatementId,
}

impl<'a, L: Link> Statement<'a, L> {
    fn new(text: &'a str, mut arguments: Option<&'a mut L::Arguments>) -> Result<Self, Obstacle> {
        let parameters = arguments.as_deref_mut().map_or_else(|| Some(Parameters::default()), L::read);
        let parameters =
            parameters.ok_or_else(|| Obstacle::lasting("this release of the driver hides a statement's values"))?;
        let are_null: Vec<bool> = parameters.values.iter().map(Option::is_none).collect();
        let nulls: Vec<u8> = are_null.iter().map(|&is_null| is_null.into()).collect();
        let parts = [text.as_bytes(), parameters.signature.as_bytes(), &nulls];
        let hash = parts
            .iter()
            .fold(Sha256::new(), |hash, part| hash.chain_update(part.len().to_be_bytes()).chain_update(part));
        Ok(Self { text, arguments, parameters, are_null, id: hash.finalize().into() })
    }

    /// Also gives the grants for [`dependencies_of`] it.
    async fn analysed(
        &mut self,
        database: &Database,
        tokens: Tokens<'_>,
        prober: &mut Prober<'_, L>,
        server: &Server,
    ) -> Result<(Arc<Kept>, Vec<Result<Grant, Obstacle>>), Obstacle> {
        let (derivation, analyses) = (tokens.derivation, &database.0.analyses);
        let mut kept = analyses.get(&self.id);
        // An explanation is of the database as it is now.
        let mut is_expired =
            derivation.is_explained() || kept.as_ref().is_none_or(|kept| kept.is_expired(derivation.trusts()));
        for _ in 0..=MAX_ANALYSES {
            let mut fingerprints = None;
            if let Some(kept) = kept.as_ref().filter(|_| !is_expired) {
                let analysis = kept.analysis(derivation.trusts()).map_err(Obstacle::Lasting)?;
                let grants = tokens.get(&dependencies_of(analysis, database.set_up_name())).await;
                let of_definitions: Vec<Grant> =
                    grants.iter().take(analysis.relations.len() + 1).cloned().collect::<Result<_, _>>()?;
                fingerprints = Some(of_definitions.iter().map(|grant| grant.fingerprint).collect());
                if kept.fingerprints == fingerprints || derivation.is_explained() {
                    return Ok((Arc::clone(kept), grants));
                }
                // A replica that the follower does not wait for may lack the DDL.
                let tags: Vec<_> = of_definitions.iter().map(|grant| table_tag(grant.token)).collect();
                if server.is_replica
                    && tokens.following().lag_left(&tags, derivation.cache.inner.config.clock.now()).is_some()
                {
                    return Err(Obstacle::Passing);
                }
            } else {
                Analyses::check_share(derivation)?;
            }
            let type_ids = match (&kept, self.arguments.as_deref_mut()) {
                (Some(kept), _) if !is_expired => kept.type_ids.clone(),
                (_, Some(arguments)) if !self.are_null.is_empty() => {
                    let unknown = || Obstacle::lasting("the types of a statement's parameters are not known");
                    prober.type_ids(arguments).await.ok_or_else(unknown)?
                }
                _ => Vec::new(),
            };
            let given = Given { are_null: &self.are_null, has_moving_literal: has_moving_literal(self.text) };
            let question = Question { text: self.text, type_ids: &type_ids, given, set_up: &database.set_up_sql() };
            let check = |analysing: Server| tokens.check_server(&Server { cluster: server.cluster, ..analysing });
            kept = Some(analyses.renew(derivation, (&self.id, question), (kept.as_ref(), fingerprints), check).await?);
            is_expired = false;
        }
        Err(Obstacle::Passing)
    }
}

/// That of the routines, that of each relation's definition, and then that of each reference's rows.
fn dependencies_of(analysis: &Analysis, set_up: &str) -> Vec<Dependency> {
    let definition = |relation: &TableName| Dependency {
        table: TableName { schema: None, name: relation.name.clone() },
        subject: Subject::Definition,
        ..Dependency::default()
    };
    let of_rows = analysis.references.iter().map(|reference| reference.dependency(&reference.conditions));
    [Dependency::of_routines(set_up)]
        .into_iter()
        .chain(analysis.relations.iter().map(definition))
        .chain(of_rows)
        .collect()
}
