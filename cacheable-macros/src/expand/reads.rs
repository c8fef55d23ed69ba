//! `reads`: asking the follower about each item, and making its tags.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::Expr;
use syn::spanned::Spanned;

use super::keys::Fragments;
use super::{Expansion, at, hygienic, operand};
use crate::options::Named;
use crate::reads::{Condition, Read};
use crate::template::Placeholder;
use crate::tokens;

impl Expansion<'_> {
    /// Binds `__target` and `__reads`, and `__policy` anew. `first` comes as soon as there is a target.
    pub(super) fn follow(&self, first: &TokenStream) -> TokenStream {
        if !self.options.has_reads() {
            return TokenStream::new();
        }
        let (private, cache) = (self.private(Span::call_site()), self.cache());
        // Its own statement, so that a cache that the first `let` borrows from a temporary lives on.
        let modifiers = Some(self.target_modifiers()).filter(|modifiers| !modifiers.is_empty()).into_iter();
        let types = self.conditions().map(|condition| self.kind(condition, TokenStream::new()));
        let filter_check = self.filter_check();
        hygienic! {
            #filter_check
            let __target = #cache;
            #(let __target = __target #modifiers;)*
            #first
            let __types = [#(#types),*];
            let __reads = #private::Reads::of(__target, __declaration, &__types).await;
            let __policy = &__reads.policy(__policy);
        }
    }

    /// Whether two calls with one key read the same rows.
    pub(super) fn key_decides_rows(&self) -> bool {
        let text = |tokens: TokenStream| tokens.to_string().replace(' ', "");
        // A field of a placeholder would not do, since its `Display` may leave that out.
        let is_in_key = |condition: &Condition| {
            let value = text(condition.value.to_token_stream());
            let is_same = |Placeholder { root, steps, .. }: &Placeholder| {
                value.trim_start_matches(['&', '*']) == format!("{root}{}", text(quote!(#(.#steps)*)))
            };
            self.options.keys[0].placeholders().any(is_same)
        };
        let mut of_arguments = self.options.reads.iter().filter(|read| !self.is_from_result(read));
        of_arguments.all(|read| read.conditions.iter().all(|one| matches!(one.value, Expr::Lit(_)) || is_in_key(one)))
    }

    /// Defines `DECLARATION`, and adds it to the program's list.
    pub(super) fn declaration(&self) -> TokenStream {
        let private = self.private(Span::call_site());
        let reads = self.options.reads.iter().map(|read| self.describe(read));
        let types = self.conditions().map(|condition| match self.stand_ins(condition) {
            Some(stand_ins) => {
                let kind = self.kind(condition, stand_ins);
                quote!(::core::option::Option::Some(#kind))
            }
            None => quote!(::core::option::Option::None),
        });
        hygienic! {
            static DECLARATION: #private::Declaration =
                #private::Declaration { site: &SITE, reads: &[#(#reads),*], types: || ::std::vec![#(#types),*] };
            #private::inventory::submit!(&DECLARATION);
        }
    }

    fn conditions(&self) -> impl Iterator<Item = &Condition> {
        self.options.reads.iter().flat_map(|read| &read.conditions)
    }

    fn describe(&self, read: &Read) -> TokenStream {
        let optional = |text: Option<String>| match text {
            Some(text) => quote!(::core::option::Option::Some(#text)),
            None => quote!(::core::option::Option::None),
        };
        let filter = self.options.filter.as_ref().filter(|filter| self.holds_members(read, filter));
        let (schema, filter) = (optional(read.schema.clone()), optional(filter.map(|filter| filter.name.value())));
        let (private, table, is_from_result) = (self.private(read.span), &read.table, self.is_from_result(read));
        let (selected, columns) = (&read.selected, read.conditions.iter().map(|condition| &condition.column));
        quote!(#private::Read {
            schema: #schema, table: #table, selected: &[#(#selected),*], columns: &[#(#columns),*], filter: #filter,
            is_from_result: #is_from_result
        })
    }

    /// Whether the follower can admit this item's new rows to the filter.
    fn holds_members(&self, read: &Read, filter: &Named) -> bool {
        matches!(&read.conditions[..], [Condition { is_list: false, value, .. }]
            if operand(value).to_string() == self.keys.argument(filter).to_string())
    }

    /// Without admits, the filter would hide every new row.
    fn filter_check(&self) -> Option<TokenStream> {
        let lacks_admits = |filter: &&Named| !self.options.reads.iter().any(|read| self.holds_members(read, filter));
        let message = "the follower admits new rows to the filter, so `reads` needs an item whose only column has the \
            filter's member, like `users(id = id)`";
        Some(
            syn::Error::new(self.options.filter.as_ref().filter(lacks_admits)?.name.span(), message)
                .into_compile_error(),
        )
    }

    /// Only the value's type can tell, and a result or a batch's id has no value yet.
    fn kind(&self, condition: &Condition, stand_ins: TokenStream) -> TokenStream {
        let span = at(condition.value.span());
        let private = self.private(span);
        let each = self.options.each.as_ref();
        let item = each.and_then(|each| {
            let (item, list) = (tokens::find(&condition.value, &each.item.to_string())?, &each.list);
            Some(hygienic!(let #item = #private::item(#list.iter())?;))
        });
        let of_shape = if each.is_some() { quote!(no_row) } else { quote!(no_value) };
        let result = self.result_in(condition).map(|result| hygienic!(let #result = __shape.#of_shape()?;));
        let value = match condition.is_list {
            true => {
                let items = items(&condition.value);
                quote_spanned!(span=> #private::item(#items)?)
            }
            false => operand(&condition.value),
        };
        quote_spanned!(span=> #private::kind(|| { #stand_ins #item #result #private::kind_of(&#value) }))
    }

    /// The user's own `result`, which has its own hygiene.
    pub(super) fn result_in(&self, condition: &Condition) -> Option<syn::Ident> {
        tokens::find(&condition.value, "result").filter(|_| self.function.argument("result").is_none())
    }

    pub(super) fn is_from_result(&self, read: &Read) -> bool {
        read.conditions.iter().any(|condition| self.result_in(condition).is_some())
    }

    /// Adds to an array of tags those of the rows that the arguments name.
    pub(super) fn with_row_tags(&self, declared: TokenStream) -> TokenStream {
        if !self.options.has_reads() {
            return declared;
        }
        let reads = self.options.reads.iter().enumerate().filter(|(_, read)| !self.is_from_result(read));
        let pushes: TokenStream = reads
            .map(|(index, read)| self.push_tags(read, &hygienic!(__reads.item(#index)), |_, write| write))
            .collect();
        let mutable = (!pushes.is_empty()).then(|| quote!(mut));
        hygienic!({ let #mutable __tags = __reads.tags(&#declared); #pushes __tags })
    }

    /// Statements that push to `__tags` those of the rows that `__result` names, or of whole tables if it is `None`.
    pub(super) fn row_tags_of_result(&self, before: &mut Fragments) -> TokenStream {
        let private = self.private(Span::call_site());
        let mut statements = TokenStream::new();
        for (index, read) in self.options.reads.iter().enumerate().filter(|(_, read)| self.is_from_result(read)) {
            let token = tokens::numbered("__token", index);
            before.statements.extend(hygienic!(let #token = __reads.item(#index);));
            let result = read.conditions.iter().find_map(|condition| self.result_in(condition));
            let pushes = self.push_tags(read, &token.to_token_stream(), |condition, write| {
                if self.result_in(condition).is_some() { write } else { before.add(&private, &write) }
            });
            statements.extend(hygienic! {
                match __result {
                    ::core::option::Option::Some(#result) => { #pushes }
                    ::core::option::Option::None => __tags.push(#token.tag_of_absence()),
                }
            });
        }
        statements
    }

    /// `place` is given each column's statement, and gives the one to use for it.
    fn push_tags(
        &self,
        read: &Read,
        token: &TokenStream,
        mut place: impl FnMut(&Condition, TokenStream) -> TokenStream,
    ) -> TokenStream {
        let private = self.private(read.span);
        let mut loops = Vec::new();
        let mut writes = TokenStream::new();
        for (index, condition) in read.conditions.iter().enumerate() {
            let item = tokens::numbered("__item", index);
            let value = if condition.is_list { item.to_token_stream() } else { operand(&condition.value) };
            let write = quote_spanned!(at(condition.value.span())=> #private::column(&mut __key, &#value););
            writes.extend(place(condition, write));
            loops.extend(condition.is_list.then(|| (item, items(&condition.value))));
        }
        let mutable = (!writes.is_empty()).then(|| quote!(mut));
        let push = hygienic!({
            let #mutable __key = #private::KeyBuilder::for_read();
            #writes
            __tags.push(#token.tag(&__key));
        });
        loops.into_iter().rfold(push, |body, (item, items)| hygienic!(for #item in #items { #body }))
    }
}

/// A variable or a field is borrowed. Anything else, such as a call of `map`, is taken as it is.
fn items(list: &Expr) -> TokenStream {
    match list {
        Expr::Path(_) | Expr::Field(_) => quote_spanned!(at(list.span())=> #list.iter()),
        _ => list.to_token_stream(),
    }
}
