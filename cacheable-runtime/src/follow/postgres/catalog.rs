//! What the catalog says of the followed tables. No query takes a lock on a table, so none waits behind a migration.

use foldhash::HashMap;
use tokio_postgres::Row;
use tokio_postgres::types::Type;
use xxhash_rust::xxh3::xxh3_64;

use super::FollowError;
use super::control::Control;
use super::surroundings::{self, Surroundings};
use crate::follow::dependency::{Dependency, TableName};
use crate::key::column::Kind;

/// The tables of one name, with their partitions and children. It has no members if there is none.
///
/// A name without a schema stands for that table in every schema, since the application's search path is not known.
#[derive(Default)]
pub(super) struct Table {
    /// Each table of that name comes just before its own partitions and children.
    pub members: Vec<Member>,
    /// Those of each table of that name.
    columns: Vec<Vec<Column>>,
}

pub(super) struct Member {
    pub oid: u32,
    /// The table of that name which it is, or is under.
    root: u32,
    /// Ready for SQL.
    pub name: String,
    kind: String,
    is_logged: bool,
    /// By Citus, whose other nodes have its rows.
    is_distributed: bool,
    pub is_published: bool,
    /// By a row filter or a column list.
    pub is_partly_published: bool,
    pub has_full_identity: bool,
    /// The user has chosen an index as its identity.
    pub has_index_identity: bool,
    pub identity: Vec<String>,
    pub generated: Vec<String>,
    pub has_virtual_column: bool,
    /// In any publication.
    pub has_column_list: bool,
    pub has_row_security: bool,
    /// It changes with any write to its entries in the catalog.
    stamp: String,
    /// Describes its unique indexes, in a way that `REINDEX` leaves alone.
    unique: String,
    surroundings: Option<Surroundings>,
    versions: Versions,
}

/// What tells maintenance from other changes. Each is a hash.
struct Versions {
    /// Of all that can change an answer.
    meaning: i64,
    file: u32,
    own_entry: Entries,
    column_entries: Entries,
}

#[derive(Clone, Copy)]
struct Entries {
    last_writes: i64,
    /// What maintenance changes in them.
    settings: i64,
}

#[derive(Clone)]
struct Column {
    name: String,
    type_name: String,
    /// `None` if it cannot be compared safely.
    kind: Option<Kind>,
    ignores_case: bool,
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
        -- From 19 on, a publication of all tables lists those that it leaves out.
        CASE WHEN p.puballtables THEN listed.stamp IS NULL ELSE listed.stamp IS NOT NULL OR schemas.stamp IS NOT NULL END,
        coalesce(listed.is_partial, false), c.relreplident = 'f',
        ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid
            AND attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])),
        coalesce(columns.generated, '{}'),
        EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = ANY (line.oids) AND prattrs IS NOT NULL),
        concat_ws('/', c.oid, c.relfilenode, c.xmin, i.indexrelid, p.xmin, listed.stamp, schemas.stamp,
            coalesce(columns.writes, '{}'), related.parents, related.policies, '{}'),
        root, c.relreplident = 'i', coalesce(columns.has_virtual, false), c.relrowsecurity,
        -- A table that is listed by itself cannot have been unlogged meanwhile, so a new file has the same rows.
        hashtextextended((c.relname, c.relnamespace, c.relkind, c.relpersistence, c.relrowsecurity, c.relforcerowsecurity,
            c.relowner, c.relacl, c.relreplident, p.xmin, listed.stamp, schemas.stamp, related.parents, related.policies,
            columns.meaning, CASE WHEN listed.stamp IS NULL OR c.relispartition THEN c.relfilenode END)::text, 0),
        c.relfilenode, c.xmin::text::int8,
        hashtextextended((c.reloptions, c.relhastriggers, c.relchecks, c.relfilenode)::text, 0),
        hashtextextended(concat(columns.writes), 0), hashtextextended(concat(columns.settings), 0),
        ARRAY(SELECT DISTINCT concat_ws('/', indkey, indclass, indcollation) FROM pg_index
            WHERE indrelid = c.oid AND indisunique AND indisvalid AND indpred IS NULL ORDER BY 1)::text
    FROM tree JOIN pg_class c USING (oid)
    LEFT JOIN pg_publication p ON p.pubname = $3
    LEFT JOIN pg_index i ON i.indrelid = c.oid AND i.indisvalid AND i.indimmediate
        AND CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident ELSE false END,
    LATERAL (SELECT array_agg(xmin::text) AS writes, bool_or(attgenerated = 'v' AND NOT attisdropped) AS has_virtual,
            array_agg(attname::text) FILTER (WHERE attgenerated <> '' AND NOT attisdropped) AS generated,
            array_agg((attname, atttypid, atttypmod, attcollation, attacl, CASE WHEN attgenerated <> '' THEN xmin END)) AS meaning,
            array_agg((attstattarget, attoptions, attstorage, attcompression, attnotnull, atthasdef)) AS settings
        FROM (SELECT xmin, * FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum) AS a) AS columns,
    LATERAL (SELECT ARRAY(SELECT xmin::text FROM pg_inherits WHERE inhrelid = c.oid ORDER BY inhseqno) AS parents,
        ARRAY(SELECT xmin::text FROM pg_policy WHERE polrelid = c.oid ORDER BY oid) AS policies OFFSET 0) AS related,
    LATERAL (SELECT c.oid || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid)) AS oids OFFSET 0) AS line,
    LATERAL (SELECT string_agg(oid::text, ',' ORDER BY oid) AS stamp,
            bool_or(prqual IS NOT NULL OR prattrs IS NOT NULL) AS is_partial
        FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = ANY (line.oids)) AS listed,
    LATERAL (SELECT string_agg(oid::text, ',' ORDER BY oid) AS stamp FROM pg_publication_namespace
        WHERE pnpubid = p.oid AND pnnspid IN (SELECT relnamespace FROM pg_class WHERE oid = ANY (line.oids))) AS schemas
    ORDER BY place, root, depth, c.oid";

