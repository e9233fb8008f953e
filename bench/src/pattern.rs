//! The bytes that `--verify` sends. Every word depends on its message and on its place there, so
//! stale, swapped and shifted data all show.

use anyhow::{Result, bail};

fn word(message: u64, index: usize) -> [u8; 8] {
    let mixed = (message + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ index as u64;
    let mixed = mixed.wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (mixed ^ mixed >> 32).to_le_bytes()
}

pub fn fill(bytes: &mut [u8], message: u64) {
    let (words, tail) = bytes.as_chunks_mut();
    tail.copy_from_slice(&word(message, words.len())[..tail.len()]);
    for (index, place) in words.iter_mut().enumerate() {
        *place = word(message, index);
    }
}

pub fn check(bytes: &[u8], len: usize, message: u64) -> Result<()> {
    if bytes.len() != len {
        bail!(
            "verification failed: message {message} has {} bytes, not {len}",
            bytes.len()
        );
    }
    let (words, tail) = bytes.as_chunks();
    let wrong = words
        .iter()
        .enumerate()
        .position(|(index, got)| *got != word(message, index));
    let wrong_tail = !word(message, words.len()).starts_with(tail);
    match wrong.or(wrong_tail.then_some(words.len())) {
        Some(index) => bail!(
            "verification failed: message {message} is wrong near byte {}",
            index * 8
        ),
        None => Ok(()),
    }
}

#[test]
fn any_changed_byte_wrong_length_or_other_message_is_caught() {
    let mut bytes = [0; 29];
    fill(&mut bytes, 7);
    check(&bytes, 29, 7).unwrap();
    assert!(check(&bytes, 29, 8).is_err() && check(&bytes[..28], 29, 7).is_err());
    for at in 0..bytes.len() {
        let mut changed = bytes;
        changed[at] ^= 1;
        assert!(check(&changed, 29, 7).is_err(), "byte {at}");
    }
}
