//! Random queries. Each has one answer for one state of the tables, whatever the plan.

use fastrand::Rng;

use super::world::{COLUMNS, Kind, TABLES, VIEWS};

const BY_ALL: &str = "ORDER BY 1, 2, 3, 4, 5, 6, 7";

/// It gives all its rows as one text.
pub fn random(world: usize, random: &mut Rng) -> String {
    let is_aimed = random.bool();
    let mut maker = Maker { random, world, names: 0, ctes: Vec::new(), tables_left: 5 };
    let query = if is_aimed { maker.edge() } else { maker.query(2, &[]) };
    format!("SELECT coalesce(string_agg(r::text, ' ' ORDER BY r::text), '') FROM ({query}) AS r")
}

/// Sources are named by numbers: `x1`, `x2` and so on.
struct Maker<'a> {
    random: &'a mut Rng,
    world: usize,
    names: u32,
    ctes: Vec<String>,
    /// Joins multiply the rows.
    tables_left: i32,
}

impl Maker<'_> {
    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.random.usize(..items.len())].clone()
    }

    fn one_in(&mut self, count: u8) -> bool {
        self.random.u8(..count) == 0
    }

    fn name(&mut self) -> u32 {
        self.names += 1;
        self.names
    }

    fn kind(&mut self) -> Kind {
        self.pick(&[Kind::Integer, Kind::Integer, Kind::Integer, Kind::Integer, Kind::Text, Kind::Uuid, Kind::Float])
    }

    fn column(&mut self, kind: Kind, sources: &[u32]) -> String {
        let names: Vec<&str> = COLUMNS.iter().filter(|(_, own)| *own == kind).map(|(name, _)| *name).collect();
        format!("x{}.{}", self.pick(sources), self.pick(&names))
    }

    fn given(&mut self, kind: Kind) -> String {
        if self.one_in(4) { kind.literal(self.random) } else { self.pick(kind.parameters()).to_owned() }
    }

    fn relation(&mut self) -> String {
        self.tables_left -= 1;
        let name =
            if self.one_in(4) { self.pick(&VIEWS) } else { self.pick(&["a", "b", "a", "b", TABLES[2], TABLES[3]]) };
        format!("w{}.{name}", self.world)
    }

    /// A short query in which one rule alone decides whether a table may be restricted.
    fn edge(&mut self) -> String {
        let (one, other, kind) = (self.name(), self.name(), self.kind());
        let (on_one, on_other) = (self.equality(&[one]), self.equality(&[other]));
        let link = format!("{} = {}", self.column(kind, &[one]), self.column(kind, &[other]));
        let (first, second) = (self.relation(), self.relation());
        let (from, sources) = match self.random.u8(..6) {
            0 | 1 => {
                let inner = self.name();
                let shaped = self.shaped(&[inner], &format!("FROM {first} AS x{inner}"), 0, &[]);
                (format!("({shaped}) AS x{one} WHERE {on_one}"), vec![one])
            }
            2 => {
                let join = self.pick(&["LEFT", "RIGHT", "FULL"]);
                (format!("{first} AS x{one} {join} JOIN {second} AS x{other} ON {link} AND {on_one}"), vec![one, other])
            }
            3 => {
                let (left, right) =
                    (format!("TABLE {first}"), format!("SELECT * FROM {} AS x{one} WHERE {on_one}", self.relation()));
                (format!("({right} UNION {left}) AS x{one} JOIN {second} AS x{other} ON {link}"), vec![other])
            }
            4 => (
                format!("{first} AS x{one} WHERE NOT EXISTS (SELECT FROM {second} AS x{other} WHERE {on_one})"),
                vec![one],
            ),
            _ => (format!("{first} AS x{other} JOIN {second} AS x{one} ON {link} WHERE {on_other}"), vec![one]),
        };
        format!("SELECT {} FROM {from}", self.outputs(&sources, 0, &[]).join(", "))
    }

    fn query(&mut self, depth: u8, outer: &[u32]) -> String {
        let (known_ctes, mut with) = (self.ctes.len(), String::new());
        if depth > 0 && self.one_in(8) {
            let (name, inner) = (format!("cte{}", self.name()), self.query(depth - 1, outer));
            with = format!("WITH {name} AS ({inner}) ");
            self.ctes.push(name);
        }
        let (from, own) = self.from(depth, outer);
        let conditions: Vec<String> =
            (0..self.pick(&[0, 1, 1, 1, 2])).map(|_| self.condition(depth, &own, outer)).collect();
        let tail =
            format!("FROM {from}{}{}", if conditions.is_empty() { "" } else { " WHERE " }, conditions.join(" AND "));
        let query = match self.one_in(3) {
            true => self.shaped(&own, &tail, depth, outer),
            false => format!("SELECT {} {tail}", self.outputs(&own, depth, outer).join(", ")),
        };
        self.ctes.truncate(known_ctes);
        with + &query
    }

    /// A query in which rows have a say in what becomes of other rows.
    fn shaped(&mut self, own: &[u32], tail: &str, depth: u8, outer: &[u32]) -> String {
        let mut outputs = self.outputs(own, depth, outer);
        let (all, key) = (outputs.join(", "), self.column(Kind::Integer, own));
        match self.random.u8(..8) {
            0 => format!("SELECT {all} {tail} {BY_ALL} LIMIT {}", self.random.u8(1..4)),
            1 => format!("SELECT {all} {tail} {BY_ALL} OFFSET {}", self.random.u8(1..3)),
            2 => format!("SELECT DISTINCT {all} {tail}"),
            3 => format!("SELECT DISTINCT ON ({key}) {all} {tail} ORDER BY {key}, 1, 2, 3, 4, 5, 6, 7"),
            4 => {
                outputs[6] = format!("count(*) OVER (PARTITION BY {key})::float8 AS weight");
                format!("SELECT {} {tail}", outputs.join(", "))
            }
            5 => {
                let (grouping, sum) = (self.pick(&["", "ROLLUP"]), self.column(Kind::Integer, own));
                let rest = "NULL::text AS t, NULL::uuid AS u, NULL::float8 AS code, count(*)::float8 AS weight";
                format!(
                    "SELECT {key} AS id, {key} AS n, sum({sum})::int8 AS m, {rest} {tail} GROUP BY {grouping} ({key})"
                )
            }
            _ => format!(
                "(SELECT {all} {tail}) {} ({})",
                self.pick(&["UNION", "UNION ALL", "EXCEPT", "INTERSECT"]),
                self.query(0, outer)
            ),
        }
    }

    /// Many are null, so that few columns are read.
    fn outputs(&mut self, own: &[u32], depth: u8, outer: &[u32]) -> Vec<String> {
        let mut output = |&(name, kind): &(&str, Kind)| {
            let value = match (self.random.u8(..24), kind) {
                (0, Kind::Integer) => format!("hashtext(x{}::text) % 4", self.pick(own)),
                (1, Kind::Integer) if depth > 0 && self.tables_left > 0 => {
                    let (inner, name) = (self.query(depth - 1, &[own, outer].concat()), self.name());
                    format!("(SELECT max({}) FROM ({inner}) AS x{name})", self.column(kind, &[name]))
                }
                (2, _) if !outer.is_empty() => self.column(kind, outer),
                (..=7, _) => self.column(kind, own),
                (..=14, _) => format!("x{}.{name}", self.pick(own)),
                _ => format!("NULL::{}", kind.sql()),
            };
            format!("{value} AS {name}")
        };
        COLUMNS.iter().map(&mut output).collect()
    }

    /// Also gives the names of its sources.
    fn from(&mut self, depth: u8, outer: &[u32]) -> (String, Vec<u32>) {
        let name = self.name();
        let (mut from, mut own) = (format!("{} AS x{name}", self.source(depth, outer)), vec![name]);
        while self.tables_left > 0 && own.len() < 3 && self.one_in(2) {
            let (name, join) = (self.name(), self.pick(&["", "", "LEFT", "LEFT", "RIGHT", "FULL"]));
            let source = match depth > 0 && ["", "LEFT"].contains(&join) && self.one_in(5) {
                true => format!("LATERAL ({})", self.query(depth - 1, &[&own, outer].concat())),
                false => self.source(depth, outer),
            };
            let kind = self.kind();
            let mut on = format!("{} = {}", self.column(kind, &own), self.column(kind, &[name]));
            own.push(name);
            if self.one_in(3) {
                on += &format!(" AND {}", self.condition(0, &own, outer));
            }
            from += &format!(" {join} JOIN {source} AS x{name} ON {on}");
        }
        (from, own)
    }

    fn source(&mut self, depth: u8, outer: &[u32]) -> String {
        match self.ctes.last().cloned() {
            Some(cte) if self.one_in(2) => cte,
            _ if depth > 0 && self.one_in(3) => format!("({})", self.query(depth - 1, outer)),
            _ => self.relation(),
        }
    }

    fn equality(&mut self, sources: &[u32]) -> String {
        let kind = self.kind();
        let collation = if kind == Kind::Text && self.one_in(3) { " COLLATE public.loose" } else { "" };
        let (column, value) = (self.column(kind, sources), self.given(kind));
        if self.one_in(4) { format!("{value} = {column}{collation}") } else { format!("{column} = {value}{collation}") }
    }

    fn condition(&mut self, depth: u8, own: &[u32], outer: &[u32]) -> String {
        let (all, kind) = ([own, outer].concat(), self.kind());
        let (column, number) = (self.column(kind, own), self.column(Kind::Integer, own));
        match self.random.u8(..20) {
            0 => format!("{number} {} ($7)", self.pick(&["= ANY", "= ANY", "= ALL", "<> ANY"])),
            1 => format!("{column} IN ({}, {})", self.given(kind), self.given(kind)),
            2 => format!("{column} {} {}", self.pick(&["<>", ">", "IS NOT DISTINCT FROM"]), self.given(kind)),
            3 => format!("({} OR {})", self.equality(own), self.condition(depth, own, outer)),
            4 => format!("($3 IS {} OR {})", self.pick(&["NULL", "NOT NULL"]), self.condition(depth, own, outer)),
            5 => format!("NOT ({})", self.condition(depth, own, outer)),
            6..=10 if depth > 0 && self.tables_left > 0 => {
                let (inner, name) = (self.query(depth - 1, &all), self.name());
                let (not, output) = (self.pick(&["", "", "NOT"]), self.column(kind, &[name]));
                match self.one_in(2) {
                    true => format!("{column} {not} IN (SELECT {output} FROM ({inner}) AS x{name})"),
                    false => format!("{not} EXISTS (SELECT FROM ({inner}) AS x{name} WHERE {output} = {column})"),
                }
            }
            11..=13 if !outer.is_empty() => format!("{column} = {}", self.column(kind, outer)),
            14 => self.equality(&all),
            _ => self.equality(own),
        }
    }
}
