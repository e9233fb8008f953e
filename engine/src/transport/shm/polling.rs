//! Which lanes to read in a turn, when there are many.

use super::{FEW, Shm, lane_id};
use crate::wire::{LaneId, Sink, Transport};

/// For how many turns a lane is read every turn after its last traffic. Of a few lanes, all are.
const HOT_TURNS: u32 = 1 << 14;

impl Shm {
    /// Returns whether anything moved.
    #[inline(always)]
    pub(super) fn read_hot(&mut self, sink: &mut impl Sink, thorough: bool) -> bool {
        if self.asleep | !self.cold.is_empty() {
            self.warm(thorough);
        }
        let (mut moved, mut cooled) = (false, false);
        for &slot in &self.hot {
            let Some(Some(channel)) = self.channels.get_mut(slot as usize) else {
                continue;
            };
            if channel.reader.is_ready() {
                moved |= channel.serve(lane_id(slot), sink, &mut self.unsignalled);
            } else {
                channel.idle = channel.idle.wrapping_add(1);
                cooled |= channel.idle == HOT_TURNS;
            }
        }
        if cooled {
            self.cool();
        }
        moved
    }

    /// Whether the first hot lane has bytes. `None` if there is none, or a turn must come first.
    #[inline(always)]
    pub fn is_first_ready(&mut self) -> Option<bool> {
        let first = *self.hot.first().filter(|_| !self.asleep)?;
        Some(self.channel(first)?.reader.is_ready())
    }

    /// Whether one hot lane has bytes. Successive numbers go round them all.
    #[inline(always)]
    pub fn has_input_on(&self, nth: usize) -> bool {
        let slot = nth.checked_rem(self.hot.len()).map(|at| self.hot[at]);
        let channel = slot.and_then(|slot| self.channels[slot as usize].as_ref());
        channel.is_some_and(|it| it.reader.is_ready())
    }

    /// Looks `looks` times for a lane that has bytes, unless some are cold. That lane stays first,
    /// so that whatever reads next finds what a probe has seen there.
    #[inline(never)]
    pub fn bring_ready_forward(&mut self, looks: u32) -> Option<()> {
        for _ in 0..if self.cold.is_empty() { looks } else { 1 } {
            for at in 0..self.hot.len() {
                let channel = self.channel(self.hot[at])?;
                if channel.reader.is_ready() {
                    channel.outbound.expect_reply();
                    if at > 0 {
                        self.hot.rotate_left(at);
                    }
                    return Some(());
                }
            }
        }
        None
    }

    /// Passes what is next on the first hot lane to `visit`, which says how much it has used.
    #[inline(always)]
    pub fn read_first<R>(
        &mut self,
        takes: bool,
        visit: impl FnOnce(LaneId, &[u8]) -> Option<(R, usize)>,
    ) -> Option<R> {
        let slot = self.hot[0];
        let channel = self.channels[slot as usize].as_mut()?;
        let read = channel.reader.read_some(
            #[inline(always)]
            |bytes| visit(lane_id(slot), bytes).map_or((None, 0), |(it, used)| (Some(it), used)),
        );
        (channel.idle, channel.spoke_last) = (0, false);
        if takes && channel.reader.take_published() {
            channel.note_unsignalled(slot, &mut self.unsignalled);
        }
        read.ok()??
    }

    /// Whether a turn would do nothing.
    #[inline(always)]
    pub fn is_quiet(&mut self) -> bool {
        for &slot in &self.hot {
            if let Some(Some(channel)) = self.channels.get_mut(slot as usize) {
                if channel.reader.is_ready() {
                    return false;
                }
                channel.idle |= u32::from(channel.idle == 0);
            }
        }
        !self.asleep & !self.has_staged() & self.cold.is_empty() & self.exporting.is_empty()
    }

    /// Copies a chunk of an export to each peer that is importing one. Returns whether there was any.
    ///
    /// This side's own imports come first. In an exchange each side then fills only its own memory,
    /// whose lines stay in its cache.
    #[inline(never)]
    pub(super) fn help_importers(&mut self, has_read: bool) -> bool {
        // What has just been read may start an import.
        let is_busy = std::mem::take(&mut self.has_imported) | has_read;
        let mut helped = false;
        self.exporting.retain(|&slot| {
            let channel = self.channels[slot as usize].as_mut();
            let channel = channel.expect("a closed lane is on no list");
            // It stays hot for its FIN.
            channel.idle = channel.idle.min(1);
            helped |= !is_busy && channel.cma.help(&channel.segment);
            channel.cma.is_exporting()
        });
        helped
    }

    #[cold]
    pub(super) fn tell_asleep(&mut self, asleep: bool) {
        self.asleep = asleep;
        (self.channels.iter_mut().flatten()).for_each(|channel| channel.set_asleep(asleep));
    }

    /// Looks at one cold lane, or at all, and makes those with traffic hot.
    #[inline]
    fn warm(&mut self, thorough: bool) {
        let all = thorough | self.asleep;
        if self.asleep {
            self.tell_asleep(false);
        }
        for _ in 0..if all { 2 * self.cold.len() } else { 1 } {
            self.next_cold += 1;
            if self.next_cold >= self.cold.len() {
                self.next_cold = 0;
            }
            let Some(&slot) = self.cold.get(self.next_cold) else {
                return;
            };
            if self.channel(slot).is_some_and(|it| it.reader.is_ready()) {
                self.hot.push(self.cold.swap_remove(self.next_cold));
            }
        }
    }

    #[cold]
    fn cool(&mut self) {
        if self.links() > FEW {
            let quiet = |slot: &mut u32| {
                (self.channels[*slot as usize].as_ref()).is_some_and(|it| it.idle >= HOT_TURNS)
            };
            self.cold.extend(self.hot.extract_if(.., quiet));
        }
    }
}
