//! What `<#value>` hashes: bytes that are equal exactly when two values are, whatever the order of their maps and sets.

use serde::Serialize;

use super::walk::{Node, Observer, walk};

/// `None` if the value's `Serialize` fails, or it is past a limit.
pub(crate) fn canonical<T: Serialize + ?Sized>(value: &T) -> Option<Vec<u8>> {
    let mut writer = Writer::default();
    walk(value, true, &mut writer).ok()?;
    Some(writer.bytes)
}

#[derive(Default)]
struct Writer {
    bytes: Vec<u8>,
    /// For each open map or set, where each of its children starts.
    open: Vec<Option<Vec<usize>>>,
}

impl Observer for Writer {
    fn leaf(&mut self, node: Node, bytes: &[u8]) {
        self.bytes.push(node as u8);
        self.bytes.extend((bytes.len() as u64).to_be_bytes());
        self.bytes.extend(bytes);
    }

    fn open(&mut self, node: Node) {
        self.bytes.push(node as u8);
        self.open.push(matches!(node, Node::Map | Node::Set).then(|| vec![self.bytes.len()]));
    }

    fn child(&mut self, _: usize) {
        if let Some(Some(starts)) = self.open.last_mut() {
            starts.push(self.bytes.len());
        }
    }

    fn close(&mut self) {
        if let Some(Some(starts)) = self.open.pop() {
            let mut children: Vec<&[u8]> = starts.windows(2).map(|bounds| &self.bytes[bounds[0]..bounds[1]]).collect();
            children.sort_unstable();
            let sorted = children.concat();
            self.bytes[starts[0]..][..sorted.len()].copy_from_slice(&sorted);
        }
        self.bytes.push(0);
    }
}
