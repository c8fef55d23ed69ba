//! An entry's dependencies, in front of its value. `docs/internals/format.md` has the bytes.

use super::Format;
use crate::inputs::Dependencies;
use crate::key::Key;

pub(crate) struct DependencyList<'a> {
    /// The `result_tags` of the writer's policy.
    pub digest: u64,
    /// In format 1 the tags' tokens are among the header's, and are zero here.
    pub dependencies: Dependencies,
    pub value: &'a [u8],
}

impl<'a> DependencyList<'a> {
    /// In format 2.
    pub fn encode(digest: u64, dependencies: &Dependencies, value: &[u8]) -> Vec<u8> {
        let mut bytes = digest.to_be_bytes().to_vec();
        bytes.extend((dependencies.tags.len() as u32).to_be_bytes());
        for (tag, token) in &dependencies.tags {
            bytes.extend((tag.len() as u16).to_be_bytes());
            bytes.extend(tag.as_bytes());
            bytes.extend(token.to_be_bytes());
        }
        bytes.extend((dependencies.followed.len() as u32).to_be_bytes());
        bytes.extend(dependencies.followed.iter().flat_map(|token| token.to_be_bytes()));
        bytes.extend(value);
        bytes
    }

    pub fn decode(format: Format, payload: &'a [u8]) -> Result<Self, &'static str> {
        Self::read(format, Reader(payload)).ok_or("the list of its dependencies is damaged")
    }

    fn read(format: Format, mut reader: Reader<'a>) -> Option<Self> {
        let digest = reader.number(8)?;
        let (count_bytes, token_bytes, followed_count_bytes) =
            if format == Format::One { (1, 0, 0) } else { (4, 8, 4) };
        let mut dependencies = Dependencies::default();
        for _ in 0..reader.number(count_bytes)? {
            let length = reader.number(2)? as usize;
            let tag = Key::stored_tag(str::from_utf8(reader.take(length)?).ok()?);
            dependencies.tags.push((tag, reader.number(token_bytes)?));
        }
        for _ in 0..reader.number(followed_count_bytes)? {
            dependencies.followed.push(reader.number(8)?);
        }
        Some(Self { digest, dependencies, value: reader.0 })
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn number(&mut self, width: usize) -> Option<u64> {
        self.take(width).map(super::header::number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_reads_back_and_no_damage_panics() {
        let tags = vec![(Key::stored_tag("%used:price:1"), 7), (Key::verbatim("prices"), u64::MAX)];
        let dependencies = Dependencies { tags, followed: vec![3], ..Dependencies::default() };
        let bytes = DependencyList::encode(1, &dependencies, b"value");
        let list = DependencyList::decode(Format::Two, &bytes).unwrap();
        assert_eq!((list.digest, list.value), (1, &b"value"[..]));
        assert_eq!((list.dependencies.tags, list.dependencies.followed), (dependencies.tags, vec![3]));
        for cut in 0..bytes.len() - b"value".len() {
            assert!(DependencyList::decode(Format::Two, &bytes[..cut]).is_err());
        }
    }
}
