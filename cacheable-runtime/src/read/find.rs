//! Looking for the entry, before anything is locked or shared.

use super::load::Right;
use super::{Lookup, Tier};
use crate::clock::{Moment, Tick};
use crate::codec::{FIXED_BYTES, Header, Stored};
use crate::observe::Count;
use crate::redis::{Outcome, Part, TagTokens};
use crate::subject::OTHER_INSTANCE;

/// A fresh entry.
pub(super) struct Fresh {
    pub value: Stored,
    pub write_id: u64,
    pub until: Moment,
}

impl Lookup {
    /// A hit, if there is one. Otherwise `old` may have been set.
    pub(super) async fn find(&mut self) -> Option<Stored> {
        let mut tokens = None;
        let mut fresh = None;
        if self.tier == Tier::Redis {
            match self.find_in_redis(&mut tokens).await {
                Ok(found) => fresh = found,
                Err(failure) => self.lose_redis(&failure),
            }
        }
        if matches!(self.tier, Tier::Local) {
            fresh = self.find_in_local();
        }
        let Fresh { value, write_id, .. } = fresh?;
        if self.is_audited {
            self.right = Right::Audit { write_id, tokens };
            self.old = Some(value);
            return None;
        }
        self.count_hit(matches!(self.tier, Tier::Local).then_some(Count::Local));
        Some(value)
    }

    async fn find_in_redis(&mut self, tokens: &mut Option<TagTokens>) -> Outcome<Option<Fresh>> {
        let read_at = self.subject.state().local.sequence.current();
        if !self.subject.policy.local.is_zero() {
            self.capture_tags();
        }
        let (redis, key) = (self.redis()?, &self.subject.key);
        self.subject.check_backlog(redis)?;
        let primary;
        (primary, *tokens) = match &self.subject.tags[..] {
            [] => (redis.get(key, Part::Primary).await?, Some(TagTokens::new())),
            tags => Box::pin(redis.get_tagged(key, tags)).await?,
        };
        if let Some(bytes) = primary
            && let Some(fresh) = self.judge(&bytes, tokens.as_ref(), read_at)
        {
            return Ok(Some(fresh));
        }
        // Each caller reads the backup for itself: one that was read before its call began may have been evicted.
        if self.old.is_none()
            && !self.subject.policy.fallback.is_zero()
            && let Some(bytes) = self.redis()?.get(&self.subject.key, Part::Backup).await?
        {
            self.old = self.subject.open(&bytes, tokens.as_ref(), self.is_optional).map(|(value, _)| value);
            self.is_old_a_backup = self.old.is_some();
        }
        Ok(None)
    }

    /// Takes a primary from Redis if it is fresh, and keeps a copy of it. Otherwise passes it over.
    pub(super) fn judge(&mut self, bytes: &[u8], tokens: Option<&TagTokens>, read_at: Tick) -> Option<Fresh> {
        let policy = &self.subject.policy;
        if let Some((value, header)) = self.subject.open(bytes, tokens, self.is_optional) {
            let can_be_due = value.is_some() && !policy.refresh_ahead.is_zero();
            let mut until = Moment::NEVER;
            if header.expires_at != 0 && (can_be_due || !policy.local.is_zero()) {
                until = self.subject.refresh_point(
                    &value,
                    self.redis().map_or(Moment::PAST, |redis| redis.moment_of(&self.subject.key, header.expires_at)),
                    header.lifetime(),
                );
            }
            if !(self.is_forced() || (can_be_due && until <= Moment::now())) {
                self.keep_copy(&value, until, read_at);
                return Some(Fresh { value, write_id: header.write_id, until });
            }
            self.old = Some(value);
            self.is_old_a_backup = false;
        } else if self.deserves_second_look(bytes) {
            return None;
        }
        self.passed_over = bytes[..bytes.len().min(FIXED_BYTES)].to_vec();
        None
    }

    /// In a Cluster, the tags' nodes may have answered before this entry's load created their tokens.
    fn deserves_second_look(&mut self, bytes: &[u8]) -> bool {
        !self.subject.tags.is_empty()
            && self.redis().is_ok_and(|redis| redis.is_cluster())
            && Header::decode(bytes)
                .is_some_and(|(header, _)| self.doubted.replace(header.write_id) != Some(header.write_id))
    }

    pub(super) fn find_in_local(&mut self) -> Option<Fresh> {
        if self.context.needs_current(self.subject.state()) {
            return None;
        }
        let local = &self.subject.state().local;
        let entry = local.original(&self.subject.key)?;
        let original = entry.original.as_deref()?;
        let identity = original.write_id.to_be_bytes();
        let is_new = self.passed_over != identity;
        if entry.kind != self.subject.kind || (entry.value.is_none() && !self.is_optional) {
            if is_new {
                self.subject.reject(&"it was written with another type, version or tags");
            }
        } else if !self.subject.is_served_by(entry.instance.map(|writer| writer.id)) {
            if is_new {
                self.subject.reject(&OTHER_INSTANCE);
            }
        } else if local.clock.now() < entry.fresh_until && is_new && !self.is_forced() {
            self.tag_cells = entry.tags;
            return Some(Fresh { value: entry.value, write_id: original.write_id, until: entry.fresh_until });
        } else if local.clock.now() < original.expires_at || !self.subject.policy.fallback.is_zero() {
            self.old = Some(entry.value);
            self.is_old_a_backup = local.clock.now() >= original.expires_at;
        }
        self.passed_over = identity.to_vec();
        None
    }

    /// A forced reload passes over the first primary that it sees. A later one is someone's reload.
    fn is_forced(&self) -> bool {
        self.passed_over.is_empty()
            && self.leader.is_none()
            && self.context.errand.as_ref().is_some_and(|errand| errand.is_forced)
    }

    pub(super) fn capture_tags(&mut self) {
        self.tag_cells = self.subject.state().local.capture_tags(&self.subject.tags);
    }

    pub(super) fn keep_copy(&self, value: &Stored, fresh_until: Moment, read_at: Tick) {
        let (subject, local) = (&self.subject, &self.subject.state().local);
        if !subject.policy.local.is_zero() {
            let until = fresh_until.min(Moment::now() + subject.policy.local - Moment::LAG);
            if let Some(copy) = subject.copy(value, until, &self.tag_cells) {
                local.keep_copy(&subject.key, read_at, copy);
            }
        }
    }
}
