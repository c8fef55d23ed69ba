//! Key templates such as `"user:<id>"`.

use proc_macro2::Span;
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream};
use syn::{Error, Ident, LitStr, Member, Result};

pub(crate) struct Template {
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
    pub fields: Vec<Member>,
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
        (!first.hashed && placeholders.next().is_none()).then_some(first)
    }

    /// The text before the only placeholder, if nothing follows that.
    pub fn head(&self) -> Option<(&str, &Placeholder)> {
        let head = match &self.segments[..] {
            [Segment::Text(text), _] => text,
            [_] => "",
            _ => return None,
        };
        Some((head, self.only_placeholder()?))
    }

    pub fn mentions(&self, name: &str) -> bool {
        self.placeholders().any(|placeholder| placeholder.root == name)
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
        Ok(Self { span, segments })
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
        let placeholder = placeholder(inside, span).ok_or_else(|| {
            format!(
                "`<{}>` is not a placeholder: write `<arg>`, `<arg.field>`, `<T::CONST>` or `<#arg>`",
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

fn placeholder(inside: &str, span: Span) -> Option<Placeholder> {
    let inside = inside.trim();
    let hashed = inside.strip_prefix('#');
    let mut steps = hashed.unwrap_or(inside).split('.').map(str::trim);
    let mut path = steps.next()?.split("::").map(|name| identifier(name, span));
    let root = path.next()??.unraw().to_string();
    let field = |name: &str| match name.parse() {
        Ok(index) => Some(Member::Unnamed(syn::Index { index, span })),
        Err(_) => identifier(name, span).map(Member::Named),
    };
    Some(Placeholder {
        hashed: hashed.is_some(),
        root,
        constant: path.collect::<Option<_>>()?,
        fields: steps.map(field).collect::<Option<_>>()?,
        span,
    })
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
