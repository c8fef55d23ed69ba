//! The items of `reads`, such as `users[name](id = id)`, `shop.posts(author_id in ids)`, `countries` or `auto`.

use proc_macro2::Span;
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::{Error, Expr, Ident, LitStr, Result, Token, token};

/// PostgreSQL cuts longer names.
const MAX_NAME_BYTES: usize = 63;

pub(crate) struct Read {
    pub schema: Option<String>,
    pub table: String,
    /// The columns in brackets.
    pub selected: Vec<String>,
    pub conditions: Vec<Condition>,
    pub span: Span,
}

pub(crate) struct Condition {
    pub column: String,
    /// `column in list`, and not `column = value`.
    pub is_list: bool,
    pub value: Expr,
}

/// The items that name a table, and where the list says `auto`.
pub(crate) fn list(input: ParseStream) -> Result<(Vec<Read>, Option<Span>)> {
    let mut auto = None;
    let mut reads = Vec::new();
    for item in one_or_list(input, item, "name what the function reads, like `[users(id = id)]`, or write `auto`")? {
        match item {
            Item::Auto(span) => auto = Some(span),
            Item::Table(read) => reads.push(read),
        }
    }
    Ok((reads, auto))
}

/// The names in `trusts`.
pub(crate) fn trusted(input: ParseStream) -> Result<Vec<String>> {
    one_or_list(input, name, "name the SQL functions to trust, like `[now]`, or `[waits]`")
}

enum Item {
    Auto(Span),
    Table(Read),
}

fn item(input: ParseStream) -> Result<Item> {
    let ahead = input.fork();
    if ahead.parse::<Token![auto]>().is_ok() && (ahead.is_empty() || ahead.peek(Token![,])) {
        return Ok(Item::Auto(input.parse::<Token![auto]>()?.span));
    }
    input.parse().map(Item::Table)
}

fn one_or_list<T>(input: ParseStream, parse: fn(ParseStream) -> Result<T>, if_empty: &str) -> Result<Vec<T>> {
    input.parse::<Token![=]>()?;
    if !input.peek(token::Bracket) {
        return Ok(vec![parse(input)?]);
    }
    let inside;
    let brackets = syn::bracketed!(inside in input);
    let items: Vec<T> = Punctuated::<T, Token![,]>::parse_terminated_with(&inside, parse)?.into_iter().collect();
    if items.is_empty() { Err(Error::new(brackets.span.join(), if_empty)) } else { Ok(items) }
}

/// As in SQL, a name is lower case unless it is in quotes.
fn name(input: ParseStream) -> Result<String> {
    let span = input.span();
    let name = match input.parse::<Option<LitStr>>()? {
        Some(quoted) => quoted.value(),
        None => Ident::parse_any(input)?.unraw().to_string().to_ascii_lowercase(),
    };
    if name.contains(['(', '=']) {
        return Err(Error::new(span, "write it without quotes, like `users(id = id)`"));
    } else if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(char::is_control) {
        return Err(Error::new(span, "a name has 1 to 63 bytes, and no control characters"));
    }
    Ok(name)
}

impl Parse for Read {
    fn parse(input: ParseStream) -> Result<Self> {
        let span = input.span();
        let first = name(input)?;
        let (schema, table) = match input.parse::<Option<Token![.]>>()? {
            Some(_) => (Some(first), name(input)?),
            None => (None, first),
        };
        let mut selected = Vec::new();
        if input.peek(token::Bracket) {
            let inside;
            let brackets = syn::bracketed!(inside in input);
            selected.extend(Punctuated::<String, Token![,]>::parse_terminated_with(&inside, name)?);
            if selected.is_empty() {
                return Err(Error::new(
                    brackets.span.join(),
                    "name the columns that it reads, or leave the brackets out",
                ));
            }
        }
        let mut conditions = Vec::new();
        if input.peek(token::Paren) {
            let inside;
            syn::parenthesized!(inside in input);
            conditions.extend(Punctuated::<Condition, Token![,]>::parse_terminated(&inside)?);
        }
        Ok(Self { schema, table, selected, conditions, span })
    }
}

impl Parse for Condition {
    fn parse(input: ParseStream) -> Result<Self> {
        let span = input.span();
        let column = name(input)?;
        let is_list = input.parse::<Option<Token![in]>>()?.is_some();
        if !is_list && (input.peek(Token![==]) || input.parse::<Option<Token![=]>>()?.is_none()) {
            let message = format!(
                "write `{column} = value` or `{column} in list`; for any other test, list the table with no columns"
            );
            return Err(Error::new(span, message));
        }
        Ok(Self { column, is_list, value: input.parse()? })
    }
}
