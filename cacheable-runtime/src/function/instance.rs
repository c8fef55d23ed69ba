//! Telling `Repo<Users>::count` from `Repo<Orders>::count`. The attribute cannot see the `impl` around a function,
//! so both build the same key. Each entry therefore records the type arguments that it was loaded for.

use xxhash_rust::xxh3::xxh3_64;

use crate::base::type_names::paths_in;

/// Gives the path of a function with its type arguments, such as `shop::Repo<shop::Users>::count`.
pub(crate) type InstancePath = fn() -> &'static str;

/// One instantiation of a generic `impl`, or one implementor of a trait's default function.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Instance {
    path: InstancePath,
    /// A hash of the type arguments, which is never 0. It is part of the stored format.
    pub id: u16,
}

impl Instance {
    /// `None` outside generic code. `function` is the path without type arguments, such as `shop::Repo<_>::count`.
    /// The function's own type arguments do not count: `find<E: Executor>` has one answer for every `E`.
    pub fn of(function: &str, path: InstancePath) -> Option<Self> {
        let (generic_owner, name) = function.rsplit_once("::")?;
        let full = path();
        let is_name_at = |at: &usize| {
            let rest = full[*at + "::".len()..].strip_prefix(name);
            rest.is_some_and(|rest| rest.starts_with('<') || rest.starts_with("::{{"))
        };
        let owner = &full[..full.rmatch_indices("::").map(|(at, _)| at).find(is_name_at)?];
        if owner == generic_owner {
            return None;
        }
        // Only the arguments are left, so that `Reader<Users>` and `Writer<Users>` agree.
        let names = paths_in(generic_owner).filter(|name| name.contains("::"));
        let mut arguments = names.fold(owner.replace(" as ", ""), |text, name| text.replacen(name, "", 1));
        arguments.retain(|c| !matches!(c, '<' | '>'));
        let hash = xxh3_64(arguments.as_bytes());
        Some(Self { path, id: (hash as u16).max(1) })
    }

    /// Whether the reader at `path` may use what this instance stored.
    pub fn serves(self, function: impl FnOnce() -> &'static str, path: Option<InstancePath>) -> bool {
        // Equal addresses spare a hit the parsing. Unequal ones prove nothing.
        path.is_none_or(|path| {
            std::ptr::fn_addr_eq(path, self.path) || Self::of(function(), path).is_none_or(|own| own.id == self.id)
        })
    }
}
