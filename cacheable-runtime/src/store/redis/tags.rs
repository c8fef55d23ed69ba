//! Reading a tag's token and making it last: with plain commands, and with a script where those are not enough.

use futures_util::TryFutureExt;
use futures_util::future::Either;
use redis::Value;

use super::Redis;
use super::lock::without_hold_mark;
use super::script::script;
use crate::key::Key;
use crate::redis_client::{Commands, Dialect};
use crate::store::remote::parse_token;
use crate::store::token::Token;
use crate::store::types::{Part, Reply, TagReading};

const TOKEN_BYTES: usize = 16;

impl Redis {
    /// Its answer is `None` if the key holds no token, or its slot is moving.
    pub(super) fn plain_tag(
        &self,
        tag: &Key,
        ttl: u64,
        offered: Option<Token>,
    ) -> Option<impl Reply<Option<TagReading>> + use<>> {
        let (hidden, subject) = &tag.split_hidden();
        let (part, hold) = Part::of_tag(*hidden);
        if ttl == 0 || self.dialect(subject) < Dialect::Plain {
            return None;
        }
        let (tag, mut digits) = (self.names.of(subject, part), itoa::Buffer::new());
        let (commands, ttl) = (Commands::with_capacity(3 * tag.len() + 192).reading(0), digits.format(ttl).as_bytes());
        let extend: &[&[u8]] = &[b"PEXPIRE", &tag, ttl, b"GT"];
        let Some(offered) = offered else {
            let answers = self.send(subject, commands.and(extend).and(&[b"GET", &tag]));
            return Some(Either::Left(answers.map_ok(|[_, found]| reading(&found, 0, false))));
        };
        let commands = commands.and(&[b"SET", &tag, offered.name(), b"NX", b"GET", b"PX", ttl]).and(extend);
        let answers = self.send(subject, commands.and(&[b"PTTL", &self.names.of(subject, hold)]));
        Some(Either::Right(answers.map_ok(move |answers| match answers {
            [found, Value::Int(_), Value::Int(hold)] => reading(&found, parse_token(offered.name()), hold > 0),
            _ => None,
        })))
    }

    pub(super) fn tag_by_script(&self, tag: &Key, ttl: u64, offered: Option<Token>) -> impl Reply<TagReading> + use<> {
        let (hidden, subject) = &tag.split_hidden();
        let (part, hold) = Part::of_tag(*hidden);
        let call = script!("group", "tag"; grouped, reading).call(&self.names_of(subject, &[part, hold]));
        let call = call.arg(offered.as_ref().map_or(&[][..], Token::name)).arg(ttl);
        self.call(subject.as_bytes(), call.into()).map_ok(|answer: Option<Vec<u8>>| {
            let (token, is_on_hold) = without_hold_mark(answer.unwrap_or_default());
            TagReading { token: parse_token(&token), is_on_hold }
        })
    }
}

fn reading(found: &Value, if_missing: u64, is_on_hold: bool) -> Option<TagReading> {
    let token = match found {
        Value::Nil => if_missing,
        Value::BulkString(bytes) if bytes.len() == TOKEN_BYTES => {
            Some(parse_token(bytes)).filter(|&token| token != 0)?
        }
        _ => return None,
    };
    Some(TagReading { token, is_on_hold })
}
