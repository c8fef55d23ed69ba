//! The tag of a dependency's rows: `%row:<token>` for a whole table, and `%row:<token>:<hash of the values>` for some rows.

use sha2::{Digest, Sha256};
use smallvec::SmallVec;

use super::column::NONE;
use crate::key::{Direct, Key, KeyBuilder};

const MARK: &str = "%row:";

/// The follower's tokens for one item of `reads`.
#[derive(Clone, Copy, Default)]
pub struct ItemTokens {
    pub(crate) rows: u64,
    /// Of the whole table, if the item can have a `None`.
    pub(crate) table: Option<u64>,
    /// d5db1f5 issued `rows`, so the stored entries have tags with the values themselves.
    pub(crate) is_unhashed: bool,
}

#[doc(hidden)]
impl ItemTokens {
    /// `values` has each column's value after a `:`.
    pub fn tag(self, values: &KeyBuilder) -> Key {
        match self.table {
            Some(table) if values.text_so_far().contains(NONE) => table_tag(table),
            _ if self.is_unhashed => {
                let mut tag = begin(self.rows);
                tag.append(values);
                tag.finish()
            }
            _ => hashed_tag(self.rows, values.text_so_far()),
        }
    }

    /// For a result that is `None`: any new row could change that.
    pub fn tag_of_absence(self) -> Key {
        table_tag(self.table.unwrap_or(self.rows))
    }
}

fn begin(token: u64) -> KeyBuilder {
    let mut tag = KeyBuilder::for_read();
    tag.literal(MARK);
    token.write_to(&mut tag);
    tag
}

/// This process also evicts it to drop all that it holds under the token.
pub(crate) fn table_tag(token: u64) -> Key {
    begin(token).finish()
}

/// Case is ignored, as `citext` needs. For other columns that only evicts more, and so does a collision.
fn hashed_tag(token: u64, values: &str) -> Key {
    let mut tag = begin(token);
    if values.is_empty() {
        return tag.finish();
    }
    let hasher = Sha256::new_with_prefix(token.to_be_bytes());
    let digest = if values.is_ascii() {
        let mut folded = SmallVec::<[u8; 64]>::from_slice(values.as_bytes());
        folded.make_ascii_lowercase();
        hasher.chain_update(folded)
    } else {
        hasher.chain_update(fold_case(values))
    };
    tag.literal(":");
    digest.finalize().iter().take(8).fold(0_u64, |hash, &byte| hash << 8 | u64::from(byte)).write_to(&mut tag);
    tag.finish()
}

/// Gives one text for all that any locale lowers alike, such as a final sigma or the Turkish forms of `i`.
fn fold_case(text: &str) -> String {
    const DOT_ABOVE: char = '\u{307}';
    let letters = text.chars().flat_map(char::to_lowercase).flat_map(char::to_uppercase).flat_map(char::to_lowercase);
    letters.filter(|&letter| letter != DOT_ABOVE).collect()
}

/// The same tag, from the text that PostgreSQL sends. A row with a null has none, since it equals no value.
pub(crate) fn tag_of_row(
    token: u64,
    columns: &[(String, super::column::Kind)],
    values: &[Option<String>],
) -> Option<Key> {
    let mut text = KeyBuilder::for_read();
    for ((_, kind), value) in columns.iter().zip(values) {
        let value = value.as_deref()?;
        let is_far = *kind == super::column::Kind::Date && value.len() != "2000-01-01".len();
        super::column::column(&mut text, if is_far { super::column::FAR_DATE } else { value });
    }
    Some(hashed_tag(token, text.text_so_far()))
}

/// A row is the same in every namespace.
pub(crate) fn is_row_tag(tag: &Key) -> bool {
    tag.as_bytes().starts_with(MARK.as_bytes())
}

/// Those of the row tags among `tags`, each once.
pub(crate) fn tokens_in(tags: &[Key]) -> SmallVec<[u64; 4]> {
    let token = |tag: &Key| tag.as_str().strip_prefix(MARK)?.split(':').next()?.parse().ok();
    let mut tokens: SmallVec<[u64; 4]> = tags.iter().filter(|tag| is_row_tag(tag)).filter_map(token).collect();
    tokens.sort_unstable();
    tokens.dedup();
    tokens
}

#[cfg(test)]
mod tests {
    use super::fold_case;

    #[test]
    fn texts_that_a_locale_lowers_alike_fold_alike() {
        for (one, other) in
            [("İSTANBUL", "istanbul"), ("ISPARTA", "ısparta"), ("ΟΔΟΣ", "οδοσ"), ("οδος", "οδοσ"), ("ẞ", "ß")]
        {
            assert_eq!(fold_case(one), fold_case(other));
        }
    }
}
