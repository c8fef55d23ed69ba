//! The tables of one schema, their values, and the writes to them. Values are few, so that conditions often hold.

use fastrand::Rng;
use sqlx::postgres::PgArguments;
use sqlx::query::QueryScalar;
use sqlx::{AssertSqlSafe, Postgres};

/// `c` has no index but its keys, and no full replica identity. `p` has a policy.
pub const TABLES: [&str; 4] = ["a", "b", "c", "p"];
/// `seen` shows all of `p`, since its owner passes over the policy.
pub const VIEWS: [&str; 4] = ["filtered", "joined", "limited", "seen"];
const ROWS: u8 = 6;

/// Every table, view and subquery has these. `code` is unique, and neither it nor `weight` can be in a tag.
pub const COLUMNS: [(&str, Kind); 7] = [
    ("id", Kind::Integer),
    ("n", Kind::Integer),
    ("m", Kind::Integer),
    ("t", Kind::Text),
    ("u", Kind::Uuid),
    ("code", Kind::Float),
    ("weight", Kind::Float),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Integer,
    Text,
    Uuid,
    Float,
}

impl Kind {
    pub fn sql(self) -> &'static str {
        ["int8", "text", "uuid", "float8"][self as usize]
    }

    fn value(self, random: &mut Rng) -> String {
        match self {
            Self::Integer | Self::Float => random.u8(..4).to_string(),
            Self::Text => ["e", "é", "E", "x:% "][random.usize(..4)].to_owned(),
            Self::Uuid => format!("0000000A-0000-0000-0000-00000000000{}", random.u8(..3)),
        }
    }

    pub fn literal(self, random: &mut Rng) -> String {
        let value = if random.u8(..10) == 0 { "NULL".to_owned() } else { format!("'{}'", self.value(random)) };
        format!("{value}::{}", self.sql())
    }

    /// The parameters that hold one of its values.
    pub fn parameters(self) -> &'static [&'static str] {
        [&["$1", "$1", "$2", "$3"][..], &["$4"], &["$5"], &["$6"]][self as usize]
    }
}

/// From `$1` to `$7`. Only `$3` can be null.
#[derive(Debug)]
pub struct Parameters(i64, i32, Option<i16>, String, sqlx::types::Uuid, f64, Vec<Option<i64>>);

impl Parameters {
    pub fn random(random: &mut Rng) -> Self {
        let list = (0..random.usize(..4)).map(|_| Some(random.i64(0..5)).filter(|&item| item < 4)).collect();
        let (text, uuid) = (Kind::Text.value(random), Kind::Uuid.value(random).parse().unwrap_or_default());
        let optional = Some(random.i16(0..8)).filter(|&number| number < 4);
        Self(random.i64(0..4), random.i32(0..4), optional, text, uuid, random.u8(..4).into(), list)
    }

    pub fn bind<T>(&self, query: &str) -> QueryScalar<'_, Postgres, T, PgArguments>
    where
        (T,): for<'r> sqlx::FromRow<'r, sqlx::postgres::PgRow>,
    {
        let query = sqlx::query_scalar(AssertSqlSafe(query)).bind(self.0).bind(self.1).bind(self.2);
        query.bind(&self.3).bind(self.4).bind(self.5).bind(&self.6)
    }
}

pub fn schema(worlds: usize) -> String {
    let mut sql = "CREATE ROLE app LOGIN; CREATE PUBLICATION cacheable FOR ALL TABLES;
        CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level1', deterministic = false);"
        .to_owned();
    for world in 0..worlds {
        sql += &format!("CREATE SCHEMA w{world}; SET search_path = w{world};");
        for table in TABLES {
            sql += &format!(
                "CREATE TABLE {table} (id int8 PRIMARY KEY, n int4, m int2, t varchar(9), u uuid, code float8 UNIQUE, weight float8);
                 INSERT INTO {table} SELECT i, i % 4, i % 3, 'e', NULL, i, i % 2 FROM generate_series(0, {ROWS} - 1) AS i;"
            );
            if table != "c" {
                sql += &format!("ALTER TABLE {table} REPLICA IDENTITY FULL;");
                sql.extend(["n", "m", "t", "u"].map(|column| format!("CREATE INDEX ON {table} ({column});")));
            }
        }
        sql += &format!(
            "ALTER TABLE p ENABLE ROW LEVEL SECURITY;
             CREATE POLICY some_rows ON p USING (weight > 2 OR EXISTS (SELECT FROM b WHERE b.id = p.id AND b.m = 1));
             CREATE VIEW filtered AS SELECT * FROM a WHERE m <> 1;
             CREATE VIEW joined AS SELECT a.id, b.n, a.m, b.t, a.u, a.code, b.weight FROM a LEFT JOIN b ON b.id = a.n;
             CREATE VIEW limited AS SELECT * FROM b ORDER BY m, id LIMIT 3;
             CREATE VIEW seen AS TABLE p;
             GRANT USAGE ON SCHEMA w{world} TO app; GRANT SELECT ON ALL TABLES IN SCHEMA w{world} TO app;"
        );
    }
    sql
}

/// It never breaks a unique index.
pub fn write(world: usize, random: &mut Rng) -> String {
    let (table, id) =
        (format!("w{world}.{}", ["a", "a", "a", "b", "b", "b", "c", "p"][random.usize(..8)]), random.u8(..ROWS));
    let (column, kind) = COLUMNS[random.usize(..COLUMNS.len())];
    match (random.u8(..10), column) {
        (0, _) => format!("DELETE FROM {table} WHERE id = {id}"),
        (1..=3, _) => {
            let values: Vec<String> = COLUMNS[1..].iter().map(|(_, kind)| kind.literal(random)).collect();
            let (others, weight) = (values[..4].join(", "), &values[5]);
            let free = format!(
                "SELECT min(i) FROM generate_series({id}, {ROWS} - 1) AS i WHERE i NOT IN (SELECT id FROM {table})"
            );
            format!(
                "INSERT INTO {table} VALUES (coalesce(({free}), {id}), {others}, NULL, {weight}) ON CONFLICT (id) DO UPDATE SET n = excluded.n, t = excluded.t"
            )
        }
        (_, "id" | "code") => {
            let new = random.u8(..ROWS);
            format!(
                "UPDATE {table} SET {column} = {new} WHERE id = {id} AND NOT EXISTS (SELECT FROM {table} WHERE {column} = {new})"
            )
        }
        (4, _) => format!("UPDATE {table} SET {column} = {} WHERE n = {}", kind.literal(random), random.u8(..4)),
        _ => format!("UPDATE {table} SET {column} = {} WHERE id = {id}", kind.literal(random)),
    }
}
