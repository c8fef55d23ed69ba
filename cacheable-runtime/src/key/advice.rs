//! Compile-time warnings about arguments. The macro cannot see types, so it calls a method that resolves to a
//! deprecated one if the argument's type calls for the warning.

use std::hash::Hash;
use std::marker::PhantomData;
use std::ops::Deref;

use serde::Serialize;

use super::part::Compound;

/// As in `shape`, method resolution takes the highest `RANK` whose bounds hold.
pub struct Advice<T: ?Sized, const RANK: u8>(PhantomData<fn(&T)>);

impl<T: ?Sized, const RANK: u8> Advice<T, RANK> {
    pub(super) const NEW: Self = Self(PhantomData);
}

#[inline]
#[doc(hidden)]
pub fn advice<T: ?Sized>(_: &T) -> Advice<T, 5> {
    Advice::NEW
}

macro_rules! looks_like_data {
    ($($rank:literal: [$($bounds:tt)*])*) => {$(
        impl<T: $($bounds)* + ?Sized> Advice<T, $rank> {
            #[inline]
            #[deprecated(
                note = "this argument is not in the key, so calls that differ in it share one entry: add `<name>`, \
                        `<name.field>` or `<#name>` to the key, or write `ignore(name)` if it cannot change the answer"
            )]
            pub fn argument_outside_key(&self) {}

            #[inline]
            #[deprecated(
                note = "this argument is used in `condition` but not in the key, so cached calls that differ in it \
                        share one entry: add `<name>` to the key, or write `ignore(name)` if it cannot change the answer"
            )]
            pub fn argument_only_in_condition(&self) {}
        }
    )*};
}
looks_like_data!(5: [Serialize] 4: [Hash + Eq] 3: [std::fmt::Display] 2: [Compound]);

/// A row that is named `Transaction` can be copied or serialized. A database's transaction cannot.
impl<T: Serialize + ?Sized> Advice<T, 5> {
    #[inline]
    pub fn write_in_transaction(&self) {}
}

impl<T: Clone> Advice<T, 1> {
    #[inline]
    pub fn write_in_transaction(&self) {}
}

impl<T: ?Sized> Advice<T, 0> {
    #[inline]
    pub fn argument_outside_key(&self) {}

    #[inline]
    pub fn argument_only_in_condition(&self) {}

    #[inline]
    #[deprecated(note = "this write changes the cache before its transaction commits or rolls back: run the whole \
                         transaction inside `cache.deferred(..)`, and then write `ignore(name)` for this argument")]
    pub fn write_in_transaction(&self) {}
}

macro_rules! falls_back {
    ($($from:literal => $to:literal),*) => {$(
        impl<T: ?Sized> Deref for Advice<T, $from> {
            type Target = Advice<T, $to>;

            #[inline]
            fn deref(&self) -> &Self::Target {
                &Advice(PhantomData)
            }
        }
    )*};
}
falls_back!(5 => 4, 4 => 3, 3 => 2, 2 => 1, 1 => 0);
