//! Searches and rewrites on raw tokens, which also see inside macro calls.

use proc_macro2::{Delimiter, Group, Ident, Span, TokenStream, TokenTree};
use quote::ToTokens;
use syn::ext::IdentExt;

/// The first use of `name` that is not a field or a method.
pub(crate) fn find(tokens: &impl ToTokens, name: &str) -> Option<Ident> {
    let mut dots = 0;
    for token in tokens.to_token_stream() {
        match &token {
            TokenTree::Ident(ident) if dots != 1 && ident.unraw() == name => return Some(ident.clone()),
            TokenTree::Group(group) => {
                if let Some(found) = find(&group.stream(), name) {
                    return Some(found);
                }
            }
            _ => {}
        }
        dots = if is_punct(&token, '.') { dots + 1 } else { 0 };
    }
    None
}

/// Replaces the receiver `self` by `copy`. Paths such as `self::f`, and the `self` of items
/// nested in the body, stay.
pub(crate) fn rename_self(tokens: TokenStream, copy: &Ident) -> TokenStream {
    let mut tokens = tokens.into_iter().peekable();
    let mut renamed = TokenStream::new();
    let mut in_item = false;
    while let Some(token) = tokens.next() {
        renamed.extend([match token {
            TokenTree::Ident(ident) if ident == "impl" || ident == "trait" || ident == "use" => {
                in_item = true;
                ident.into()
            }
            token if in_item => {
                let is_block = matches!(&token, TokenTree::Group(group) if group.delimiter() == Delimiter::Brace);
                in_item = !is_block && !is_punct(&token, ';');
                token
            }
            TokenTree::Ident(ident) if ident == "self" && !tokens.peek().is_some_and(|next| is_punct(next, ':')) => {
                let mut copy = copy.clone();
                copy.set_span(copy.span().located_at(ident.span()));
                copy.into()
            }
            TokenTree::Group(group) => {
                let mut inner = Group::new(group.delimiter(), rename_self(group.stream(), copy));
                inner.set_span(group.span());
                inner.into()
            }
            token => token,
        }]);
    }
    renamed
}

/// A variable of the expansion's own, of which there can be several.
pub(crate) fn numbered(stem: &str, number: usize) -> Ident {
    Ident::new(&format!("{stem}_{number}"), Span::mixed_site())
}

fn is_punct(token: &TokenTree, symbol: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == symbol)
}
