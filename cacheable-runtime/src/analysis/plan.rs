//! Choosing, for each mention of a table, the conditions that name its rows.

use std::collections::BTreeSet;

use postgres_protocol::escape::escape_identifier;

use super::Given;
use super::facts::{Attribute, FIRST_USER_OID, Facts, Relation};
use super::origin::Origin;
use super::tree::Node;
use super::values::Operand;
use super::walk::{Equality, Findings, Other, parameter_of};
use crate::follow::dependency::{Dependency, TableName};
use crate::key::column::Kind;

/// The built-in functions under which equal values have the same text in a tag.
const EQUALITIES: &str = "booleq bpchareq date_eq enum_eq int24eq int28eq int2eq int42eq int48eq int4eq int82eq int84eq int8eq texteq uuid_eq";

/// One mention of a table.
pub(crate) struct Reference {
    pub table: TableName,
    /// The columns that are read. Empty for all.
    pub selected: Vec<String>,
    /// All of them hold, each for another column. Without any, it is the whole table.
    pub conditions: Vec<Condition>,
    pub why_whole: String,
    /// The columns whose values later references need.
    pub probed: Vec<Column>,
}

pub(crate) struct Condition {
    pub column: Column,
    pub source: Source,
}

/// One that can be compared safely.
#[derive(Clone, PartialEq)]
pub(crate) struct Column {
    pub name: String,
    pub kind: Kind,
    /// What a probe casts its values to.
    pub type_sql: String,
    /// The operator for that type. An extension's may be outside the search path.
    pub equals: String,
    /// A probe can find the table's rows by it.
    pub can_lead_probe: bool,
    /// A row that equals a value has that very text. That does not hold for `citext` and `char(n)`.
    pub is_exact: bool,
}

pub(crate) enum Source {
    Given(Vec<Operand>),
    /// A column of the reference at that place, which comes earlier.
    Join {
        place: usize,
        column: Column,
    },
    /// The column is the primary key. It is that of the one row which has a parameter's value in a unique column.
    Lookup {
        /// The statement's own test, with the parameter as `$1`.
        test: String,
        parameter: usize,
        type_id: u32,
        /// The columns that could give a row that value. Empty for all.
        deciding: Vec<String>,
    },
}

impl Reference {
    /// With some of its conditions.
    pub fn dependency<'a>(&self, conditions: impl IntoIterator<Item = &'a Condition>) -> Dependency {
        let columns = conditions.into_iter().map(|one| (one.column.name.clone(), one.column.kind)).collect();
        Dependency { table: self.table.clone(), columns, selected: self.selected.clone(), ..Dependency::default() }
    }

    /// For a lookup that finds nothing: any row could get the value.
    pub fn dependency_of_absence(&self) -> Option<Dependency> {
        let [Condition { source: Source::Lookup { deciding, .. }, .. }] = &self.conditions[..] else { return None };
        Some(Dependency { selected: deciding.clone(), ..self.dependency([]) })
    }

    /// Whether the values of this column in its rows can be known.
    fn can_give(&self, column: &Column) -> bool {
        self.conditions.iter().any(|one| one.column.can_lead_probe || (one.column == *column && column.is_exact))
    }
}

/// A condition that could be used. The fields before `condition` rank it: the least is the best.
struct Candidate {
    is_common: bool,
    source_rank: SourceRank,
    sends_old: bool,
    condition: Condition,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SourceRank {
    Parameter,
    Lookup,
    Join,
    Constant,
}

impl Candidate {
    fn rank(&self) -> (bool, SourceRank) {
        (self.is_common, self.source_rank)
    }
}

struct Planner<'a, 't> {
    findings: &'a Findings<'t>,
    facts: &'a Facts,
    given: Given<'a>,
    /// Each with its entry in the tree.
    planned: Vec<(&'t Node<'t>, Reference)>,
}

/// `None` if the facts are incomplete.
pub(super) fn plan(findings: &Findings<'_>, facts: &Facts, given: Given<'_>) -> Option<Vec<Reference>> {
    let mut planner = Planner { findings, facts, given, planned: Vec::new() };
    let mut open = findings.tables.clone();
    // A join can use only a table that is restricted already, so the best goes first.
    while let Some(next) = (0..open.len()).min_by_key(|&place| planner.urgency(open[place])) {
        planner.add(open.remove(next))?;
    }
    Some(planner.planned.into_iter().map(|(_, reference)| reference).collect())
}

impl<'a, 't> Planner<'a, 't> {
    fn equalities_on(&self, entry: &'t Node<'t>) -> impl Iterator<Item = &'a Equality<'t>> + use<'a, 't> {
        self.findings.equalities.iter().filter(move |equality| std::ptr::eq(equality.target.entry, entry))
    }

    fn candidates(&self, entry: &'t Node<'t>) -> Vec<Candidate> {
        let mut all: Vec<Candidate> = self.equalities_on(entry).filter_map(|one| self.candidate(one).ok()).collect();
        all.sort_by_key(Candidate::rank);
        all
    }

