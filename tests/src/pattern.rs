//! Bytes that depend on a seed and on their offset, so that a misplaced fragment shows.

/// What memory is filled with when nothing should read or write it.
pub const POISON: u8 = 0xdb;

/// Odd, so that the words of a pattern never repeat.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

fn first_word(seed: u64) -> u64 {
    fastrand::Rng::with_seed(seed).u64(..)
}

/// Writes the pattern of `seed`.
pub fn fill(seed: u64, bytes: &mut [u8]) {
    let mut word = first_word(seed);
    let (words, tail) = bytes.as_chunks_mut();
    for place in words {
        *place = word.to_le_bytes();
        word = word.wrapping_add(STEP);
    }
    tail.copy_from_slice(&word.to_le_bytes()[..tail.len()]);
}

/// The first `len` bytes of the pattern of `seed`.
pub fn bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(seed, &mut bytes);
    bytes
}

/// The offset of the first word that is not the pattern's.
pub fn mismatch(seed: u64, bytes: &[u8]) -> Option<usize> {
    let mut word = first_word(seed);
    let (words, tail) = bytes.as_chunks();
    for (index, found) in words.iter().enumerate() {
        if u64::from_le_bytes(*found) != word {
            return Some(index * 8);
        }
        word = word.wrapping_add(STEP);
    }
    (!word.to_le_bytes().starts_with(tail)).then_some(words.len() * 8)
}

/// Panics unless `bytes` are the pattern of `seed`.
#[track_caller]
pub fn check(seed: u64, bytes: &[u8]) {
    if let Some(at) = mismatch(seed, bytes) {
        let (len, found) = (bytes.len(), &bytes[at..bytes.len().min(at + 16)]);
        panic!("pattern {seed} of {len} bytes is wrong at offset {at}: {found:02x?}");
    }
}

/// Panics unless every byte is still [`POISON`].
#[track_caller]
pub fn check_poison(bytes: &[u8]) {
    const PAGE: [u8; 4096] = [POISON; 4096];
    let written = |page: &[u8]| !PAGE.starts_with(page);
    if let Some(page) = bytes.chunks(PAGE.len()).position(written) {
        panic!("page {page} of {} poisoned bytes was written", bytes.len());
    }
}

/// The `len` bytes that follow a buffer's own, where an overrun would show.
pub fn past_the_end(buffer: &spinwire::Buffer, len: usize) -> &[u8] {
    assert!(buffer.len() + len <= buffer.capacity());
    // SAFETY: a buffer's whole capacity is mapped and its own, and the borrow keeps writers out.
    unsafe { std::slice::from_raw_parts(buffer.as_ptr().add(buffer.len()), len) }
}
