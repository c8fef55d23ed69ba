//! A connection that has PostgreSQL parse and rewrite a statement, and reads the tree that it prints. Nothing runs.

use postgres_protocol::message::frontend;

use super::address::Address;
use super::login::{Purpose, log_in};
use super::wire::{Wire, malformed};
use super::{FollowError, FollowResult};

pub(crate) struct TreeConnection(Wire);

#[derive(Default)]
struct Reply {
    /// The detail of the last notice that holds one.
    tree: Option<String>,
    /// The first value of the last row.
    value: Option<String>,
}

impl TreeConnection {
    pub async fn open(url: &str) -> FollowResult<Self> {
        let address = Address::parse(url).map_err(FollowError::Refused)?;
        let host = address.hosts.first().ok_or_else(|| FollowError::refused("the URL needs a host"))?;
        Ok(Self(log_in(&address, host, Purpose::Queries).await?.wire))
    }

    /// Runs statements, and gives the first value of the last row.
    pub async fn value(&mut self, statements: &str) -> FollowResult<String> {
        self.0.output.send(|out| frontend::query(statements, out)).await?;
        Ok(self.reply().await?.value.unwrap_or_default())
    }

    /// Call it in a transaction. `None` if the server or a pooler withholds the tree.
    pub async fn tree(&mut self, statement: &str, types: &[u32]) -> FollowResult<Option<String>> {
        self.value("SET LOCAL client_min_messages = log; SET LOCAL debug_pretty_print = off; SET LOCAL debug_print_rewritten = on")
            .await?;
        let parse = |out: &mut bytes::BytesMut| {
            frontend::parse("", statement, types.iter().copied(), out)?;
            frontend::sync(out);
            frontend::query("SET LOCAL debug_print_rewritten = off", out)
        };
        self.0.output.send(parse).await?;
        let (parsed, reset) = (self.reply().await, self.reply().await);
        parsed.and_then(|parsed| reset.map(|_| parsed.tree))
    }

    /// An error of the server leaves the connection ready for a `ROLLBACK`.
    async fn reply(&mut self) -> FollowResult<Reply> {
        let (mut reply, mut problem) = (Reply::default(), None);
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        loop {
            match self.0.input.next().await {
                Ok((b'Z', _)) => return problem.map_or(Ok(reply), Err),
                Ok((b'N', fields)) => {
                    let mut details = fields.split(|&byte| byte == 0).filter_map(|field| field.strip_prefix(b"D"));
                    reply.tree = details.find(|detail| detail.starts_with(b"({QUERY")).map(text).or(reply.tree);
                }
                // A count of values, and the first one's length.
                Ok((b'D', row)) => {
                    let ([_, _, length @ ..], rest) = row.split_first_chunk::<6>().ok_or_else(malformed)?;
                    reply.value = rest.get(..u32::from_be_bytes(*length) as usize).map(text);
                }
                Ok(_) => {}
                Err(next) => match problem {
                    Some(first) => return Err(first),
                    None => problem = Some(next),
                },
            }
        }
    }
}
