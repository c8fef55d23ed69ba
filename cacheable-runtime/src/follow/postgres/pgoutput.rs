//! The messages of PostgreSQL's `pgoutput` plugin, in version 1 of its protocol.

use bytes::Buf;

pub(super) enum Message<'a> {
    Begin {
        transaction: u32,
    },
    Commit {
        end: u64,
    },
    Relation {
        table: u32,
        columns: Vec<Column>,
    },
    Row {
        table: u32,
        change: RowChange<'a>,
    },
    Truncate {
        tables: Vec<u32>,
    },
    /// From `pg_logical_emit_message`.
    Emitted {
        prefix: &'a [u8],
        content: &'a [u8],
    },
    Other,
}

pub(super) struct Column {
    pub name: String,
    /// It is part of the replica identity, so its old values are sent.
    pub is_identity: bool,
}

pub(super) enum RowChange<'a> {
    Insert {
        new: Row<'a>,
    },
    /// There is no `old` row if no column of the identity has changed.
    Update {
        old: Option<Row<'a>>,
        new: Row<'a>,
    },
    Delete {
        old: Row<'a>,
    },
}

pub(super) type Row<'a> = Vec<Value<'a>>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Value<'a> {
    Null,
    /// A large value that the update left alone.
    Unchanged,
    Text(&'a [u8]),
}

pub(super) fn decode(bytes: &[u8]) -> Option<Message<'_>> {
    let mut input = Input(bytes);
    Some(match input.byte()? {
        b'B' => Message::Begin { transaction: input.skip(16)?.number()? },
        b'C' => Message::Commit { end: input.skip(9)?.0.try_get_u64().ok()? },
        b'R' => {
            let table = input.number()?;
            let (_schema, _name, _identity) = (input.text()?, input.text()?, input.byte()?);
            Message::Relation { table, columns: (0..input.count()?).map(|_| input.column()).collect::<Option<_>>()? }
        }
        kind @ (b'I' | b'U' | b'D') => {
            let table = input.number()?;
            let change = match (kind, input.byte()?, input.row()?) {
                (b'I', _, new) => RowChange::Insert { new },
                (b'D', _, old) => RowChange::Delete { old },
                (_, b'N', new) => RowChange::Update { old: None, new },
                (_, _, old) => RowChange::Update { old: Some(old), new: input.skip(1)?.row()? },
            };
            Message::Row { table, change }
        }
        b'T' => {
            let (count, _options) = (input.number()?, input.byte()?);
            Message::Truncate { tables: (0..count).map(|_| input.number()).collect::<Option<_>>()? }
        }
        b'M' => Message::Emitted { prefix: input.skip(9)?.text()?, content: input.counted()? },
        _ => Message::Other,
    })
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn skip(&mut self, count: usize) -> Option<&mut Self> {
        self.0 = self.0.get(count..)?;
        Some(self)
    }

    fn byte(&mut self) -> Option<u8> {
        self.0.try_get_u8().ok()
    }

    fn count(&mut self) -> Option<u16> {
        self.0.try_get_u16().ok()
    }

    fn number(&mut self) -> Option<u32> {
        self.0.try_get_u32().ok()
    }

    /// Up to a NUL.
    fn text(&mut self) -> Option<&'a [u8]> {
        let text = self.0.split_off(..self.0.iter().position(|&byte| byte == 0)?);
        self.skip(1).and(text)
    }

    fn counted(&mut self) -> Option<&'a [u8]> {
        let length = self.number()? as usize;
        self.0.split_off(..length)
    }

    fn column(&mut self) -> Option<Column> {
        let is_identity = self.byte()? & 1 == 1;
        let name = String::from_utf8_lossy(self.text()?).into_owned();
        self.skip(8).map(|_| Column { name, is_identity })
    }

    fn row(&mut self) -> Option<Row<'a>> {
        let count = self.count()?;
        let mut value = || match self.byte()? {
            b'n' => Some(Value::Null),
            b'u' => Some(Value::Unchanged),
            b't' => self.counted().map(Value::Text),
            _ => None,
        };
        (0..count).map(|_| value()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_is_read_whole_or_not_at_all() {
        let update = b"U\0\0\0\x07K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x012u";
        let Some(Message::Row { table: 7, change: RowChange::Update { old, new } }) = decode(update) else { panic!() };
        assert!(old == Some(vec![Value::Text(b"1"), Value::Null]) && new == [Value::Text(b"2"), Value::Unchanged]);
        assert!((0..update.len()).all(|cut| decode(&update[..cut]).is_none()));
    }

    #[test]
    fn random_bytes_give_a_message_or_none() {
        let mut random = fastrand::Rng::with_seed(17);
        let mut attempt = |_| {
            let mut bytes: Vec<u8> =
                (0..random.usize(1..40)).map(|_| b"\0\0\0\x01\x02ntN\xff"[random.usize(..9)]).collect();
            bytes[0] = b"BCRIUDTM"[random.usize(..8)];
            decode(&bytes).is_some()
        };
        assert!((1..20_000).contains(&(0..20_000).filter(|&round| attempt(round)).count()));
    }
}
