//! Durations and jitter ranges, parsed at compile time.

use std::time::Duration;

use syn::{Error, LitStr, Result};

/// Longer lifetimes are more likely a wrong unit than an intention.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

#[derive(Debug, PartialEq)]
pub(crate) enum Jitter {
    Range(Duration, Duration),
    Percent(u32),
}

pub(crate) fn duration(literal: &LitStr) -> Result<Duration> {
    parse(&literal.value()).map_err(|message| Error::new(literal.span(), message))
}

pub(crate) fn jitter(literal: &LitStr) -> Result<Jitter> {
    parse_jitter(&literal.value()).map_err(|message| Error::new(literal.span(), message))
}

pub(crate) fn is_never(literal: &LitStr) -> bool {
    literal.value().trim().eq_ignore_ascii_case("never")
}

fn parse(text: &str) -> std::result::Result<Duration, String> {
    let text = text.trim();
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err("`M` is ambiguous: write \"5m\" for minutes, or \"30d\" for a month".into());
    }
    let duration = humantime::parse_duration(&text.to_lowercase()).map_err(|_| {
        format!("{text:?} is not a duration: write it like \"500ms\", \"30s\", \"5m\", \"1h30m\" or \"5d\"")
    })?;
    if duration > LONGEST {
        return Err("a duration is at most 100 years".into());
    }
    if duration.subsec_nanos() % 1_000_000 != 0 {
        return Err("a duration is a whole number of milliseconds".into());
    }
    Ok(duration)
}

fn parse_jitter(text: &str) -> std::result::Result<Jitter, String> {
    if let Some(number) = text.trim().strip_suffix('%') {
        return match number.trim().parse() {
            Ok(percent @ 0..=100) => Ok(Jitter::Percent(percent)),
            _ => Err("a percentage is a whole number from \"0%\" to \"100%\"".into()),
        };
    }
    let Some((low, high)) = text.split_once("..") else {
        return Ok(Jitter::Range(Duration::ZERO, parse(text)?));
    };
    let (low, high) = (low.trim(), high.trim_start_matches('=').trim());
    let most = parse(high)?;
    let is_number = |c: char| c.is_ascii_digit() || c == '.';
    let least = if low != "0" && low.chars().all(is_number) {
        let unit = high.trim_start_matches(is_number);
        if unit.contains(is_number) {
            return Err(format!("give {low:?} a unit, as in \"30s..1m30s\""));
        }
        parse(&format!("{low}{unit}"))?
    } else {
        parse(low)?
    };
    if least > most {
        return Err("the range runs backwards: write the shorter time first, as in \"1..5m\"".into());
    }
    Ok(Jitter::Range(least, most))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_spelling_of_a_duration_reads_the_same() {
        let units = [
            (1, &["ms", "msec", "millis"][..]),
            (1_000, &["s", "sec", "secs", "Seconds", "S"]),
            (60_000, &["m", "min", "mins", "minutes", "MIN"]),
            (3_600_000, &["h", "hr", "hours", "H"]),
            (86_400_000, &["d", "day", "days"]),
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2_000 {
            let (mut text, mut millis) = (String::new(), 0);
            for _ in 0..random.usize(1..4) {
                let (scale, names) = units[random.usize(..units.len())];
                let count = random.u64(..1_000);
                let gap = if random.bool() { " " } else { "" };
                text += &format!("{gap}{count}{gap}{}", names[random.usize(..names.len())]);
                millis += count * scale;
            }
            assert_eq!(parse(&text), Ok(Duration::from_millis(millis)), "{text}");
        }
    }

    #[test]
    fn wrong_durations_are_refused() {
        for text in ["", "5", "5 minuts", "-1s", "5M", "10us", "999years", "1,5h"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn random_text_never_gives_a_backward_range() {
        let alphabet: Vec<char> = "0159.. =%smhdé-".chars().collect();
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..50_000 {
            let text: String = (0..random.usize(..9)).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
            if let Ok(Jitter::Range(least, most)) = parse_jitter(&text) {
                assert!(least <= most, "{text}");
            }
        }
    }

    #[test]
    fn jitter_forms() {
        let range = |a, b| Ok(Jitter::Range(Duration::from_secs(a), Duration::from_secs(b)));
        assert_eq!(parse_jitter("1..5m"), range(60, 300));
        assert_eq!(parse_jitter(" 1 ..= 5 min"), range(60, 300));
        assert_eq!(parse_jitter("30s..2m"), range(30, 120));
        assert_eq!(parse_jitter("0..1m30s"), range(0, 90));
        assert_eq!(parse_jitter("0s"), range(0, 0));
        assert_eq!(parse_jitter("2m"), range(0, 120));
        assert_eq!(parse_jitter("10 %"), Ok(Jitter::Percent(10)));
        for text in ["5..1m", "1..1m30s", "1..", "..5m", "101%", "1-5m"] {
            assert!(parse_jitter(text).is_err(), "{text}");
        }
    }
}
