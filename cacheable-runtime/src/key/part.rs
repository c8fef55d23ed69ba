//! What can stand in a placeholder.
//!
//! As in `shape`, method resolution picks the first wrapper that fits: integers and strings, then
//! anything `Display`, then options and lists.

use std::fmt::Display;
use std::ops::Deref;

use super::KeyBuilder;

/// Types whose text is written without the formatting machinery.
pub trait Direct {
    fn write_to(&self, key: &mut KeyBuilder);

    #[inline(always)]
    fn number(&self) -> Option<u64> {
        None
    }
}

macro_rules! direct_integers {
    ($method:ident($wide:ty): $($integer:ty)*) => {$(
        impl Direct for $integer {
            #[inline(always)]
            fn write_to(&self, key: &mut KeyBuilder) {
                match <$wide>::try_from(*self).ok() {
                    Some(number) => key.$method(number),
                    None => key.display(self, false),
                }
            }

            #[inline(always)]
            fn number(&self) -> Option<u64> {
                u64::try_from(*self).ok()
            }
        }
    )*};
}
direct_integers!(unsigned(u64): u8 u16 u32 u64 u128 usize);
direct_integers!(signed(i64): i8 i16 i32 i64 i128 isize);

impl Direct for str {
    #[inline]
    fn write_to(&self, key: &mut KeyBuilder) {
        key.text(self, false);
    }
}

impl Direct for String {
    #[inline]
    fn write_to(&self, key: &mut KeyBuilder) {
        key.text(self, false);
    }
}

impl<T: Direct + ?Sized> Direct for &T {
    #[inline]
    fn write_to(&self, key: &mut KeyBuilder) {
        (**self).write_to(key);
    }

    #[inline(always)]
    fn number(&self) -> Option<u64> {
        (**self).number()
    }
}

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot stand in a key",
    label = "a placeholder is `Display`, or an `Option` or slice of such",
    note = "name a field, as in `<user.id>`, or hash anything `Serialize` with `<#user>`"
)]
pub trait Compound {
    fn write_to(&self, key: &mut KeyBuilder);
}

#[diagnostic::do_not_recommend]
impl<T: Display> Compound for Option<T> {
    fn write_to(&self, key: &mut KeyBuilder) {
        match self {
            Some(value) => key.display(value, false),
            None => key.literal("%none"),
        }
    }
}

#[diagnostic::do_not_recommend]
impl<T: Display> Compound for [T] {
    fn write_to(&self, key: &mut KeyBuilder) {
        if self.is_empty() {
            key.literal("%nil");
        }
        let start = key.key.len();
        for (index, item) in self.iter().enumerate() {
            key.literal(if index == 0 { "" } else { "," });
            key.display(item, true);
        }
        key.end_list(start);
    }
}

#[diagnostic::do_not_recommend]
impl<T: Display> Compound for Vec<T> {
    fn write_to(&self, key: &mut KeyBuilder) {
        self[..].write_to(key);
    }
}

#[diagnostic::do_not_recommend]
impl<T: Display, const N: usize> Compound for [T; N] {
    fn write_to(&self, key: &mut KeyBuilder) {
        self[..].write_to(key);
    }
}

#[diagnostic::do_not_recommend]
impl<T: Compound + ?Sized> Compound for &T {
    fn write_to(&self, key: &mut KeyBuilder) {
        (**self).write_to(key);
    }
}

pub struct AsDirect<'a, T: ?Sized>(AsDisplay<'a, T>);
pub struct AsDisplay<'a, T: ?Sized>(AsCompound<'a, T>);
pub struct AsCompound<'a, T: ?Sized> {
    value: &'a T,
}

#[inline]
#[doc(hidden)]
pub fn part<T: ?Sized>(value: &T) -> AsDirect<'_, T> {
    AsDirect(AsDisplay(AsCompound { value }))
}

impl<T: Direct + ?Sized> AsDirect<'_, T> {
    #[inline]
    pub fn write(&self, key: &mut KeyBuilder) {
        self.value.write_to(key);
    }

    /// The value, if its text is that of a `u64`.
    #[inline(always)]
    pub fn number(&self) -> Option<u64> {
        self.value.number()
    }
}

impl<T: Display + ?Sized> AsDisplay<'_, T> {
    pub fn write(&self, key: &mut KeyBuilder) {
        key.display(&self.value, false);
    }
}

impl<T: ?Sized> AsCompound<'_, T> {
    pub fn write(&self, key: &mut KeyBuilder)
    where
        T: Compound,
    {
        self.value.write_to(key);
    }

    #[inline(always)]
    pub fn number(&self) -> Option<u64> {
        None
    }
}

macro_rules! falls_back {
    ($($from:ident => $to:ident),*) => {$(
        impl<'a, T: ?Sized> Deref for $from<'a, T> {
            type Target = $to<'a, T>;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }
    )*};
}
falls_back!(AsDirect => AsDisplay, AsDisplay => AsCompound);
