//! Implementations that many types have alike.

/// Makes a method that one rank of `Probe<T, RANK>` lacks resolve to that of the next.
macro_rules! falls_back {
    ($probe:ident: $($from:literal => $to:literal),*) => {$(
        impl<T: ?Sized> std::ops::Deref for $probe<T, $from> {
            type Target = $probe<T, $to>;

            #[inline(always)]
            fn deref(&self) -> &Self::Target {
                &$probe(std::marker::PhantomData)
            }
        }
    )*};
}
pub(crate) use falls_back;

/// A `Debug` that shows only the fields that are named, since others hold closures or secrets.
macro_rules! debug {
    ($type:ident $(<$generic:ident>)? $(, |$this:ident| $field:ident: $value:expr)?) => {
        impl$(<$generic>)? std::fmt::Debug for $type$(<$generic>)? {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                $(let $this = self;)?
                formatter.debug_struct(stringify!($type))$(.field(stringify!($field), &$value))?.finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use debug;
