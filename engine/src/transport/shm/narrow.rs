//! Frames that are too long for the tiny ring of a link that can have no other.
//!
//! Such a frame is written to private memory, and goes into the ring in pieces as its reader makes room. A
//! link holds one at a time, and takes no other frame meanwhile.

use spinwire_rings::record;

use super::Shm;
use super::layout::Ring;

const LONGEST_WHOLE: usize = record::max_len(Ring::Tiny.capacity());

/// How a frame gets onto a link.
pub(super) enum Way {
    /// As a record of its own, if the ring has room.
    Whole,
    Held,
    /// Not yet, since an earlier one is held.
    Later,
}

impl Shm {
    #[inline(always)]
    pub(super) fn way(&mut self, slot: u32, len: usize) -> Way {
        match self.channel(slot) {
            Some(channel) if channel.outbound.knows_of_room(len) => Way::Whole,
            _ => self.find_way(slot, len),
        }
    }

    #[cold]
    #[inline(never)]
    fn find_way(&mut self, slot: u32, len: usize) -> Way {
        let has_room = (self.channel(slot)).is_some_and(|it| it.outbound.has_room(len));
        let is_narrow = !has_room && self.widen(slot);
        match self.channel(slot) {
            Some(channel) if channel.outbound.is_holding() => Way::Later,
            Some(_) if is_narrow && len > LONGEST_WHOLE => Way::Held,
            _ => Way::Whole,
        }
    }

    /// Room for a frame that starts to leave at the next flush.
    #[cold]
    #[inline(never)]
    pub(super) fn hold(&mut self, slot: u32, len: usize) -> &mut [u8] {
        self.holding.push(slot);
        let channel = self.channel(slot).expect("its way was just found");
        channel.outbound.hold(len)
    }

    /// Writes what the rings have room for. Returns whether any had.
    #[inline(never)]
    pub(super) fn release_held(&mut self) -> bool {
        let mut moved = false;
        let released = self.holding.extract_if(.., |&mut slot| {
            let Some(channel) = &mut self.channels[slot as usize] else {
                return true;
            };
            if channel.outbound.release() {
                moved = true;
                channel.note_unsignalled(slot, &mut self.unsignalled);
            }
            !channel.outbound.is_holding()
        });
        released.for_each(drop);
        moved
    }
}
