//! A key or tag with a list in it, such as `item:1,2`, also stands for `item:1` and `item:2`.

use std::ops::Range;

use super::{Key, KeyBuilder};

/// Where the lists are in a key's text.
#[derive(Clone, Default)]
pub(super) struct Lists {
    pub spans: Vec<Range<usize>>,
    /// The whole text, if the key was cut for its length.
    pub uncut: Option<String>,
}

impl Key {
    /// This key, and then one for each item of its list. Several lists give every combination. `None` past `limit` keys.
    pub(crate) fn with_items(&self, limit: usize) -> Option<Vec<Self>> {
        let Some(lists) = self.lists.as_deref().filter(|_| !self.is_broken) else { return Some(vec![self.clone()]) };
        let text = lists.uncut.as_deref().unwrap_or(self.as_str());
        let choices = |span: &Range<usize>| text[span.clone()].split(',').count() + 1;
        if lists.spans.iter().map(choices).fold(1, usize::saturating_mul) > limit {
            return None;
        }
        let mut heads = vec![String::new()];
        let mut done = 0;
        for span in &lists.spans {
            let (before, list) = (&text[done..span.start], &text[span.clone()]);
            // Only a list escapes its commas.
            let items = list.split(',').map(|item| item.replace("%2C", ","));
            let choices: Vec<String> = std::iter::once(list.to_owned()).chain(items).collect();
            heads = heads
                .iter()
                .flat_map(|head| choices.iter().map(move |choice| [head, before, choice].concat()))
                .collect();
            done = span.end;
        }
        let finish = |head: &String| {
            let mut key = KeyBuilder::new();
            key.literal(head);
            key.literal(&text[done..]);
            key.finish()
        };
        Some(heads.iter().map(finish).collect())
    }
}

impl KeyBuilder {
    /// Notes that the text from `start` on is a list.
    pub(super) fn end_list(&mut self, start: usize) {
        let text = &self.key.as_str()[start..];
        // One plain item reads the same as the list.
        if self.notes_lists && (text.contains(',') || text.contains("%2C")) {
            self.key.lists.get_or_insert_default().spans.push(start..self.key.len);
        }
    }
}
