//! The sizes that `--size` names.

/// At least one size, in the order given.
#[derive(Clone, Debug)]
pub struct Sizes(pub Vec<usize>);

const FORMS: &str =
    "give a size such as 8 or 1MiB, a list such as 8,4KiB, or a range such as 8..1MiB";

/// A range doubles from its start, and both its ends are measured. The OSU benchmarks write it with a colon.
pub fn parse(text: &str) -> Result<Sizes, &'static str> {
    let mut sizes = Vec::new();
    for part in text.split(',') {
        let ends = part.split_once("..").or(part.split_once(':'));
        let (first, last) = ends.unwrap_or((part, part));
        let (first, last) = (size(first)?, size(last)?);
        if first > last {
            return Err("give the smaller end of a range first");
        }
        let doubled =
            std::iter::successors(Some(first), |size| size.checked_mul(2).map(|it| it.max(1)));
        sizes.extend(doubled.take_while(|&size| size < last).chain([last]));
    }
    Ok(Sizes(sizes))
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = parse_size::Config::new()
        .with_binary()
        .parse_size(text.trim());
    bytes.ok().and_then(|it| it.try_into().ok()).ok_or(FORMS)
}

#[test]
fn lists_and_ranges_give_their_sizes_in_order() {
    let sizes = |text| parse(text).map(|sizes| sizes.0);
    assert_eq!(sizes("1KiB, 8"), Ok(vec![1024, 8]));
    assert_eq!(sizes("0..4,24:100"), Ok(vec![0, 1, 2, 4, 24, 48, 96, 100]));
    assert_eq!(sizes("1..15EiB").map(|it| it.len()), Ok(65));
    for wrong in ["", "8,", "8..", "16..8", "1..2..4"] {
        assert!(sizes(wrong).is_err(), "{wrong}");
    }
}
