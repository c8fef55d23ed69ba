//! Reading answers as their bytes come. It reads the common kinds itself, and leaves the others to the `redis` crate.

use std::io;

use bytes::{Buf, BytesMut};
use redis::Value;

/// Far more than any answer to the cache has.
const MAX_DEPTH: usize = 16;
const MAX_LINE: usize = 1 << 20;
/// A length that a server states gets no more room than this in advance.
const MAX_RESERVED_ITEMS: usize = 4096;

#[derive(Default)]
pub(super) struct Parser {
    /// The lists that have begun, outermost first, each with its full length.
    lists: Vec<(Vec<Value>, usize)>,
}

impl Parser {
    /// Takes what it can from the front of `bytes`. `None` until an answer is whole.
    pub fn next(&mut self, bytes: &mut BytesMut) -> io::Result<Option<Value>> {
        'items: loop {
            let Some(line_end) = bytes.iter().position(|&byte| byte == b'\n') else {
                return if bytes.len() < MAX_LINE { Ok(None) } else { Err(malformed()) };
            };
            let mut end = line_end + 1;
            let mut value = match bytes[..line_end].strip_suffix(b"\r").ok_or_else(malformed)? {
                b"$-1" | b"*-1" => Value::Nil,
                b"+OK" => Value::Okay,
                b"*0" => Value::Array(Vec::new()),
                [b':', digits @ ..] => Value::Int(number(digits)?),
                [b'$', digits @ ..] => {
                    let start = end;
                    end = start.saturating_add(length(digits)?).saturating_add(2);
                    let Some(text) = bytes.get(start..end) else { return Ok(None) };
                    Value::BulkString(text.strip_suffix(b"\r\n").ok_or_else(malformed)?.to_vec())
                }
                [b'*', digits @ ..] if self.lists.len() < MAX_DEPTH => {
                    let length = length(digits)?;
                    self.lists.push((Vec::with_capacity(length.min(MAX_RESERVED_ITEMS)), length));
                    bytes.advance(end);
                    continue;
                }
                [b'+' | b'-', ..] => redis::parse_redis_value(&bytes[..end]).map_err(|_| malformed())?,
                _ => return Err(malformed()),
            };
            bytes.advance(end);
            while let Some((items, length)) = self.lists.last_mut() {
                items.push(value);
                if items.len() < *length {
                    continue 'items;
                }
                value = Value::Array(std::mem::take(items));
                self.lists.pop();
            }
            return Ok(Some(value));
        }
    }
}

fn number(digits: &[u8]) -> io::Result<i64> {
    str::from_utf8(digits).ok().and_then(|text| text.parse().ok()).ok_or_else(malformed)
}

fn length(digits: &[u8]) -> io::Result<usize> {
    number(digits)?.try_into().map_err(|_| malformed())
}

#[cold]
fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the server's answer is not in Redis's protocol")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(random: &mut fastrand::Rng, depth: u8) -> Vec<u8> {
        match random.u8(..if depth < 3 { 8 } else { 6 }) {
            0 => random.choice(["$-1\r\n", "*-1\r\n", "+OK\r\n", "+PONG\r\n"]).unwrap().into(),
            1 => random.choice(["-ERR no\r\n", "-MOVED 1 h:2\r\n", "-NEW\r\n"]).unwrap().into(),
            2 => format!(":{}\r\n", random.i64(..)).into(),
            3..6 => {
                let text: Vec<u8> = (0..random.usize(..40)).map(|_| random.choice(*b"a\r\n$*\xff").unwrap()).collect();
                [format!("${}\r\n", text.len()).as_bytes(), &text, b"\r\n"].concat()
            }
            _ => {
                let items: Vec<_> = (0..random.usize(..4)).map(|_| answer(random, depth + 1)).collect();
                [format!("*{}\r\n", items.len()).into(), items.concat()].concat()
            }
        }
    }

    fn parse(bytes: &[u8], piece: usize) -> io::Result<Vec<Value>> {
        let (mut parser, mut buffer, mut values) = (Parser::default(), BytesMut::new(), Vec::new());
        for piece in bytes.chunks(piece) {
            buffer.extend_from_slice(piece);
            while let Some(value) = parser.next(&mut buffer)? {
                values.push(value);
            }
        }
        Ok(values)
    }

    #[test]
    fn it_agrees_with_the_redis_crate_however_the_bytes_are_cut_and_no_damage_panics() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let answers = [(); 3].map(|()| answer(&mut random, 0));
            let expected = answers.each_ref().map(|bytes| redis::parse_redis_value(bytes).unwrap());
            let mut bytes = answers.concat();
            assert_eq!(parse(&bytes, random.usize(1..20)).unwrap(), expected);
            let place = random.usize(..bytes.len());
            bytes[place] = random.choice(*b"09-*$\r\n\0").unwrap();
            let _ = parse(&bytes, 7);
        }
    }

    #[test]
    fn a_stated_length_or_depth_costs_no_memory() {
        assert_eq!(parse(b"*9223372036854775807\r\n$9223372036854775807\r\n", 99).unwrap(), []);
        assert!(parse(&b"*1\r\n".repeat(100), 99).is_err());
    }
}
