//! The shared-memory transport: one single-writer ring for each direction of a pair.
//!
//! Large transfers take one copy, straight between the two processes (`loans.rs`). Where that is
//! refused, their data is pipelined through the same rings.

mod burst;
mod caching;
mod channel;
mod handshake;
mod loans;
mod outbound;
mod process;
mod recent;
mod trial;

use std::fs::File;
use std::sync::atomic::{Ordering, fence};

use burst::Burst;
use channel::Channel;
use foldhash::HashMap;
pub(super) use handshake::check;
use recent::{FEW, Recent};

use super::tcp::Tcp;
use crate::memory::{Piece, Segment, SegmentName, Stores};
use crate::protocol::wire::{Direction, Hold, Limits, LinkId, Loan, Progress};
use crate::protocol::{Core, MAX_LONG};
use crate::runtime::config::Settings;
use crate::{Cause, OpId, Transport};

const FRAME: usize = 30 << 10;
/// Short, so that the reader copies one out while the writer copies the next in.
const CHUNK: usize = 8 << 10;
/// The most that goes into a narrow ring at once, as several records.
const LONG: usize = 32 << 10;
/// Up to this length, those two copies at once beat one by the kernel, which must pin the pages.
const LONGEST_PIPELINED: usize = 64 << 10;
/// On a wide ring they do so up to this length, even in a stream.
const LONGEST_STREAMED: usize = 128 << 10;
pub(super) const LIMITS: Limits = Limits {
    frame: FRAME,
    eager: FRAME,
    short: 16 << 10,
    long: MAX_LONG,
    chunk: CHUNK,
    head: LONG,
    attaches: false,
};

/// How much bulk earns a link the next few pages of a wide ring. Making them all at once would stop
/// the writer for as long as 10 MB take to send, which a short exchange never wins back.
const BULK_PER_STEP: usize = 512 << 10;
/// The most links on which an endpoint writes a wide ring. Many links recycle each other's lines.
const MOST_WIDE: usize = 4;

/// For how many turns a link is read every turn after its last traffic. Of a few links, all are.
const HOT_TURNS: u32 = 1 << 14;

#[derive(Default)]
pub(super) struct Shm {
    /// By slot.
    channels: Vec<Option<Box<Channel>>>,
    /// The slots that are read every turn.
    hot: Vec<u32>,
    /// The others. One is looked at each turn, so that their number costs a hot link nothing.
    cold: Vec<u32>,
    next_cold: usize,
    /// The slots whose peer may have to be woken.
    unsignalled: Vec<u32>,
    /// Those that were last written to with no fence.
    unfenced: Vec<u32>,
    defers_fences: bool,
    burst: Burst,
    recent: Recent,
    /// Whether the peers have been told that this side sleeps.
    asleep: bool,
    /// Segments that a handshake has offered, each with the file that keeps it open to the peer.
    offered: HashMap<u32, (Segment, SegmentName, File)>,
    /// Closed channels whose peer may still be copying.
    closed: Vec<Channel>,
    longest_pipelined: usize,
    bypass_cache: Option<bool>,
    single_copy: bool,
    split_copy: bool,
    fail_every: u32,
    attempts: u32,
}

impl Shm {
    pub fn new(settings: &Settings) -> Shm {
        let (single_copy, split_copy) = (settings.single_copy, settings.split_copy);
        Shm {
            longest_pipelined: settings.eager_limit.unwrap_or(LONGEST_PIPELINED),
            bypass_cache: settings.bypass_cache,
            single_copy,
            split_copy,
            fail_every: settings.fail_registration_every,
            ..Shm::default()
        }
    }

    pub fn close(&mut self, slot: u32) {
        self.offered.remove(&slot);
        self.end_burst();
        let Some(mut channel) = self.channels.get_mut(slot as usize).and_then(Option::take) else {
            return;
        };
        for list in [&mut self.hot, &mut self.cold, &mut self.unsignalled] {
            list.retain(|&other| other != slot);
        }
        if channel.loans.len() > 0 {
            channel.loans.revoke_all(&channel.segment);
            self.closed.push(*channel);
        }
    }

    #[inline(always)]
    fn channel(&mut self, slot: u32) -> Option<&mut Channel> {
        self.channels.get_mut(slot as usize)?.as_deref_mut()
    }

    #[inline(always)]
    pub fn has_links(&self) -> bool {
        self.hot.len() + self.cold.len() > 0
    }

    #[inline(always)]
    pub fn skimps(&self) -> bool {
        self.defers_fences | !self.cold.is_empty()
    }

    #[inline(always)]
    pub fn has_unsignalled(&self) -> bool {
        !self.unsignalled.is_empty()
    }

