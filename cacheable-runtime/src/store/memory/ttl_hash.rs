//! A hash with a TTL on each field, in memory.

use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::base::time::CoarseInstant;
use crate::store::types::Field;

#[derive(Default)]
pub(crate) struct MemoryHash(Mutex<Versioned>);

#[derive(Default)]
struct Versioned {
    version: u64,
    fields: HashMap<String, (String, CoarseInstant)>,
}

impl MemoryHash {
    pub fn read(&self, known: &str) -> Option<(String, Vec<Field>)> {
        let (hash, now) = (self.0.lock(), CoarseInstant::now());
        let version = Some(hash.version.to_string()).filter(|version| version != known)?;
        let live = hash.fields.iter().filter(|(_, (_, until))| now < *until);
        let field = |(name, (text, until)): (&String, &(String, CoarseInstant))| {
            let ttl = if *until == CoarseInstant::NEVER { Duration::MAX } else { until.since(now) };
            Field { name: name.clone(), ttl, text: text.clone() }
        };
        Some((version, live.map(field).collect()))
    }

    pub fn write(&self, field: Field, capacity: usize) -> Option<bool> {
        let (mut hash, now) = (self.0.lock(), CoarseInstant::now());
        hash.fields.retain(|_, (_, until)| now < *until);
        let existed = hash.fields.remove(&field.name).is_some();
        if !field.text.is_empty() {
            if hash.fields.len() >= capacity {
                return None;
            }
            hash.fields.insert(field.name, (field.text, now + field.ttl));
        }
        hash.version += 1;
        Some(existed)
    }
}
