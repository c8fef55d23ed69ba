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
use syn::{Ident, ReceiverKind, Type};

use super::{Expansion, at, hygienic};
use crate::tokens;

impl Expansion<'_> {
    /// Binds `__body`.
    pub(super) fn owned_body(&self) -> TokenStream {
        let (mut copies, mut borrows) = (TokenStream::new(), TokenStream::new());
        let mut copy = |cfgs: &[syn::Attribute], from: &Ident, to: &Ident, ty: TokenStream| {
            let owned = Ident::new(&format!("__owned_{}", from.unraw()), Span::mixed_site());
            copies.extend(quote_spanned! {at(from.span())=>
                #(#cfgs)* let #owned = <#ty as ::std::borrow::ToOwned>::to_owned(#from);
            });
            borrows.extend(hygienic!(#(#cfgs)* let #to: &#ty = ::core::borrow::Borrow::borrow(&#owned);));
        };
        let mut body = self.function.body.clone();
        if let Some(receiver) = self.function.signature.receiver()
            && tokens::find(&body, "self").is_some()
            && let Some(ty) = borrowed_receiver(&receiver.kind)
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
        let future = self.future(&borrows, body);
        hygienic!(#copies let __body = #future;)
    }
}

/// What a receiver such as `&self` or `self: &Arc<Self>` points to.
fn borrowed_receiver(kind: &ReceiverKind) -> Option<TokenStream> {
    match kind {
        ReceiverKind::Reference(..) => Some(quote!(Self)),
        ReceiverKind::Typed(_, ty) => match &**ty {
            Type::Reference(syn::TypeReference { elem, .. }) => Some(quote!(#elem)),
            _ => None,
        },
        _ => None,
    }
}
