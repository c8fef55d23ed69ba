//! Code that asks the runtime whether an argument or `self` is in a database's transaction.

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::ext::IdentExt;
use syn::{Expr, Ident, Receiver, ReceiverKind, Type};

use super::{Expansion, hygienic};
use crate::options::{Attribute, Options};
use crate::signature::{Argument, Function, ungroup};
use crate::template::Template;

/// An argument that may hold a transaction.
pub(super) struct Suspect<'a> {
    name: Ident,
    cfgs: &'a [syn::Attribute],
    is_reference: bool,
    /// The argument, or what it points to, can be lent as `&mut`.
    is_mutable: bool,
}

impl<'a> Suspect<'a> {
    /// `ignore(..)` and a leading `_` clear no argument: they speak of the key, and a transaction is never in that.
    pub fn all(attribute: Attribute, options: &Options, function: &'a Function) -> Vec<Self> {
        let is_read = matches!(attribute, Attribute::Cacheable | Attribute::Batch);
        let is_cleared = |name: &Ident| {
            let name = name.unraw().to_string();
            (is_read && is_whole_in_key(options, &name))
                || options.each.as_ref().is_some_and(|each| each.list.unraw() == name)
                || matches!(&options.cache, Some(Expr::Path(cache)) if cache.path.is_ident(&name))
        };
        let arguments = function.arguments.iter().filter(|argument| !is_cleared(&argument.name));
        function.signature.receiver().map(Self::receiver).into_iter().chain(arguments.map(Self::argument)).collect()
    }

    fn receiver(receiver: &Receiver) -> Self {
        let name = Ident::new("self", receiver.self_token.span);
        match &receiver.kind {
            ReceiverKind::Reference(_, _, mutability) => {
                Self { name, cfgs: &[], is_reference: true, is_mutable: mutability.is_some() }
            }
            ReceiverKind::Typed(_, ty) => Self::new(&[], name, Some(ty), receiver.mutability.is_some()),
            _ => Self::new(&[], name, None, receiver.mutability.is_some()),
        }
    }

    fn argument(argument: &'a Argument) -> Self {
        Self::new(&argument.cfgs, argument.name.clone(), argument.ty.as_ref(), argument.is_mutable)
    }

    fn new(cfgs: &'a [syn::Attribute], name: Ident, ty: Option<&Type>, is_mutable: bool) -> Self {
        match ty.map(ungroup) {
            Some(Type::Reference(to)) => Self { name, cfgs, is_reference: true, is_mutable: to.mutability.is_some() },
            _ => Self { name, cfgs, is_reference: false, is_mutable },
        }
    }
}

/// With `<tx.tenant>` in the key, `tx` may still be a transaction.
fn is_whole_in_key(options: &Options, name: &str) -> bool {
    let mut placeholders = options.keys.iter().flat_map(Template::placeholders);
    placeholders.any(|placeholder| placeholder.root == name && placeholder.steps.is_empty())
}

impl Expansion<'_> {
    /// Binds `__transaction`, if there are suspects. No borrow outlives its statement, so the future stays `Send`.
    pub(super) fn transaction_state(&self) -> TokenStream {
        if self.suspects.is_empty() {
            return TokenStream::new();
        }
        let private = self.private(Span::call_site());
        let steps = self.suspects.iter().map(|Suspect { name, cfgs, is_reference, is_mutable }| {
            let place = if *is_reference { quote!(*#name) } else { quote!(#name) };
            let state = if *is_mutable { hygienic!(state_mut(&mut #place)) } else { hygienic!(state(&#place)) };
            let lint = name.to_string().starts_with('_').then(|| quote!(#[allow(clippy::used_underscore_binding)]));
            hygienic!(#(#cfgs)* #lint let __transaction = __transaction.max(#private::inspect(&#place).#state);)
        });
        hygienic!(let __transaction = #private::TransactionState::None; #(#steps)*)
    }
}
