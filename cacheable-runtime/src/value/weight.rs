//! One pass over a value: how much memory it holds, and what in it a codec would lose.

use super::Limit;
use super::walk::{Node, Observer};
use crate::base::BoxError;

/// A `String` or a `Vec`, without its heap block.
const HANDLE_BYTES: usize = 24;

#[derive(Clone, Copy, Default)]
pub(crate) struct Survey {
    /// An estimate. It cannot see spare capacity, or fields that serde skips.
    pub bytes: usize,
    /// No encoding is shorter.
    pub least_encoded_bytes: usize,
    pub depth: usize,
    pub has_non_finite: bool,
    pub has_some_null: bool,
}

pub(super) fn survey(walk: impl FnOnce(&mut dyn Observer) -> Result<usize, BoxError>) -> Result<Survey, Limit> {
    let mut scale = Scale { open: vec![Open::new(Node::Record)], last: 0, survey: Survey::default() };
    match walk(&mut scale).map_err(|error| error.downcast::<Limit>()) {
        Ok(depth) => scale.survey.depth = depth,
        Err(Ok(limit)) => return Err(*limit),
        // The codec fails at the same place, and reports it.
        Err(Err(_)) => scale.survey.depth = super::MAX_DEPTH,
    }
    scale.survey.bytes += heap_block(scale.open.first().map_or(0, |root| root.inline) + 2 * size_of::<usize>());
    Ok(scale.survey)
}

struct Scale {
    open: Vec<Open>,
    /// The inline size of the child just reported.
    last: usize,
    survey: Survey,
}

struct Open {
    node: Node,
    children: usize,
    /// The children's inline sizes. Through an `Arc` or a `Box`, only they show the real size.
    inline: usize,
}

impl Open {
    fn new(node: Node) -> Self {
        Self { node, children: 0, inline: 0 }
    }
}

/// What a common allocator takes for a block of this size.
fn heap_block(bytes: usize) -> usize {
    if bytes == 0 { 0 } else { (bytes + 8).next_multiple_of(16).max(32) }
}

impl Observer for Scale {
    fn leaf(&mut self, node: Node, bytes: &[u8]) {
        self.survey.least_encoded_bytes += bytes.len() + 1;
        self.last = match node {
            Node::Text | Node::Bytes => {
                self.survey.bytes += heap_block(bytes.len());
                HANDLE_BYTES
            }
            Node::None | Node::Unit => {
                self.survey.has_some_null |= self.open.last().is_some_and(|parent| parent.node == Node::Some);
                HANDLE_BYTES
            }
            _ => 1,
        };
    }

    fn number(&mut self, node: Node, bytes: &[u8], size: usize) {
        let is_non_finite = |bytes| !f64::from_be_bytes(bytes).is_finite();
        self.survey.has_non_finite |= node == Node::Float && bytes.try_into().is_ok_and(is_non_finite);
        self.survey.least_encoded_bytes += 1;
        self.last = size;
    }

    fn open(&mut self, node: Node) {
        self.open.push(Open::new(node));
    }

    fn child(&mut self, size: usize) {
        if let Some(parent) = self.open.last_mut() {
            parent.children += 1;
            parent.inline += size.max(self.last);
        }
    }

    fn close(&mut self) {
        let Some(Open { node, children, inline }) = self.open.pop() else { return };
        self.last = match node {
            Node::List => {
                self.survey.bytes += heap_block(inline);
                HANDLE_BYTES
            }
            Node::Map | Node::Set => {
                // A hash table is a power of two long, and at most 7/8 full.
                let buckets = (children * 8).div_ceil(7).next_power_of_two().max(4);
                self.survey.bytes +=
                    heap_block(inline.checked_div(children).map_or(0, |item| (item + 1) * buckets + 16));
                2 * HANDLE_BYTES
            }
            _ => inline,
        };
    }
}
