//! One pass over the tree, for its tables, the columns that it reads, and the equalities that restrict a table.

use super::origin::{
    JOIN, Origin, RELATION, Scope, entries_under, entry_of, source_of, source_of_output, target_of, uncast,
};
use super::tree::{Node, Value};

/// As PostgreSQL numbers them.
const INNER_JOIN: i64 = 0;
const LEFT_JOIN: i64 = 1;
const RIGHT_JOIN: i64 = 3;
const ANY_SUBLINK: i64 = 2;
pub(super) const BOUND_PARAMETER: i64 = 0;
const SUBLINK_PARAMETER: i64 = 2;
const IS_NULL: i64 = 0;

#[derive(Default)]
pub(super) struct Findings<'t> {
    /// The range table's entry for each mention of a table.
    pub tables: Vec<&'t Node<'t>>,
    /// The number 0 stands for the whole row.
    pub read: Vec<Origin<'t>>,
    pub equalities: Vec<Equality<'t>>,
}

/// A row of the target's table can change the answer only if it passes this test.
pub(super) struct Equality<'t> {
    pub target: Origin<'t>,
    /// Its operator is yet to be checked.
    pub test: &'t Node<'t>,
    /// The target's side of the test, with its casts.
    pub own: &'t Node<'t>,
    pub other: Other<'t>,
}

pub(super) enum Other<'t> {
    Value(&'t Node<'t>),
    Array(&'t Node<'t>),
    Column(Origin<'t>),
}

struct Walk<'t, 'a> {
    findings: Findings<'t>,
    are_null: &'a [bool],
}

pub(super) fn walk<'t>(root: &'t Node<'t>, are_null: &[bool]) -> Findings<'t> {
    let mut walk = Walk { findings: Findings::default(), are_null };
    walk.visit(root, &[]);
    walk.findings
}

impl<'t> Walk<'t, '_> {
    fn visit(&mut self, node: &'t Node<'t>, scope: &Scope<'t>) {
        let inner_scope;
        let mut scope = scope;
        match node.kind {
            "QUERY" => {
                inner_scope = [scope, &[node]].concat();
                scope = &inner_scope;
            }
            // PostgreSQL 15 keeps an entry for each view that it has expanded.
            "RANGETBLENTRY" if node.number("rtekind") == Some(RELATION) && node.word("relkind") != Some("v") => {
                self.findings.tables.push(node);
            }
            "VAR" => self.note_read(node, scope),
            // As in `$1 IS NULL OR EXISTS (…)`, where a null makes the rest count for nothing.
            "BOOLEXPR" if self.truth_of(node).is_some() => return,
            "FROMEXPR" | "JOINEXPR" => {
                let restricted = match node.number("jointype") {
                    None | Some(INNER_JOIN) => Some(node),
                    Some(LEFT_JOIN) => node.node("rarg"),
                    Some(RIGHT_JOIN) => node.node("larg"),
                    Some(_) => None,
                };
                if let Some((restricted, condition)) = restricted.zip(node.node("quals")) {
                    self.note_conditions(condition, scope, &entries_under(restricted), None);
                }
            }
            _ => {}
        }
        // A join lists all the columns of its sides, read or not.
        for (_, value) in node.fields.iter().filter(|(name, _)| *name != "joinaliasvars") {
            value.each_node(&mut |inner| self.visit(inner, scope));
        }
    }

    fn note_read(&mut self, variable: &'t Node<'t>, scope: &Scope<'t>) {
        let Some(((entry, scope), number)) = entry_of(variable, scope).zip(variable.number("varattno")) else { return };
        match entry.number("rtekind") {
            Some(RELATION) => self.findings.read.push(Origin { entry, number }),
            Some(JOIN) if number == 0 => entry.nodes("joinaliasvars").for_each(|column| self.visit(column, scope)),
            Some(JOIN) => entry.nth("joinaliasvars", number).into_iter().for_each(|column| self.visit(column, scope)),
            _ => {}
        }
    }

    /// `None` unless the parameters that are null decide it.
    fn truth_of(&self, condition: &'t Node<'t>) -> Option<bool> {
        if condition.kind == "NULLTEST" && condition.lacks("argisrow") {
            let is_null = self.are_null.get(parameter_of(condition.node("arg")?)?)?;
            return Some(*is_null == (condition.number("nulltesttype")? == IS_NULL));
        }
        let operator = condition.word("boolop")?;
        let parts: Vec<Option<bool>> = condition.nodes("args").map(|part| self.truth_of(part)).collect();
        let deciding = match operator {
            "and" => false,
            "or" => true,
            _ => return parts.first()?.map(|truth| !truth),
        };
        parts.contains(&Some(deciding)).then_some(deciding)
    }

    /// `subquery` is the one of `… IN (SELECT …)`, whose outputs the condition has as parameters.
    fn note_conditions(
        &mut self,
        condition: &'t Node<'t>,
        scope: &Scope<'t>,
        in_reach: &[i64],
        subquery: Option<&'t Node<'t>>,
    ) {
        let Some(&query) = scope.last() else { return };
        let mut add = |own: &'t Node<'t>, other: Option<Other<'t>>| {
            let equality = target_of(own, query, in_reach).zip(other);
            self.findings.equalities.extend(equality.map(|(target, other)| Equality {
                target,
                test: condition,
                own,
                other,
            }));
        };
        let other_side = |other: &'t Node<'t>| match (uncast(other), subquery) {
            (output, Some(subquery)) if output.number("paramkind") == Some(SUBLINK_PARAMETER) => {
                source_of_output(subquery, output.number("paramid")?, scope).map(Other::Column)
            }
            _ => Some(source_of(other, scope).map_or(Other::Value(other), Other::Column)),
        };
        match (condition.kind, condition.word("boolop"), condition.list("args")) {
            ("OPEXPR", _, [Value::Node(left), Value::Node(right)]) => {
                add(left, other_side(right));
                add(right, other_side(left));
            }
            ("SCALARARRAYOPEXPR", _, [Value::Node(left), Value::Node(right)])
                if condition.word("useOr") == Some("true") =>
            {
                add(left, Some(Other::Array(right)));
            }
            ("SUBLINK", ..) if condition.number("subLinkType") == Some(ANY_SUBLINK) => {
                let test = condition.node("testexpr");
                test.into_iter()
                    .for_each(|test| self.note_conditions(test, scope, in_reach, condition.node("subselect")));
            }
            ("BOOLEXPR", Some("and"), _) => {
                condition.nodes("args").for_each(|part| self.note_conditions(part, scope, in_reach, subquery));
            }
            ("BOOLEXPR", Some("or"), _) => {
                let possible: Vec<_> =
                    condition.nodes("args").filter(|part| self.truth_of(part) != Some(false)).collect();
                if let [only] = possible[..] {
                    self.note_conditions(only, scope, in_reach, subquery);
                }
            }
            _ => {}
        }
    }
}

/// Its place among the statement's parameters, from 0.
pub(super) fn parameter_of<'t>(expression: &'t Node<'t>) -> Option<usize> {
    let parameter = Some(uncast(expression)).filter(|inner| inner.number("paramkind") == Some(BOUND_PARAMETER))?;
    usize::try_from(parameter.number("paramid")?).ok()?.checked_sub(1)
}
