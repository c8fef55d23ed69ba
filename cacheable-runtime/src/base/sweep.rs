//! Keeping a map in proportion to its entries that still matter.

/// Call it before an insert. It does its work only when the map is about to grow.
pub(crate) fn sweep<K: Eq + std::hash::Hash, T>(map: &mut foldhash::HashMap<K, T>, is_live: impl Fn(&T) -> bool) {
    if map.len() == map.capacity() {
        map.retain(|_, value| is_live(value));
        map.reserve(map.len());
    }
}
