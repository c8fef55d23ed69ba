//! What `#[cacheable_batch]` calls, in the order that it does.

use std::convert::Infallible;
use std::hash::Hash;
use std::marker::PhantomData;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tracing::Instrument;

use super::call::{Extras, Looked, Shedding};
use super::glance::{Glance, glance};
use super::many::{self, Item};
use super::slots::Slots;
use crate::codec::{Stored, Typed, Value};
use crate::context::{Context, Target};
use crate::error::Overloaded;
use crate::key::Key;
use crate::observe::Site;
use crate::policy::Policy;
use crate::rules::{Ruled, Rules};
use crate::shape::{RequiredForm, Shape};
use crate::subject::Loaded;

#[diagnostic::on_unimplemented(
    message = "a batch returns a map from ids to values, or a `Result` of one",
    label = "`{Self}` is not such a map"
)]
pub trait Map: IntoIterator<Item = (Self::Id, Self::Value)> + FromIterator<(Self::Id, Self::Value)> {
    type Id;
    type Value;
}

#[diagnostic::do_not_recommend]
impl<M: IntoIterator<Item = (Id, T)> + FromIterator<(Id, T)>, Id, T> Map for M {
    type Id = Id;
    type Value = T;
}

pub struct Batch<'a, F, Id, T: 'static, Shed = Infallible> {
    site: &'static Site,
    policy: &'a Policy,
    target: Target<'a>,
    typed: &'static Typed<T>,
    asked: Asked<Id>,
    seen_keys: HashSet<Key>,
    found: Vec<(Id, T)>,
    /// Those without a lookup go to the body, and are not stored.
    missed: Vec<(Id, Extras)>,
    /// Takes the options of an id that needs none.
    spare: Extras,
    marks: PhantomData<(Shape<F>, Shed)>,
}

/// Each id of a call, with its place in the caller's list.
type Asked<Id> = HashMap<Id, usize>;

pub struct BatchPermit<F, Id, T> {
    asked: Asked<Id>,
    found: Vec<(Id, T)>,
    /// In the caller's order.
    missing: Vec<Id>,
    /// With places in `missing`.
    loads: Vec<Item>,
    slots: Slots,
    shape: PhantomData<Shape<F>>,
}

type Permitted<F, Id, T> = Ruled<BatchPermit<F, Id, T>, T>;

impl<F> Shape<F> {
    pub fn batch<'a, Id, T>(self, site: &'static Site, policy: &'a Policy, target: Target<'a>) -> Batch<'a, F, Id, T>
    where
        F: RequiredForm<Value: Map<Id = Id, Value = T>>,
        T: Value,
    {
        Batch {
            site,
            policy,
            target,
            typed: Typed::OF,
            asked: Asked::default(),
            seen_keys: HashSet::default(),
            found: Vec::new(),
            missed: Vec::new(),
            spare: Extras(None),
            marks: PhantomData,
        }
    }
}

/// As for a single read, method resolution finds this if the values are `Arc`s, and otherwise [`NoShortcut`]'s.
impl<F, Id, T: Send + Sync + 'static> Batch<'_, F, Id, Arc<T>>
where
    Arc<T>: Value,
{
    pub fn allow_shortcuts(&mut self) {
        self.typed = Typed::WITH_SHORTCUT;
    }
}

pub struct NoShortcut;

impl NoShortcut {
    pub fn allow_shortcuts(&self) {}
}

impl<F, Id, T> Deref for Batch<'_, F, Id, T> {
    type Target = NoShortcut;

    fn deref(&self) -> &NoShortcut {
        &NoShortcut
    }
}

impl<'a, F, Id, T, Shed> Batch<'a, F, Id, T, Shed>
where
    F: RequiredForm<Value: Map<Id = Id, Value = T>>,
    Id: Clone + Eq + Hash,
    T: Clone,
    Shed: Shedding,
{
    pub fn want(&mut self, id: &Id, key: &Key, tags: &[Key]) -> &mut Extras {
        let place = self.asked.len();
        if *self.asked.entry(id.clone()).or_insert(place) != place {
            return &mut self.spare;
        }
        let extras = match glance(self.target, (self.site, self.policy, self.typed), key, tags, Some) {
            Glance::Hit(value) => {
                self.found.extend(value.map(|value| (id.clone(), value)));
                return &mut self.spare;
            }
            // Of two ids that make one key, the second would wait for the first.
            Glance::Miss { .. } if !self.seen_keys.insert(key.clone()) => Extras(None),
            Glance::Miss { is_audited } => {
                Extras::new(self.target, (self.site, self.policy, &self.typed.erased), key, tags, true, is_audited)
            }
        };
        &mut self.missed.push_mut((id.clone(), extras)).1
    }

    pub fn shedding(mut self) -> Batch<'a, F, Id, T, Overloaded> {
        self.missed.iter_mut().filter_map(|(_, extras)| extras.0.as_mut()).for_each(|lookup| lookup.sheds = true);
        let Self { site, policy, target, typed, asked, seen_keys, found, missed, spare, .. } = self;
        Batch { site, policy, target, typed, asked, seen_keys, found, missed, spare, marks: PhantomData }
    }

    pub async fn lookup(self) -> Looked<F::Output, Permitted<F, Id, T>, Shed> {
        let Self { typed, asked, mut found, missed, .. } = self;
        let (mut ids, extras): (Vec<Option<Id>>, Vec<Extras>) =
            missed.into_iter().map(|(id, extras)| (Some(id), extras)).unzip();
        let items = extras.into_iter().enumerate().filter_map(|(place, extras)| Some((place, extras.0?))).collect();
        let mut resolved = match many::resolve(items).await.map_err(Shed::shed) {
            Ok(resolved) => resolved,
            Err(Some(shed)) => return Looked::Shed(shed),
            Err(None) => many::Resolved::default(),
        };
        for (place, value) in resolved.answers {
            found.extend(ids[place].take().zip(typed.restore(value).flatten()));
        }
        let (mut missing, mut new_places) = (Vec::new(), Vec::with_capacity(ids.len()));
        for id in ids {
            new_places.push(missing.len());
            missing.extend(id);
        }
        if missing.is_empty() {
            return Looked::Answer(in_order::<F, _, _>(&asked, found));
        }
        resolved.to_load.iter_mut().for_each(|(place, _)| *place = new_places[*place]);
        let runner =
            BatchPermit { asked, found, missing, loads: resolved.to_load, slots: resolved.slots, shape: PhantomData };
        Looked::Load(Ruled { runner, rules: Rules::new(typed) })
    }
}