    /// The least goes first. One that a later table would narrow further waits for that table.
    fn urgency(&self, entry: &'t Node<'t>) -> (bool, bool, Option<(bool, SourceRank)>) {
        let best = self.candidates(entry).first().map(Candidate::rank);
        let is_joined_to = |one: &'t Node<'t>, other: &'t Node<'t>| {
            self.equalities_on(one)
                .any(|equality| matches!(equality.other, Other::Column(to) if std::ptr::eq(to.entry, other)))
        };
        let mut later = self.findings.tables.iter().filter(|other| self.place_of(other).is_none());
        let waits = best.is_some_and(|(is_common, _)| is_common)
            && later.any(|other| is_joined_to(entry, other) && !is_joined_to(other, entry));
        (best.is_none(), waits, best)
    }

    fn place_of(&self, entry: &Node<'t>) -> Option<usize> {
        self.planned.iter().position(|(planned, _)| std::ptr::eq(*planned, entry))
    }

    fn add(&mut self, entry: &'t Node<'t>) -> Option<()> {
        let relation = self.relation(entry)?;
        let conditions = choose(self.candidates(entry));
        for condition in &conditions {
            if let Source::Join { place, column } = &condition.source
                && let Some((_, source)) =
                    self.planned.get_mut(*place).filter(|(_, source)| !source.probed.contains(column))
            {
                source.probed.push(column.clone());
            }
        }
        let why_whole =
            self.equalities_on(entry).filter_map(|one| self.candidate(one).err()).find(|why| !why.is_empty());
        let why_whole =
            why_whole.unwrap_or_else(|| "no condition of the form `column = value` restricts it".to_owned());
        let selected = self.selected(entry, relation)?;
        self.planned.push((
            entry,
            Reference { table: relation.table_name(), selected, conditions, why_whole, probed: Vec::new() },
        ));
        Some(())
    }

    fn selected(&self, entry: &Node<'t>, relation: &Relation) -> Option<Vec<String>> {
        let read = self.findings.read.iter().filter(|origin| std::ptr::eq(origin.entry, entry));
        let numbers: BTreeSet<i64> = read.map(|origin| origin.number).collect();
        let mut columns: Vec<&Attribute> = numbers
            .iter()
            .filter(|&&number| number != 0)
            .map(|number| relation.columns.get(number))
            .collect::<Option<_>>()?;
        // The tree does not name the inputs of a generated column.
        if numbers.contains(&0) || columns.iter().any(|column| column.is_generated) {
            return Some(Vec::new());
        } else if columns.is_empty() {
            // Only inserts and deletes count, so any column will do.
            columns.extend(
                relation.columns.values().filter(|column| !column.is_generated).min_by_key(|column| !column.is_key),
            );
        }
        Some(columns.iter().map(|column| column.name.clone()).collect::<BTreeSet<_>>().into_iter().collect())
    }

