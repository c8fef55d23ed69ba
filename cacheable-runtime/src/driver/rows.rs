//! Which rows each table of a statement is read for, with this call's values.

use super::Link;
use super::derive::{Grant, Tokens};
use super::probe::{MAX_ROWS, Prober, Rows};
use crate::analysis::values::Operand;
use crate::analysis::{Column, Condition, Reference, Source};
use crate::follow::Dependency;
use crate::key::{Key, table_tag, tag_of_row};
use crate::state::derivation::Obstacle;

/// Goes through the references in their order.
pub(super) struct RowFinder<'a> {
    references: &'a [Reference],
    parameters: &'a [Option<&'a [u8]>],
    tokens: Tokens<'a>,
    /// One for each reference so far.
    found: Vec<Found<'a>>,
    /// How many more tags of rows the entry may have.
    room: usize,
    tags: Vec<Key>,
    held: Vec<u64>,
}

#[derive(Default)]
struct Found<'a> {
    /// The conditions whose values are known. Without any, it is the whole table.
    known: Vec<(&'a Condition, Vec<String>)>,
    probe: Probe,
}

#[derive(Default)]
enum Probe {
    #[default]
    NotSent,
    /// Each row ends with the reference's `probed` columns.
    Answered(Rows),
    /// It has failed, or has found too many rows.
    Useless,
}

impl Found<'_> {
    fn combinations(&self) -> usize {
        self.known.iter().fold(1, |count, (_, values)| count.saturating_mul(values.len()))
    }
}

