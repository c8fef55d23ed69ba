//! Reading and putting without the attribute.

use std::convert::Infallible;
use std::fmt::{self, Display};
use std::pin::pin;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::call::read::local_hit::{self, Reader};
use crate::call::read::{self, Outcome, Request};
use crate::call::write::Changes;
use crate::entry::Declared;
use crate::function::{Policy, ResultOption, Shape, Site};
use crate::key::{Key, text_of};
use crate::macro_support::{LocalResult, LookupResult};
use crate::state::{Cache, Purpose, Target};
use crate::value::Typed;

/// One entry, from [`Cache::entry`]. It is shared with functions that return `T` or `Option<T>` and have the same key,
/// `version` and tags.
///
/// ```
/// use cacheable_runtime::{Policy, key};
///
/// # #[tokio::main]
/// # async fn main() {
/// # let (cache, id, team) = (cacheable_runtime::Cache::isolated(), 1, 2);
/// let user = cache.entry(key!("user:<id>"), &Policy::new()).tags([key!("team:<team>")]);
/// user.put(Some("Ada".to_owned())).await;
/// assert_eq!(user.get::<String>().await, Some(Some("Ada".to_owned())));
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct EntryHandle<'a> {
    cache: &'a Cache,
    key: Key,
    policy: Policy,
    tags: Vec<Key>,
    filter: Option<(&'static str, String)>,
}

impl<'a> EntryHandle<'a> {
    pub(super) fn new(cache: &'a Cache, key: Key, policy: Policy) -> Self {
        Self { cache, key, policy, tags: Vec::new(), filter: None }
    }

    /// Adds tags, as the `tags` option does.
    pub fn tags(mut self, tags: impl IntoIterator<Item = impl Into<Key>>) -> Self {
        self.tags.extend(tags.into_iter().map(Into::into));
        self
    }

    /// A load asks this filter about the member first, and a put admits the member.
    pub fn filter(self, name: &'static str, member: impl Display) -> Self {
        Self { filter: text_of(&member).map(|member| (name, member)), ..self }
    }

    /// The whole read path, as [`Cache::get_or_load`].
    ///
    /// # Errors
    /// Only the loader's own.
    pub async fn get_or_load<T, E, Load>(&self, loader: impl FnOnce() -> Load) -> Result<Option<T>, E>
    where
        T: Serialize + DeserializeOwned + Clone + Send + Sync + 'static,
        Load: Future<Output = Result<Option<T>, E>>,
    {
        static SITE: Site = Site::new(|| "get_or_load");
        let shape = Shape::<ResultOption<T, E>>::NEW;
        let mut call = match shape.reader(&SITE, &self.policy).begin(self.target(), &self.key, &self.tags) {
            LocalResult::Hit(output) => return output,
            LocalResult::Miss(call) => call,
        };
        if let Some((name, member)) = &self.filter {
            call = call.filter(name, member);
        }
        let permit = match call.lookup().await {
            LookupResult::Answer(output) => return output,
            LookupResult::Load(permit) => permit,
        };
        permit.load(pin!(async { loader().await })).await
    }

    /// Reads without loading or waiting. It gives `None` if there is no fresh entry, or the cache is not to be read here or
    /// now. `Some(None)` is a stored absence.
    pub async fn get<T>(&self) -> Option<Option<T>>
    where
        T: Serialize + DeserializeOwned + Clone + Send + Sync + 'static,
    {
        static SITE: Site = Site::new(|| "get");
        let Self { key, tags, policy, .. } = self;
        let typed = Typed::<T>::OF;
        if let Ok(value) = local_hit::get(self.target(), Reader { site: &SITE, policy, typed }, key, tags, Some) {
            return Some(value);
        }
        let declared = Declared { key, tags, policy, value_type: &typed.erased, can_be_absent: true };
        match read::read(Request::new(self.target(), &SITE, declared, Purpose::Peek)?).await {
            Outcome::Answer(value) => typed.restore(value),
            _ => None,
        }
    }

    /// Stores a value, or an absence. If it cannot, it evicts the key.
    ///
    /// The last put wins, even if its value is the older one. If writers of one row can race, use
    /// [`put_with`](Self::put_with).
    pub async fn put<T>(&self, value: Option<T>)
    where
        T: Serialize + DeserializeOwned + Clone + Send + Sync + 'static,
    {
        let Ok(_) = self.put_with(async || Ok::<_, Infallible>(value)).await;
    }

    /// Runs a write, and stores what it returns, as [`cache_put`](crate::cache_put) does.
    ///
    /// # Errors
    /// Only the write's own.
    pub async fn put_with<T, E, Write>(&self, write: impl FnOnce() -> Write) -> Result<Option<T>, E>
    where
        T: Serialize + DeserializeOwned + Clone + Send + Sync + 'static,
        Write: Future<Output = Result<Option<T>, E>>,
    {
        static SITE: Site = Site::new(|| "put");
        let mut changes = Changes::new(&SITE, self.target());
        if let Some((name, member)) = &self.filter {
            changes.admit(name, member);
        }
        let put = Shape::<ResultOption<T, E>>::NEW.put(&self.policy, self.key.clone(), &self.tags);
        put.write(changes, pin!(async { write().await }), |_, _| ()).await
    }

    fn target(&self) -> Target<'_> {
        Target::explicit(self.cache)
    }
}

impl fmt::Debug for EntryHandle<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("EntryHandle").field("key", &self.key).finish_non_exhaustive()
    }
}