const COLUMNS: &str = "
    WITH RECURSIVE typed AS (
        SELECT attrelid, attnum, atttypid AS oid FROM pg_attribute WHERE attrelid = ANY ($1) AND attnum > 0 AND NOT attisdropped
        UNION ALL SELECT attrelid, attnum, typbasetype FROM typed JOIN pg_type USING (oid) WHERE typtype = 'd'
    )
    SELECT attname::text, format_type(atttypid, atttypmod), t.oid, t.typtype = 'e', coalesce(collisdeterministic, true),
        attgenerated <> '', t.typname = 'citext', attrelid
    FROM typed JOIN pg_type t ON t.oid = typed.oid AND t.typtype <> 'd' JOIN pg_attribute USING (attrelid, attnum)
    LEFT JOIN pg_collation ON pg_collation.oid = attcollation";

/// One for each name.
pub(super) async fn tables(
    control: &Control,
    publication: &str,
    names: &[&TableName],
) -> Result<Vec<Table>, FollowError> {
    let (schemas, plain): (Vec<_>, Vec<_>) =
        names.iter().map(|name| (name.schema.as_deref(), name.name.as_str())).unzip();
    let rows = control
        .rows(MEMBERS, &[(&schemas, Type::TEXT_ARRAY), (&plain, Type::TEXT_ARRAY), (&publication, Type::TEXT)])
        .await?;
    let column = |place: usize| rows.iter().map(|row| row.try_get(place)).collect::<Result<Vec<u32>, _>>();
    let (oids, mut roots) = (column(1)?, column(12)?);
    roots.dedup();
    let (around, columns, distributed) =
        tokio::try_join!(surroundings::of(control, &oids), columns(control, &roots), distributed(control))?;
    let mut tables: Vec<Table> = names.iter().map(|_| Table::default()).collect();
    for row in &rows {
        let place = usize::try_from(row.try_get::<_, i64>(0)? - 1).ok();
        let Some(table) = place.and_then(|place| tables.get_mut(place)) else { continue };
        let mut member = Member::of(row)?;
        member.is_distributed = distributed.contains(&member.oid);
        member.surroundings = around.get(&member.oid).cloned();
        if member.oid == member.root {
            table.columns.push(columns.get(&member.oid).cloned().unwrap_or_default());
        }
        table.members.push(member);
    }
    Ok(tables)
}

async fn columns(control: &Control, tables: &[u32]) -> Result<HashMap<u32, Vec<Column>>, FollowError> {
    let mut all: HashMap<u32, Vec<Column>> = HashMap::default();
    for row in control.rows(COLUMNS, &[(&tables, Type::OID_ARRAY)]).await? {
        all.entry(row.try_get(7)?).or_default().push(Column::of(&row)?);
    }
    Ok(all)
}

async fn distributed(control: &Control) -> Result<Vec<u32>, FollowError> {
    if !control.row("SELECT to_regclass('pg_catalog.pg_dist_partition') IS NOT NULL", &[]).await?.try_get(0)? {
        return Ok(Vec::new());
    }
    let rows = control.rows("SELECT logicalrelid::oid FROM pg_catalog.pg_dist_partition", &[]).await?;
    rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
}

