//! Code that builds a key from a template.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::parse::{ParseStream, Parser};
use syn::{Ident, Path, Result, Token};

use super::{at, hygienic, operand};
use crate::options::{Named, Options};
use crate::signature::Function;
use crate::template::{Placeholder, Segment, Template, identifier};
use crate::tokens;

pub(super) struct Keys<'a> {
    pub runtime: TokenStream,
    /// The identifiers that placeholders stand for. They carry the hygiene that a name inside a
    /// string lacks.
    names: Vec<Ident>,
    key: Option<&'a Template>,
    /// A function has a `<result>`, and imports the hidden module under a short name to keep its expansion readable.
    is_in_function: bool,
}

/// Parts of keys that are written before the body, for keys that are finished after it.
#[derive(Default)]
pub(super) struct Fragments {
    pub statements: TokenStream,
    count: usize,
}

impl Fragments {
    /// `write` appends to `__key`, and so does the statement that this gives.
    pub fn add(&mut self, private: &TokenStream, write: &TokenStream) -> TokenStream {
        self.count += 1;
        let fragment = tokens::numbered("__fragment", self.count);
        self.statements
            .extend(hygienic!(let #fragment = { let mut __key = #private::KeyBuilder::new(); #write __key };));
        hygienic!(__key.append(&#fragment);)
    }
}

/// `key!("user:<id>")`, or `key!("user:<id>", crate = path)`.
pub(crate) fn key_macro(input: TokenStream) -> Result<TokenStream> {
    let parser = |input: ParseStream| {
        let template: Template = input.parse()?;
        input.parse::<Option<Token![,]>>()?;
        let mut runtime = None;
        if input.parse::<Option<Token![crate]>>()?.is_some() {
            input.parse::<Token![=]>()?;
            runtime = Some(input.parse()?);
        } else if !input.is_empty() {
            return Err(input.error("name variables inside the template, like `key!(\"user:<id>\")`"));
        }
        if template.list().is_some() {
            return Err(syn::Error::new(template.span, "`[]` is for a function's result: write a loop around `key!`"));
        }
        let keys =
            Keys { runtime: runtime_path(runtime.as_ref()), names: Vec::new(), key: None, is_in_function: false };
        Ok(keys.build(&template))
    };
    parser.parse2(input)
}

fn runtime_path(renamed: Option<&Path>) -> TokenStream {
    renamed.map_or_else(|| quote!(::cacheable_runtime), ToTokens::to_token_stream)
}

impl<'a> Keys<'a> {
    pub fn of_function(options: &'a Options, function: &Function) -> Self {
        let item = options.each.iter().map(|each| each.item.clone());
        let arguments = function.arguments.iter().map(|argument| argument.name.clone());
        let receiver = function.signature.receiver().map(|receiver| Ident::new("self", receiver.self_token.span));
        Self {
            runtime: runtime_path(options.runtime.as_ref()),
            names: item.chain(arguments).chain(receiver).collect(),
            key: options.keys.first(),
            is_in_function: true,
        }
    }

    /// The runtime's hidden module, at `span` so that errors point there.
    pub fn private(&self, span: Span) -> TokenStream {
        let runtime = &self.runtime;
        if self.is_in_function { quote_spanned!(at(span)=> __rt) } else { quote!(#runtime::__private) }
    }

    pub fn build(&self, template: &Template) -> TokenStream {
        self.build_with(template, |placeholder| self.write(placeholder))
    }

    /// Builds a key, with `write` giving the statement that appends a placeholder to `__key`.
    pub fn build_with(&self, template: &Template, write: impl FnMut(&Placeholder) -> TokenStream) -> TokenStream {
        let statements = self.statements(template, &quote!(new), write);
        hygienic!({ #statements __key.finish() })
    }

    /// Binds `__key` to a builder that holds the whole text.
    pub fn statements(
        &self,
        template: &Template,
        constructor: &TokenStream,
        mut write: impl FnMut(&Placeholder) -> TokenStream,
    ) -> TokenStream {
        let private = self.private(Span::call_site());
        let steps = template.segments.iter().map(|segment| match segment {
            Segment::Text(text) => hygienic!(__key.literal(#text);),
            Segment::Placeholder(placeholder) => write(placeholder),
        });
        hygienic! {
            let mut __key = #private::KeyBuilder::#constructor();
            #(#steps)*
        }
    }

    pub fn write(&self, placeholder: &Placeholder) -> TokenStream {
        let (private, value) = (self.private(placeholder.span), self.value(placeholder));
        if placeholder.hashed {
            quote_spanned!(at(placeholder.span)=> __key.hash(&#value);)
        } else {
            quote_spanned!(at(placeholder.span)=> #private::part(&#value).write(&mut __key);)
        }
    }

    /// The placeholder's value as an `Option<u64>`.
    pub fn number(&self, placeholder: &Placeholder) -> TokenStream {
        let (private, value) = (self.private(placeholder.span), self.value(placeholder));
        quote_spanned!(at(placeholder.span)=> #private::part(&#value).number())
    }

    /// The value that `filter`, `admit` or `queue` names, or else the key's one placeholder.
    pub fn argument(&self, named: &Named) -> TokenStream {
        match &named.argument {
            Some(expression) => operand(expression),
            None => self.key.and_then(Template::only_placeholder).map(|only| self.value(only)).unwrap_or_default(),
        }
    }

    /// Gives the statement that passes each key of a template with `<result>` to `take`. The body may consume the
    /// arguments, so their parts of the key are written out in `before`.
    pub fn each_from_result(&self, template: &Template, before: &mut Fragments, take: &TokenStream) -> TokenStream {
        let key = self.build_with(template, |placeholder| {
            let write = self.write(placeholder);
            if placeholder.root == "result" { write } else { before.add(&self.private(Span::call_site()), &write) }
        });
        let Some(Placeholder { steps, lists, span, .. }) = template.list() else { return hygienic!(#take(#key);) };
        let starts = std::iter::once(&0).chain(lists);
        let loops: Vec<&[TokenStream]> = starts.zip(lists).map(|(&start, &end)| &steps[start..end]).collect();
        let inner = |body, steps: &&[TokenStream]| quote_spanned!(at(*span)=> for __item in __item #(.#steps)*.iter() { #body });
        let loops = loops.iter().rfold(hygienic!(#take(#key);), inner);
        hygienic!(let __item = __result; #loops)
    }

    fn value(&self, placeholder: &Placeholder) -> TokenStream {
        let Placeholder { root, constant, steps, lists, span, .. } = placeholder;
        if let Some(&last) = lists.last() {
            let steps = &steps[last..];
            return quote_spanned!(at(*span)=> __item #(.#steps)*);
        }
        let bound = self.names.iter().find(|name| constant.is_empty() && name.unraw() == root);
        let is_result = self.is_in_function && constant.is_empty() && root == "result";
        let result = is_result.then(|| Ident::new("__result", Span::mixed_site()));
        let mut root = bound.cloned().or(result).or_else(|| identifier(root, *span));
        if let Some(root) = &mut root {
            root.set_span(root.span().located_at(*span));
        }
        quote_spanned!(at(*span)=> #root #(::#constant)* #(.#steps)*)
    }
}
