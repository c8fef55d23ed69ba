//! Taking the tokens of tags, and making them last.

use std::pin::Pin;
use std::time::Duration;

use futures_util::FutureExt;

use super::Server;
use crate::function::Policy;
use crate::key::{Key, is_row_tag};
use crate::store::types::{Reply, StoreError, StoreResult, TagReading, TagState};

/// For entries that never expire. Nobody removes a row's tag once the follower has replaced its token.
const LONGEST_ROW_TAG: Duration = Duration::from_secs(7 * 24 * 3600);

/// Gives each tag a token that lasts as long as a load may.
pub(crate) fn take_tokens<'a>(server: &'a impl Server, tags: &'a [Key]) -> impl Reply<TagState> + 'a {
    ask(server, &mut tags.iter(), server.held_locks().longest_life(), true).map(|state| {
        state.and_then(|state| if state.tokens.contains(&0) { Err(StoreError::BadReply) } else { Ok(state) })
    })
}

/// Makes those of the tags that exist last at least `ttl`.
pub(crate) fn extend_tags<'a, S: Server>(
    server: &'a S,
    tags: &mut dyn Iterator<Item = &'a Key>,
    ttl: Duration,
) -> impl Reply<TagState> + use<'a, S> {
    ask(server, tags, ttl, false)
}

fn ask<'a, S: Server>(
    server: &'a S,
    tags: &mut dyn Iterator<Item = &'a Key>,
    ttl: Duration,
    creates: bool,
) -> impl Reply<TagState> + use<'a, S> {
    let answers = tags.map(|tag| {
        let ttl = if ttl >= Policy::NEVER && is_row_tag(&tag.split_hidden().1) { LONGEST_ROW_TAG } else { ttl };
        // Boxed to keep the future of a load without tags small.
        Box::pin(server.tag(tag, ttl, creates))
    });
    state_in(answers.collect())
}

async fn state_in(mut answers: Vec<Pin<Box<impl Reply<TagReading>>>>) -> StoreResult<TagState> {
    let mut state = TagState::default();
    for answer in &mut answers {
        let TagReading { token, is_on_hold } = answer.await?;
        state.is_on_hold |= is_on_hold;
        state.tokens.push(token);
    }
    Ok(state)
}

/// Zero for anything but a token.
pub(crate) fn parse_token(bytes: &[u8]) -> u64 {
    str::from_utf8(bytes).ok().and_then(|text| u64::from_str_radix(text, 16).ok()).unwrap_or(0)
}