impl Member {
    fn of(row: &Row) -> Result<Self, FollowError> {
        Ok(Self {
            oid: row.try_get(1)?,
            name: row.try_get(2)?,
            kind: row.try_get(3)?,
            is_logged: row.try_get(4)?,
            is_distributed: false,
            is_published: row.try_get(5)?,
            is_partly_published: row.try_get(6)?,
            has_full_identity: row.try_get(7)?,
            identity: row.try_get(8)?,
            generated: row.try_get(9)?,
            has_column_list: row.try_get(10)?,
            stamp: row.try_get(11)?,
            root: row.try_get(12)?,
            has_index_identity: row.try_get(13)?,
            has_virtual_column: row.try_get(14)?,
            has_row_security: row.try_get(15)?,
            unique: row.try_get(22)?,
            surroundings: None,
            versions: Versions {
                meaning: row.try_get(16)?,
                file: row.try_get(17)?,
                own_entry: Entries { last_writes: row.try_get(18)?, settings: row.try_get(19)? },
                column_entries: Entries { last_writes: row.try_get(20)?, settings: row.try_get(21)? },
            },
        })
    }

    /// Whether nothing but maintenance has come between the two. An entry that was written, and shows no new setting, may
    /// have had a change that was undone again.
    fn is_maintained(&self, earlier: &Self) -> bool {
        let (now, then) = (&self.versions, &earlier.versions);
        let is_explained =
            |now: Entries, then: Entries| now.last_writes == then.last_writes || now.settings != then.settings;
        // `ALTER COLUMN … TYPE … USING` can write new values under the old type.
        let has_new_values = now.file != then.file && now.column_entries.last_writes != then.column_entries.last_writes;
        (self.oid, now.meaning, self.is_distributed) == (earlier.oid, then.meaning, earlier.is_distributed)
            && (&self.name, &self.identity, &self.surroundings)
                == (&earlier.name, &earlier.identity, &earlier.surroundings)
            && is_explained(now.own_entry, then.own_entry)
            && is_explained(now.column_entries, then.column_entries)
            && !has_new_values
    }

    pub fn is_partitioned(&self) -> bool {
        self.kind == "p"
    }

    /// Whether an update or a delete says what these columns were before.
    pub fn sends_old(&self, columns: impl IntoIterator<Item = impl AsRef<str>>) -> bool {
        self.has_full_identity || columns.into_iter().all(|name| self.identity.iter().any(|own| own == name.as_ref()))
    }
}

/// `None` if equal values of the type can have different text.
pub(crate) fn kind_of(builtin: &Type) -> Option<Kind> {
    match *builtin {
        Type::INT2 | Type::INT4 | Type::INT8 => Some(Kind::Integer),
        Type::TEXT | Type::VARCHAR | Type::BPCHAR => Some(Kind::Text),
        Type::BOOL => Some(Kind::Boolean),
        Type::UUID => Some(Kind::Uuid),
        Type::DATE => Some(Kind::Date),
        _ => None,
    }
}

impl Column {
    fn of(row: &Row) -> Result<Self, FollowError> {
        let (is_enum, is_deterministic): (bool, bool) = (row.try_get(3)?, row.try_get(4)?);
        let ignores_case: bool = row.try_get(6)?;
        let kind = match Type::from_oid(row.try_get(2)?) {
            _ if !is_deterministic => None,
            Some(builtin) => kind_of(&builtin),
            None => (is_enum || ignores_case).then_some(Kind::Text),
        };
        let collation = if is_deterministic { "" } else { " with a collation that is not deterministic" };
        Ok(Self {
            name: row.try_get(0)?,
            type_name: format!("{}{collation}", row.try_get::<_, &str>(1)?),
            kind,
            ignores_case,
            is_generated: row.try_get(5)?,
        })
    }
}

impl Table {
    /// It changes with any DDL that could change a query's answer, or what the stream says of it.
    pub fn fingerprint(&self) -> u64 {
        // Two schemas can swap their names.
        let is_ambiguous = self.columns.len() > 1;
        let stamps = self.members.iter().flat_map(|member| {
            let around = member.surroundings.as_ref().map(|around| around.stamp.as_str());
            [
                Some(member.stamp.as_str()),
                around,
                member.is_distributed.then_some("distributed"),
                is_ambiguous.then_some(&*member.name),
            ]
        });
        xxh3_64(stamps.flatten().collect::<Vec<_>>().join(" ").as_bytes())
    }

    /// What is derived from a statement can rest on a unique index.
    pub fn unique_stamp(&self) -> u64 {
        xxh3_64(self.members.iter().map(|member| member.unique.as_str()).collect::<String>().as_bytes())
    }

