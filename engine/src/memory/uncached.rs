//! Copying past the cache, for bytes that another core will read next.
//!
//! An ordinary store first takes its line from the core that last read it. Between the cache
//! complexes of an AMD processor, that costs several times as much as a trip through memory.

/// Whether this is a processor on which it has been found to pay.
pub(crate) fn pays() -> bool {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    return std::arch::x86_64::__cpuid(0).ebx == u32::from_le_bytes(*b"Auth");
    #[cfg(not(all(target_arch = "x86_64", not(miri))))]
    false
}

/// How bytes for another core are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stores {
    Cached,
    Uncached,
}

/// Copies whole lines with non-temporal stores. A later store cannot overtake any of them.
///
/// # Safety
/// `from` must be valid to read for as many bytes, and lie apart from `into`.
#[cfg(all(target_arch = "x86_64", not(miri)))]
#[inline(never)]
pub(crate) unsafe fn copy(from: *const u8, into: &mut [u8]) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    #[repr(C, align(64))]
    struct Line([__m128i; 4]);

    // SAFETY: any bytes are a valid line.
    let (head, lines, tail) = unsafe { into.align_to_mut::<Line>() };
    // SAFETY: the three parts make up `into`, each is read from its own place in the source, and
    // nothing touches the lines between their stores and the fence.
    unsafe {
        let mut source = from.add(head.len()).cast::<__m128i>();
        for line in lines {
            for part in &mut line.0 {
                _mm_stream_si128(part, _mm_loadu_si128(source));
                source = source.add(1);
            }
        }
        super::copy::copy(source.cast(), tail.as_mut_ptr(), tail.len());
        super::copy::copy(from, head.as_mut_ptr(), head.len());
        _mm_sfence();
    }
}

/// # Safety
/// As above.
#[cfg(not(all(target_arch = "x86_64", not(miri))))]
pub(crate) unsafe fn copy(from: *const u8, into: &mut [u8]) {
    // SAFETY: the contract is the same.
    unsafe { super::copy::copy(from, into.as_mut_ptr(), into.len()) }
}

#[test]
fn copies_exactly_its_bytes_at_any_alignment() {
    let source = Vec::from_iter((0..400).map(|at| (at % 250 + 1) as u8));
    for (start, len) in (0..64).flat_map(|start| (0..260).map(move |len| (start, len))) {
        let (from, mut memory) = (&source[len % 17..][..len], [0; 400]);
        // SAFETY: `from` is as long, and apart from `memory`.
        unsafe { copy(from.as_ptr(), &mut memory[start..][..len]) };
        assert_eq!(&memory[start..][..len], from);
        assert_eq!(memory.iter().filter(|&&byte| byte != 0).count(), len);
    }
}
