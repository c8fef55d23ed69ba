//! The description of a filter that the builder takes.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{BoxStream, Stream, StreamExt};

use crate::base::{BoxError, Error};
use crate::function::LONGEST;
use crate::key::{check_name, text_of};
use crate::store::Layout;

type Source = Arc<dyn Fn() -> BoxStream<'static, Result<String, BoxError>> + Send + Sync>;
type MemberFn<T> = Arc<dyn Fn(&str) -> T + Send + Sync>;

/// A set of the ids that exist, for `filter = "name"`. Members are compared by their `Display` text.
///
/// A Bloom filter or a bitmap lets everything through until it has been built, by
/// [`FilterHandle::rebuild`](crate::FilterHandle::rebuild) or from its [`source`](Self::source).
///
/// ```
/// use cacheable_runtime::{Cache, Filter};
///
/// # async fn start() -> Result<(), cacheable_runtime::Error> {
/// let ids = || futures_util::stream::iter([1, 2, 3].map(Ok::<u64, std::io::Error>)); // the query
/// let users = Filter::bloom("users", 1_000_000, 0.01).source(ids);
/// Cache::builder().in_memory().filter(users).build().await?.install()
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Filter {
    pub(super) name: String,
    pub(super) kind: Kind,
    pub(super) max_age: Duration,
    pub(super) rebuild_every: Option<Duration>,
    pub(super) source: Option<Source>,
    pub(super) on_add: Option<MemberFn<()>>,
}

#[derive(Clone)]
pub(super) enum Kind {
    Stored(Layout),
    Custom(MemberFn<bool>),
}

impl Filter {
    fn new(name: String, kind: Kind) -> Self {
        Self { name, kind, max_age: Duration::from_secs(24 * 3600), rebuild_every: None, source: None, on_add: None }
    }

    /// A Bloom filter that lets `false_positive_rate` of unknown ids through when it holds `capacity` members.
    pub fn bloom(name: impl Into<String>, capacity: u64, false_positive_rate: f64) -> Self {
        Self::new(name.into(), Kind::Stored(Layout::Bloom { capacity, rate: false_positive_rate }))
    }

    /// An exact list of integer ids, which also allows removal. Its size follows the number of members,
    /// not the largest.
    pub fn bitmap(name: impl Into<String>) -> Self {
        Self::new(name.into(), Kind::Stored(Layout::Bitmap))
    }

    /// Any test of membership. It runs in this process, and must be true for every id that exists.
    pub fn custom(name: impl Into<String>, contains: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self::new(name.into(), Kind::Custom(Arc::new(contains)))
    }

    /// What `admit` and `add` call on a [`custom`](Self::custom) filter.
    pub fn on_add(self, add: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { on_add: Some(Arc::new(add)), ..self }
    }

    /// How long a build is trusted, which bounds how long a row that nobody admitted stays hidden. 24 hours
    /// by default.
    pub fn max_age(self, max_age: Duration) -> Self {
        Self { max_age: max_age.min(LONGEST), ..self }
    }

    /// Opens a stream of all members. One process then rebuilds the filter whenever it is missing, damaged,
    /// overfull or due.
    pub fn source<Members, Member, Failure>(self, open: impl Fn() -> Members + Send + Sync + 'static) -> Self
    where
        Members: Stream<Item = Result<Member, Failure>> + Send + 'static,
        Member: Display,
        Failure: Into<BoxError>,
    {
        Self { source: Some(Arc::new(move || open().map(|member| member_text(member)).boxed())), ..self }
    }

    /// How often to rebuild from the [`source`](Self::source). Half of `max_age` by default.
    pub fn rebuild_every(self, interval: Duration) -> Self {
        Self { rebuild_every: Some(interval), ..self }
    }

    /// The application's functions know nothing of namespaces, so there is no source, and a custom filter rules out nothing.
    pub(super) fn for_namespace(&self, qualified_name: &str) -> Self {
        let kind = match self.kind {
            Kind::Stored(layout) => Kind::Stored(layout),
            Kind::Custom(_) => Kind::Custom(Arc::new(|_| true)),
        };
        Self { max_age: self.max_age, ..Self::new(qualified_name.to_owned(), kind) }
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        check_name("filter", &self.name)?;
        let problem = match &self.kind {
            Kind::Custom(_) if self.source.is_some() => Some("a custom filter has no use for a `source`"),
            Kind::Stored(_) if self.on_add.is_some() => Some("`on_add` is for a custom filter"),
            _ if self.max_age.is_zero() => Some("`max_age` must be above zero"),
            _ if self.rebuild_every.is_some() && self.source.is_none() => Some("`rebuild_every` needs a `source`"),
            _ if self.rebuild_every.is_some_and(|every| every.is_zero() || every >= self.max_age) => {
                Some("`rebuild_every` must be above zero and below `max_age`")
            }
            Kind::Stored(layout) => layout.problem(),
            Kind::Custom(_) => None,
        };
        problem.map_or(Ok(()), |problem| Err(Error::setting("filter", format_args!("{:?}: {problem}", self.name))))
    }
}

crate::base::debug!(Filter, |this| name: this.name);

pub(super) fn member_text(member: Result<impl Display, impl Into<BoxError>>) -> Result<String, BoxError> {
    Ok(text_of(&member.map_err(Into::into)?).ok_or("a member's Display failed")?)
}
