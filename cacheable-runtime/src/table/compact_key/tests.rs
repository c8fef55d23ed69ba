use std::collections::HashMap;

use foldhash::SharedSeed;

use super::*;

/// Around the limits of a head and of a text, with ends that could pass for part of the number.
fn head(random: &mut fastrand::Rng) -> String {
    "k".repeat(random.usize(..26)) + ["", ":", "-", "0", "7", "é"][random.usize(..6)]
}

fn number(random: &mut fastrand::Rng) -> u64 {
    let round = 10_u64.pow(random.u32(..20));
    [random.u64(..12), round, round - 1, random.u64(..round), u64::MAX][random.usize(..5)]
}

#[test]
fn a_text_has_one_compact_key_however_it_is_written() {
    let (mut random, mut numbered) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..20_000 {
        let (head, number, tail) = (head(&mut random), number(&mut random), ["", "", "5", ":"][random.usize(..4)]);
        let mut built = KeyBuilder::new();
        built.literal(&head);
        number.write_to(&mut built);
        built.literal(tail);
        let compact = CompactKey::whole(&Key::verbatim(&format!("{head}{number}{tail}")));
        assert_eq!(CompactKey::whole(&built.finish()), compact, "{head} {number} {tail}");
        if let Some(short) = CompactKey::numbered(&head, number).filter(|_| tail.is_empty()) {
            assert_eq!(Some(short), compact, "{head} {number}");
            numbered += 1;
        }
    }
    assert!(numbered > 2_000);
}

#[test]
fn a_whole_compact_key_belongs_to_one_text_and_gives_it_back() {
    let (mut random, mut texts) = (fastrand::Rng::with_seed(2), HashMap::new());
    for _ in 0..20_000 {
        // Some are past `u64::MAX`, where a number would wrap around to a small one.
        let digits = u128::from(number(&mut random)) + u128::from(random.u8(..3)) * u128::from(u64::MAX);
        let text = format!("{}{digits}{}", head(&mut random), ["", "", "x"][random.usize(..3)]);
        let key = Key::verbatim(&text);
        match CompactKey::whole(&key) {
            Some(compact) => {
                assert_eq!((compact.key(), &*texts.entry(compact.0).or_insert(text.clone())), (key, &text))
            }
            None => assert!(text.len() > TEXT_BYTES, "{text}"),
        }
    }
    assert!(texts.len() > 2_000);
}

#[test]
fn ids_in_a_row_fill_the_shards_and_each_index_evenly() {
    for (seed, step) in (0..10).flat_map(|seed| [1, 16, 1000, 1 << 32].map(|step| (seed, step))) {
        let hasher = SeedableRandomState::with_seed(seed, SharedSeed::global_fixed());
        for template in ["#", "user:#", "user:#:name", "a:rather:long:head:#"] {
            let mut parts = [[0; 16]; 2];
            for id in 0..4_000_u64 {
                let hash = Hashed::new(&Key::verbatim(&template.replace('#', &(id * step).to_string())), &hasher).hash;
                parts[0][hash as usize % 16] += 1;
                parts[1][(hash >> 60) as usize] += 1;
            }
            let is_even = parts.as_flattened().iter().all(|keys| (170..330).contains(keys));
            assert!(is_even, "seed {seed}, step {step}, {template}: {parts:?}");
        }
    }
}