    #[inline(always)]
    pub fn is_packing(&self) -> bool {
        self.burst.slot().is_some()
    }

    /// Room for a frame among those of a burst, if the channel has one going.
    #[inline(always)]
    pub fn reserve(&mut self, slot: u32, len: usize) -> Option<&mut [u8]> {
        (self.burst.is_for(slot) && (self.burst.fits(len) || self.renew_burst(slot, len)))
            .then(|| self.burst.reserve(len))
    }

    /// Writes a frame as a record of its own, after `reserve` has found no room for it.
    #[inline(always)]
    pub fn emit(&mut self, slot: u32, len: usize, fill: impl FnOnce(&mut [u8], Stores)) -> bool {
        let Some(Some(channel)) = self.channels.get_mut(slot as usize) else {
            return false;
        };
        let outbound = &mut channel.outbound;
        let bulk = outbound.caching.is_bulk(len);
        let written = outbound.write(len, bulk, fill);
        outbound.caching.note(len, written);
        if !written {
            return false;
        }
        if outbound.caching.written > 1 && !bulk {
            outbound.ring.prefetch_ahead();
        }
        if outbound.caching.written >= burst::UNPACKED {
            self.burst.begin(slot, outbound, len);
        }
        channel.note_unsignalled(slot, &mut self.unsignalled);
        if bulk {
            self.count_bulk(slot, len);
        }
        true
    }

    pub fn emit_in_parts(
        &mut self,
        slot: u32,
        header: &[u8],
        len: usize,
        fill: impl FnMut(usize, &mut [u8], Stores),
    ) -> bool {
        self.end_burst();
        let Some(Some(channel)) = self.channels.get_mut(slot as usize) else {
            return false;
        };
        let written = channel.outbound.write_in_parts(header, len, fill);
        channel.outbound.caching.note(len, written);
        if written {
            channel.spoke_last = true;
            channel.note_unsignalled(slot, &mut self.unsignalled);
            self.count_bulk(slot, len);
        }
        written
    }

    /// Whether a message is best written whole, in parts. Past a point, only a lone one is: a stream
    /// moves faster by loans, with both sides copying.
    pub fn takes_whole(&mut self, slot: u32, len: usize) -> bool {
        let longest_pipelined = self.longest_pipelined;
        if len > FRAME && self.is_spread(slot) {
            return false;
        }
        let Some(channel) = self.channel(slot) else {
            return true;
        };
        if len <= LONG {
            // In a stream, one record costs both sides less than several.
            return len > FRAME || !channel.outbound.caching.is_streaming();
        }
        let lone = !channel.spoke_last && !channel.loans.is_lending();
        if channel.writes_wide {
            return lone || len <= longest_pipelined.max(LONGEST_STREAMED);
        }
        if lone {
            self.count_bulk(slot, len);
        }
        false
    }

    /// Notes bulk on a link. Returns whether it is one of many that take turns, with a narrow ring.
    fn is_spread(&mut self, slot: u32) -> bool {
        let spread = self.hot.len() + self.cold.len() > FEW && !self.recent.note(slot);
        self.channel(slot).is_some_and(|channel| {
            channel.spread = spread && !channel.writes_wide;
            if spread {
                channel.bulk = 0;
            }
            channel.spread
        })
    }

    /// Works toward a wide ring for a link as it earns one, if one is to be had.
    #[inline(never)]
    fn count_bulk(&mut self, slot: u32, len: usize) {
        if self.is_spread(slot) {
            return;
        }
        let Some(channel) = self.channel(slot).filter(|channel| !channel.writes_wide) else {
            return;
        };
        channel.bulk += len;
        if channel.bulk < BULK_PER_STEP {
            return;
        }
        channel.bulk = 0;
        let begun = channel.has_wide_pages();
        let channels = self.channels.iter().flatten();
        if begun || channels.filter(|it| it.has_wide_pages()).count() < MOST_WIDE {
            self.end_burst();
            self.channel(slot).into_iter().for_each(Channel::widen);
        }
    }

    #[cold]
    #[inline(never)]
    fn renew_burst(&mut self, slot: u32, len: usize) -> bool {
        self.end_burst();
        if let Some(channel) = &mut self.channels[slot as usize] {
            self.burst.begin(slot, &mut channel.outbound, len);
        }
        self.burst.is_for(slot)
    }

    #[inline(never)]
    fn end_burst(&mut self) {
        if let Some(slot) = self.burst.slot()
            && let Some(channel) = &mut self.channels[slot as usize]
            && let len @ 1.. = self.burst.end(&mut channel.outbound)
        {
            self.count_bulk(slot, len);
        }
    }