impl<'a> RowFinder<'a> {
    pub fn new(references: &'a [Reference], parameters: &'a [Option<&'a [u8]>], tokens: Tokens<'a>) -> Self {
        let room = MAX_ROWS.saturating_sub(tokens.derivation.tag_count());
        Self { references, parameters, tokens, found: Vec::new(), room, tags: Vec::new(), held: Vec::new() }
    }

    /// The tags, and the tokens that they rest on.
    pub fn finish(self) -> (Vec<Key>, Vec<u64>) {
        (self.tags, self.held)
    }

    /// `planned` is the grant for the reference with all its conditions.
    pub async fn add_next<L: Link>(
        &mut self,
        prober: &mut Prober<'_, L>,
        planned: Result<Grant, Obstacle>,
    ) -> Result<(), Obstacle> {
        let Some(reference) = self.references.get(self.found.len()) else { return Ok(()) };
        let planned = planned?;
        // Its token must be older than the lookup.
        let absence = match reference.dependency_of_absence() {
            Some(absence) => Some(self.with_grant(absence).await?),
            None => None,
        };
        let mut found = Found::default();
        for condition in &reference.conditions {
            if let Some(mut values) = self.values_of(prober, (reference, condition), &mut found.probe).await {
                values.sort_unstable();
                values.dedup();
                found.known.push((condition, values));
            }
        }
        // A join can find many rows that do not matter, as before a `LIMIT`. It must leave room for the other tables.
        let is_joined = found.known.iter().any(|(condition, _)| matches!(condition.source, Source::Join { .. }));
        while found.combinations() > if is_joined { self.room / 2 } else { self.room }
            && let Some(largest) = (0..found.known.len()).max_by_key(|&place| found.known[place].1.len())
        {
            found.known.remove(largest);
        }
        let own = reference.dependency(found.known.iter().map(|(condition, _)| *condition));
        let (mut dependency, grant) = match absence {
            Some(absence) if matches!(&found.probe, Probe::Answered(rows) if rows.is_empty()) => absence,
            _ if found.known.len() == reference.conditions.len() => (own, planned),
            _ => self.with_grant(own).await?,
        };
        if grant.is_widened {
            (dependency.columns, found.known) = (Vec::new(), Vec::new());
        }
        self.explain(reference, &dependency, &found);
        self.add_tags(&dependency, &found, grant.token);
        self.found.push(found);
        Ok(())
    }

    async fn with_grant(&self, dependency: Dependency) -> Result<(Dependency, Grant), Obstacle> {
        let grant = self.tokens.get(std::slice::from_ref(&dependency)).await.pop().ok_or(Obstacle::Passing)??;
        Ok((dependency, grant))
    }

    fn add_tags(&mut self, dependency: &Dependency, found: &Found<'_>, token: u64) {
        self.held.push(token);
        if dependency.columns.is_empty() {
            return self.tags.push(table_tag(token));
        }
        let mut rows: Rows = vec![Vec::new(); found.combinations().min(1)];
        for (_, values) in &found.known {
            let longer = |row: &Vec<Option<String>>| {
                values.iter().map(|value| [&row[..], &[Some(value.clone())]].concat()).collect::<Rows>()
            };
            rows = rows.iter().flat_map(longer).collect();
        }
        self.room = self.room.saturating_sub(rows.len());
        self.tags.extend(rows.iter().filter_map(|row| tag_of_row(token, &dependency.columns, row)));
    }

    /// `None` if they cannot be known. A lookup also answers the reference's own `probe`.
    async fn values_of<L: Link>(
        &mut self,
        prober: &mut Prober<'_, L>,
        (reference, condition): (&Reference, &Condition),
        probe: &mut Probe,
    ) -> Option<Vec<String>> {
        match &condition.source {
            Source::Given(operands) => {
                let each = operands.iter().map(|operand| operand.texts(condition.column.kind, self.parameters));
                Some(each.collect::<Option<Vec<_>>>()?.concat())
            }
            Source::Join { place, column } => self.joined_values(prober, *place, column).await,
            Source::Lookup { test, parameter, type_id, .. } => {
                let Some(value) = self.parameters.get(*parameter)? else { return Some(Vec::new()) };
                let rows = prober.look_up(reference, &condition.column, test, (*type_id, value)).await?;
                let keys = rows.iter().filter_map(|row| row.first()?.clone()).collect();
                *probe = Probe::Answered(rows);
                Some(keys)
            }
        }
    }

    async fn joined_values<L: Link>(
        &mut self,
        prober: &mut Prober<'_, L>,
        place: usize,
        column: &Column,
    ) -> Option<Vec<String>> {
        let (source, found) =
            (self.references.get(place)?, self.found.get_mut(place).filter(|found| !found.known.is_empty())?);
        if found.combinations() == 0 {
            return Some(Vec::new());
        } else if let Some((_, values)) =
            found.known.iter().find(|(known, _)| known.column == *column && column.is_exact)
        {
            return Some(values.clone());
        }
        if matches!(found.probe, Probe::NotSent) && found.known.iter().any(|(known, _)| known.column.can_lead_probe) {
            found.probe = prober.joined_values(source, &found.known).await.map_or(Probe::Useless, Probe::Answered);
        }
        let Probe::Answered(rows) = &found.probe else { return None };
        let from_end = source.probed.iter().rev().position(|probed| probed == column)?;
        Some(rows.iter().filter_map(|row| row.iter().nth_back(from_end)?.clone()).collect())
    }

    fn explain(&self, reference: &Reference, dependency: &Dependency, found: &Found<'_>) {
        let operand = |operand: &Operand| match operand {
            Operand::Constant(_) => "a constant".to_owned(),
            Operand::Parameter(place) | Operand::ArrayParameter(place) => format!("${}", place + 1),
        };
        let cause = |(condition, _): &(&Condition, Vec<String>)| {
            let from = match &condition.source {
                Source::Given(operands) => operands.iter().map(operand).collect::<Vec<_>>().join(" or "),
                Source::Join { place, column } => format!("{}.{}", self.references[*place].table.name, column.name),
                Source::Lookup { parameter, .. } => format!("the row that ${} finds", parameter + 1),
            };
            format!("{} from {from}", condition.column.name)
        };
        self.tokens.derivation.explain(|| {
            let causes: Vec<String> = found.known.iter().map(cause).collect();
            let why = match (dependency.columns.is_empty(), causes.is_empty()) {
                (false, _) => {
                    return format!(
                        "    {dependency}: rows, with {} (tags: {})",
                        causes.join(" and "),
                        found.combinations()
                    );
                }
                (true, false) => "no row has the value that is looked up",
                (true, true) if reference.conditions.is_empty() => &reference.why_whole,
                (true, true) => "it has too many rows for the entry's 255 tags, or a probe has failed",
            };
            format!("    {dependency}: the whole table, since {why}")
        });
    }
}
