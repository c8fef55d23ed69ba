//! Key templates such as `"user:<id>"`.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote};
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::{Error, Expr, Ident, LitFloat, LitStr, Result, Token, token};

use crate::tokens;

pub(crate) struct Template {
    pub text: String,
    pub span: Span,
    pub segments: Vec<Segment>,
}

pub(crate) enum Segment {
    Text(String),
    Placeholder(Placeholder),
}

pub(crate) struct Placeholder {
    /// `<#query>`: a hash of the value stands in the key.
    pub hashed: bool,
    /// The first name, without `r#`: an argument, `self`, `result` or a type.
    pub root: String,
    /// What follows the root in `<T::CONST>`.
    pub constant: Vec<Ident>,
    /// The fields and method calls after that, each without its dot.
    pub steps: Vec<TokenStream>,
    /// For each `[]`, which stands for each item of a list: how many steps come before it.
    pub lists: Vec<usize>,
    pub has_call: bool,
    pub span: Span,
}

impl Template {
    pub fn placeholders(&self) -> impl Iterator<Item = &Placeholder> {
        self.segments.iter().filter_map(|segment| match segment {
            Segment::Placeholder(placeholder) => Some(placeholder),
            Segment::Text(_) => None,
        })
    }

    pub fn only_placeholder(&self) -> Option<&Placeholder> {
        let mut placeholders = self.placeholders();
        let first = placeholders.next()?;
        (!first.hashed && first.lists.is_empty() && placeholders.next().is_none()).then_some(first)
    }

    /// The text before the only placeholder, if nothing follows that and it calls no method.
    pub fn head(&self) -> Option<(&str, &Placeholder)> {
        let head = match &self.segments[..] {
            [Segment::Text(text), _] => text,
            [_] => "",
            _ => return None,
        };
        Some((head, self.only_placeholder().filter(|only| !only.has_call)?))
    }

    /// A placeholder with `[]`, if there is one. All such go through the same list.
    pub fn list(&self) -> Option<&Placeholder> {
        self.placeholders().find(|placeholder| !placeholder.lists.is_empty())
    }

    pub fn mentions(&self, name: &str) -> bool {
        self.placeholders().any(|placeholder| placeholder.mentions(name))
    }
}

impl Placeholder {
    pub fn mentions(&self, name: &str) -> bool {
        let steps = &self.steps;
        self.root == name || tokens::find(&quote!(#(.#steps)*), name).is_some()
    }

    /// The text up to its last `[]`.
    fn path_of_list(&self) -> Option<String> {
        let steps = &self.steps[..*self.lists.last()?];
        Some(format!("{:?} {}", self.lists, quote!(#(.#steps)*)))
    }

    fn parse(input: ParseStream, span: Span) -> Result<Self> {
        let name = || {
            let name = Ident::parse_any(input)?;
            identifier(&name.to_string(), span).ok_or_else(|| input.error("not a name"))
        };
        let hashed = input.parse::<Option<Token![#]>>()?.is_some();
        let root = name()?.unraw().to_string();
        let mut placeholder =
            Self { hashed, root, constant: Vec::new(), steps: Vec::new(), lists: Vec::new(), has_call: false, span };
        while input.parse::<Option<Token![::]>>()?.is_some() {
            placeholder.constant.push(name()?);
        }
        while !input.is_empty() {
            if input.peek(token::Bracket) && placeholder.root == "result" {
                let inside;
                syn::bracketed!(inside in input);
                inside.parse::<syn::parse::Nothing>()?;
                placeholder.lists.push(placeholder.steps.len());
                continue;
            }
            input.parse::<Token![.]>()?;
            // `pair.0.1` ends in one token.
            let mut step = if input.peek(LitFloat) || input.peek(syn::LitInt) {
                input.parse::<syn::Lit>()?.into_token_stream()
            } else {
                name()?.into_token_stream()
            };
            if input.peek(token::Paren) {
                let inside;
                let parentheses = syn::parenthesized!(inside in input);
                let arguments = Punctuated::<Expr, Token![,]>::parse_terminated(&inside)?;
                parentheses.surround(&mut step, |step| arguments.to_tokens(step));
                placeholder.has_call = true;
            }
            placeholder.steps.push(step);
        }
        Ok(placeholder)
    }
}

impl Parse for Template {
    fn parse(input: ParseStream) -> Result<Self> {
        if !input.peek(LitStr) {
            return Err(input.error("expected a template in quotes, like \"user:<id>\""));
        }
        let literal: LitStr = input.parse()?;
        let span = literal.span();
        let segments = split(&literal.value(), span).map_err(|message| Error::new(span, message))?;
        let template = Self { text: literal.value(), span, segments };
        let list = template.list().and_then(Placeholder::path_of_list);
        if template.placeholders().filter_map(Placeholder::path_of_list).any(|other| Some(other) != list) {
            return Err(Error::new(span, "the placeholders with `[]` in one template must go through the same list"));
        }
        Ok(template)
    }
}

fn split(mut rest: &str, span: Span) -> std::result::Result<Vec<Segment>, String> {
    if rest.trim().is_empty() {
        return Err("the template is empty: write one like \"user:<id>\"".into());
    }
    let mut segments = Vec::new();
    let mut after_placeholder = false;
    while !rest.is_empty() {
        let (text, tail) = rest.split_at(rest.find('<').unwrap_or(rest.len()));
        check_text(text)?;
        if !text.is_empty() {
            segments.push(Segment::Text(text.to_owned()));
        }
        let Some(tail) = tail.strip_prefix('<') else { break };
        if after_placeholder && !text.contains(':') {
            return Err("put a `:` between placeholders, or different arguments could make one key".into());
        }
        let (inside, tail) = tail.split_once('>').ok_or("a `<` lacks its `>`")?;
        let parsed = LitStr::new(inside, span).parse_with(|input: ParseStream| Placeholder::parse(input, span));
        let placeholder = parsed.map_err(|_| {
            format!(
                "`<{}>` is not a placeholder: write `<arg>`, `<arg.field>`, `<arg.method()>`, `<T::CONST>` or `<#arg>`",
                inside.escape_debug()
            )
        })?;
        segments.push(Segment::Placeholder(placeholder));
        after_placeholder = true;
        rest = tail;
    }
    Ok(segments)
}

fn check_text(text: &str) -> std::result::Result<(), &'static str> {
    if text.contains(['{', '}']) {
        Err("a key cannot hold braces: a placeholder is written `<id>`")
    } else if text.split('#').skip(1).any(|rest| rest.starts_with(char::is_alphabetic)) {
        Err("`#id` is not a placeholder: write `<id>`")
    } else if text.contains('>') {
        Err("a `>` lacks its `<`")
    } else if text.contains(char::is_control) {
        Err("a key cannot hold control characters")
    } else {
        Ok(())
    }
}

/// Reads a name, making a keyword raw: `<item.type>` means `item.r#type`.
pub(crate) fn identifier(name: &str, span: Span) -> Option<Ident> {
    let name = name.trim();
    if ["self", "Self", "crate", "super"].contains(&name) {
        return Some(Ident::new(name, span));
    }
    let mut ident: Ident = syn::parse_str(name).or_else(|_| syn::parse_str(&format!("r#{name}"))).ok()?;
    ident.set_span(span);
    Some(ident)
}
