//! Which cache a call uses: the one that it names, that of its scope, or the installed one.

use std::borrow::Cow;
use std::sync::{Arc, Once, OnceLock};

use crate::state::cache::Cache;
use crate::state::context::Context;
use crate::state::open_transaction::OpenTransaction;
use crate::state::transaction::TransactionState;

pub(crate) static INSTALLED: OnceLock<Cache> = OnceLock::new();

#[derive(Clone, Copy)]
#[doc(hidden)]
pub struct Target<'a> {
    handle: Option<&'a Cache>,
    /// The call's `condition`.
    pub(crate) is_wanted: bool,
    is_shared: bool,
    pub(crate) transaction: TransactionState,
}

#[doc(hidden)]
impl<'a> Target<'a> {
    #[inline(always)]
    pub fn current() -> Self {
        let transaction =
            if OpenTransaction::is_in_this_task() { TransactionState::Reported } else { TransactionState::None };
        Self { handle: None, is_wanted: true, is_shared: false, transaction }
    }

    #[inline(always)]
    pub fn explicit(cache: &'a Cache) -> Self {
        Self { handle: Some(cache), ..Self::current() }
    }

    #[inline(always)]
    pub fn when(self, condition: bool) -> Self {
        Self { is_wanted: condition, ..self }
    }

    #[inline(always)]
    pub fn shared(self) -> Self {
        Self { is_shared: true, ..self }
    }

    #[inline(always)]
    pub fn in_transaction(self, transaction: TransactionState) -> Self {
        Self { transaction: transaction.max(self.transaction), ..self }
    }

    /// The cache of a call that has no context, unless something else about the call needs a closer look.
    #[inline(always)]
    pub(crate) fn plain(self) -> Option<&'a Cache> {
        let is_plain = self.is_wanted && !self.is_shared && self.transaction == TransactionState::None;
        if is_plain { self.handle.or_else(|| INSTALLED.get()) } else { None }
    }

    /// Lends the cache, since counting a reference to it would cost more than a local hit does.
    #[inline(always)]
    pub(crate) fn with<T>(self, act: impl FnOnce(&Cache, Option<&Context>) -> Option<T>) -> Option<T> {
        Context::with(|context| {
            let cache = self.handle.or_else(|| context?.cache.as_ref()).or_else(|| INSTALLED.get())?;
            let shared = self.is_shared.then(|| cache.shared());
            act(shared.as_ref().unwrap_or(cache), context)
        })
    }

    /// The installed cache is borrowed, which spares threads a contended reference count.
    pub(crate) fn cache(self) -> Option<Cow<'static, Cache>> {
        let cache = self.with(|cache, _| {
            let is_plain = |cache: &Cache| cache.namespace.is_none() && !cache.is_shared;
            let is_same = |installed: &&Cache| {
                Arc::ptr_eq(&installed.inner, &cache.inner) && is_plain(installed) && is_plain(cache)
            };
            let installed = INSTALLED.get().filter(is_same);
            Some(installed.map_or_else(|| Cow::Owned(cache.clone()), Cow::Borrowed))
        });
        if cache.is_none() && self.is_wanted {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                tracing::warn!("no cache is installed, so annotated functions just run: call `Cache::install`")
            });
        }
        cache
    }
}