impl<F, Id, T, Ttl, Unless> Ruled<BatchPermit<F, Id, T>, T, Ttl, Unless>
where
    F: RequiredForm<Value: Map<Id = Id, Value = T>>,
    Id: Clone + Eq + Hash,
    Ttl: Fn(&T) -> Duration,
    Unless: Fn(&T) -> bool,
{
    pub fn with_missing<Ids: FromIterator<Id>>(self) -> (Ids, Self) {
        (self.runner.missing.iter().cloned().collect(), self)
    }

    pub async fn load<Body: Future<Output = F::Output>>(self, body: Pin<&mut Body>) -> F::Output {
        let Self { runner: BatchPermit { asked, mut found, missing, mut loads, slots, .. }, rules } = self;
        loads.iter_mut().for_each(|(_, lookup)| lookup.begin_load(false));
        let (context, span) = match loads.first() {
            Some((_, first)) => (
                first.context_of_body(loads.iter().map(|(_, lookup)| lookup.subject.key.clone()).collect(), &slots),
                first.count_load(loads.iter().any(|(_, lookup)| lookup.is_unlocked())),
            ),
            None => (Context::current(), tracing::Span::none()),
        };
        let mut loaded: HashMap<Id, T> = match F::split(context.clone().around(body).instrument(span).await) {
            Ok(success) => F::into_value(success).into_iter().collect(),
            Err(output) => {
                loads.first().inspect(|(_, first)| first.time_load(false));
                let old: Vec<(usize, Stored)> =
                    loads.iter_mut().filter_map(|(place, lookup)| Some((*place, lookup.fail()?))).collect();
                // A map with gaps would pass for an answer in which those ids do not exist.
                if old.len() < missing.len() {
                    return output;
                }
                found.extend(
                    old.into_iter()
                        .filter_map(|(place, old)| Some((missing[place].clone(), rules.typed.restore(old)??))),
                );
                return in_order::<F, _, _>(&asked, found);
            }
        };
        drop(slots);
        loads.first().inspect(|(_, first)| first.time_load(true));
        // A row under an id that nobody asked for may be the answer to an id without a row, as "ada" is to "Ada".
        // No entry can say that, so then nothing is stored. Otherwise such a row is left out, as it is on a hit.
        if loaded.keys().any(|id| !asked.contains_key(id)) && missing.iter().any(|id| !loaded.contains_key(id)) {
            for (_, mut lookup) in loads {
                lookup.subject.refuse(&"the body returned a row under an id that it was not given");
                lookup.give_up();
            }
            found.retain(|(id, _)| !loaded.contains_key(id));
            found.extend(loaded);
            return in_order::<F, _, _>(&asked, found);
        }
        let finish = |(place, lookup): Item| {
            let loaded = rules.apply(&lookup.subject, loaded.get(&missing[place]));
            (lookup, Loaded { is_from_backup: context.has_used_backup(), ..loaded })
        };
        let stored = many::finish_all(loads.into_iter().map(finish).collect());
        stored.await;
        found.extend(missing.into_iter().filter_map(|id| loaded.remove(&id).map(|value| (id, value))));
        in_order::<F, _, _>(&asked, found)
    }
}

/// The rows in the order of the caller's ids, so that a map that keeps order is the same on a hit and on a miss.
fn in_order<F, Id: Eq + Hash, T>(asked: &Asked<Id>, mut rows: Vec<(Id, T)>) -> F::Output
where
    F: RequiredForm<Value: Map<Id = Id, Value = T>>,
{
    rows.sort_by_cached_key(|(id, _)| asked.get(id).copied().unwrap_or(usize::MAX));
    F::from_value(rows.into_iter().collect())
}
