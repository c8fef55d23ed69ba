//! What the catalog says of the followed tables. The stream is silent about most DDL, so the follower looks here with each
//! heartbeat. No query takes a lock on a table, so none waits behind a migration.

use tokio_postgres::Row;
use tokio_postgres::types::Type;
use xxhash_rust::xxh3::xxh3_64;

use super::control::Control;
use super::{Problem, surroundings};
use crate::dependency::{Dependency, Kind, TableName};

/// The tables of one name, with their partitions and children. It has no members if there is none.
///
/// A name without a schema stands for that table in every schema, since the application's search path is not known.
#[derive(Default)]
pub(super) struct Table {
    /// Each table of that name comes just before its own partitions and children.
    pub members: Vec<Member>,
    /// It changes with any DDL that could change a query's answer, or what the stream says of it.
    pub fingerprint: u64,
}

pub(super) struct Member {
    pub oid: u32,
    /// The table of that name which it is, or is under.
    root: u32,
    /// Ready for SQL.
    pub name: String,
    kind: String,
    is_logged: bool,
    pub is_published: bool,
    /// By a row filter or a column list.
    pub is_partly_published: bool,
    pub has_full_identity: bool,
    pub identity: Vec<String>,
    pub generated: Vec<String>,
    /// In any publication.
    pub has_column_list: bool,
    stamp: String,
}

pub(super) struct Column {
    name: String,
    type_name: String,
    /// `None` if it cannot be compared safely.
    kind: Option<Kind>,
    is_generated: bool,
}

/// Fingerprints are in the stored record, so a change to the stamp's form, even to its last `{}`, evicts all entries.
const MEMBERS: &str = "
    WITH RECURSIVE tree AS (
        SELECT place, c.oid AS root, c.oid, 0 AS depth FROM unnest($1, $2) WITH ORDINALITY AS wanted (schema, relation, place)
        JOIN pg_class c ON relname = relation::name AND relkind IN ('r', 'p', 'v', 'm', 'f')
        JOIN pg_namespace n ON n.oid = relnamespace
            AND coalesce(nspname = schema, nspname !~ '^pg_' AND nspname <> 'information_schema')
        UNION SELECT place, root, inhrelid, 1 FROM tree JOIN pg_inherits ON inhparent = tree.oid
    )
    SELECT place, c.oid, c.oid::regclass::text, c.relkind::text, c.relpersistence = 'p',
        coalesce(p.puballtables, false) OR listed.stamp IS NOT NULL OR schemas.stamp IS NOT NULL,
        coalesce(listed.is_partial, false), c.relreplident = 'f',
        ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid
            AND attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])),
        ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attgenerated <> '' AND NOT attisdropped),
        EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = ANY (line.oids) AND prattrs IS NOT NULL),
        concat_ws('/', c.oid, c.relfilenode, c.xmin, i.indexrelid, p.xmin, listed.stamp, schemas.stamp,
            ARRAY(SELECT xmin::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum),
            ARRAY(SELECT xmin::text FROM pg_inherits WHERE inhrelid = c.oid ORDER BY inhseqno),
            ARRAY(SELECT xmin::text FROM pg_policy WHERE polrelid = c.oid ORDER BY oid), '{}'),
        root
    FROM tree JOIN pg_class c USING (oid)
    LEFT JOIN pg_publication p ON p.pubname = $3
    LEFT JOIN pg_index i ON i.indrelid = c.oid AND i.indisvalid AND i.indimmediate
        AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident ELSE false END,
    LATERAL (SELECT c.oid || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid)) AS oids) AS line,
    LATERAL (SELECT string_agg(oid::text, ',' ORDER BY oid) AS stamp,
            bool_or(prqual IS NOT NULL OR prattrs IS NOT NULL) AS is_partial
        FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = ANY (line.oids)) AS listed,
    LATERAL (SELECT string_agg(oid::text, ',' ORDER BY oid) AS stamp FROM pg_publication_namespace
        WHERE pnpubid = p.oid AND pnnspid IN (SELECT relnamespace FROM pg_class WHERE oid = ANY (line.oids))) AS schemas
    ORDER BY place, root, depth, c.oid";

