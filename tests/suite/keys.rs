//! Different arguments never make one key.

use std::collections::{HashMap, HashSet};

use cacheable_runtime::{cacheable, key};

use crate::app::App;
use crate::stage::Stage;

run_on!([Single, Cluster]: any_text_stays_inside_its_own_key);

fn awkward_text(random: &mut fastrand::Rng) -> String {
    const PIECES: [&str; 16] =
        ["a", ":", "%", "%3A", "{", "}", "}:lock", ",", "\n", "\0", "\u{9b}", "é", " ", "%none", "%nil", "*"];
    (0..random.usize(..4)).map(|_| PIECES[random.usize(..PIECES.len())]).collect()
}

#[test]
fn different_arguments_make_different_keys() {
    let (mut random, mut seen) = (fastrand::Rng::with_seed(1), HashMap::new());
    for _ in 0..50_000 {
        let text = awkward_text(&mut random);
        let maybe = random.bool().then(|| awkward_text(&mut random));
        let list: Vec<String> = (0..random.usize(..3)).map(|_| awkward_text(&mut random)).collect();
        let key = key!("k:<text>:<maybe>:<list>").to_string();
        assert!(!key.contains(['{', '}']) && !key.contains(char::is_control) && key.matches(':').count() == 3, "{key}");
        let arguments = (text, maybe, list);
        assert_eq!(*seen.entry(key).or_insert(arguments.clone()), arguments);
    }
}

#[test]
fn keys_are_written_like_this() {
    let (name, none, list, empty, number) = ("a:b%{}\n", None::<u8>, ["x,y", "z"], "", -7_i128);
    assert_eq!(key!("<name>:<none>:<list>:<number>").as_str(), "a%3Ab%25%7B%7D%0A:%none:x%2Cy,z:-7");
    assert_eq!(key!("<empty>").as_str(), "%blank");
    let query = (1, "a", [("k", true)].into_iter().collect::<HashMap<_, _>>());
    assert_eq!(key!("q:<#query>").as_str(), "q:1d0bf4ed9db00c5db4977825b8736eae154c390ef0cbf4906b41591479a2a230");
}

#[test]
fn a_long_key_ends_in_a_hash_of_the_whole() {
    let keys: HashSet<String> =
        (0..3).map(|last| format!("{}{last}", "é".repeat(2000))).map(|text| key!("k:<text>").to_string()).collect();
    assert_eq!(keys.len(), 3);
    assert!(keys.iter().all(|key| key.len() <= 1024 && key.contains("%#")));
}

#[test]
fn a_hashed_argument_ignores_the_order_of_maps_and_sets() {
    let keys: HashSet<String> = (0..20)
        .map(|_| ((0..50).map(|n| (n, n)).collect::<HashMap<u8, u8>>(), (0..50).collect::<HashSet<u8>>()))
        .map(|query| key!("<#query>").to_string())
        .collect();
    assert_eq!(keys.len(), 1);
    let (up, down) = (vec![1, 2], vec![2, 1]);
    assert_ne!(key!("<#up>"), key!("<#down>"));
}

async fn any_text_stays_inside_its_own_key(stage: Stage) {
    #[cacheable(key = "<text>", fallback = "1h", tags = ["<text>"], cache = app.cache)]
    async fn echo(app: &App, text: &str) -> String {
        text.to_owned()
    }
    let (app, mut random) = (stage.app().await, fastrand::Rng::with_seed(2));
    let texts: HashSet<String> = (0..300).map(|_| awkward_text(&mut random)).collect();
    for text in texts.iter().chain(&texts) {
        assert_eq!(echo(&app, text).await, *text);
    }
    let stats = app.cache.stats();
    assert_eq!((stats.hits as usize, stats.redis_errors, stage.keys("*").len()), (texts.len(), 0, 3 * texts.len()));
}

#[test]
fn integers_are_written_as_display_writes_them_at_any_place_in_a_key() {
    let mut random = fastrand::Rng::with_seed(4);
    let around_powers = (0..39).flat_map(|power| [10_u128.pow(power) - 1, 10_u128.pow(power)]);
    let of_any_size: Vec<u128> = (0..20_000).map(|_| random.u128(..) >> random.u32(..128)).collect();
    let limits = [u128::MAX, u64::MAX.into(), 1 << 63, 1 << 127];
    for wide in (0..20_000).chain(around_powers).chain(of_any_size).chain(limits) {
        let before = "abcdefghé".repeat(random.usize(..10)) + &"z".repeat(random.usize(..10));
        let (unsigned, signed, small, negative) = (wide as u64, wide as i64, wide as i8, (wide as i128).wrapping_neg());
        assert_eq!(
            key!("<before>:<unsigned>:<signed>:<small>:<wide>:<negative>").as_str(),
            format!("{before}:{unsigned}:{signed}:{small}:{wide}:{negative}")
        );
    }
}