    /// Has a flush leave its fence to [`Shm::settle`]. It then misses a peer that falls asleep at that
    /// very moment, so only an endpoint that is sure to be polled again may ask for this.
    pub fn defer_fences(&mut self) {
        self.defers_fences = true;
    }

    /// Wakes the peers that a flush with no fence may have missed.
    #[inline(never)]
    pub fn settle(&mut self, tcp: &mut Tcp) {
        fence(Ordering::SeqCst);
        while let Some(slot) = self.unfenced.pop() {
            if let Some(channel) = self.channel(slot)
                && std::mem::take(&mut channel.unfenced)
                && channel.take_peer_asleep()
            {
                ring(tcp, slot);
            }
        }
    }

    /// Ends a burst, and wakes the sleeping peers that have been written to. The fence is paid once
    /// a turn, unless it is deferred.
    #[inline(always)]
    pub fn flush(&mut self, tcp: &mut Tcp) {
        if self.unsignalled.is_empty() {
            return;
        }
        if self.burst.slot().is_some() {
            self.end_burst();
        }
        // Pairs with the fence in `arm`: either the peer sees the record, or this sees its flag.
        if !self.defers_fences {
            fence(Ordering::SeqCst);
        }
        while let Some(slot) = self.unsignalled.pop() {
            let Some(Some(channel)) = self.channels.get_mut(slot as usize) else {
                continue;
            };
            channel.unsignalled = false;
            if self.defers_fences && !std::mem::replace(&mut channel.unfenced, true) {
                self.unfenced.push(slot);
            }
            let next = channel.outbound.caching.flush();
            if channel.take_peer_asleep() {
                ring(tcp, slot);
            } else if let Some(len) = next {
                // Only now, since the fence and a wake-up would wait for these stores.
                channel.outbound.ring.claim(len);
            }
        }
    }