    fn relation(&self, entry: &Node<'_>) -> Option<&'a Relation> {
        self.facts.relations.get(&entry.oid("relid")?)
    }

    fn attribute(&self, origin: Origin<'_>) -> Option<(&'a Relation, &'a Attribute)> {
        let relation = self.relation(origin.entry)?;
        Some((relation, relation.columns.get(&origin.number)?))
    }

    fn column(&self, relation: &Relation, attribute: &Attribute) -> Option<Column> {
        let (kind, (_, base)) = (self.facts.kind_of(attribute.type_id)?, self.facts.base_type(attribute.type_id)?);
        let is_safe = !attribute.is_generated && !self.facts.loose_collations.contains(&attribute.collation);
        is_safe.then(|| Column {
            name: attribute.name.clone(),
            kind,
            type_sql: if kind == Kind::Integer { "int8".to_owned() } else { base.sql.clone() },
            equals: base.sql.strip_suffix(".citext").map_or("=".to_owned(), |schema| format!("OPERATOR({schema}.=)")),
            can_lead_probe: attribute.is_indexed && may_probe(relation),
            is_exact: !["bpchar", "citext"].contains(&&*base.name),
        })
    }

    /// An error says why the equality names no rows, or is empty if it is no equality at all.
    fn candidate(&self, equality: &Equality<'t>) -> Result<Candidate, String> {
        let (relation, attribute) = self.attribute(equality.target).ok_or("")?;
        let name = &attribute.name;
        let Some(column) = self.column(relation, attribute).filter(|_| self.is_safe_equality(equality, attribute))
        else {
            let is_equality = equality
                .test
                .oid("opno")
                .and_then(|id| self.facts.operators.get(&id))
                .is_some_and(|one| one.sql.ends_with(".=)"));
            let why =
                || if is_equality { format!("its column {name} cannot be compared safely") } else { String::new() };
            return self.lookup(equality, relation, attribute).ok_or_else(why);
        };
        let operands = match equality.other {
            Other::Value(value) => Operand::of(value, column.kind, self.facts, self.given).map(|one| vec![one]),
            Other::Array(array) => Operand::of_array(array, column.kind, self.facts, self.given),
            Other::Column(_) => None,
        };
        let (source_rank, source) = match (operands, &equality.other) {
            (Some(all), _) if all.iter().all(|one| matches!(one, Operand::Constant(_))) => {
                (SourceRank::Constant, Source::Given(all))
            }
            (Some(all), _) => (SourceRank::Parameter, Source::Given(all)),
            (None, Other::Column(origin)) => (SourceRank::Join, self.join(*origin, &column)?),
            (None, _) => return Err(format!("its column {name} is compared with an expression")),
        };
        let (is_common, sends_old) = (attribute.unique_under.is_empty(), attribute.sends_old);
        Ok(Candidate { is_common, source_rank, sends_old, condition: Condition { column, source } })
    }

    /// A looser test than the column's own, as with a cast to `citext`, finds rows that a probe would miss.
    fn is_safe_equality(&self, equality: &Equality<'_>, attribute: &Attribute) -> bool {
        let Some((id, function)) = equality.test.oid("opno").and_then(|id| self.facts.function_of(id)) else {
            return false;
        };
        let column_is = |name: &str| self.facts.base_type(attribute.type_id).is_some_and(|(_, base)| base.name == name);
        let is_known = match &*function.name {
            "citext_eq" => function.is_compiled && column_is("citext"),
            "bpchareq" if !column_is("bpchar") => false,
            name => id < FIRST_USER_OID && EQUALITIES.split(' ').any(|known| known == name),
        };
        is_known && equality.test.oid("inputcollid").is_none_or(|id| !self.facts.loose_collations.contains(&id))
    }

    fn join(&self, origin: Origin<'t>, target: &Column) -> Result<Source, String> {
        let (relation, attribute) = self.attribute(origin).ok_or("")?;
        let why = |fault: &str| format!("it is joined to {}.{}, {fault}", relation.name, attribute.name);
        let column = self.column(relation, attribute).filter(|column| column.kind == target.kind);
        let column = column.ok_or_else(|| why("which cannot be compared safely"))?;
        let source = self.place_of(origin.entry).map(|place| (place, &self.planned[place].1));
        match source.filter(|(_, source)| !source.conditions.is_empty()) {
            Some((place, source)) if source.can_give(&column) => Ok(Source::Join { place, column }),
            Some((_, source)) if may_probe(relation) => {
                let names: Vec<&str> = source.conditions.iter().map(|one| &*one.column.name).collect();
                Err(why(&format!("whose rows a probe cannot find without an index on {}", names.join(" or "))))
            }
            Some(_) => Err(why("whose table has row security or is closed to the role, so it is not probed")),
            None => Err(why("whose table is not restricted")),
        }
    }

    fn lookup(&self, equality: &Equality<'t>, relation: &Relation, attribute: &Attribute) -> Option<Candidate> {
        let (Other::Value(value), test) = (&equality.other, equality.test) else { return None };
        let operator = test.oid("opno").filter(|operator| attribute.unique_under.contains(operator))?;
        let key = relation.columns.values().find(|column| column.is_key)?;
        let column = self.column(relation, key).filter(|key| key.can_lead_probe)?;
        if test.oid("inputcollid").unwrap_or(0) != attribute.collation {
            return None;
        }
        // The probe must use the same operator, so each side gets the type that it has in the statement.
        let cast = |side: &Node<'_>| {
            let id =
                ["resulttype", "funcresulttype", "vartype", "paramtype"].iter().find_map(|field| side.oid(field))?;
            self.facts.types.get(&id).filter(|found| found.category != 'P').map(|found| &found.sql)
        };
        let own = format!("{}::{}", escape_identifier(&attribute.name), cast(equality.own)?);
        let (other, operator) = (format!("$1::{}", cast(value)?), &self.facts.operators.get(&operator)?.sql);
        let is_left = std::ptr::eq(test.nth("args", 1)?, equality.own);
        let source = Source::Lookup {
            test: if is_left { format!("{own} {operator} {other}") } else { format!("{other} {operator} {own}") },
            parameter: parameter_of(value)?,
            type_id: super::origin::uncast(value).oid("paramtype")?,
            deciding: if attribute.is_generated { Vec::new() } else { vec![attribute.name.clone()] },
        };
        let condition = Condition { column, source };
        Some(Candidate { is_common: false, source_rank: SourceRank::Lookup, sends_old: key.sends_old, condition })
    }
}

/// A policy can hide from a probe the rows that the statement depended on.
fn may_probe(relation: &Relation) -> bool {
    relation.may_read && !relation.has_row_security
}

/// The candidates come best first. Each further condition makes evictions rarer.
fn choose(mut candidates: Vec<Candidate>) -> Vec<Condition> {
    // Without a column's old value, each update would evict all the entries.
    if candidates.iter().any(|one| one.sends_old) {
        candidates.retain(|one| one.sends_old);
    }
    let mut chosen: Vec<Condition> = Vec::new();
    for Candidate { is_common, source_rank, condition, .. } in candidates {
        let is_new = chosen.iter().all(|known| known.column.name != condition.column.name);
        if is_new && (chosen.is_empty() || source_rank != SourceRank::Constant || condition.column.can_lead_probe) {
            chosen.push(condition);
        }
        if !is_common {
            break;
        }
    }
    chosen.sort_by(|one, other| one.column.name.cmp(&other.column.name));
    chosen
}
