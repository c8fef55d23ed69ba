//! What can change a table's answers though the table's own entries in the catalog stay the same: the views over it, the
//! types of its columns, and the functions and roles that its views and policies use.

use foldhash::HashMap;
use tokio_postgres::types::Type;

use super::FollowError;
use super::control::Control;

pub(super) const FUNCTIONS: &str = "(SELECT concat_ws(' ', count(*), sum(p.xmin::text::int8)) FROM pg_proc p
    JOIN pg_namespace n ON n.oid = pronamespace WHERE p.oid >= 16384 AND nspname !~ '^pg_')";
pub(super) const ROLES: &str = "(SELECT concat_ws(' ', count(*), sum(xmin::text::int8),
    ARRAY(SELECT (oid, rolsuper, rolbypassrls, rolinherit)::text FROM pg_roles
        WHERE rolsuper OR rolbypassrls OR NOT rolinherit ORDER BY oid)) FROM pg_auth_members)";

#[derive(Clone, PartialEq)]
pub(super) struct Surroundings {
    /// It changes when one of them does.
    pub stamp: String,
    /// The views and the composite types among them.
    pub relations: Vec<u32>,
}

/// Users' objects have ids from 16384 on. The catalog does not say what a function's body calls, so a view or a policy that
/// uses one function of theirs depends on all of them. The ids 2705 to 2710 are those of `pg_has_role`.
fn query() -> String {
    format!("
    WITH RECURSIVE readers AS (
        SELECT member, member AS oid FROM unnest($1) AS member
        UNION SELECT member, ev_class FROM readers
        JOIN pg_depend ON refclassid = 'pg_class'::regclass AND refobjid = readers.oid AND classid = 'pg_rewrite'::regclass
        JOIN pg_rewrite r ON r.oid = objid
    ), views AS (
        SELECT member, c.oid AS relation, r.oid AS rule, concat_ws(' ', r.oid, r.xmin, c.xmin) AS stamp FROM readers
        JOIN pg_class c ON c.oid = readers.oid AND relkind IN ('v', 'm') AND relpersistence <> 't'
        JOIN pg_rewrite r ON ev_class = c.oid
    ), policies AS (
        SELECT polrelid AS member, oid FROM pg_policy WHERE polrelid = ANY ($1)
    ), callers AS (
        SELECT DISTINCT member FROM (SELECT member, 'pg_rewrite'::regclass, rule FROM views
            UNION ALL SELECT member, 'pg_policy'::regclass, oid FROM policies) AS code (member, class, oid)
        JOIN pg_depend ON classid = class AND objid = code.oid
            AND refclassid IN ('pg_proc'::regclass, 'pg_operator'::regclass)
    ), types AS (
        SELECT attrelid AS member, atttypid AS oid FROM pg_attribute WHERE attrelid = ANY ($1) AND atttypid >= 16384
        UNION SELECT member, part.oid FROM types JOIN pg_type t ON t.oid = types.oid,
        LATERAL (SELECT unnest(ARRAY[typbasetype, typelem])
            UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid
            UNION ALL SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)) AS part (oid)
        WHERE part.oid >= 16384
    ), stamps AS (
        SELECT member, relation, stamp FROM views
        UNION ALL SELECT member, NULL, concat_ws(' ', e.oid, e.xmin) FROM types JOIN pg_enum e ON enumtypid = types.oid
        UNION ALL SELECT member, attrelid, concat_ws(' ', attrelid, attnum, a.xmin) FROM types
            JOIN pg_type t ON t.oid = types.oid JOIN pg_attribute a ON attrelid = typrelid
        UNION ALL SELECT member, NULL, {FUNCTIONS} FROM callers
        UNION ALL SELECT member, NULL, {ROLES} FROM (SELECT member FROM policies UNION TABLE callers
            UNION SELECT oid FROM pg_class WHERE oid = ANY ($1) AND relrowsecurity
            UNION SELECT member FROM views JOIN pg_rewrite r ON r.oid = rule WHERE ev_action::text ~ ':funcid 27(0[5-9]|10) ') AS by_role
    )
    SELECT member, string_agg(stamp, '/' ORDER BY stamp), array_remove(array_agg(DISTINCT relation), NULL)
    FROM stamps GROUP BY member")
}

/// For each of these tables that has any.
pub(super) async fn of(control: &Control, tables: &[u32]) -> Result<HashMap<u32, Surroundings>, FollowError> {
    let rows = control.rows(&query(), &[(&tables, Type::OID_ARRAY)]).await?;
    rows.iter()
        .map(|row| Ok((row.try_get(0)?, Surroundings { stamp: row.try_get(1)?, relations: row.try_get(2)? })))
        .collect()
}
