//! Finding tags by their tokens, for the operator's tool. An entry has the tokens of its own tags, but not their names.

use futures_util::future::try_join_all;

use super::Redis;
use crate::key::{HiddenTag, Key};
use crate::store::types::{Part, StoreResult};

impl Redis {
    /// Zero if the tag does not exist.
    pub async fn token_of(&self, tag: &Key) -> StoreResult<u64> {
        let (hidden, subject) = tag.split_hidden();
        let token = self.read(&subject, Part::of_tag(hidden).0).await?.unwrap_or_default();
        Ok(crate::store::remote::parse_token(&token))
    }

    /// The tags that have one of these tokens now. It scans until it has found all, so to the end if one is gone.
    pub async fn tags_with(&self, tokens: &[u64]) -> StoreResult<Vec<(Key, u64)>> {
        let (start, mut found) = (format!("{}:{{", self.names.prefix), Vec::new());
        let tag_in = |name: &Vec<u8>| match str::from_utf8(name).ok()?.strip_prefix(&start)?.rsplit_once("}:")? {
            (subject, "tag") => Some(Key::verbatim(subject)),
            (subject, "tenants") => Some(HiddenTag::Tenants.of(&Key::verbatim(subject))),
            _ => None,
        };
        let has_all = |found: &[(Key, u64)]| tokens.iter().all(|wanted| found.iter().any(|(_, token)| token == wanted));
        for node in self.topology.primaries() {
            let mut cursor = Some(0_u64);
            while let Some(at) = cursor.filter(|_| !has_all(&found)) {
                let pattern = self.names.pattern("}:t*");
                let scan = redis::cmd("SCAN").arg(at).arg("MATCH").arg(pattern).arg("COUNT").arg(1000).take();
                let (next, names): (u64, Vec<Vec<u8>>) = node.ask(scan).await?;
                let tags: Vec<Key> = names.iter().filter_map(tag_in).collect();
                let present = try_join_all(tags.iter().map(|tag| self.token_of(tag)).collect::<Vec<_>>()).await?;
                found.extend(tags.into_iter().zip(present).filter(|(_, token)| tokens.contains(token)));
                cursor = (next != 0).then_some(next);
            }
        }
        Ok(found)
    }
}
