//! The option table, and the parser that it drives.

use std::time::Duration;

use proc_macro2::{Span, TokenStream};
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream, Parser};
use syn::punctuated::Punctuated;
use syn::{Error, Expr, Ident, LitBool, LitInt, LitStr, Path, Result, Token, token};

use crate::duration::{self, Jitter};
use crate::reads::{self, Read};
use crate::template::Template;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Attribute {
    Cacheable,
    Batch,
    Put,
    Evict,
}

impl Attribute {
    pub fn name(self) -> &'static str {
        match self {
            Cacheable => "cacheable",
            Batch => "cacheable_batch",
            Put => "cache_put",
            Evict => "cache_evict",
        }
    }
}

use Attribute::{Batch, Cacheable, Evict, Put};

const ALL: &[Attribute] = &[Cacheable, Batch, Put, Evict];
const STORING: &[Attribute] = &[Cacheable, Batch, Put];
const READING: &[Attribute] = &[Cacheable, Batch];
const WRITING: &[Attribute] = &[Put, Evict];

type ParseValue = fn(&mut Options, &Ident, ParseStream) -> Result<()>;

/// Each option: its name, the attributes that take it, and how its value is read.
#[rustfmt::skip]
const TABLE: &[(&str, &[Attribute], ParseValue)] = &[
    ("key",           ALL,           |o, _, i| templates(i).map(|v| o.keys = v)),
    ("tags",          ALL,           |o, _, i| templates(i).map(|v| o.tags = v)),
    ("condition",     ALL,           |o, _, i| code(i).map(|v| o.condition = Some(v))),
    ("cache",         ALL,           |o, _, i| code(i).map(|v| o.cache = Some(v))),
    ("shared",        ALL,           |o, _, i| flag(i).map(|v| o.is_shared = v)),
    ("crate",         ALL,           |o, _, i| assigned(i).map(|v| o.runtime = Some(v))),
    ("ignore",        ALL,           |o, _, i| names(i).map(|v| o.ignored = v)),
    ("policy",        STORING,       |o, _, i| code(i).map(|v| o.base_policy = Some(v))),
    ("unless",        STORING,       |o, _, i| code(i).map(|v| o.unless = Some(v))),
    ("ttl",           STORING,       ttl),
    ("jitter",        STORING,       jitter),
    ("null_ttl",      STORING,       time),
    ("fallback",      STORING,       time),
    ("local",         STORING,       time),
    ("version",       STORING,       number),
    ("lossy",         STORING,       |o, n, i| flag(i).map(|v| o.set(n, Setting::Flag(v)))),
    ("sync",          READING,       |o, n, i| flag(i).map(|v| o.set(n, Setting::Flag(v)))),
    ("wait",          READING,       time),
    ("refresh_ahead", READING,       time),
    ("hot_ttl",       READING,       time),
    ("reads",         READING,       |o, _, i| reads::list(i).map(|v| (o.reads, o.auto) = v)),
    ("trusts",        &[Cacheable],  |o, n, i| reads::trusted(i).map(|v| o.trusts = Some((n.span(), v)))),
    ("outage_ttl",    READING,       time),
    ("fallback_if",   READING,       |o, _, i| code(i).map(|v| o.fallback_if = Some(v))),
    ("max_loads",     READING,       max_loads),
    ("filter",        READING,       |o, _, i| named(i).map(|v| o.filter = Some(v))),
    ("queue",         READING,       |o, _, i| named(i).map(|v| o.queue = Some(v))),
    ("on_overload",   READING,       |o, _, i| code(i).map(|v| o.on_overload = Some(v))),
    ("background",    &[Cacheable],  |o, n, i| flag(i).map(|v| o.background = v.then(|| n.span()))),
    ("soft_timeout",  &[Cacheable],  soft_timeout),
    ("each",          &[Batch],      |o, _, i| assigned(i).map(|v| o.each = Some(v))),
    ("admit",         WRITING,       |o, _, i| named(i).map(|v| o.admit = Some(v))),
    ("detach",        WRITING,       |o, _, i| flag(i).map(|v| o.detach = if v { Detach::Yes } else { Detach::No })),
];

