//! Compiles the Rust in the manual.

#![cfg(doctest)]

macro_rules! pages {
    ($($page:ident)*) => {$(
        #[doc = include_str!(concat!(stringify!($page), ".md"))]
        mod $page {}
    )*};
}
pages!(failures options values writes tenants following warming settings servers operations recipes locks testing);

#[doc = include_str!("../README.md")]
mod readme {}
