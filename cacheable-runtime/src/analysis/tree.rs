//! Reading the text in which PostgreSQL prints a tree, such as `({QUERY :rtable ({RANGETBLENTRY :relid 16384}) :limitCount <>})`.

use std::iter::Peekable;

/// The walks over a tree recurse.
const MAX_DEPTH: usize = 200;
/// PostgreSQL breaks a line at a space, and inside a word only if the word fills this width.
const LINE_BYTES: usize = 78;

pub(super) struct Node<'t> {
    pub kind: &'t str,
    pub fields: Vec<(&'t str, Value<'t>)>,
}

pub(super) enum Value<'t> {
    /// A number, a flag, a name with its escapes, or `<>` for nothing.
    Word(&'t str),
    List(Vec<Value<'t>>),
    Node(Node<'t>),
    /// A constant, as it lies in the server's memory.
    Datum(Vec<u8>),
}

impl<'t> Value<'t> {
    pub fn as_node(&self) -> Option<&Node<'t>> {
        if let Self::Node(node) = self { Some(node) } else { None }
    }

    pub fn as_number(&self) -> Option<i64> {
        if let Self::Word(word) = self { word.parse().ok() } else { None }
    }

    /// The outermost nodes in it.
    pub fn each_node<'a>(&'a self, visit: &mut dyn FnMut(&'a Node<'t>)) {
        match self {
            Self::Node(node) => visit(node),
            Self::List(items) => items.iter().for_each(|item| item.each_node(visit)),
            Self::Word(_) | Self::Datum(_) => {}
        }
    }
}

impl<'t> Node<'t> {
    pub fn field(&self, name: &str) -> Option<&Value<'t>> {
        self.fields.iter().find(|(field, _)| *field == name).map(|(_, value)| value)
    }

    pub fn word(&self, name: &str) -> Option<&'t str> {
        if let Some(Value::Word(word)) = self.field(name) { Some(word) } else { None }
    }

    pub fn number(&self, name: &str) -> Option<i64> {
        self.field(name)?.as_number()
    }

    pub fn oid(&self, name: &str) -> Option<u32> {
        self.number(name)?.try_into().ok().filter(|&oid| oid != 0)
    }

    pub fn node(&self, name: &str) -> Option<&Self> {
        self.field(name)?.as_node()
    }

    pub fn list(&self, name: &str) -> &[Value<'t>] {
        if let Some(Value::List(items)) = self.field(name) { items } else { &[] }
    }

    pub fn nodes(&self, name: &str) -> impl Iterator<Item = &Self> + use<'_, 't> {
        self.list(name).iter().filter_map(Value::as_node)
    }

    /// PostgreSQL counts from 1.
    pub fn nth(&self, name: &str, number: i64) -> Option<&Self> {
        self.list(name).get(usize::try_from(number).ok()?.checked_sub(1)?)?.as_node()
    }

    /// Whether the field is there, and is empty or false.
    pub fn lacks(&self, name: &str) -> bool {
        matches!(self.word(name), Some("<>" | "false"))
    }

    /// Itself, and every node under it.
    pub fn all(&self) -> Vec<&Self> {
        let (mut all, mut next) = (vec![self], 0);
        while let Some(&node) = all.get(next) {
            node.fields.iter().for_each(|(_, value)| value.each_node(&mut |inner| all.push(inner)));
            next += 1;
        }
        all
    }
}

/// `None` unless the text is a list of exactly one node.
pub(super) fn parse(text: &str) -> Option<Node<'_>> {
    if text.lines().any(|line| line.len() >= LINE_BYTES && !line.trim_start().contains(' ')) {
        return None;
    }
    let mut tokens = Tokens(text).peekable();
    let Value::List(items) = value(&mut tokens, 0)? else { return None };
    match (<[Value<'_>; 1]>::try_from(items), tokens.next()) {
        (Ok([Value::Node(root)]), None) => Some(root),
        _ => None,
    }
}

fn value<'t>(tokens: &mut Peekable<Tokens<'t>>, depth: usize) -> Option<Value<'t>> {
    match tokens.next().filter(|_| depth < MAX_DEPTH)? {
        "(" => {
            let mut items = Vec::new();
            while tokens.next_if_eq(&")").is_none() {
                items.push(value(tokens, depth + 1)?);
            }
            Some(Value::List(items))
        }
        "{" => {
            let mut node = Node { kind: tokens.next()?, fields: Vec::new() };
            while tokens.next_if_eq(&"}").is_none() {
                let name = tokens.next()?.strip_prefix(':')?;
                let first = value(tokens, depth + 1)?;
                let is_datum = name == "constvalue" && tokens.next_if_eq(&"[").is_some();
                node.fields.push((name, if is_datum { Value::Datum(datum(tokens)?) } else { first }));
            }
            Some(Value::Node(node))
        }
        ")" | "}" => None,
        word => Some(Value::Word(word)),
    }
}

/// A byte is signed on some processors.
fn datum(tokens: &mut Peekable<Tokens<'_>>) -> Option<Vec<u8>> {
    tokens.take_while(|&token| token != "]").map(|token| Some(token.parse::<i16>().ok()? as u8)).collect()
}

struct Tokens<'t>(&'t str);

impl<'t> Iterator for Tokens<'t> {
    type Item = &'t str;

    fn next(&mut self) -> Option<&'t str> {
        let text = self.0.trim_start_matches([' ', '\n']);
        let mut is_escaped = false;
        let ends_word = |letter: char| {
            let is_plain = !is_escaped;
            is_escaped = is_plain && letter == '\\';
            is_plain && matches!(letter, ' ' | '\n' | '(' | ')' | '{' | '}')
        };
        let (token, rest) = text.split_at_checked(text.find(ends_word).unwrap_or(text.len()).max(1))?;
        self.0 = rest;
        Some(token)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "({A :name :we\\ ird\\{ :args ({B :constvalue 4 [ 1\n-1 ]} <>) :set (b 8) :none <>})\n";

    #[test]
    fn a_tree_is_read_whole_or_not_at_all() {
        let root = parse(TEXT).unwrap();
        assert_eq!((root.word("name"), root.lacks("none"), root.lacks("other")), (Some(":we\\ ird\\{"), true, false));
        assert!(
            matches!(root.nth("args", 1).unwrap().field("constvalue"), Some(Value::Datum(bytes)) if bytes == &[1, 255])
        );
        assert!((0..TEXT.len() - 1).all(|cut| parse(&TEXT[..cut]).is_none()));
    }

    #[test]
    fn a_deep_tree_and_a_broken_word_are_refused() {
        assert!(parse(&format!("({}<>{})", "{A :a ".repeat(100_000), "}\n".repeat(100_000))).is_none());
        assert!(parse(&format!("({{A :a (\n{}\nb)}})", "a".repeat(78))).is_none());
    }
}
