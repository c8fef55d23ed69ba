//! The attributes of `cacheable-runtime`, which re-exports and documents them.
//!
//! Each one goes through the same stages: `options`, `signature`, `checks`, `expand`. No caching
//! logic is generated, only calls into the runtime.

mod checks;
mod detach;
mod duration;
mod expand;
mod options;
mod reads;
mod resources;
mod signature;
mod template;
mod tokens;

use proc_macro::TokenStream;

use crate::options::Attribute;

#[proc_macro_attribute]
pub fn cacheable(options: TokenStream, function: TokenStream) -> TokenStream {
    expand::attribute(Attribute::Cacheable, options.into(), function.into()).into()
}

#[proc_macro_attribute]
pub fn cacheable_batch(options: TokenStream, function: TokenStream) -> TokenStream {
    expand::attribute(Attribute::Batch, options.into(), function.into()).into()
}

#[proc_macro_attribute]
pub fn cache_put(options: TokenStream, function: TokenStream) -> TokenStream {
    expand::attribute(Attribute::Put, options.into(), function.into()).into()
}

#[proc_macro_attribute]
pub fn cache_evict(options: TokenStream, function: TokenStream) -> TokenStream {
    expand::attribute(Attribute::Evict, options.into(), function.into()).into()
}

#[proc_macro]
pub fn key(input: TokenStream) -> TokenStream {
    expand::key_macro(input.into()).unwrap_or_else(syn::Error::into_compile_error).into()
}