    /// Whether only maintenance, which changes no answer, has come between the two.
    pub fn is_maintained(&self, earlier: &Self) -> bool {
        self.members.len() == earlier.members.len()
            && self.members.iter().zip(&earlier.members).all(|(now, then)| now.is_maintained(then))
    }

    /// Its members, and the views and composite types that its fingerprint covers.
    pub fn relations(&self) -> Vec<u32> {
        let around = self.members.iter().flat_map(|member| &member.surroundings).flat_map(|around| &around.relations);
        let mut all: Vec<u32> = self.members.iter().map(|member| member.oid).chain(around.copied()).collect();
        all.sort_unstable();
        all.dedup();
        all
    }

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
        if let Some(member) = self.members.iter().find(|member| member.is_distributed) {
            return Some(format!("Citus distributes {}, so its changes are not in this server's stream", member.name));
        }
        let unfit = self.leaves().find(|leaf| leaf.kind != "r" || !leaf.is_logged)?;
        Some(format!("{} is a view, or a foreign or unlogged table, so its changes are not streamed", unfit.name))
    }

    /// Why a column cannot be compared with a value of the `given` kind, or with any.
    pub fn why_not_comparable(&self, name: &str, given: Option<Kind>) -> Option<String> {
        self.columns.iter().find_map(|columns| {
            let Some(Column { type_name, kind, is_generated, .. }) = columns.iter().find(|column| column.name == name)
            else {
                return Some(format!("there is no column {name}"));
            };
            match (kind, given) {
                _ if *is_generated => Some(format!("the column {name} is generated, so its values are not streamed")),
                (None, _) => Some(format!(
                    "the column {name} is {type_name}, which cannot be compared safely: list the table with no columns"
                )),
                (Some(kind), Some(given)) if *kind != given => {
                    Some(format!("the column {name} is {type_name}, but the function gives {given:?}"))
                }
                _ => None,
            }
        })
    }

    /// What is wrong with an item of `reads`, whatever is published. A column's kind is `None` if it is not known.
    pub fn mistake<'a>(
        &self,
        selected: impl IntoIterator<Item = &'a str>,
        compared: impl IntoIterator<Item = (&'a str, Option<Kind>)>,
    ) -> Option<String> {
        let is_missing =
            |name: &&str| self.columns.iter().any(|columns| !columns.iter().any(|column| column.name == *name));
        self.misfit()
            .or_else(|| selected.into_iter().find(is_missing).map(|name| format!("there is no column {name}")))
            .or_else(|| compared.into_iter().find_map(|(name, given)| self.why_not_comparable(name, given)))
    }

    /// Why the dependency cannot be followed now.
    pub fn refusal(&self, dependency: &Dependency) -> Option<String> {
        let of_filter = || {
            let (name, _) = dependency.filter.as_ref().and(dependency.columns.first())?;
            let ignores_case = self.columns.iter().flatten().any(|column| column.name == *name && column.ignores_case);
            ignores_case.then(|| format!("the column {name} ignores case, and a filter does not: take the filter away"))
        };
        let of_publication = || {
            let leaf = self.leaves().find(|leaf| !leaf.is_published || leaf.is_partly_published)?;
            let fault = if leaf.is_published {
                "is published with a row filter or a column list"
            } else {
                "is not in the publication"
            };
            Some(format!("{} {fault}: see `cacheable follow sql`", leaf.name))
        };
        let compared = dependency.columns.iter().map(|(name, kind)| (name.as_str(), Some(*kind)));
        let mistake = self.mistake(dependency.selected.iter().map(String::as_str), compared);
        let reason = mistake.or_else(of_filter).or_else(of_publication)?;
        Some([reason].into_iter().chain(self.ambiguity()).collect::<Vec<_>>().join("; "))
    }

    /// Why an update evicts more of the dependency's entries than it must.
    pub fn coarseness(&self, dependency: &Dependency) -> Option<String> {
        let compared = || dependency.columns.iter().map(|(name, _)| name).filter(|_| dependency.filter.is_none());
        let (leaf, effect) = match self.leaves().find(|leaf| !leaf.sends_old(compared())) {
            Some(leaf) => (leaf, "each update or delete evicts all of the dependency's entries"),
            None => {
                (self.leaves().find(|leaf| !leaf.sends_old(&dependency.selected))?, "an update of any column evicts")
            }
        };
        Some(format!("in {}, the replica identity lacks a column, so {effect}: see `cacheable follow sql`", leaf.name))
    }
}
