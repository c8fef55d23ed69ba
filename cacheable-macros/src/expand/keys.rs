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

pub(super) struct Keys<'a> {
    pub runtime: TokenStream,
    /// The identifiers that placeholders stand for. They carry the hygiene that a name inside a
    /// string lacks.
    names: Vec<Ident>,
    key: Option<&'a Template>,
    /// A function has a `<result>`, and imports the hidden module under a short name to keep its expansion readable.
    is_in_function: bool,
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

    fn value(&self, placeholder: &Placeholder) -> TokenStream {
        let Placeholder { root, constant, steps, span, .. } = placeholder;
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
