//! Reading and removing entries and tags.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::try_join_all;
use redis::Value;
use smallvec::SmallVec;

use super::batch::Operation;
use super::failure::{Failure, Outcome};
use super::lock::expiry;
use super::script::script;
use super::subscriber::Event;
use super::{Part, Redis, together, token};
use crate::clock::millis;
use crate::key::Key;

/// The tokens of an entry's tags, sorted.
pub(crate) type TagTokens = SmallVec<[u64; 2]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Removal {
    Evict,
    /// Leaves the backup.
    Expire,
    Tag,
}

impl Removal {
    /// The lock comes first: once it is gone, no earlier load can store.
    fn parts(self) -> &'static [Part] {
        match self {
            Self::Evict => &[Part::Lock, Part::Backup, Part::Primary],
            Self::Expire => &[Part::Lock, Part::Primary],
            Self::Tag => &[Part::Tag],
        }
    }

    fn event(self) -> Event {
        if self == Self::Tag { Event::TagEvicted } else { Event::Evicted }
    }
}

/// One writer's share in the fences of the keys and tags that it removes together.
pub(crate) struct Fence {
    writer: String,
    life: Duration,
}

impl Fence {
    pub fn new(life: Duration) -> Self {
        Self { writer: token(), life }
    }
}

impl Redis {
    /// Joins the next batch of reads. A key of the wrong type reads as missing.
    pub fn get(&self, key: &Key, part: Part) -> impl Future<Output = Outcome<Option<Vec<u8>>>> + use<> {
        self.topology
            .send(self.slot(key), Operation::Get(self.names.of(key, part)))
            .map_ok(|answer| if let Value::BulkString(bytes) = answer { Some(bytes) } else { None })
    }

    /// The primary and its tags, in one round trip.
    pub async fn get_tagged(&self, key: &Key, tags: &[Key]) -> Outcome<(Option<Vec<u8>>, Option<TagTokens>)> {
        together(async { tokio::try_join!(self.get(key, Part::Primary), self.read_tags(tags)) }).await
    }

    /// `None` if any of the tags is gone.
    pub async fn read_tags(&self, tags: &[Key]) -> Outcome<Option<TagTokens>> {
        Ok(tokens(try_join_all(tags.iter().map(|tag| self.get(tag, Part::Tag))).await?))
    }

    /// Makes the tags last at least `life`. Missing ones are created, or else make it `None`.
    pub async fn hold_tags(&self, tags: &[Key], life: Duration, creates: bool) -> Outcome<Option<TagTokens>> {
        let calls = tags.iter().map(|tag| {
            let mut call = script!("tag").call(&[&self.names.of(tag, Part::Tag), &self.names.of(tag, Part::Fence)]);
            call.arg(if creates { token() } else { String::new() }).arg(expiry(life));
            self.call(tag.as_bytes(), call)
        });
        Ok(tokens(together(async { try_join_all(calls).await }).await?))
    }

    /// Queued at once, ahead of any later read.
    pub fn remove(self: &Arc<Self>, key: &Key, removal: Removal) -> impl Future<Output = Outcome<()>> + use<> {
        let (parts, event) = (removal.parts(), removal.event());
        let at_once = self.unlink(key, parts, event);
        let (redis, key) = (Arc::clone(self), key.clone());
        async move {
            match at_once.await {
                // While a slot moves, Redis takes its keys one at a time only.
                Err(Failure::Moving) => {
                    for part in parts.chunks(1) {
                        redis.unlink(&key, part, event).await?;
                    }
                    Ok(())
                }
                outcome => outcome,
            }
        }
    }

    fn unlink(&self, key: &Key, parts: &[Part], event: Event) -> impl Future<Output = Outcome<()>> + use<> {
        let names: SmallVec<[_; 3]> = parts.iter().map(|&part| self.names.of(key, part)).collect();
        let mut call = script!("evict").call(&names.iter().collect::<SmallVec<[_; 3]>>());
        self.announce(&mut call, event, key);
        self.call(key.as_bytes(), call)
    }

    /// Removes an entry or a tag, and lets nothing take its place until [`lower`](Self::lower).
    pub async fn raise(self: &Arc<Self>, fence: &Fence, key: &Key, removal: Removal) -> Outcome<bool> {
        match self.change_fence(&fence.writer, fence.life, key, removal, removal.parts()).await {
            Err(Failure::Moving) => {
                let is_raised = self.change_fence(&fence.writer, fence.life, key, removal, &[]).await?;
                self.remove(key, removal).await.map(|()| is_raised)
            }
            outcome => outcome,
        }
    }

    /// Removes it again, and ends the fence. False if the fence had lapsed.
    pub async fn lower(self: &Arc<Self>, fence: &Fence, key: &Key, removal: Removal) -> Outcome<bool> {
        match self.change_fence(&fence.writer, Duration::ZERO, key, removal, removal.parts()).await {
            Err(Failure::Moving) => {
                self.remove(key, removal).await?;
                self.change_fence(&fence.writer, Duration::ZERO, key, removal, &[]).await
            }
            outcome => outcome,
        }
    }

    async fn change_fence(
        &self,
        writer: &str,
        life: Duration,
        key: &Key,
        removal: Removal,
        parts: &[Part],
    ) -> Outcome<bool> {
        let names: SmallVec<[_; 4]> = [Part::Fence].iter().chain(parts).map(|&part| self.names.of(key, part)).collect();
        let mut call = script!("fence").call(&names.iter().collect::<SmallVec<[_; 4]>>());
        self.announce(&mut call, removal.event(), key);
        call.arg(writer).arg(millis(life));
        self.call(key.as_bytes(), call).await
    }

    /// Removes the entry if it is still the one with this write id.
    pub async fn discard(&self, key: &Key, write_id: u64) -> Outcome<bool> {
        let mut call =
            script!("discard").call(&[&self.names.of(key, Part::Primary), &self.names.of(key, Part::Backup)]);
        call.arg(&write_id.to_be_bytes()[..]);
        self.announce(&mut call, Event::Evicted, key);
        self.call(key.as_bytes(), call).await
    }

    /// Gives the entry `life` from now. With `oldest`, only lengthens it, and not past that age.
    pub async fn set_life(&self, key: &Key, life: Duration, oldest: Option<Duration>) -> Outcome<bool> {
        let mut call =
            script!("clock", "set_life").call(&[&self.names.of(key, Part::Primary), &self.names.of(key, Part::Backup)]);
        call.arg(expiry(life)).arg(oldest.map_or(0, millis));
        self.announce(&mut call, Event::Evicted, key);
        self.call(key.as_bytes(), call).await
    }

    /// The time that a key has left, if it exists: `Duration::MAX` for no expiry.
    pub async fn time_left(&self, key: &Key, part: Part) -> Outcome<Option<Duration>> {
        let left: i64 = self.call(key.as_bytes(), redis::cmd("PTTL").arg(&self.names.of(key, part)[..]).take()).await?;
        Ok(if left == -1 { Some(Duration::MAX) } else { u64::try_from(left).ok().map(Duration::from_millis) })
    }
}

fn tokens(values: Vec<Option<Vec<u8>>>) -> Option<TagTokens> {
    let token = |value: Option<Vec<u8>>| u64::from_str_radix(str::from_utf8(&value?).ok()?, 16).ok();
    let mut tokens: TagTokens = values.into_iter().map(token).collect::<Option<_>>()?;
    tokens.sort_unstable();
    Some(tokens)
}
