//! Reading the text that `std::any::type_name` gives.

/// The paths and keywords in a type's name: for `a::B<c::D, u8>`, `a::B`, `c::D` and `u8`.
pub(crate) fn paths_in(name: &str) -> impl Iterator<Item = &str> {
    name.split(|c: char| !(c.is_alphanumeric() || matches!(c, '_' | ':' | '-'))).filter(|path| !path.is_empty())
}
