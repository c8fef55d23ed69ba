//! What a statement's keywords say: whether it begins or ends a transaction, and whether it may write. What it reads is left to
//! the server's own parser.

use std::borrow::Cow;

use smallvec::SmallVec;

/// What one statement may commit. A later one is graver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Written {
    #[default]
    Nothing,
    Rows,
    /// The stream says nothing of it.
    Catalog,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    Begin,
    Commit,
    Rollback,
    Savepoint,
    /// It writes only if a function that it calls does.
    Select,
    Other(Written),
}

/// One text, which can hold several statements.
#[derive(Default)]
pub(super) struct Outline<'a> {
    pub steps: SmallVec<[Step; 2]>,
    /// Each name before a `(` in a `SELECT`, as the catalog would spell it. Keywords such as `in` are among them.
    pub calls: SmallVec<[Cow<'a, str>; 8]>,
    /// The text may have more steps.
    pub is_cut_short: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Token<'a> {
    Word(&'a str),
    QuotedName(&'a str),
    Literal(&'a str),
    Sign(u8),
}

impl Token<'_> {
    fn is(self, keywords: &[&str]) -> bool {
        matches!(self, Self::Word(word) if keywords.iter().any(|keyword| word.eq_ignore_ascii_case(keyword)))
    }
}

impl<'a> Outline<'a> {
    pub fn of(text: &'a str) -> Self {
        let (mut outline, mut tokens) = (Self::default(), Tokens(text));
        while let Some(first) = tokens.find(|token| !matches!(token, Token::Sign(b'(' | b';'))) {
            let mut rest = tokens.by_ref().take_while(|&token| token != Token::Sign(b';')).fuse();
            let steps = if first.is(&["select", "with", "table", "values", "explain"]) {
                &[outline.read_select(first, &mut rest)]
            } else {
                steps_of(first, &rest.by_ref().take(4).collect::<SmallVec<[Token<'_>; 4]>>())
            };
            outline.steps.extend_from_slice(steps);
            // The body of such a function has semicolons, and an `END` that commits nothing.
            if rest.filter(|token| token.is(&["atomic"])).count() > 0 && first.is(&["create"]) {
                outline.is_cut_short = true;
                break;
            }
        }
        outline
    }

    fn read_select(&mut self, first: Token<'a>, rest: impl Iterator<Item = Token<'a>>) -> Step {
        let (mut previous, mut writes, can_write) = (first, false, first.is(&["with", "explain"]));
        for token in rest {
            let is_write =
                can_write && token.is(&["insert", "update", "delete", "merge"]) && !previous.is(&["for", "key"]);
            writes |= is_write || token.is(&["into"]);
            match (previous, token) {
                (Token::Word(name), Token::Sign(b'(')) if name.bytes().any(|letter| letter.is_ascii_uppercase()) => {
                    self.calls.push(name.to_ascii_lowercase().into());
                }
                (Token::Word(name), Token::Sign(b'(')) => self.calls.push(name.into()),
                (Token::QuotedName(name), Token::Sign(b'(')) => self.calls.push(name.replace("\"\"", "\"").into()),
                _ => {}
            }
            previous = token;
        }
        if writes { Step::Other(Written::Rows) } else { Step::Select }
    }
}

/// `next` are the tokens just after the first.
fn steps_of(first: Token<'_>, next: &[Token<'_>]) -> &'static [Step] {
    const HARMLESS: &[&str] = &[
        "set",
        "reset",
        "show",
        "discard",
        "lock",
        "listen",
        "unlisten",
        "notify",
        "declare",
        "fetch",
        "move",
        "close",
        "prepare",
        "deallocate",
        "vacuum",
        "analyze",
        "reindex",
        "checkpoint",
        "comment",
        "refresh",
    ];
    let has = |keywords: &[&str]| next.iter().any(|token| token.is(keywords));
    let second_is = |keywords: &[&str]| next.first().is_some_and(|token| token.is(keywords));
    let is_chained = has(&["chain"]) && !has(&["no"]);
    if first.is(&["insert", "update", "delete", "merge", "copy", "truncate", "call", "execute", "do"]) {
        &[Step::Other(Written::Rows)]
    } else if first.is(&["begin", "start"]) {
        &[Step::Begin]
    } else if first.is(&["commit", "end"]) || (first.is(&["prepare"]) && second_is(&["transaction"])) {
        if is_chained { &[Step::Commit, Step::Begin] } else { &[Step::Commit] }
    } else if first.is(&["savepoint", "release"]) || (first.is(&["rollback"]) && has(&["to"])) {
        &[Step::Savepoint]
    } else if first.is(&["rollback", "abort"]) {
        if is_chained { &[Step::Rollback, Step::Begin] } else { &[Step::Rollback] }
    } else if first.is(HARMLESS) || (first.is(&["create"]) && second_is(&["temp", "temporary"])) {
        &[Step::Other(Written::Nothing)]
    } else {
        &[Step::Other(Written::Catalog)]
    }
}

/// Whether a literal has a word that PostgreSQL reads as the present time or date.
pub(super) fn has_moving_literal(text: &str) -> bool {
    let literals = Tokens(text).filter_map(|token| if let Token::Literal(text) = token { Some(text) } else { None });
    let mut words = literals.flat_map(|text| text.split(|letter: char| !letter.is_ascii_alphabetic()));
    words.any(|word| Token::Word(word).is(&["now", "today", "tomorrow", "yesterday"]))
}

/// Leaves out spaces and comments. A quote that is not closed runs to the end.
struct Tokens<'a>(&'a str);

impl<'a> Tokens<'a> {
    /// Every place is that of an ASCII character, or the end.
    fn take_bytes(&mut self, count: usize) -> &'a str {
        let (taken, rest) = self.0.split_at_checked(count).unwrap_or((self.0, ""));
        self.0 = rest;
        taken
    }

    /// The text between this quote and the one that closes it.
    fn quoted(&mut self, quote: u8, has_backslashes: bool) -> &'a str {
        self.take_bytes(1);
        let (bytes, mut end) = (self.0.as_bytes(), 0);
        while let Some(&byte) = bytes.get(end) {
            let is_escape = (byte == quote && bytes.get(end + 1) == Some(&quote)) || (byte == b'\\' && has_backslashes);
            if byte == quote && !is_escape {
                break;
            }
            end += if is_escape { 2 } else { 1 };
        }
        (self.take_bytes(end), self.take_bytes(1)).0
    }

    /// They can be nested.
    fn skip_comment(&mut self) {
        let (bytes, mut end, mut depth) = (self.0.as_bytes(), 2, 1_usize);
        while let (1.., Some(pair)) = (depth, bytes.get(end..end + 2)) {
            (depth, end) = match pair {
                b"/*" => (depth + 1, end + 2),
                b"*/" => (depth - 1, end + 2),
                _ => (depth, end + 1),
            };
        }
        self.take_bytes(if depth == 0 { end } else { usize::MAX });
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        let is_letter = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_' || !byte.is_ascii();
        loop {
            self.0 = self.0.trim_ascii_start();
            match self.0.as_bytes() {
                [] => return None,
                [b'-', b'-', ..] => drop(self.take_bytes(self.0.find(['\n', '\r']).unwrap_or(usize::MAX))),
                [b'/', b'*', ..] => self.skip_comment(),
                [b'"', ..] => return Some(Token::QuotedName(self.quoted(b'"', false))),
                [b'\'', ..] => return Some(Token::Literal(self.quoted(b'\'', false))),
                [b'e' | b'E', b'\'', ..] => {
                    self.take_bytes(1);
                    return Some(Token::Literal(self.quoted(b'\'', true)));
                }
                [b'$', rest @ ..]
                    if let tag = rest.iter().take_while(|byte| is_letter(byte)).count()
                        && rest.get(tag) == Some(&b'$') =>
                {
                    let quote = self.take_bytes(tag + 2);
                    let (text, rest) = self.0.split_once(quote).unwrap_or((self.0, ""));
                    self.0 = rest;
                    return Some(Token::Literal(text));
                }
                bytes @ [first, ..] if is_letter(first) => {
                    let length = bytes.iter().take_while(|byte| is_letter(byte) || **byte == b'$').count();
                    return Some(Token::Word(self.take_bytes(length)));
                }
                &[sign, ..] => {
                    self.take_bytes(1);
                    return Some(Token::Sign(sign));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Step::{Begin, Commit, Other, Rollback, Savepoint, Select};
    use super::Written::{Catalog, Nothing, Rows};
    use super::*;

    #[test]
    fn each_text_has_its_steps() {
        let cases: &[(&str, &[Step])] = &[
            (
                " /* a /* ; */ commit */ -- end\n(SELECT ';commit', $a$;end$a$, E'\\';end', \";end\") for update;",
                &[Select],
            ),
            ("with a as (select 1 for no key update) table a", &[Select]),
            ("WITH a AS (DELETE FROM t RETURNING *) SELECT 1", &[Other(Rows)]),
            ("Begin isolation level serializable; update t set a = $1; END", &[Begin, Other(Rows), Commit]),
            (
                "rollback work to savepoint a; rollback and no chain; commit and chain",
                &[Savepoint, Rollback, Commit, Begin],
            ),
            ("create function f() returns int begin atomic select 1; end; select 2", &[Other(Catalog)]),
            (
                "set local role a; create temp table t (); alter table t add a int",
                &[Other(Nothing), Other(Nothing), Other(Catalog)],
            ),
            (" ; ", &[]),
        ];
        for (text, steps) in cases {
            assert_eq!(&Outline::of(text).steps[..], *steps, "{text}");
        }
        assert_eq!(Outline::of("select Shop.Place ($1), \"Pay\"(), 'f()'").calls[..], ["place", "Pay"]);
        assert_eq!(["select ' Today 9:00'", "select now(), 'known'"].map(has_moving_literal), [true, false]);
    }

    #[test]
    fn no_text_panics_or_hangs() {
        let (mut random, parts) =
            (fastrand::Rng::with_seed(3), ["'", "\"", "$", "é", "e", "\\", "/*", "*/", "--", "\n", ";", "("]);
        let mut text = |_| (0..random.usize(..12)).map(|_| parts[random.usize(..parts.len())]).collect::<String>();
        assert!((0..20_000).filter(|&round| Outline::of(&text(round)).steps.is_empty()).count() < 20_000);
    }
}