#[derive(Default)]
pub(crate) struct Options {
    pub keys: Vec<Template>,
    pub tags: Vec<Template>,
    pub reads: Vec<Read>,
    /// Where `reads` says `auto`.
    pub auto: Option<Span>,
    pub trusts: Option<(Span, Vec<String>)>,
    pub condition: Option<Expr>,
    pub cache: Option<Expr>,
    pub is_shared: bool,
    pub runtime: Option<Path>,
    pub base_policy: Option<Expr>,
    /// Options that become a call of the `Policy` method with the same name.
    pub policy: Vec<(Ident, Setting)>,
    /// A `Duration`, or a closure that gives one.
    pub ttl_expression: Option<Expr>,
    pub unless: Option<Expr>,
    pub fallback_if: Option<Expr>,
    pub ignored: Vec<Ident>,
    pub max_loads: Option<u32>,
    pub filter: Option<Named>,
    pub queue: Option<Named>,
    pub admit: Option<Named>,
    pub on_overload: Option<Expr>,
    pub background: Option<Span>,
    pub soft_timeout: Option<(Span, Duration)>,
    pub detach: Detach,
    pub each: Option<Each>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Detach {
    #[default]
    Unset,
    No,
    Yes,
    /// It is unset, and the write needs its result.
    ByDefault,
}

pub(crate) enum Setting {
    Time(Duration),
    Never,
    Jitter(Jitter),
    Flag(bool),
    Number(u32),
}

/// `option = "name"` or `option("name", argument)`.
pub(crate) struct Named {
    pub name: LitStr,
    pub argument: Option<Expr>,
}

/// `each = id in ids`.
pub(crate) struct Each {
    pub item: Ident,
    pub list: Ident,
}

impl Parse for Each {
    fn parse(input: ParseStream) -> Result<Self> {
        let item: Ident = input.parse()?;
        if input.parse::<Option<Token![in]>>()?.is_none() {
            return Err(Error::new(item.span(), "write `each = id in ids`"));
        }
        let list = input.parse()?;
        Ok(Self { item, list })
    }
}

impl Options {
    pub fn parse(attribute: Attribute, tokens: TokenStream) -> Result<Self> {
        let parser = |input: ParseStream| {
            let mut options = Self::default();
            let mut seen = Vec::new();
            while !input.is_empty() {
                let name = Ident::parse_any(input)
                    .map_err(|error| Error::new(error.span(), "expected an option, like `key = \"user:<id>\"`"))?;
                if seen.contains(&name) {
                    return Err(Error::new(name.span(), format!("`{name}` is given twice")));
                }
                value_parser(attribute, &name)?(&mut options, &name, input)?;
                seen.push(name);
                if !input.is_empty() {
                    input.parse::<Token![,]>()?;
                }
            }
            Ok(options)
        };
        parser.parse2(tokens)
    }

    pub fn setting(&self, name: &str) -> Option<&(Ident, Setting)> {
        self.policy.iter().find(|(option, _)| option == name)
    }

    pub fn has_reads(&self) -> bool {
        !self.reads.is_empty() || self.auto.is_some()
    }

    /// Whether the body can run in a task of its own.
    pub fn spawns_body(&self) -> bool {
        self.spawning_option().is_some()
    }

    /// The option that lets it.
    pub fn spawning_option(&self) -> Option<&'static str> {
        let options = [
            ("detach", matches!(self.detach, Detach::Yes | Detach::ByDefault)),
            ("background", self.background.is_some()),
            ("soft_timeout", self.soft_timeout.is_some()),
        ];
        options.into_iter().find_map(|(name, is_set)| is_set.then_some(name))
    }

    pub fn ignores(&self, name: &str) -> bool {
        self.ignored.iter().any(|ignored| ignored.unraw() == name)
    }

    fn set(&mut self, name: &Ident, setting: Setting) {
        self.policy.push((name.clone(), setting));
    }
}

fn value_parser(attribute: Attribute, name: &Ident) -> Result<ParseValue> {
    let message = match TABLE.iter().find(|(option, ..)| name == option) {
        Some((_, attributes, parse)) if attributes.contains(&attribute) => return Ok(*parse),
        Some((_, attributes, _)) => {
            format!("`{name}` is an option of #[{}], not of #[{}]", attributes[0].name(), attribute.name())
        }
        None => {
            let known = TABLE.iter().filter(|(_, attributes, _)| attributes.contains(&attribute));
            let known: Vec<String> = known.map(|(option, ..)| (*option).to_owned()).collect();
            format!("unknown option `{name}`: {}", suggest(&name.to_string(), &known))
        }
    };
    Err(Error::new(name.span(), message))
}

/// Names the closest of `known`, or all of them when none is close.
pub(crate) fn suggest(written: &str, known: &[String]) -> String {
    let distance = |name: &&String| strsim::osa_distance(written, name);
    match known.iter().min_by_key(distance) {
        Some(closest) if distance(&closest) <= 2.min(written.len() / 2) => format!("did you mean `{closest}`?"),
        Some(_) => format!("expected one of `{}`", known.join("`, `")),
        None => "there is none to choose from".to_owned(),
    }
}

