//! The follower's record in memory. It does what `record.lua` does.

use crate::store::types::{RecordCopy, RecordPart};

#[derive(Clone, Default)]
pub(crate) struct MemoryRecord(Vec<u8>);

impl MemoryRecord {
    /// `change` is the expected version, and the new bytes. Gives the bytes as they are after that.
    pub fn exchange(&mut self, part: RecordPart<'_>, change: Option<(&[u8], &[u8])>) -> Vec<u8> {
        let (record, head, version) = (&mut self.0, RecordCopy::HEAD_BYTES, RecordCopy::VERSION_BYTES);
        match change.filter(|(expected, _)| record.get(..version).unwrap_or_default() == *expected) {
            Some((_, new)) if new.len() == head && record.len() > head => record[..head].copy_from_slice(new),
            Some((_, new)) => *record = new.to_vec(),
            None => {}
        }
        match part {
            RecordPart::Changes(known) if record.get(version..2 * version) != Some(known.as_bytes()) => record.clone(),
            _ => record.get(..head).unwrap_or_default().to_vec(),
        }
    }
}