const COLUMNS: &str = "
    WITH RECURSIVE typed AS (
        SELECT attnum, atttypid AS oid FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
        UNION ALL SELECT attnum, typbasetype FROM typed JOIN pg_type USING (oid) WHERE typtype = 'd'
    )
    SELECT attname::text, format_type(atttypid, atttypmod), t.oid, t.typtype = 'e', coalesce(collisdeterministic, true),
        attgenerated <> ''
    FROM typed JOIN pg_type t ON t.oid = typed.oid AND t.typtype <> 'd'
    JOIN pg_attribute a ON a.attrelid = $1 AND a.attnum = typed.attnum
    LEFT JOIN pg_collation ON pg_collation.oid = attcollation";

/// One for each name.
pub(super) async fn tables(control: &Control, publication: &str, names: &[&TableName]) -> Result<Vec<Table>, Problem> {
    let (schemas, plain): (Vec<_>, Vec<_>) =
        names.iter().map(|name| (name.schema.as_deref(), name.name.as_str())).unzip();
    let mut tables: Vec<Table> = names.iter().map(|_| Table::default()).collect();
    for row in control
        .rows(MEMBERS, &[(&schemas, Type::TEXT_ARRAY), (&plain, Type::TEXT_ARRAY), (&publication, Type::TEXT)])
        .await?
    {
        let place = usize::try_from(row.try_get::<_, i64>(0)? - 1).ok();
        if let Some(table) = place.and_then(|place| tables.get_mut(place)) {
            table.members.push(Member::of(&row)?);
        }
    }
    let oids: Vec<u32> = tables.iter().flat_map(|table| &table.members).map(|member| member.oid).collect();
    let around = surroundings::stamps(control, &oids).await?;
    for table in &mut tables {
        let stamps = table.members.iter().flat_map(|member| [Some(&member.stamp), around.get(&member.oid)]);
        table.fingerprint = xxh3_64(stamps.flatten().map(String::as_str).collect::<Vec<_>>().join(" ").as_bytes());
    }
    Ok(tables)
}

/// Those of each table of that name.
pub(super) async fn columns(control: &Control, table: &Table) -> Result<Vec<Vec<Column>>, Problem> {
    let mut all = Vec::new();
    for root in table.members.iter().filter(|member| member.oid == member.root) {
        let rows = control.rows(COLUMNS, &[(&root.oid, Type::OID)]).await?;
        all.push(rows.iter().map(Column::of).collect::<Result<_, _>>()?);
    }
    Ok(all)
}

/// The transactions that may have written to these tables and have not ended. A prepared one has lost its name.
pub(super) async fn writers(control: &Control, tables: &[u32]) -> Result<Vec<Option<String>>, Problem> {
    const QUERY: &str = "
        SELECT DISTINCT CASE WHEN pid IS NOT NULL THEN virtualtransaction END FROM pg_locks
        WHERE relation = ANY ($1) AND mode IN ('RowExclusiveLock', 'AccessExclusiveLock') AND granted
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    control.rows(QUERY, &[(&tables, Type::OID_ARRAY)]).await?.iter().map(|row| Ok(row.try_get(0)?)).collect()
}

impl Member {
    fn of(row: &Row) -> Result<Self, Problem> {
        Ok(Self {
            oid: row.try_get(1)?,
            name: row.try_get(2)?,
            kind: row.try_get(3)?,
            is_logged: row.try_get(4)?,
            is_published: row.try_get(5)?,
            is_partly_published: row.try_get(6)?,
            has_full_identity: row.try_get(7)?,
            identity: row.try_get(8)?,
            generated: row.try_get(9)?,
            has_column_list: row.try_get(10)?,
            stamp: row.try_get(11)?,
            root: row.try_get(12)?,
        })
    }

    pub fn is_partitioned(&self) -> bool {
        self.kind == "p"
    }

