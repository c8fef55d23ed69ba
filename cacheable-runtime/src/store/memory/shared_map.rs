//! A map with a TTL on each field, in memory.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::{CoarseInstant, token};
use crate::store::types::Field;

#[derive(Clone, Default)]
pub(crate) struct MemoryMap {
    version: String,
    fields: BTreeMap<String, (String, CoarseInstant)>,
}

impl MemoryMap {
    pub fn read(&self, known: &str) -> Option<(String, Vec<Field>)> {
        let now = CoarseInstant::now();
        let live = self.fields.iter().filter(|(_, (_, until))| now < *until);
        let field = |(name, (text, until)): (&String, &(String, CoarseInstant))| {
            let ttl = if *until == CoarseInstant::NEVER { Duration::MAX } else { until.since(now) };
            Field { name: name.clone(), ttl, text: text.clone() }
        };
        (self.version != known).then(|| (self.version.clone(), live.map(field).collect()))
    }

    pub fn write(&mut self, field: Field, capacity: usize) -> Option<bool> {
        let now = CoarseInstant::now();
        self.fields.retain(|_, (_, until)| now < *until);
        let existed = self.fields.remove(&field.name).is_some();
        if !field.text.is_empty() {
            if self.fields.len() >= capacity {
                return None;
            }
            self.fields.insert(field.name, (field.text, now + field.ttl));
        }
        self.version = token();
        Some(existed)
    }
}
