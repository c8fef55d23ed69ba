//! The body as a `'static` future, for `background`, `soft_timeout` and `detach`.
//!
//! ```text
//! async fn find(&self, name: &str) { self.query(name) }
//! ```
//! runs as
//! ```text
//! let (this, name) = (self.to_owned(), name.to_owned());
//! async move { let (this, name) = (this.borrow(), name.borrow()); this.query(name) }
//! ```

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::ext::IdentExt;
use syn::{Ident, Receiver, ReceiverKind, Type};

use super::{Expansion, at, hygienic};
use crate::options::Detach;
use crate::signature::Argument;
use crate::tokens;

impl Expansion<'_> {
    /// Binds `__body`.
    pub(super) fn owned_body(&self) -> TokenStream {
        let (mut copies, mut borrows) = (TokenStream::new(), TokenStream::new());
        let mut copy = |cfgs: &[syn::Attribute], from: &Ident, to: &Ident, ty: TokenStream| {
            let owned = Ident::new(&format!("__owned_{}", from.unraw()), Span::mixed_site());
            let to_owned = self.to_owned_trait(from.span());
            copies.extend(quote_spanned! {at(from.span())=>
                #(#cfgs)* let #owned = <#ty as #to_owned>::to_owned(#from);
            });
            borrows.extend(hygienic!(#(#cfgs)* let #to: &#ty = ::core::borrow::Borrow::borrow(&#owned);));
        };
        let mut body = self.function.body.clone();
        if let Some(receiver) = self.function.signature.receiver()
            && tokens::find(&body, "self").is_some()
            && let Some(ty) = borrowed_receiver(receiver)
        {
            // No `__`, since a macro in the body may print this name, as `tracing::info!(self.id)` does.
            let this = Ident::new("this", Span::mixed_site());
            copy(&[], &Ident::new("self", receiver.self_token.span), &this, ty);
            body = tokens::rename_self(body, &this);
        }
        for argument in &self.function.arguments {
            if let Some(Type::Reference(reference)) = &argument.ty
                && reference.lifetime.as_ref().is_none_or(|lifetime| lifetime.ident != "static")
                && self.function.body_may_use(&argument.name)
            {
                let ty = &reference.elem;
                copy(&argument.cfgs, &argument.name, &argument.name, quote!(#ty));
            }
        }
        let (checks, future) = (self.send_checks(), self.future(&borrows, body));
        hygienic!(#checks #copies let __body = #future;)
    }

    fn to_owned_trait(&self, span: Span) -> TokenStream {
        let private = self.private(span);
        match self.options.detach {
            Detach::ByDefault => quote_spanned!(at(span)=> #private::CopyIntoTask<_>),
            _ => quote_spanned!(at(span)=> ::std::borrow::ToOwned),
        }
    }

    /// Where the user asked for no task, these errors say why there is one.
    fn send_checks(&self) -> TokenStream {
        if self.options.detach != Detach::ByDefault {
            return TokenStream::new();
        }
        let private = self.private(self.output_span());
        let mut checks = quote_spanned!(self.output_span()=> #private::moves_into_task(__shape.no_output().as_ref()););
        for Argument { name, cfgs, ty, .. } in &self.function.arguments {
            if !matches!(ty, Some(Type::Reference(_))) && self.function.body_may_use(name) {
                let private = self.private(name.span());
                checks.extend(quote_spanned! {at(name.span())=>
                    #(#cfgs)* #private::moves_into_task(::core::option::Option::Some(&#name));
                });
            }
        }
        checks
    }
}

/// What a receiver such as `&self` or `self: &Arc<Self>` points to.
fn borrowed_receiver(receiver: &Receiver) -> Option<TokenStream> {
    match &receiver.kind {
        ReceiverKind::Reference(..) => Some(quote_spanned!(at(receiver.self_token.span)=> Self)),
        ReceiverKind::Typed(_, ty) => match &**ty {
            Type::Reference(syn::TypeReference { elem, .. }) => Some(quote!(#elem)),
            _ => None,
        },
        _ => None,
    }
}
