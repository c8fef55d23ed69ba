//! What a function with `reads` calls first.

use std::sync::atomic::Ordering;

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::base::wakes::expected;
use crate::call::read::local_hit;
use crate::follow::{Asker, Declaration, Read, Tokens};
use crate::function::{Coverage, Policy, Site, Warning};
use crate::key::column::ValueType;
use crate::key::{ItemTokens, Key};
use crate::state::{Cache, Context, Target, TransactionState};

/// What the follower says of a function's dependencies, for one call.
#[doc(hidden)]
pub struct Reads {
    reads: &'static [Read],
    coverage: Coverage,
    tokens: Tokens,
}

#[doc(hidden)]
impl Reads {
    /// For `by_tokens`.
    #[inline(always)]
    pub fn last_tokens(target: Target<'_>, site: &'static Site, policy: &Policy) -> Option<u64> {
        Some(local_hit::last_tokens(target, site, !policy.local.is_zero())?.wrapping_add(policy.result_tags))
    }

    pub async fn of(target: Target<'_>, declaration: &'static Declaration, types: &[ValueType]) -> Self {
        let found = target.with(|cache, context| {
            let is_checked = context.is_some_and(|context| context.reads_check.is_some());
            let asker = Asker { declaration, types, is_in_namespace: cache.own_namespace().is_some() };
            let is_resting =
                || cache.inner.functions.of(declaration.site).deriving.is_resting(cache.inner.config.clock.now());
            (!is_checked).then(|| (declaration.site.trusts().is_none() || !is_resting()).then(|| ask(cache, asker)))
        });
        let (coverage, tokens) = match found {
            Some(None) => (Coverage::Unfollowed, Tokens::new()),
            Some(Some(found)) if found.0 != Coverage::Unfollowed => found,
            _ => expected(Box::pin(unfollowed(target, declaration, types)).as_mut()).await,
        };
        Self { reads: declaration.reads, coverage, tokens }
    }

    pub fn policy(&self, policy: &Policy) -> Policy {
        // `auto` adds one item after those that are declared.
        let is_from_result = self.reads.iter().map(|read| read.is_from_result).chain([true]);
        let of_result = is_from_result.zip(&self.tokens).filter(|(is_from_result, _)| *is_from_result);
        let digest = |digest, (_, tokens): (_, &ItemTokens)| xxh3_64_with_seed(&tokens.rows.to_be_bytes(), digest) | 1;
        let tokens = digest_of(&self.tokens).wrapping_add(policy.result_tags);
        Policy { result_tags: of_result.fold(policy.result_tags, digest), coverage: self.coverage, tokens, ..*policy }
    }

    /// A function that is not followed has none, and uses no tags.
    pub fn item(&self, read: usize) -> ItemTokens {
        self.tokens.get(read).copied().unwrap_or_default()
    }

    pub fn tokens(&self) -> &[ItemTokens] {
        &self.tokens
    }

    /// Begins the list of a call's tags.
    pub fn tags(&self, declared: &[Key]) -> SmallVec<[Key; 2]> {
        declared.iter().cloned().collect()
    }
}

/// Also notes the answer for the local hits of later calls.
fn ask(cache: &Cache, asker: Asker<'_>) -> (Coverage, Tokens) {
    // Read first, so that it is never newer than the tokens.
    let generation = cache.inner.following.generation();
    let (coverage, tokens) = cache.inner.following.coverage(asker);
    let last = &cache.inner.functions.of(asker.declaration.site).last_tokens[usize::from(asker.is_in_namespace)];
    let word = digest_of(&tokens) ^ generation;
    if matches!(coverage, Coverage::Current { .. }) && last.load(Ordering::Relaxed) != word {
        last.store(word, Ordering::Relaxed);
    }
    (coverage, tokens)
}

/// Tokens are random, so a sum tells them apart.
fn digest_of(tokens: &[ItemTokens]) -> u64 {
    tokens.iter().flat_map(|item| [item.rows, item.table.unwrap_or(0)]).fold(0, u64::wrapping_add)
}

async fn unfollowed(target: Target<'_>, declaration: &'static Declaration, types: &[ValueType]) -> (Coverage, Tokens) {
    let context = Context::current();
    if let Some(check) = &context.reads_check {
        let _ = check.declared.set((declaration, types.to_vec()));
        check.is_ready.wait().await;
    }
    // The follower could be waiting for this very transaction.
    let is_in_transaction = context.deferred.is_some() || target.transaction != TransactionState::None;
    let can_wait = target.is_wanted && context.reads_check.is_none() && !is_in_transaction;
    let Some(cache) = target.cache().filter(|_| can_wait) else {
        return (Coverage::Unfollowed, Tokens::new());
    };
    let asker = Asker { declaration, types, is_in_namespace: cache.own_namespace().is_some() };
    let following = &cache.inner.following;
    following.wait_for_answers(asker).await;
    let function = cache.inner.functions.of(declaration.site);
    if !function.has_warned(Warning::Unfollowed)
        && let Some(reason) = following.why_unfollowed(asker)
    {
        function.warn_once_of_all_keys(Warning::Unfollowed, &reason);
    }
    following.coverage(asker)
}
