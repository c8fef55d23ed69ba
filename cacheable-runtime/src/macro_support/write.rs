//! What `#[cache_put]` and `#[cache_evict]` call.

use std::marker::PhantomData;
use std::pin::{Pin, pin};
use std::time::Duration;

use crate::call::write::detach::detach;
use crate::call::write::{Changes, Write};
use crate::entry::{Declared, EntrySpec, Loaded, WithRules};
use crate::function::{Form, Policy, Shape};
use crate::inputs::Inputs;
use crate::key::Key;
use crate::value::{Typed, Value};

pub struct Put<F> {
    policy: Policy,
    key: Key,
    tags: Vec<Key>,
    shape: PhantomData<Shape<F>>,
}

impl<F: Form> Shape<F> {
    pub fn put(self, policy: &Policy, key: Key, tags: &[Key]) -> WithRules<Put<F>, F::Value>
    where
        F::Value: Value,
    {
        let runner = Put { policy: *policy, key, tags: tags.to_vec(), shape: PhantomData };
        WithRules::new(runner, Typed::OF)
    }

    /// Runs an evicting body. `with_result` adds the changes that depend on its value.
    pub fn write<Body: Future<Output = F::Output>>(
        self,
        changes: Changes,
        body: Pin<&mut Body>,
        with_result: impl FnOnce(&F::Value, &mut Changes),
    ) -> impl Future<Output = F::Output> {
        run::<F, Body>(changes, None, body, with_result, |_, _, _| None)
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

impl<F, T, Ttl, Unless> WithRules<Put<F>, T, Ttl, Unless>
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
        let Self { runner: Put { policy, key, tags, .. }, rules, .. } = self;
        let value_type = &rules.typed.erased;
        let declared = Declared { key: &key, tags: &tags, policy: &policy, value_type, can_be_absent: F::IS_OPTIONAL };
        let spec = changes.put(declared);
        run::<F, Body>(changes, spec, body, with_result, move |spec, value, inputs| {
            Some(rules.apply(spec, value, inputs))
        })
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
    put: Option<EntrySpec>,
    body: Pin<&mut Body>,
    with_result: impl FnOnce(&F::Value, &mut Changes),
    to_store: impl FnOnce(&EntrySpec, Option<&F::Value>, Inputs) -> Option<Loaded>,
) -> impl Future<Output = F::Output> {
    let begin = Write::begin(changes, put);
    async move {
        let mut write = begin.await;
        let context = write.context_of_body();
        let success = match F::split(context.clone().around(body).await) {
            Ok(success) => success,
            Err(error) => {
                // Dropping the write expires its keys, since the statement may commit all the same.
                write.body_returned();
                return error;
            }
        };
        write.body_returned();
        if let Some(value) = F::value(&success) {
            with_result(value, &mut write.changes);
        }
        let loaded = write.put_spec().and_then(|spec| to_store(spec, F::value(&success), context.close_read_set(1)));
        write.finish(loaded).await;
        F::wrap(success)
    }
}
