//! Which lanes get a large ring, and how much of a message a ring should carry.
//!
//! Two copies through a ring beat CMA's one only while the ring is in a cache and its reader is
//! waiting. Neither holds in an all-to-all, where large rings would also take much memory.

use super::channel::Channel;
use super::layout::Ring;
use super::{FEW, FRAME, SMALL_RING_LOAD, Shm};
use crate::wire::Limits;

/// How much bulk earns a lane the next few pages of a large ring. Making them all at once would stop
/// the writer for as long as 10 MB take to send, which a short exchange never wins back.
const BULK_PER_STEP: usize = 512 << 10;
/// Past this, the messages of a stream or an exchange move faster by CMA, with both sides copying.
const LONGEST_IN_A_STREAM: usize = 128 << 10;

/// The slots of the lanes that carried bulk last, the latest first. No channel has slot zero.
#[derive(Debug, Default)]
pub(super) struct Recent([u32; FEW]);

impl Recent {
    /// Notes bulk on a lane. Returns whether it was among the last few to have any.
    fn note(&mut self, slot: u32) -> bool {
        let place = self.0.iter().position(|&other| other == slot);
        self.0.copy_within(..place.unwrap_or(FEW - 1), 1);
        self.0[0] = slot;
        place.is_some()
    }
}

impl Shm {
    /// For a message that is too long for one frame.
    pub(super) fn adapt_to_bulk(&mut self, slot: u32, len: usize, limits: &mut Limits) {
        let is_spread = self.is_spread(slot);
        let is_narrow = self.is_narrow(slot);
        let Some(channel) = self.channel(slot) else {
            return;
        };
        if is_narrow {
            channel.usage.diverted += if is_spread { 0 } else { len };
            limits.direct = limits.direct.map(|direct| direct.min(FRAME));
            limits.pipelined = 0;
            return;
        }
        let is_lone = !channel.spoke_last && !channel.cma.is_exporting();
        let longest = match (channel.writes_large(), is_lone) {
            (true, true) => return,
            (true, false) => self.longest_streamed.max(LONGEST_IN_A_STREAM),
            (false, _) if is_spread => {
                limits.direct = limits.direct.map(|direct| direct.min(FRAME));
                FRAME
            }
            (false, true) if len > SMALL_RING_LOAD => {
                self.count_bulk(slot, len);
                SMALL_RING_LOAD
            }
            (false, _) => SMALL_RING_LOAD,
        };
        limits.pipelined = limits.pipelined.min(longest);
    }

    /// Notes bulk on a lane. Returns whether it is one of many that take turns.
    fn is_spread(&mut self, slot: u32) -> bool {
        let is_spread = self.links() > FEW && !self.recent.note(slot);
        if let Some(channel) = self.channel(slot).filter(|_| is_spread) {
            channel.bulk = 0;
        }
        is_spread
    }

    /// Works toward a large ring for a lane as it earns one.
    #[inline(never)]
    pub(super) fn count_bulk(&mut self, slot: u32, len: usize) {
        if self.is_spread(slot) {
            return;
        }
        let Some(channel) = self.channel(slot).filter(|it| !it.writes_large()) else {
            return;
        };
        channel.bulk += len;
        if channel.bulk < BULK_PER_STEP {
            return;
        }
        channel.bulk = 0;
        channel.usage.diverted += BULK_PER_STEP;
        if channel.rings.widest() == Ring::Large || self.admits_large(slot) {
            self.change_rings(slot, Channel::grow);
        }
    }
}

#[test]
fn a_few_lanes_in_turn_are_recent_and_more_are_not() {
    for (lanes, recent) in [(1, true), (FEW as u32, true), (FEW as u32 + 1, false)] {
        let mut last = Recent::default();
        assert!((1..=lanes).all(|slot| !last.note(slot)));
        for _ in 0..3 {
            assert!((1..=lanes).all(|slot| last.note(slot) == recent));
        }
    }
}
