//! Following an expression through casts, joins and subqueries to the column of a table.

use super::tree::Node;

/// The kinds of entry in a query's range table.
pub(super) const RELATION: i64 = 0;
const SUBQUERY: i64 = 1;
pub(super) const JOIN: i64 = 2;
const CTE: i64 = 6;
/// From PostgreSQL 18 on, what is grouped by.
const GROUP: i64 = 9;

/// The casts between `smallint`, `integer` and `bigint`. Each keeps the value, or fails.
const INTEGER_CASTS: [i64; 6] = [313, 314, 480, 481, 714, 754];
/// From `char(n)` to `text`. It drops the spaces at the end, and so does a tag.
const UNPAD: i64 = 401;

/// The query that an expression stands in, after all the queries around it.
pub(super) type Scope<'t> = [&'t Node<'t>];

/// A column of one mention of a table.
#[derive(Clone, Copy)]
pub(super) struct Origin<'t> {
    pub entry: &'t Node<'t>,
    pub number: i64,
}

/// Takes away the casts that keep a value as it is.
pub(super) fn uncast<'t>(expression: &'t Node<'t>) -> &'t Node<'t> {
    let inner = match expression.kind {
        "RELABELTYPE" | "COERCETODOMAIN" | "COLLATEEXPR" => expression.node("arg"),
        "FUNCEXPR" if expression.number("funcid").is_some_and(|id| INTEGER_CASTS.contains(&id)) => {
            expression.nth("args", 1)
        }
        _ => None,
    };
    inner.map_or(expression, uncast)
}

fn variable<'t>(expression: &'t Node<'t>) -> Option<&'t Node<'t>> {
    let inner = uncast(expression);
    let inner = if inner.number("funcid") == Some(UNPAD) { uncast(inner.nth("args", 1)?) } else { inner };
    (inner.kind == "VAR").then_some(inner)
}

/// The entry that a variable names, and the scope of the query which has that entry.
pub(super) fn entry_of<'s, 't>(variable: &Node<'t>, scope: &'s Scope<'t>) -> Option<(&'t Node<'t>, &'s Scope<'t>)> {
    let scope = levels_up(scope, variable.number("varlevelsup")?)?;
    Some((scope.last()?.nth("rtable", variable.number("varno")?)?, scope))
}

fn levels_up<'s, 't>(scope: &'s Scope<'t>, levels: i64) -> Option<&'s Scope<'t>> {
    scope.get(..scope.len().checked_sub(levels.try_into().ok()?)?)
}

/// The column whose values are the only ones, beside null, that the expression can have.
pub(super) fn source_of<'t>(expression: &'t Node<'t>, scope: &Scope<'t>) -> Option<Origin<'t>> {
    let variable = variable(expression)?;
    let ((entry, scope), number) = (entry_of(variable, scope)?, variable.number("varattno")?);
    match entry.number("rtekind")? {
        RELATION => Some(Origin { entry, number }),
        JOIN => source_of(entry.nth("joinaliasvars", number)?, scope),
        GROUP => source_of(entry.nth("groupexprs", number)?, scope),
        SUBQUERY => source_of_output(entry.node("subquery")?, number, scope),
        CTE => {
            let scope = levels_up(scope, entry.number("ctelevelsup")?)?;
            let mut named = scope.last()?.nodes("cteList").filter(|cte| cte.word("ctename") == entry.word("ctename"));
            source_of_output(named.next()?.node("ctequery")?, number, scope)
        }
        _ => None,
    }
}

/// `scope` is the one around the query.
pub(super) fn source_of_output<'t>(query: &'t Node<'t>, number: i64, scope: &Scope<'t>) -> Option<Origin<'t>> {
    // The output of a set operation names only its first branch.
    if !query.lacks("setOperations") {
        return None;
    }
    source_of(output(query, number)?, &[scope, &[query]].concat())
}

fn output<'t>(query: &'t Node<'t>, number: i64) -> Option<&'t Node<'t>> {
    query.nodes("targetList").find(|target| target.number("resno") == Some(number))?.node("expr")
}

/// The column that a condition on the expression restricts. The condition holds for the query's entries that are `in_reach`.
pub(super) fn target_of<'t>(expression: &'t Node<'t>, query: &'t Node<'t>, in_reach: &[i64]) -> Option<Origin<'t>> {
    let variable = variable(expression)?;
    // A subquery's condition says nothing of the outer rows for which it is false.
    if variable.number("varlevelsup")? != 0 {
        return None;
    }
    let (place, number) = (variable.number("varno")?, variable.number("varattno")?);
    let entry = query.nth("rtable", place)?;
    match entry.number("rtekind")? {
        JOIN => target_of(entry.nth("joinaliasvars", number)?, query, in_reach),
        _ if !in_reach.contains(&place) => None,
        RELATION => Some(Origin { entry, number }),
        SUBQUERY => {
            let inner = entry.node("subquery").filter(|inner| treats_rows_apart(inner))?;
            target_of(output(inner, number)?, inner, &entries_under(inner.node("jointree")?))
        }
        _ => None,
    }
}

/// Whether no row of the query's tables has a say in what becomes of another.
fn treats_rows_apart(query: &Node<'_>) -> bool {
    let limits = ["limitCount", "limitOffset"];
    let groups = ["hasAggs", "groupClause", "groupingSets", "havingQual"];
    let others = ["hasWindowFuncs", "hasDistinctOn", "setOperations"];
    limits.iter().chain(&groups).chain(&others).all(|field| query.lacks(field))
}

/// The places in the range table of all that a part of `FROM` joins.
pub(super) fn entries_under(from: &Node<'_>) -> Vec<i64> {
    match from.kind {
        "RANGETBLREF" => from.number("rtindex").into_iter().collect(),
        _ => from.nodes("fromlist").chain(from.node("larg")).chain(from.node("rarg")).flat_map(entries_under).collect(),
    }
}
