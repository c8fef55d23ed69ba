//! What only the compiler knows about a function's arguments, since the macro sees no more than their types' names.

use std::fmt::Display;
use std::hash::Hash;
use std::marker::PhantomData;

use serde::Serialize;

use crate::key::Compound;

/// As in `shape`, method resolution takes the highest `RANK` whose bounds hold.
pub struct Argument<T: ?Sized, const RANK: u8>(PhantomData<fn(&T)>);

#[inline(always)]
#[doc(hidden)]
pub fn argument<T: ?Sized>(_: &T) -> Argument<T, 4> {
    Argument(PhantomData)
}

/// A value that can be printed, serialized or hashed, as a customer's row that is named `Client` can.
pub struct Data;

/// Any other value, such as a pool.
#[doc(hidden)]
pub struct Opaque;

macro_rules! data {
    ($($rank:literal: [$($bounds:tt)*])*) => {$(
        impl<T: $($bounds)* + ?Sized> Argument<T, $rank> {
            #[inline(always)]
            pub fn nature(&self) -> Data {
                Data
            }
        }
    )*};
}
data!(4: [Serialize] 3: [Display] 2: [Compound] 1: [Hash + Eq]);

impl<T: ?Sized> Argument<T, 0> {
    #[inline(always)]
    pub fn nature(&self) -> Opaque {
        Opaque
    }
}

crate::base::falls_back!(Argument: 4 => 3, 3 => 2, 2 => 1, 1 => 0);

/// `ToOwned`, with an error that says why a write which names no `detach` needs it. `Owned` is a parameter
/// because the compiler drops this message for an associated type.
#[diagnostic::on_unimplemented(
    message = "this write needs its result to change the cache, so it runs in a task with copies of its arguments, but \
               `{Self}` is not `Clone`. With `detach = false` it needs no task, but a caller that hangs up after the \
               statement has committed leaves the old value in the cache",
    label = "this cannot be copied"
)]
#[doc(hidden)]
pub trait CopyIntoTask<Owned> {
    fn to_owned(this: &Self) -> Owned;
}

#[diagnostic::do_not_recommend]
impl<T: ToOwned<Owned = Owned> + ?Sized, Owned> CopyIntoTask<Owned> for T {
    fn to_owned(this: &Self) -> Owned {
        this.to_owned()
    }
}

/// `Send`, with such an error.
#[diagnostic::on_unimplemented(
    message = "this write needs its result to change the cache, so it runs in a task, but `{Self}` is not `Send`. With \
               `detach = false` it needs no task, but a caller that hangs up after the statement has committed leaves \
               the old value in the cache",
    label = "this cannot move between tasks"
)]
pub trait MoveIntoTask {}

#[diagnostic::do_not_recommend]
impl<T: Send> MoveIntoTask for T {}

#[doc(hidden)]
pub fn moves_into_task<T: MoveIntoTask>(_: Option<&T>) {}
