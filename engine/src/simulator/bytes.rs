//! Memory that the simulation watches while the engine has it.

use crate::memory::Piece;
use crate::{Buffer, Memory, Packer, Pool};

/// Fills memory once its operation has ended. No pattern has it.
pub const POISON: u8 = 0xfe;
/// Fills memory that is to be received into.
pub const BLANK: u8 = 0xfd;

/// The bytes that operation or region `number` holds.
pub fn pattern(number: usize, len: usize) -> Vec<u8> {
    Vec::from_iter((0..len).map(|at| ((number * 37 + at * 7 + at / 250) % 250) as u8))
}

pub struct Watched {
    pub piece: Piece,
    /// `None` while an operation owns it.
    pub buffer: Option<Buffer>,
}

impl Watched {
    pub fn new(pool: &Pool, contents: &[u8]) -> Watched {
        let mut buffer = pool.copy_of(contents).expect("memory");
        let (start, len) = (buffer.as_mut_ptr(), buffer.len());
        Watched {
            piece: Piece { start, len },
            buffer: Some(buffer),
        }
    }

    /// As raw memory, in two parts if `cut` is inside it.
    pub fn raw(&self, cut: usize) -> Memory {
        let parts = [self.piece.first(cut), self.piece.skip(cut)];
        // SAFETY: the world keeps the buffer until after the endpoints, and has only one thread.
        unsafe { Memory::from_raw_ranges(parts.map(|part| (part.start, part.len))) }
    }

    pub fn contents(&self) -> Vec<u8> {
        read(self.piece)
    }

    pub fn poison(&mut self) {
        write(self.piece, &vec![POISON; self.piece.len]);
    }

    pub fn is_poisoned(&self) -> bool {
        self.contents().iter().all(|&byte| byte == POISON)
    }
}

/// Reaches watched memory a part at a time.
pub struct Packed(pub Piece);

// SAFETY: the world has only one thread.
unsafe impl Sync for Packed {}

// SAFETY: reading sets every byte of the part.
unsafe impl Packer for Packed {
    fn pack(&self, offset: usize, part: &mut [u8]) {
        memory(self.0).read(offset, part);
    }

    fn unpack(&self, offset: usize, part: &[u8]) {
        memory(self.0).write(offset, part);
    }
}

fn memory(piece: Piece) -> Memory {
    // SAFETY: a piece is followed only while its operation or the world keeps it, on one thread.
    unsafe { Memory::from_raw(piece.start, piece.len) }
}

pub fn read(from: Piece) -> Vec<u8> {
    let mut bytes = vec![0; from.len];
    memory(from).read(0, &mut bytes);
    bytes
}

pub fn write(to: Piece, bytes: &[u8]) {
    memory(to).write(0, bytes);
}

pub fn overlap(one: Piece, other: Piece) -> bool {
    let end = |piece: Piece| piece.start.addr() + piece.len;
    one.start.addr().max(other.start.addr()) < end(one).min(end(other))
}
