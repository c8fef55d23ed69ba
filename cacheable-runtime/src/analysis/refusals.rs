//! What keeps a statement out of the cache: anything whose answer can change with no row in the stream.

use super::Given;
use super::facts::{FIRST_USER_OID, FUNCTION_FIELDS, Facts, Function, OPERATOR_FIELDS, TYPE_FIELDS, ids_in};
use super::tree::Node;

pub(super) const NO_SELECT: &str = "it runs a statement that is not one `SELECT`";

/// The nodes whose meaning the analysis knows.
const KNOWN_NODES: &str = "AGGREF ALIAS ARRAYCOERCEEXPR ARRAYEXPR BOOLEANTEST BOOLEXPR CASEEXPR CASETESTEXPR CASEWHEN \
    COALESCEEXPR COERCETODOMAIN COERCEVIAIO COLLATEEXPR COMMONTABLEEXPR CONST CONVERTROWTYPEEXPR CTECYCLECLAUSE \
    CTESEARCHCLAUSE DISTINCTEXPR FIELDSELECT FROMEXPR FUNCEXPR GROUPINGFUNC GROUPINGSET JOINEXPR JSONCONSTRUCTOREXPR \
    JSONFORMAT JSONISPREDICATE JSONRETURNING JSONVALUEEXPR MINMAXEXPR NAMEDARGEXPR NULLIFEXPR NULLTEST OPEXPR PARAM QUERY \
    RANGETBLENTRY RANGETBLFUNCTION RANGETBLREF RELABELTYPE ROWCOMPAREEXPR ROWEXPR RTEPERMISSIONINFO SCALARARRAYOPEXPR \
    SETOPERATIONSTMT SORTGROUPCLAUSE SQLVALUEFUNCTION SUBLINK SUBSCRIPTINGREF TARGETENTRY VAR WINDOWCLAUSE WINDOWFUNC";

/// Built-in functions that are not immutable only because they read a setting, such as the time zone.
const SETTINGS_ONLY: &str = "anytextcat array_to_json array_to_string concat concat_ws convert convert_from convert_to date \
    date_add date_part date_subtract date_trunc extract format generate_series in_range interval_pl_timestamptz json_agg \
    json_agg_strict json_build_array json_build_object json_object_agg json_object_agg_strict json_to_tsvector jsonb_agg \
    jsonb_agg_strict jsonb_build_array jsonb_build_object jsonb_object_agg jsonb_object_agg_strict jsonb_to_tsvector length \
    make_timestamptz money numeric overlaps phraseto_tsquery plainto_tsquery quote_literal quote_nullable row_to_json \
    textanycat time timestamp timestamptz timestamptz_mi_interval timestamptz_pl_interval timezone to_char to_date to_json \
    to_jsonb to_number to_timestamp to_tsquery to_tsvector ts_headline ts_match_tq ts_match_tt websearch_to_tsquery";

/// In `SQLValueFunctionOp`, those before this give the time, and the others the role or the schema.
const FIRST_VALUE_OF_SESSION: i64 = 9;

/// Something that can give another answer though no row has changed, unless the user knows better.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Doubt {
    /// As `trusts` names it.
    pub name: String,
    pub what: String,
}

/// All that needs no catalog.
pub(super) fn check_nodes(root: &Node<'_>) -> Result<(), String> {
    for node in root.all() {
        let reason = match node.kind {
            "QUERY" if node.number("commandType") != Some(1) || !node.lacks("utilityStmt") => "it writes",
            "ROWMARKCLAUSE" => "it locks rows",
            "TABLESAMPLECLAUSE" => "it reads a sample of a table",
            "VAR" if node.number("varattno").is_none_or(i64::is_negative) => "it reads a system column",
            "RANGETBLENTRY" if !matches!(node.number("rtekind"), Some(0..=3 | 5 | 6 | 9)) => {
                "it reads a source of rows that the analysis does not know, such as `JSON_TABLE`"
            }
            kind if KNOWN_NODES.split(' ').any(|known| known == kind) => continue,
            kind => return Err(format!("its statement has a part that the analysis does not know: {kind}")),
        };
        return Err(reason.to_owned());
    }
    Ok(())
}