    #[inline(always)]
    pub fn turn(&mut self, core: &mut Core, thorough: bool) -> bool {
        if self.asleep | !self.cold.is_empty() {
            self.warm(thorough);
        }
        let (mut moved, mut cooled) = (false, false);
        for &slot in &self.hot {
            let Some(Some(channel)) = self.channels.get_mut(slot as usize) else {
                continue;
            };
            if channel.reader.is_ready() | channel.loans.is_lending() {
                moved |= channel.serve(
                    LinkId {
                        slot,
                        transport: Transport::Shm,
                    },
                    core,
                    &mut self.unsignalled,
                );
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

    /// Passes what is next on a link to `visit`, which says how much it has used. It looks `looks` times
    /// for a link that has something, unless some are cold.
    #[inline(always)]
    pub fn read_next<R>(
        &mut self,
        takes: bool,
        looks: impl FnOnce() -> u32,
        visit: impl FnOnce(LinkId, &[u8]) -> Option<(R, usize)>,
    ) -> Option<R> {
        if self.asleep {
            return None;
        }
        if !self.channel(*self.hot.first()?)?.reader.is_ready() {
            self.bring_ready_forward(looks())?;
        }
        let slot = self.hot[0];
        let channel = self.channels[slot as usize].as_mut()?;
        let link = LinkId {
            slot,
            transport: Transport::Shm,
        };
        let read = channel.reader.read_some(
            #[inline(always)]
            |bytes| visit(link, bytes).map_or((None, 0), |(it, used)| (Some(it), used)),
        );
        (channel.idle, channel.spoke_last) = (0, false);
        if takes && channel.reader.take_published() {
            channel.note_unsignalled(slot, &mut self.unsignalled);
        }
        read.ok()??
    }

    /// The link stays first, so that whatever reads next finds what a probe has seen there.
    #[inline(never)]
    fn bring_ready_forward(&mut self, looks: u32) -> Option<()> {
        for _ in 0..if self.cold.is_empty() { looks } else { 1 } {
            for at in 0..self.hot.len() {
                let channel = self.channel(self.hot[at])?;
                if channel.reader.is_ready() {
                    // A reply is likely, and its line can be on the way while this record is handled.
                    channel.outbound.ring.prefetch_next();
                    if at > 0 {
                        self.hot.rotate_left(at);
                    }
                    return Some(());
                }
            }
        }
        None
    }

    /// Whether a turn would do nothing.
    #[inline(always)]
    pub fn is_quiet(&mut self) -> bool {
        for &slot in &self.hot {
            if let Some(Some(channel)) = self.channels.get_mut(slot as usize) {
                if channel.reader.is_ready() | channel.loans.is_lending() {
                    return false;
                }
                channel.idle |= u32::from(channel.idle == 0);
            }
        }
        !self.asleep & self.unsignalled.is_empty() & self.cold.is_empty()
    }

    /// Looks at one cold link, or at all, and makes those with traffic hot.
    #[inline]
    fn warm(&mut self, thorough: bool) {
        let woke = std::mem::take(&mut self.asleep);
        if woke {
            self.channels
                .iter_mut()
                .flatten()
                .for_each(|channel| channel.set_asleep(false));
        }
        for _ in 0..if thorough | woke {
            2 * self.cold.len()
        } else {
            1
        } {
            self.next_cold = if self.next_cold + 1 < self.cold.len() {
                self.next_cold + 1
            } else {
                0
            };
            let Some(&slot) = self.cold.get(self.next_cold) else {
                return;
            };
            if self
                .channel(slot)
                .is_some_and(|channel| channel.reader.is_ready())
            {
                self.hot.push(self.cold.swap_remove(self.next_cold));
            }
        }
    }

    #[cold]
    fn cool(&mut self) {
        if self.hot.len() + self.cold.len() > FEW {
            let quiet = |slot: &mut u32| {
                self.channels[*slot as usize]
                    .as_ref()
                    .is_some_and(|channel| channel.idle >= HOT_TURNS)
            };
            self.cold.extend(self.hot.extract_if(.., quiet));
        }
    }

    /// Passes on all that a peer wrote before its socket closed.
    pub fn drain(&mut self, link: LinkId, core: &mut Core) {
        if let Some(channel) = self.channel(link.slot) {
            channel.read_until(link, core, channel::MOST_RECORDS, |_| false);
        }
    }

    /// Tells the peers to wake this side. False if one has written already.
    pub fn arm(&mut self) -> bool {
        self.asleep = true;
        self.channels
            .iter_mut()
            .flatten()
            .for_each(|channel| channel.set_asleep(true));
        fence(Ordering::SeqCst);
        !self
            .channels
            .iter()
            .flatten()
            .any(|channel| channel.reader.is_ready() || channel.loans.is_copying())
    }

    pub fn fragments(&self) -> usize {
        let open = self.channels.iter().flatten().map(|channel| &**channel);
        open.chain(&self.closed)
            .map(|channel| channel.loans.len())
            .sum()
    }

    /// The stand-in for a failed registration, which tests ask for.
    fn injected_failure(&mut self) -> bool {
        self.attempts = self.attempts.wrapping_add(1);
        self.fail_every != 0 && self.attempts.is_multiple_of(self.fail_every)
    }

    pub fn lend(
        &mut self,
        slot: u32,
        op: OpId,
        memory: Piece,
        direction: Direction,
    ) -> Option<Loan> {
        let worthwhile = memory.len > self.longest_pipelined;
        let channel = (self.channel(slot)).filter(|channel| worthwhile || channel.spread)?;
        let loan = channel
            .loans
            .lend(&channel.segment, op, memory, direction)?;
        // A lender helps with the copy, which only a hot link does.
        channel.idle = 0;
        self.hot
            .extend(self.cold.extract_if(.., |cold| *cold == slot));
        Some(loan)
    }

    pub fn borrow(
        &mut self,
        slot: u32,
        op: OpId,
        loan: Loan,
        start: usize,
        memory: Piece,
        direction: Direction,
    ) -> bool {
        self.channel(slot).is_some_and(|channel| {
            channel
                .loans
                .borrow(&channel.segment, op, loan, start, memory, direction)
        })
    }

    pub fn advance(&mut self, slot: u32, op: OpId) -> Progress {
        let fail = self.injected_failure();
        self.channel(slot).map_or(Progress::Failed, |channel| {
            channel.loans.advance(&channel.segment, op, fail)
        })
    }

    pub fn release(&mut self, slot: u32, op: OpId) -> Hold {
        let open = self
            .channels
            .get_mut(slot as usize)
            .and_then(|channel| channel.as_deref_mut());
        let hold = open
            .into_iter()
            .chain(&mut self.closed)
            .find_map(|channel| channel.loans.release(&channel.segment, op));
        self.closed.retain(|channel| channel.loans.len() > 0);
        hold.unwrap_or(Hold::Nobody)
    }
}

/// A byte on the link's socket is the wake-up call.
#[cold]
fn ring(tcp: &mut Tcp, slot: u32) {
    if let Some(byte) = tcp.reserve(slot, 1) {
        byte.fill(0);
    }
}

fn corrupt(link: LinkId, core: &mut Core) {
    crate::log::warn!("closing a shared-memory link: its ring holds a malformed record");
    core.lost(link, Cause::Malformed);
}
