//! A ring of byte records from one process to another, in memory that both have mapped.
//!
//! ```text
//! | reader's position, 128 bytes | header payload.. | header payload....... | ... | skip |
//! ```
//!
//! A record starts on a 64-byte line with an 8-byte header, so up to 56 bytes of payload travel in
//! the line that the reader polls. The header holds the payload's length and a stamp made from the
//! record's position, and is stored last. A writer that dies at any instruction therefore leaves
//! either a whole record or none. A record that would cross the end goes to the start, and a skip
//! header is left in its place.
//!
//! # Why nothing old looks fresh
//!
//! The writer remembers the lines whose first word holds payload, or was skipped. Before it lets
//! the reader advance to such a line, it zeroes that word. Any other line starts with a header
//! from exactly one lap ago, whose stamp differs by the capacity. So stamps may wrap, and a run of
//! small records never touches the line after the one being written.
//!
//! # Why a drained ring is never full
//!
//! The reader publishes its position only when it enters another quarter of the ring. In the first
//! half, the longest record needs no skip, and under a quarter is unpublished. In the second half,
//! the whole first half is published, and the longest record fits there.
//!
//! # Trust
//!
//! Lengths and positions from the mapping are checked, so a faulty peer cannot make either end
//! leave the ring. It can still change a payload while that is being read: copy a value out before
//! checking it.

mod reader;
mod writer;

pub use reader::Reader;
pub use writer::Writer;

pub(crate) const LINE: usize = 64;
/// The reader's line and its neighbour, because processors fetch lines in pairs.
pub(crate) const CONTROL_BYTES: usize = 2 * LINE;
const HEADER_BYTES: usize = 8;
/// The length in a header that sends the reader to the start of the ring.
const SKIP: usize = u32::MAX as usize;

/// The size of the memory for a ring that holds `capacity` bytes of records.
pub const fn bytes_needed(capacity: usize) -> usize {
    CONTROL_BYTES + capacity
}

/// The longest payload that a ring of this capacity takes. It always fits once the ring is drained.
pub const fn max_len(capacity: usize) -> usize {
    capacity / 2 - 2 * LINE
}

/// The ring holds a header that no [`Writer`] would have stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the shared-memory ring is corrupt: something in the peer process has overwritten it")]
pub struct Corrupt;

/// A count of bytes since the ring was made, modulo 2^32, plus one. Lines start on multiples of
/// 64, so the one keeps a stamp from ever equalling zeroed memory.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp(u32);

impl Stamp {
    const FIRST: Self = Self(1);

    #[inline]
    fn after(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes as u32))
    }

    #[inline]
    fn header(self, len: usize) -> u64 {
        (len as u64) << 32 | u64::from(self.0)
    }

    /// The length in `header`, if it carries this stamp.
    #[inline]
    fn len_in(self, header: u64) -> Option<usize> {
        (header as u32 == self.0).then_some((header >> 32) as usize)
    }
}

/// A ring's capacity, kept as the offset of its last line, which is also the mask for offsets.
#[derive(Clone, Copy)]
struct Shape {
    last_line: usize,
}

impl Shape {
    fn new(memory: *mut u8, capacity: usize) -> Self {
        assert!(
            capacity.is_power_of_two() && (512..=1 << 30).contains(&capacity),
            "a record ring's capacity must be a power of two from 512 bytes to 1 GiB, not {capacity}"
        );
        assert!(
            cfg!(test) || memory.addr().is_multiple_of(LINE),
            "a record ring's memory must be aligned to {LINE} bytes"
        );
        let last_line = capacity - LINE;
        Self { last_line }
    }

    #[inline]
    fn capacity(self) -> usize {
        self.last_line + LINE
    }

    #[inline]
    fn offset(self, stamp: Stamp) -> usize {
        stamp.0 as usize & self.last_line
    }

    #[inline]
    fn bytes_to_end(self, stamp: Stamp) -> usize {
        self.capacity() - self.offset(stamp)
    }
}

/// The bytes that a record takes in the ring.
#[inline]
fn footprint(len: usize) -> usize {
    (len + HEADER_BYTES + LINE - 1) & !(LINE - 1)
}
