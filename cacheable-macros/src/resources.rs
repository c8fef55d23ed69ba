//! Types that are named like a way to reach data, and not like data. A read's key may leave such an argument out.

use syn::{GenericArgument, Generics, Path, PathArguments, Type, TypeParamBound};

use crate::signature::bounds_of;

/// How such a type's name ends.
const ENDINGS: &[&str] =
    &["Pool", "Connection", "ConnectionManager", "Conn", "Client", "Executor", "Transaction", "Txn", "Tx"];

/// Types that hold one value, besides those whose names end in `Guard`. `Object` is what deadpool lends.
const WRAPPERS: &[&str] = &[
    "Option",
    "Box",
    "Arc",
    "Rc",
    "Pin",
    "Cow",
    "Mutex",
    "RwLock",
    "RefCell",
    "Ref",
    "RefMut",
    "Object",
    "State",
    "Extension",
    "Data",
];

/// Whether the type is named like a pool, a connection, a client, an executor or a transaction.
pub(crate) fn is_resource(ty: &Type, generics: &Generics) -> bool {
    match ty {
        Type::Group(inner) => is_resource(&inner.elem, generics),
        Type::Paren(inner) => is_resource(&inner.elem, generics),
        Type::Reference(inner) => is_resource(&inner.elem, generics),
        Type::ImplTrait(ty) => ty.bounds.iter().any(is_resource_bound),
        Type::TraitObject(ty) => ty.bounds.iter().any(is_resource_bound),
        Type::Path(ty) if generics.type_params().any(|parameter| ty.path.is_ident(&parameter.ident)) => {
            bounds_of(&ty.path, generics).any(is_resource_bound)
        }
        Type::Path(ty) => {
            let name = last_name(&ty.path);
            if WRAPPERS.contains(&name.as_str()) || name.ends_with("Guard") {
                return last_type_argument(&ty.path).is_some_and(|inner| is_resource(inner, generics));
            }
            has_ending(&name)
        }
        _ => false,
    }
}

fn is_resource_bound(bound: &TypeParamBound) -> bool {
    let TypeParamBound::Trait(bound) = bound else { return false };
    let name = last_name(&bound.path);
    // As in `ConnectionTrait`, `ConnectionLike` and `AsyncConnectionCore`.
    let stem = ["Trait", "Like", "Core"].iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(&name);
    has_ending(stem) || name == "Acquire"
}

fn has_ending(name: &str) -> bool {
    ENDINGS.iter().any(|ending| name.ends_with(ending))
}

fn last_name(path: &Path) -> String {
    path.segments.last().map(|last| last.ident.to_string()).unwrap_or_default()
}

fn last_type_argument(path: &Path) -> Option<&Type> {
    let PathArguments::AngleBracketed(inner) = &path.segments.last()?.arguments else { return None };
    inner.args.iter().rev().find_map(|argument| match argument {
        GenericArgument::Type(ty) => Some(ty),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::is_resource;

    fn is_exempt(ty: &str) -> bool {
        let source = "fn f<'a, C: ConnectionTrait, E, A, R, MyClient: Clone>() \
            where E: Send + sqlx::Executor<'a>, for<'c> &'c mut A: Acquire<'c>, R::Pool: PgExecutor<'a>";
        is_resource(&syn::parse_str(ty).unwrap(), &syn::parse_str::<syn::Signature>(source).unwrap().generics)
    }

    #[test]
    fn resources_are_found_behind_wrappers_and_bounds() {
        let named = ["&PgPool", "sqlx::Pool<Postgres>", "&mut Transaction<'_, Postgres>", "reqwest::Client", "DbConn"];
        let wrapped =
            ["Option<&mut Tx>", "Arc<Mutex<Txn>>", "MutexGuard<'_, PgConnection>", "Object<AsyncPgConnection>"];
        let bounded = ["impl PgExecutor<'_>", "&(impl GenericClient + Sync)", "&mut impl AsyncConnectionCore"];
        let generic = ["Box<dyn Send + Executor>", "&C", "E", "&mut A", "R::Pool"];
        for ty in named.iter().chain(&wrapped).chain(&bounded).chain(&generic) {
            assert!(is_exempt(ty), "{ty}");
        }
    }

    #[test]
    fn data_that_mentions_a_resource_is_none() {
        let named =
            ["ClientId", "&AuthUser", "Ctx", "TransactionKind", "client::Id", "Spool", "ClientCore", "AuthGuard"];
        let holding = ["Vec<Client>", "&[Client]", "(Client, u64)", "Id<Client>", "Option<Vec<Transaction>>"];
        let generic = ["R", "MyClient", "impl Into<Client>", "impl Iterator<Item = Client>"];
        for ty in named.iter().chain(&holding).chain(&generic) {
            assert!(!is_exempt(ty), "{ty}");
        }
    }
}
