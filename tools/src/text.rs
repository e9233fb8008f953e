//! Numbers and names, for a person to read.

/// Text from a job, with whatever a terminal would act on spelled out.
pub fn plain(text: &str) -> String {
    let mut plain = String::new();
    for letter in text.chars() {
        // These would turn round or break the text beside them.
        let reorders = matches!(letter, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        match letter.is_control() || reorders {
            true => plain.extend(letter.escape_default()),
            false => plain.push(letter),
        }
    }
    plain
}

/// At most so many letters.
pub fn clipped(text: &str, most: usize) -> String {
    match text.chars().count() > most {
        true => String::from_iter(text.chars().take(most.saturating_sub(3))) + "...",
        false => text.into(),
    }
}

/// As in `1 rank` and `2 ranks`.
pub fn counted(count: impl TryInto<u64>, thing: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {thing}"),
        count if thing.ends_with('s') => format!("{count} {thing}es"),
        count => format!("{count} {thing}s"),
    }
}

fn scaled(mut value: f64, base: f64, units: &[&str]) -> String {
    let mut at = 0;
    while value >= 999.5 && at + 1 < units.len() {
        (value, at) = (value / base, at + 1);
    }
    let decimals = usize::from(value < 9.95 && (value * 10.0).round() % 10.0 != 0.0);
    format!("{value:.decimals$}{}", units[at])
}

pub fn bytes(count: f64) -> String {
    scaled(
        count,
        1024.0,
        &[" B", " KiB", " MiB", " GiB", " TiB", " PiB"],
    )
}

pub fn number(count: f64) -> String {
    scaled(count, 1000.0, &["", "k", "M", "G", "T"])
}

/// The first few, and how many are left out.
pub fn listed(items: impl IntoIterator<Item = String>, most: usize) -> String {
    let mut items = Vec::from_iter(items);
    let more = items.len().saturating_sub(most);
    items.truncate(most);
    items.extend((more > 0).then(|| format!("{more} more")));
    match items.split_last() {
        Some((last, [])) => last.clone(),
        Some((last, rest)) => format!("{} and {last}", rest.join(", ")),
        None => String::new(),
    }
}

/// Ascending numbers in short, as in `0-3,7` and `1,3,...,999`.
pub fn ranges(numbers: &[u32]) -> String {
    const MOST_RUNS: usize = 6;
    let (mut runs, mut rest) = (Vec::new(), numbers);
    while let [first, ..] = *rest {
        if runs.len() == MOST_RUNS {
            return format!("{} and {} more", runs.join(","), rest.len());
        }
        let step = rest.get(1).map_or(1, |second| second - first);
        let len = 1 + rest
            .windows(2)
            .take_while(|it| it[1] - it[0] == step)
            .count();
        let (len, run) = match (step, len) {
            (1, 2..) => (len, format!("{first}-{}", rest[len - 1])),
            (_, 5..) => (len, format!("{first},{},...,{}", rest[1], rest[len - 1])),
            _ => (1, first.to_string()),
        };
        runs.push(run);
        rest = &rest[len..];
    }
    runs.join(",")
}

#[test]
fn numbers_are_short_and_text_is_inert() {
    assert_eq!(ranges(&[0, 1, 2, 3, 7, 9, 10]), "0-3,7,9-10");
    assert_eq!(ranges(&Vec::from_iter((1..1000).step_by(2))), "1,3,...,999");
    assert_eq!(
        ranges(&[1, 4, 9, 16, 25, 36, 49, 64]),
        "1,4,9,16,25,36 and 2 more"
    );
    assert_eq!(
        [8.0, 1536.0, 1048576.0].map(bytes),
        ["8 B", "1.5 KiB", "1 MiB"]
    );
    assert_eq!(
        plain("é\x1b[2J\n\u{9b}\u{202e}"),
        r"é\u{1b}[2J\n\u{9b}\u{202e}"
    );
}