pub(super) fn check_objects(root: &Node<'_>, facts: &Facts) -> Result<(), String> {
    let gone = || "the catalog lacks something that the statement names".to_owned();
    for id in ids_in(root, &["relid"]) {
        let relation = facts.relations.get(&id).ok_or_else(gone)?;
        let what = match (relation.kind, relation.persistence) {
            _ if id < FIRST_USER_OID || relation.schema == "information_schema" => "part of the catalog",
            (_, 't') => "temporary",
            (_, 'u') => "unlogged",
            ('r' | 'p' | 'v', _) => continue,
            ('m', _) => "a materialized view",
            ('f', _) => "a foreign table",
            _ => "no table",
        };
        return Err(format!("it reads {}, which is {what}, so its changes are not streamed", relation.table_name()));
    }
    for id in ids_in(root, TYPE_FIELDS) {
        let (id, base) = facts.base_type(id).ok_or_else(gone)?;
        let name = base.name.trim_start_matches('_');
        if id < FIRST_USER_OID && name.starts_with("reg") && !["regconfig", "regdictionary"].contains(&name) {
            return Err(format!("it uses the type {name}, which reads the catalog"));
        }
    }
    let has_operators = ids_in(root, OPERATOR_FIELDS).iter().all(|&id| facts.function_of(id).is_some());
    let has_functions = ids_in(root, FUNCTION_FIELDS).iter().all(|id| facts.functions.contains_key(id));
    if has_operators && has_functions { Ok(()) } else { Err(gone()) }
}

pub(super) fn doubts(root: &Node<'_>, facts: &Facts, given: Given<'_>) -> Vec<Doubt> {
    let of_operators = ids_in(root, OPERATOR_FIELDS).into_iter().filter_map(|id| facts.function_of(id));
    let called = ids_in(root, FUNCTION_FIELDS).into_iter().filter_map(|id| Some((id, facts.functions.get(&id)?)));
    let mut all: Vec<Doubt> =
        called.chain(of_operators).filter_map(|(id, function)| doubt_of_call(id, function)).collect();
    for node in root.all() {
        let type_in = |field: &str| node.oid(field).unwrap_or_default();
        let (name, what) = match node.kind {
            "SQLVALUEFUNCTION" if node.number("op") < Some(FIRST_VALUE_OF_SESSION) => ("now", "reads the clock"),
            "SQLVALUEFUNCTION" => ("current_user", "reads its role or schema"),
            "COERCEVIAIO" if !has_fixed_input(type_in("resulttype"), facts) => {
                ("now", "casts text to a type that can hold a time, and the text could be 'now'")
            }
            "CONST" if given.has_moving_literal && !has_fixed_input(type_in("consttype"), facts) => {
                ("now", "has a literal such as 'now' or 'today'")
            }
            _ => continue,
        };
        all.push(Doubt { name: name.to_owned(), what: what.to_owned() });
    }
    let builds_json = root.all().iter().any(|node| node.kind == "JSONCONSTRUCTOREXPR")
        || facts.functions.values().any(|function| function.volatility == 's' && function.name.contains("json"));
    for name in facts.json_casts.iter().filter(|_| builds_json) {
        all.push(Doubt { name: name.clone(), what: format!("builds JSON, which can call the cast {name}") });
    }
    all.sort_unstable();
    all.dedup();
    all
}

fn doubt_of_call(id: u32, function: &Function) -> Option<Doubt> {
    let Function { name, volatility, has_zoned_time, is_compiled } = function;
    let fault = match (id < FIRST_USER_OID, volatility) {
        (true, 'i') => return None,
        (true, 's') if !has_zoned_time && reads_only_settings(name) => return None,
        (false, 'i') if *is_compiled => return None,
        // `IMMUTABLE` is only a claim.
        (false, _) if !is_compiled => "can read tables that the analysis cannot see",
        _ => "is not immutable",
    };
    Some(Doubt { name: name.clone(), what: format!("calls {name}, which {fault}") })
}

fn reads_only_settings(function: &str) -> bool {
    // Such as `date_lt_timestamptz`.
    let compares_times = || {
        let parts: Vec<&str> = function.split('_').collect();
        let is_time = |part: &str| ["date", "timestamp", "timestamptz"].contains(&part);
        matches!(parts[..], [left, "eq" | "ne" | "lt" | "le" | "gt" | "ge", right] if is_time(left) && is_time(right))
    };
    SETTINGS_ONLY.split(' ').any(|known| known == function) || compares_times()
}

/// False if the same text can give another value at another time.
fn has_fixed_input(id: u32, facts: &Facts) -> bool {
    facts.base_type(id).is_some_and(|(_, base)| match base.element {
        Some(element) => has_fixed_input(element, facts),
        // Enums, intervals, and numbers such as `money`.
        None => base.has_fixed_input || matches!(base.category, 'E' | 'T' | 'N'),
    })
}
