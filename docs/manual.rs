//! Compiles the Rust in the manual.

#![cfg(doctest)]

macro_rules! pages {
    ($folder:literal: $($page:ident)*) => {$(
        #[doc = include_str!(concat!($folder, "/", stringify!($page), ".md"))]
        mod $page {}
    )*};
}
pages!("guide": failures writes tenants following auto warming recipes locks testing);
pages!("reference": options values settings servers operations);

#[doc = include_str!("../README.md")]
mod readme {}
