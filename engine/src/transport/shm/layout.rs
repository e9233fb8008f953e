//! Where things lie in a pair's segment.
//!
//! | Offset | Holds |
//! |---|---|
//! | 0 | the layout's version, and the state of each ring |
//! | 128, 256 | whether each side sleeps |
//! | 384 | the first lines of each side's table of exports |
//! | 3,840 | each side's tiny ring |
//! | 64 KiB | the rest of each table |
//! | 128 KiB | each side's small ring, then each side's large one |
//!
//! All that a link always needs is in the first three pages. The rest takes memory only while it is used.

use std::ops::Range;

use spinwire_rings::record;

pub(super) const VERSION: u64 = u64::from_le_bytes(*b"channel3");
const STATES: usize = 8;

const LINE: usize = 64;
const LINE_PAIR: usize = 2 * LINE;
const PAGE: usize = 4096;
/// What is given back to the kernel starts and ends on a page of any size.
const LARGEST_PAGE: usize = 64 << 10;

/// The part that always has pages.
pub(super) const FIXED: usize = 3 * PAGE;
/// The part that has none at first.
pub(super) const SPARSE: Range<usize> = LARGEST_PAGE..Ring::Large.place(1).end;

/// The offset of the word that says whether a side sleeps.
pub(super) const fn sleep_flag(side: usize) -> usize {
    LINE_PAIR * (1 + side)
}

/// A side's table of exports: a line for each, and one that counts those opened for help.
#[derive(Clone, Copy, Debug)]
pub(super) struct Table(pub usize);

impl Table {
    pub const LINES: usize = 511;
    const NEAR_LINES: usize = 25;

    pub const fn line(self, line: usize) -> usize {
        match line < Self::NEAR_LINES {
            true => self.opened() - (Self::NEAR_LINES - line) * LINE,
            false => SPARSE.start + (self.0 * (Self::LINES + 1) + line) * LINE,
        }
    }

    pub const fn opened(self) -> usize {
        sleep_flag(2) + (self.0 + 1) * (Self::NEAR_LINES + 1) * LINE - LINE
    }
}

/// One of the three rings of a side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Ring {
    Tiny,
    Small,
    Large,
}

impl Ring {
    pub const ALL: [Ring; 3] = [Ring::Tiny, Ring::Small, Ring::Large];

    pub const fn capacity(self) -> usize {
        match self {
            Ring::Tiny => 4 << 10,
            Ring::Small => 64 << 10,
            // Twice a Zen 4 core's own cache. Half as much is a third slower, and more is no faster.
            Ring::Large => 2 << 20,
        }
    }

    /// The memory that it takes beyond the fixed part.
    pub const fn cost(self) -> usize {
        match self {
            Ring::Tiny => 0,
            _ => record::bytes_needed(self.capacity()).next_multiple_of(PAGE),
        }
    }

    pub const fn place(self, side: usize) -> Range<usize> {
        let bytes = record::bytes_needed(self.capacity());
        let whole_pages = bytes.next_multiple_of(LARGEST_PAGE);
        let (first, len) = match self {
            Ring::Tiny => (FIXED - 2 * bytes, bytes),
            Ring::Small => (2 * LARGEST_PAGE, whole_pages),
            Ring::Large => (Ring::Small.place(1).end, whole_pages),
        };
        first + side * len..first + (side + 1) * len
    }

    /// The offset of the word that says whether its writer has left it.
    pub const fn state(self, side: usize) -> usize {
        STATES + 8 * (Ring::ALL.len() * side + self as usize)
    }
}

const _: () = assert!(Table(1).opened() + LINE <= Ring::Tiny.place(0).start);
const _: () = assert!(Table(1).line(Table::LINES) < Ring::Small.place(0).start);
const _: () = assert!(Ring::Large.state(1) < sleep_flag(0));
