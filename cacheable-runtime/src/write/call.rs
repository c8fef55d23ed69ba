//! What `#[cache_put]` and `#[cache_evict]` call.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::pin::{Pin, pin};
use std::time::Duration;

use super::detach::detach;
use super::{Changes, Write};
use crate::backlog::Change;
use crate::codec::{Typed, Value};
use crate::key::Key;
use crate::observe::Site;
use crate::policy::Policy;
use crate::redis::Removal;
use crate::rules::{Ruled, Rules};
use crate::shape::{Form, Shape};
use crate::subject::{Loaded, Subject};

pub struct Put<F> {
    site: &'static Site,
    policy: &'static Policy,
    key: Key,
    tags: Vec<Key>,
    shape: PhantomData<Shape<F>>,
}

impl<F: Form> Shape<F> {
    pub fn put(self, site: &'static Site, policy: &'static Policy, key: Key, tags: &[Key]) -> Ruled<Put<F>, F::Value>
    where
        F::Value: Value,
    {
        Ruled {
            runner: Put { site, policy, key, tags: tags.to_vec(), shape: PhantomData },
            rules: Rules::new(Typed::OF),
        }
    }

    /// Runs an evicting body. `with_result` adds the changes that depend on its value.
    pub fn write<Body: Future<Output = F::Output>>(
        self,
        changes: Changes,
        body: Pin<&mut Body>,
        with_result: impl FnOnce(&F::Value, &mut Changes),
    ) -> impl Future<Output = F::Output> {
        run::<F, Body>(changes, None, body, with_result, |_, _| None)
    }

    pub fn write_detached(
        self,
        changes: Changes,
        body: impl Future<Output = F::Output> + Send + 'static,
        with_result: impl FnOnce(&F::Value, &mut Changes) + Send + 'static,
    ) -> impl Future<Output = F::Output>
    where
        F: Form<Output: Send, Success: Send> + 'static,
    {
        detach(changes.cache.clone(), async move { self.write(changes, pin!(body), with_result).await })
    }
}

impl<F, T, Ttl, Unless> Ruled<Put<F>, T, Ttl, Unless>
where
    F: Form<Value = T>,
    Ttl: Fn(&T) -> Duration,
    Unless: Fn(&T) -> bool,
{
    pub fn write<Body: Future<Output = F::Output>>(
        self,
        mut changes: Changes,
        body: Pin<&mut Body>,
        with_result: impl FnOnce(&T, &mut Changes),
    ) -> impl Future<Output = F::Output> {
        let Self { runner: Put { site, policy, key, tags, .. }, rules } = self;
        let subject = changes
            .cache
            .clone()
            .and_then(|cache| Subject::new(Cow::Owned(cache), site, policy, &rules.typed.erased, &key, &tags));
        // What happens to the key unless the store succeeds.
        changes.list.push(Change::Remove(Removal::Evict, key));
        run::<F, Body>(changes, subject, body, with_result, move |subject, value| Some(rules.apply(subject, value)))
    }

    pub fn write_detached(
        self,
        changes: Changes,
        body: impl Future<Output = F::Output> + Send + 'static,
        with_result: impl FnOnce(&T, &mut Changes) + Send + 'static,
    ) -> impl Future<Output = F::Output>
    where
        F: Form<Output: Send, Success: Send> + 'static,
        Ttl: Send + 'static,
        Unless: Send + 'static,
    {
        detach(changes.cache.clone(), async move { self.write(changes, pin!(body), with_result).await })
    }
}

fn run<F: Form, Body: Future<Output = F::Output>>(
    changes: Changes,
    put: Option<Subject>,
    body: Pin<&mut Body>,
    with_result: impl FnOnce(&F::Value, &mut Changes),
    to_store: impl FnOnce(&Subject, Option<&F::Value>) -> Option<Loaded>,
) -> impl Future<Output = F::Output> {
    let begin = Write::begin(changes, put);
    async move {
        let mut write = begin.await;
        let context = write.context_of_body();
        let success = match F::split(context.clone().around(body).await) {
            Ok(success) => success,
            Err(output) => {
                write.changes.awaited = None;
                return output;
            }
        };
        write.changes.awaited = None;
        if let Some(value) = F::value(&success) {
            with_result(value, &mut write.changes);
        }
        let loaded = write.put.as_ref().and_then(|(subject, _)| to_store(subject, F::value(&success)));
        let loaded = loaded.map(|loaded| Loaded { is_from_backup: context.has_used_backup(), ..loaded });
        write.finish(loaded).await;
        F::wrap(success)
    }
}
