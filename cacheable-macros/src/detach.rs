//! A write that waits for its result is detached by default, since a caller that hangs up would leave it with no key.

use proc_macro2::Span;
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::visit::Visit;
use syn::{Error, FnArg, Generics, Lifetime, ReceiverKind, Result, Type, TypeParamBound};

use crate::options::{Attribute, Options};
use crate::signature::{Function, bounds_of};
use crate::tokens;

/// Whether the write names something to evict or admit that only its result tells. A put's tags describe the entry
/// that it stores, so a dropped put loses nothing by them.
pub(crate) fn awaits_result(attribute: Attribute, options: &Options, function: &Function) -> bool {
    let evicts = attribute == Attribute::Evict
        && options.keys.iter().chain(&options.tags).any(|template| template.mentions("result"));
    let admits = options.admit.as_ref().is_some_and(|admit| tokens::find(&admit.argument, "result").is_some());
    (evicts || admits) && function.argument("result").is_none()
}

/// Refuses what the signature shows that a task cannot take. The compiler's own errors about lifetimes would not say
/// why there is a task. What only types can tell is left to the runtime's `CopyIntoTask` and `MoveIntoTask`.
pub(crate) fn check_signature(function: &Function) -> Result<()> {
    let generics = &function.signature.generics;
    if let Some(FnArg::Receiver(receiver)) = function.signature.inputs.first()
        && matches!(receiver.kind, ReceiverKind::Reference(_, _, Some(_)))
    {
        return Err(refusal(receiver.self_token.span, "`self` is a `&mut`"));
    }
    for argument in &function.arguments {
        let (name, Some(ty)) = (argument.name.unraw(), &argument.ty) else { continue };
        let fault = match ty {
            Type::Reference(reference) if reference.mutability.is_some() => "is a `&mut`",
            _ if !function.body_may_use(&name) => continue,
            // A copy takes its type from the signature, where `impl` gives it no name.
            Type::Reference(reference) if tokens::find(&reference.elem, "impl").is_some() => "borrows an `impl Trait`",
            Type::Reference(reference) if may_borrow(&reference.elem, generics) => "is not declared `'static`",
            Type::Reference(_) => continue,
            _ if may_borrow(ty, generics) => "is not declared `'static`",
            _ => continue,
        };
        return Err(refusal(argument.name.span(), &format!("`{name}` {fault}")));
    }
    if may_borrow(&function.output, generics) {
        return Err(refusal(function.output.span(), "its result is not declared `'static`"));
    }
    Ok(())
}

fn refusal(span: Span, fault: &str) -> Error {
    let message = format!(
        "this write needs its result to change the cache, so it runs in a task with copies of its arguments, but \
         {fault}. With `detach = false` it needs no task, but a caller that hangs up after the statement has committed \
         leaves the old value in the cache"
    );
    Error::new(span, message)
}

fn may_borrow(ty: &Type, generics: &Generics) -> bool {
    let mut search = BorrowSearch { generics, found: false };
    search.visit_type(ty);
    search.found
}

struct BorrowSearch<'a> {
    generics: &'a Generics,
    found: bool,
}

impl Visit<'_> for BorrowSearch<'_> {
    fn visit_lifetime(&mut self, lifetime: &Lifetime) {
        self.found |= lifetime.ident != "static";
    }

    fn visit_type(&mut self, ty: &Type) {
        match ty {
            Type::Reference(reference) if reference.lifetime.is_none() => self.found = true,
            Type::ImplTrait(ty) => self.found |= !ty.bounds.iter().any(is_static),
            // The references in `fn(&str)` and `dyn Fn(&str)` belong to each call, not to the value.
            Type::FnPtr(_) => {}
            Type::TraitObject(ty) => {
                self.found |=
                    ty.bounds.iter().any(|bound| matches!(bound, TypeParamBound::Lifetime(_)) && !is_static(bound));
            }
            Type::Path(path) if self.generics.type_params().any(|parameter| path.path.is_ident(&parameter.ident)) => {
                self.found |= !bounds_of(&path.path, self.generics).any(is_static);
            }
            _ => syn::visit::visit_type(self, ty),
        }
    }
}

fn is_static(bound: &TypeParamBound) -> bool {
    matches!(bound, TypeParamBound::Lifetime(lifetime) if lifetime.ident == "static")
}
