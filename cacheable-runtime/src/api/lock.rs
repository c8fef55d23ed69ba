//! The lock by itself.

use crate::base::Error;
use crate::key::Key;
use crate::state::Cache;
use crate::store::Lease;

/// A lock that all processes share, from [`Cache::lock`]. It is renewed while it is held, and freed when it is dropped.
/// If its process dies, it lapses after a [`lease`](crate::Builder::lease).
///
/// ```
/// # async fn send_invoices(fencing_token: u64) {}
/// # async fn run(cache: cacheable_runtime::Cache) -> Result<(), cacheable_runtime::Error> {
/// let guard = cache.lock("invoices").await?;
/// tokio::select! {
///     () = send_invoices(guard.fencing_token()) => {}
///     () = guard.lost() => eprintln!("another process may have the lock now"),
/// }
/// guard.release().await
/// # }
/// ```
///
/// **A failover can give it to a second holder.** Redis copies writes to its replicas later, so a new primary may not have
/// the lock. A restart without persistence, a flush and an eviction by `maxmemory` lose it too. The first holder is told at
/// its next renewal, within half a lease, and both hold it until then. A holder that still reaches a deposed primary is not
/// told for as long as that lasts. Where that would do harm, let the resource that
/// you protect check the [`fencing_token`](Self::fencing_token).
#[must_use = "the lock is freed when the guard is dropped"]
pub struct LockGuard {
    lease: Lease,
    /// Keeps the watchdog running.
    cache: Cache,
}

impl LockGuard {
    /// A number that is higher than that of each earlier holder of this lock. Send it with each write, and let the
    /// receiver refuse a lower one than it has seen. That also stops a holder that was paused past its lease.
    ///
    /// If Redis has lost its data, this rests on the new server's clock not being behind the old one's.
    pub fn fencing_token(&self) -> u64 {
        self.lease.number
    }

    /// Ends when this holder can no longer be sure of the lock: Redis has said that it is gone, no renewal has been
    /// confirmed for nine tenths of a lease, or the cache has shut down. From then on it ends at once.
    pub async fn lost(&self) {
        tokio::select! {
            () = self.lease.lost() => {}
            () = self.cache.inner.tasks.stopped() => {}
        }
    }

    /// Frees the lock, and returns once Redis has done so. Dropping the guard frees it too, but another process can find it
    /// taken for a moment after that.
    ///
    /// # Errors
    /// If Redis does not confirm it. The lock then lapses after a [`lease`](crate::Builder::lease) at the latest.
    pub async fn release(mut self) -> Result<(), Error> {
        Ok(self.lease.release().await?)
    }
}

crate::base::debug!(LockGuard, |this| fencing_token: this.fencing_token());

/// Locks. They have nothing to do with the entry of the same key, so evictions, `clear` and the mode leave them alone.
impl Cache {
    /// Waits for a lock. To limit the wait, put a timeout around it.
    ///
    /// It is not reentrant: a holder that asks again waits for itself. Tasks of one process get it in turn, but there is
    /// no order between processes.
    ///
    /// # Errors
    /// If Redis does not answer. Nobody gets the lock without it.
    pub async fn lock(&self, key: impl Into<Key>) -> Result<LockGuard, Error> {
        Ok(LockGuard { lease: self.inner.store.lease(&self.key_of_lock(key.into())?).await?, cache: self.clone() })
    }

    /// Takes a lock, or gives `None` if someone holds it or a task of this process waits for it.
    ///
    /// # Errors
    /// As for [`lock`](Self::lock).
    pub async fn try_lock(&self, key: impl Into<Key>) -> Result<Option<LockGuard>, Error> {
        let lease = self.inner.store.try_lease(&self.key_of_lock(key.into())?).await?;
        Ok(lease.ok().map(|lease| LockGuard { lease, cache: self.clone() }))
    }

    fn key_of_lock(&self, key: Key) -> Result<Key, Error> {
        let key = Some(self.qualify(key)).filter(|key| !key.is_broken());
        key.ok_or_else(|| Error::setting("key", "an argument's Display or Serialize failed"))
    }
}
