//! What `#[cache_put]` and `#[cache_evict]` call.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::pin::Pin;
use std::time::Duration;

use super::{Changes, Write};
use crate::codec::{Typed, Value};
use crate::key::Key;
use crate::observe::Site;
use crate::policy::Policy;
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
        run::<F, Body>(changes, None, body, with_result, |_| None)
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
        changes.evict(key);
        run::<F, Body>(changes, subject, body, with_result, move |value| Some(rules.apply(value)))
    }
}

fn run<F: Form, Body: Future<Output = F::Output>>(
    changes: Changes,
    put: Option<Subject>,
    body: Pin<&mut Body>,
    with_result: impl FnOnce(&F::Value, &mut Changes),
    to_store: impl FnOnce(Option<&F::Value>) -> Option<Loaded>,
) -> impl Future<Output = F::Output> {
    let begin = Write::begin(changes, put);
    async move {
        let mut write = begin.await;
        let success = match F::split(write.context_of_body().around(body).await) {
            Ok(success) => success,
            Err(output) => return output,
        };
        if let Some(value) = F::value(&success) {
            with_result(value, &mut write.changes);
        }
        let loaded = write.put.as_ref().and_then(|_| to_store(F::value(&success)));
        write.finish(loaded).await;
        F::wrap(success)
    }
}