    /// Whether an update or a delete says what these columns were before.
    pub fn sends_old(&self, columns: impl IntoIterator<Item = impl AsRef<str>>) -> bool {
        self.has_full_identity || columns.into_iter().all(|name| self.identity.iter().any(|own| own == name.as_ref()))
    }
}

impl Column {
    fn of(row: &Row) -> Result<Self, Problem> {
        let (is_enum, is_deterministic): (bool, bool) = (row.try_get(3)?, row.try_get(4)?);
        let kind = match Type::from_oid(row.try_get(2)?) {
            Some(Type::INT2 | Type::INT4 | Type::INT8) => Some(Kind::Integer),
            Some(Type::TEXT | Type::VARCHAR | Type::BPCHAR) => is_deterministic.then_some(Kind::Text),
            Some(Type::BOOL) => Some(Kind::Boolean),
            Some(Type::UUID) => Some(Kind::Uuid),
            _ => is_enum.then_some(Kind::Text),
        };
        let collation = if is_deterministic { "" } else { " with a collation that is not deterministic" };
        Ok(Self {
            name: row.try_get(0)?,
            type_name: format!("{}{collation}", row.try_get::<_, &str>(1)?),
            kind,
            is_generated: row.try_get(5)?,
        })
    }
}

impl Table {
    /// Each table of that name, followed by its partitions and children.
    pub fn trees(&self) -> impl Iterator<Item = &[Member]> {
        self.members.chunk_by(|one, next| one.root == next.root)
    }

    /// Advice, if the name stands for more than one table.
    pub fn ambiguity(&self) -> Option<String> {
        let count = self.trees().count();
        (count > 1).then(|| format!("{count} schemas have a table of that name: if only one is read, write its schema"))
    }

    /// The members that have rows of their own. The stream names these.
    pub fn leaves(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| !member.is_partitioned())
    }

    /// Why no migration could make it followed.
    pub fn misfit(&self) -> Option<String> {
        if self.members.is_empty() {
            return Some("there is no such table".to_owned());
        }
        let unfit = self.leaves().find(|leaf| leaf.kind != "r" || !leaf.is_logged)?;
        Some(format!("{} is a view, or a foreign or unlogged table, so its changes are not streamed", unfit.name))
    }

    /// Why the dependency cannot be followed now.
    pub fn refusal(&self, columns: &[Vec<Column>], dependency: &Dependency) -> Option<String> {
        let of_publication = || {
            let leaf = self.leaves().find(|leaf| !leaf.is_published || leaf.is_partly_published)?;
            let fault = if leaf.is_published {
                "is published with a row filter or a column list"
            } else {
                "is not in the publication"
            };
            Some(format!("{} {fault}: see `cacheable follow sql`", leaf.name))
        };
        let of_column = |columns: &[Column], (name, given): &(String, Kind)| {
            let Some(Column { type_name, kind, is_generated, .. }) = columns.iter().find(|column| column.name == *name)
            else {
                return Some(format!("there is no column {name}"));
            };
            match kind {
                _ if *is_generated => Some(format!("the column {name} is generated, so its values are not streamed")),
                None => Some(format!(
                    "the column {name} is {type_name}, which cannot be compared safely: read the bare table"
                )),
                Some(kind) if kind != given => {
                    Some(format!("the column {name} is {type_name}, but the function gives {given:?}"))
                }
                Some(_) => None,
            }
        };
        let of_table = |columns: &Vec<Column>| dependency.columns.iter().find_map(|read| of_column(columns, read));
        let reason = self.misfit().or_else(|| columns.iter().find_map(of_table)).or_else(of_publication)?;
        Some([reason].into_iter().chain(self.ambiguity()).collect::<Vec<_>>().join("; "))
    }

    /// A leaf whose updates and deletes evict all of the dependency's entries.
    pub fn leaf_without_old_values(&self, dependency: &Dependency) -> Option<&Member> {
        self.leaves().find(|leaf| !leaf.sends_old(dependency.columns.iter().map(|(name, _)| name)))
    }
}