fn assigned<T: Parse>(input: ParseStream) -> Result<T> {
    input.parse::<Token![=]>()?;
    input.parse()
}

fn code(input: ParseStream) -> Result<Expr> {
    match assigned(input)? {
        Expr::Lit(syn::ExprLit { lit: syn::Lit::Str(text), .. }) => {
            Err(Error::new(text.span(), "write the Rust expression without quotes"))
        }
        expression => Ok(expression),
    }
}

fn quoted_time(input: ParseStream) -> Result<LitStr> {
    input.parse::<Token![=]>()?;
    if !input.peek(LitStr) {
        return Err(input.error("expected a duration in quotes, like \"5m\""));
    }
    input.parse()
}

fn time(options: &mut Options, name: &Ident, input: ParseStream) -> Result<()> {
    options.set(name, Setting::Time(duration::duration(&quoted_time(input)?)?));
    Ok(())
}

fn soft_timeout(options: &mut Options, name: &Ident, input: ParseStream) -> Result<()> {
    options.soft_timeout = Some((name.span(), duration::duration(&quoted_time(input)?)?));
    Ok(())
}

fn jitter(options: &mut Options, name: &Ident, input: ParseStream) -> Result<()> {
    options.set(name, Setting::Jitter(duration::jitter(&quoted_time(input)?)?));
    Ok(())
}

fn ttl(options: &mut Options, name: &Ident, input: ParseStream) -> Result<()> {
    let ahead = input.fork();
    let is_literal = assigned::<syn::Lit>(&ahead).is_ok() && (ahead.is_empty() || ahead.peek(Token![,]));
    if !is_literal {
        options.ttl_expression = Some(assigned(input)?);
        return Ok(());
    }
    let literal = quoted_time(input)?;
    let setting = if duration::is_never(&literal) {
        Setting::Never
    } else {
        match duration::duration(&literal)? {
            Duration::ZERO => {
                return Err(Error::new(
                    literal.span(),
                    "a `ttl` of zero stores nothing: for no expiry, write \"never\"",
                ));
            }
            time => Setting::Time(time),
        }
    };
    options.set(name, setting);
    Ok(())
}

fn number(options: &mut Options, name: &Ident, input: ParseStream) -> Result<()> {
    options.set(name, Setting::Number(assigned::<LitInt>(input)?.base10_parse()?));
    Ok(())
}

fn max_loads(options: &mut Options, _: &Ident, input: ParseStream) -> Result<()> {
    let literal: LitInt = assigned(input)?;
    match literal.base10_parse() {
        Ok(limit @ 1..=1_000_000) => options.max_loads = Some(limit),
        _ => return Err(Error::new(literal.span(), "`max_loads` is from 1 to 1,000,000")),
    }
    Ok(())
}

fn flag(input: ParseStream) -> Result<bool> {
    if input.is_empty() || input.peek(Token![,]) {
        return Ok(true);
    }
    input.parse::<Token![=]>()?;
    if !input.peek(LitBool) {
        return Err(input.error("expected `true` or `false`, without quotes"));
    }
    Ok(input.parse::<LitBool>()?.value)
}

fn templates(input: ParseStream) -> Result<Vec<Template>> {
    input.parse::<Token![=]>()?;
    if !input.peek(token::Bracket) {
        return Ok(vec![input.parse()?]);
    }
    let list;
    syn::bracketed!(list in input);
    Ok(Punctuated::<Template, Token![,]>::parse_terminated(&list)?.into_iter().collect())
}

fn names(input: ParseStream) -> Result<Vec<Ident>> {
    if !input.peek(token::Paren) {
        return Err(input.error("write `ignore(name, other_name)`"));
    }
    let list;
    syn::parenthesized!(list in input);
    Ok(Punctuated::<Ident, Token![,]>::parse_terminated_with(&list, Ident::parse_any)?.into_iter().collect())
}

fn named(input: ParseStream) -> Result<Named> {
    if !input.peek(token::Paren) {
        return Ok(Named { name: assigned(input)?, argument: None });
    }
    let inside;
    syn::parenthesized!(inside in input);
    let name = inside.parse()?;
    inside.parse::<Option<Token![,]>>()?;
    let argument = (!inside.is_empty()).then(|| inside.parse()).transpose()?;
    inside.parse::<Option<Token![,]>>()?;
    Ok(Named { name, argument })
}
