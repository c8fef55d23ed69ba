//! What a function returns: `Result<Option<T>, E>`, `Result<T, E>`, `Option<T>` or `T`.
//!
//! The macro sees only tokens, which an alias would fool. So it calls `probe::<R>().shape()`, and
//! method resolution walks a chain of `Deref`s to the first impl that fits `R`.

use std::convert::identity;
use std::marker::PhantomData;

use crate::base::Overloaded;

/// How to take a function's output apart, and put it back together.
pub trait Form {
    type Output;
    /// The output without its `Result`. Unlike an error, it may be held across an await.
    type Success;
    type Value;
    const IS_OPTIONAL: bool;

    /// Gives the output back if it is an error.
    fn split(output: Self::Output) -> Result<Self::Success, Self::Output>;
    fn wrap(success: Self::Success) -> Self::Output;
    fn value(success: &Self::Success) -> Option<&Self::Value>;
    /// `None` if the value is absent and the output has no way to say so.
    fn join(value: Option<Self::Value>) -> Option<Self::Output>;
}

/// A form that cannot answer `None`.
#[diagnostic::on_unimplemented(
    message = "a batch returns a map, or a `Result` of one",
    label = "leave absent ids out of the map"
)]
pub trait RequiredForm: Form {
    fn into_value(success: Self::Success) -> Self::Value;
    fn from_value(value: Self::Value) -> Self::Output;
}

#[diagnostic::on_unimplemented(
    message = "this option needs a function that can answer `None`",
    label = "return `Option<T>` or `Result<Option<T>, E>`"
)]
pub trait OptionalForm {}

#[diagnostic::on_unimplemented(
    message = "`fallback_if` needs a function that can fail",
    label = "return `Result<T, E>`"
)]
pub trait FallibleForm: Form {
    type Error;

    fn error(output: &Self::Output) -> Option<&Self::Error>;
}

pub struct ResultOption<T, E>(PhantomData<(T, E)>);
pub struct Fallible<T, E>(PhantomData<(T, E)>);
pub struct Optional<T>(PhantomData<T>);
pub struct Plain<T>(PhantomData<T>);

#[diagnostic::do_not_recommend]
impl<T, E> OptionalForm for ResultOption<T, E> {}
#[diagnostic::do_not_recommend]
impl<T> OptionalForm for Optional<T> {}

/// A form is what it is outside, a `Result` or not, and what it is inside, an `Option` or not.
macro_rules! form {
    ([$($generics:ident),*] $form:ty = $output:ty, $split:expr, $wrap:expr; $success:ty, $is_optional:literal, $value:expr, $join:expr) => {
        impl<$($generics),*> Form for $form {
            type Output = $output;
            type Success = $success;
            type Value = T;
            const IS_OPTIONAL: bool = $is_optional;

            fn split(output: $output) -> Result<$success, $output> {
                $split(output)
            }

            fn wrap(success: $success) -> $output {
                $wrap(success)
            }

            fn value(success: &$success) -> Option<&T> {
                $value(success)
            }

            fn join(value: Option<T>) -> Option<$output> {
                $join(value).map($wrap)
            }
        }
    };
}
form!([T, E] ResultOption<T, E> = Result<Option<T>, E>, split_result, Ok; Option<T>, true, Option::as_ref, Some);
form!([T, E] Fallible<T, E> = Result<T, E>, split_result, Ok; T, false, Some, identity);
form!([T] Optional<T> = Option<T>, Ok, identity; Option<T>, true, Option::as_ref, Some);
form!([T] Plain<T> = T, Ok, identity; T, false, Some, identity);

fn split_result<T, E>(output: Result<T, E>) -> Result<T, Result<T, E>> {
    output.map_err(Err)
}

#[diagnostic::do_not_recommend]
impl<T, E> RequiredForm for Fallible<T, E> {
    fn into_value(success: T) -> T {
        success
    }

    fn from_value(value: T) -> Self::Output {
        Ok(value)
    }
}

#[diagnostic::do_not_recommend]
impl<T> RequiredForm for Plain<T> {
    fn into_value(success: T) -> T {
        success
    }

    fn from_value(value: T) -> Self::Output {
        value
    }
}

#[diagnostic::do_not_recommend]
impl<T, E> FallibleForm for ResultOption<T, E> {
    type Error = E;

    fn error(output: &Self::Output) -> Option<&E> {
        output.as_ref().err()
    }
}

#[diagnostic::do_not_recommend]
impl<T, E> FallibleForm for Fallible<T, E> {
    type Error = E;

    fn error(output: &Self::Output) -> Option<&E> {
        output.as_ref().err()
    }
}

/// A [`Form`] as a value of no size, which is `Send` whatever the error type.
pub struct Shape<F>(PhantomData<fn() -> F>);

impl<F> Clone for Shape<F> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<F> Copy for Shape<F> {}

impl<F: Form> Shape<F> {
    pub(crate) const NEW: Self = Self(PhantomData);

    #[inline]
    pub fn no_output(self) -> Option<F::Output> {
        None
    }

    /// Gives a closure that is never called the value's type.
    pub fn no_value<'a>(self) -> Option<&'a F::Value> {
        None
    }

    pub fn returns_option(self)
    where
        F: OptionalForm,
    {
    }

    pub fn overloaded(self, overloaded: Overloaded, handler: impl FnOnce(Overloaded) -> F::Output) -> F::Output {
        handler(overloaded)
    }
}

/// Tries the forms from `RANK` down.
pub struct Probe<R: ?Sized, const RANK: u8>(PhantomData<fn(&R)>);

#[inline]
#[doc(hidden)]
pub fn probe<R>() -> Probe<R, 2> {
    Probe(PhantomData)
}

impl<T, E> Probe<Result<Option<T>, E>, 2> {
    pub fn shape(&self) -> Shape<ResultOption<T, E>> {
        Shape::NEW
    }
}

impl<T, E> Probe<Result<T, E>, 1> {
    pub fn shape(&self) -> Shape<Fallible<T, E>> {
        Shape::NEW
    }
}

impl<T> Probe<Option<T>, 1> {
    pub fn shape(&self) -> Shape<Optional<T>> {
        Shape::NEW
    }
}

impl<T> Probe<T, 0> {
    pub fn shape(&self) -> Shape<Plain<T>> {
        Shape::NEW
    }
}

crate::base::falls_back!(Probe: 2 => 1, 1 => 0);

impl<T> crate::value::Typed<T> {
    /// The value as a function of this form returns it.
    pub fn output<F: Form<Value = T>>(&self, value: crate::value::Stored) -> Option<F::Output> {
        F::join(self.restore(value)?)
    }
}
