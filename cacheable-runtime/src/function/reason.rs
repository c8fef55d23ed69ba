//! Why a call ran its body. A new reason needs a line here, a row in the manual's table, and the place that finds it.
//! `docs/internals/contributing.md` lists those places.

use crate::key::{HiddenTag, Key, is_row_tag};

macro_rules! reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum Reason {
            $($(#[$doc])* $variant,)*
        }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// As spans, stats and metrics show it.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

reasons! {
    // It looked for the entry.
    Cold = "cold",
    Expired = "expired",
    KeyEvicted = "key_evicted",
    TagEvicted = "tag_evicted",
    RowChanged = "row_changed",
    InnerEvicted = "inner_evicted",
    /// It went early and with no eviction.
    Dropped = "dropped",
    OtherType = "other_type",
    /// It is from before Redis lost data, or from a time that the follower does not vouch for.
    Untrusted = "untrusted",
    Refresh = "refresh",
    FollowerBehind = "follower_behind",
    RedisFailed = "redis_failed",

    // Its plan bypasses the cache.
    Condition = "condition",
    BrokenKey = "broken_key",
    /// A body around it loads or changes its entry.
    OwnEntry = "own_entry",
    Deferred = "deferred",
    Transaction = "transaction",
    AssumedTransaction = "maybe_transaction",
    /// A body around it promises to follow the database, and its own entry does not.
    InsideReads = "inside_reads",
    Off = "off",
    NoTenant = "no_tenant",
    Unfollowed = "not_followed",
}

impl Reason {
    /// For the entry under `key`, which has lost this tag.
    pub fn of_evicted(tag: &Key, key: &Key) -> Self {
        match tag.split_hidden() {
            (Some(HiddenTag::Used), _) => Self::InnerEvicted,
            (Some(HiddenTag::Tenants), subject) if key.as_str().ends_with(&format!(":{subject}")) => Self::KeyEvicted,
            _ if is_row_tag(tag) => Self::RowChanged,
            _ => Self::TagEvicted,
        }
    }

    /// Whether the cache is in doubt, and was not told to stand aside.
    pub fn is_doubt(self) -> bool {
        self.advice().is_some() || self == Self::Unfollowed
    }

    /// What the user can write to get hits. The follower explains `Unfollowed` itself.
    pub fn advice(self) -> Option<&'static str> {
        Some(match self {
            Self::Transaction => {
                "it is in a transaction: to take hits there, run the transaction inside `deferred_with_hits`"
            }
            Self::AssumedTransaction => {
                "its connection may be in a transaction, and cannot be asked: pass the pool, or give the argument a \
                 concrete type and turn on the feature `sqlx` or `diesel-async`"
            }
            Self::InsideReads => "it has no `reads`, but a function that calls it has: give it `reads` too",
            Self::NoTenant => {
                "it names no tenant, but this process uses namespaces: call it inside `namespace(..).scope(..)`, wrap a \
                 spawned future in `Cache::in_current_scope`, or write `shared = true` if all tenants share its value"
            }
            _ => return None,
        })
    }
}
