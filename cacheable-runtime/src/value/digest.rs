//! Hashes by which two values are compared without `PartialEq`.

use std::any::Any;
use std::fmt;

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::decoder::WrittenFields;
use super::walk::{Node, Observer, Place};

fn hash(node: Node, bytes: &[u8]) -> u64 {
    xxh3_64_with_seed(bytes, node as u64)
}

/// A hash of all that a value's `Serialize` shows. The order of maps and sets does not count.
pub(super) struct Structure {
    /// The order of lists does not count either, since serde shows most kinds of set as a list.
    ignores_order: bool,
    /// The compounds around the current node, each with its hash so far.
    open: SmallVec<[(Node, u64); 8]>,
    pub hash: u64,
    pub written: Option<WrittenFields>,
}

impl Structure {
    pub fn new(ignores_order: bool) -> Self {
        Self { ignores_order, open: SmallVec::new(), hash: 0, written: None }
    }

    fn add(&mut self, child: u64) {
        match self.open.last_mut() {
            None => self.hash = child,
            Some((Node::Map | Node::Set, sum)) => *sum = sum.wrapping_add(child),
            Some((Node::List, sum)) if self.ignores_order => *sum = sum.wrapping_add(child),
            Some((_, chain)) => *chain = xxh3_64_with_seed(&child.to_le_bytes(), *chain),
        }
    }
}

impl Observer for Structure {
    fn leaf(&mut self, node: Node, bytes: &[u8]) {
        self.add(hash(node, bytes));
    }

    fn number(&mut self, node: Node, bytes: &[u8], _: usize) {
        // A codec need not keep the bits of a NaN.
        let is_nan = node == Node::Float && bytes.try_into().is_ok_and(|bytes| f64::from_be_bytes(bytes).is_nan());
        self.leaf(node, if is_nan { b"NaN" } else { bytes });
    }

    fn open(&mut self, node: Node) {
        self.open.push((node, 0));
    }

    fn close(&mut self) {
        if let Some((node, children)) = self.open.pop() {
            self.add(hash(node, &children.to_le_bytes()));
        }
    }

    fn declare(&mut self, record: &'static str, field: Option<&'static str>, _: bool) {
        if let Some(written) = &mut self.written {
            written.names.insert((record, field));
        }
    }

    fn locate(&mut self, record: &'static str, field: &'static str, place: Place) {
        if let Some(places) = self.written.as_mut().and_then(|written| written.places.as_mut()) {
            places.entry((record, field)).or_insert(place);
        }
    }
}

/// A hash of the names of a value's fields, those that it reports as skipped included. It is part of the stored format.
#[derive(Default)]
pub(super) struct FieldNames {
    sum: u64,
    /// serde shows a struct with `flatten` as a map, so keys count as names.
    is_at_key: bool,
    pub has_skipped: bool,
}

impl FieldNames {
    pub fn hash(&self) -> u32 {
        (self.sum >> 32) as u32
    }
}

impl Observer for FieldNames {
    fn leaf(&mut self, node: Node, bytes: &[u8]) {
        if node == Node::Name || (self.is_at_key && node == Node::Text) {
            self.sum = self.sum.wrapping_add(hash(Node::Name, bytes));
        }
        self.is_at_key = false;
    }

    fn open(&mut self, node: Node) {
        self.is_at_key = node == Node::Pair;
    }

    fn close(&mut self) {}

    fn declare(&mut self, _: &'static str, field: Option<&'static str>, is_skipped: bool) {
        if let Some(field) = field.filter(|_| is_skipped) {
            self.has_skipped = true;
            self.leaf(Node::Name, field.as_bytes());
        }
    }
}

pub(super) type WriteDebug = fn(&dyn Any, &mut dyn fmt::Write) -> fmt::Result;

/// Whether the two print the same pieces of text, in any order, since maps have none.
pub(super) fn print_alike(write: WriteDebug, original: &dyn Any, decoded: &dyn Any) -> bool {
    /// Frames of the same code differ by far less than this.
    const SLACK_BYTES: usize = 16 << 10;
    let mut expected = Printout::new(usize::MAX, usize::MAX);
    if write(decoded, &mut expected).is_err() {
        return true;
    }
    // A field that serde skips can be huge, or part of a cycle.
    let mut actual = Printout::new(expected.bytes, expected.stack_bytes + SLACK_BYTES);
    write(original, &mut actual).is_ok() && actual.sum == expected.sum
}

struct Printout {
    sum: u64,
    bytes: usize,
    max_bytes: usize,
    stack_start: usize,
    stack_bytes: usize,
    max_stack_bytes: usize,
}

impl Printout {
    fn new(max_bytes: usize, max_stack_bytes: usize) -> Self {
        Self { sum: 0, bytes: 0, max_bytes, stack_start: stack_position(), stack_bytes: 0, max_stack_bytes }
    }
}

impl fmt::Write for Printout {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.sum = self.sum.wrapping_add(hash(Node::Text, text.as_bytes()));
        self.bytes += text.len();
        self.stack_bytes = self.stack_bytes.max(self.stack_start.abs_diff(stack_position()));
        if self.bytes <= self.max_bytes && self.stack_bytes <= self.max_stack_bytes { Ok(()) } else { Err(fmt::Error) }
    }
}

fn stack_position() -> usize {
    let local = 0_u8;
    (&raw const local).addr()
}
