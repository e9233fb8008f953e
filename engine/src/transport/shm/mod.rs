//! The shared-memory transport: one single-writer ring for each direction of a pair.
//!
//! Large transfers take one copy, straight between the two processes (`cma.rs`). Where that is
//! refused, their data is pipelined through the same rings.
//!
//! A direction starts on a tiny ring, and moves to wider ones (`rings.rs`) as far as its endpoint has
//! space for them (`budget.rs`).

mod budget;
mod bulk;
mod burst;
mod caching;
mod channel;
mod cma;
mod guard;
mod handshake;
mod layout;
mod narrow;
mod outbound;
mod polling;
mod process;
mod rings;
mod yama;

use std::sync::atomic::{Ordering, fence};

use budget::Budget;
use bulk::Recent;
use burst::Burst;
use channel::Channel;
use foldhash::HashMap;
use guard::Guard;
use handshake::Offered;
pub(super) use handshake::check;
use narrow::Way;

use super::faults::Faults;
use crate::config::Settings;
use crate::memory::{Lending, Stores};
use crate::wire::{
    Acceptor, Direction, Hold, Import, LaneId, Limits, MAX_EAGER, Parting, Progress, Release, Rkey,
    Sink, SocketRequest, Transport, Turn,
};
use crate::{Memory, OpId, Stats};

const FRAME: usize = 30 << 10;
/// Short, so that the reader copies one out while the writer copies the next in.
const CHUNK: usize = 8 << 10;
/// The most that goes into a small ring at once, as several records.
const SMALL_RING_LOAD: usize = 32 << 10;
/// Up to this length, two copies at once beat one by the kernel, which must pin the pages.
const LONGEST_STREAMED: usize = 64 << 10;
/// How many lanes count as few.
const FEW: usize = 4;

#[derive(Default)]
pub(super) struct Shm {
    /// By slot.
    channels: Vec<Option<Box<Channel>>>,
    /// The slots that are read every turn.
    hot: Vec<u32>,
    /// The others. One is looked at each turn, so that their number costs a hot lane nothing.
    cold: Vec<u32>,
    next_cold: usize,
    /// The slots whose peer may have to be woken.
    unsignalled: Vec<u32>,
    /// Those that were last written to with no fence.
    unfenced: Vec<u32>,
    defers_fences: bool,
    burst: Burst,
    /// The slots that hold a frame which is too long for their ring.
    holding: Vec<u32>,
    /// The slots that have had an export since they were last found with none.
    exporting: Vec<u32>,
    /// Whether an import has copied a chunk since the last chance to help with an export.
    has_imported: bool,
    recent: Recent,
    budget: Budget,
    /// Whether the peers have been told that this side sleeps.
    asleep: bool,
    offered: HashMap<u32, Offered>,
    namespaces: [u64; 2],
    guard: Option<Guard>,
    lending: Option<Lending>,
    /// Closed channels whose peer may still be copying.
    closed: Vec<Channel>,
    longest_streamed: usize,
    bypass_cache: Option<bool>,
    single_copy: bool,
    split_copy: bool,
    faults: Faults,
}

#[inline(always)]
fn lane_id(slot: u32) -> LaneId {
    LaneId::new(slot, crate::Transport::Shm)
}

impl Shm {
    pub fn new(settings: &Settings) -> Shm {
        Shm {
            longest_streamed: settings.eager_limit.unwrap_or(LONGEST_STREAMED),
            bypass_cache: settings.bypass_cache,
            single_copy: settings.single_copy,
            split_copy: settings.split_copy,
            faults: Faults::new(1),
            namespaces: handshake::namespaces(),
            ..Shm::default()
        }
    }

    #[inline(always)]
    fn channel(&mut self, slot: u32) -> Option<&mut Channel> {
        self.channels.get_mut(slot as usize)?.as_deref_mut()
    }

    #[inline(always)]
    fn links(&self) -> usize {
        self.hot.len() + self.cold.len()
    }

    /// Writes a frame as a record of its own.
    #[inline(always)]
    fn write(&mut self, slot: u32, len: usize, fill: impl FnOnce(&mut [u8], Stores)) -> bool {
        let Some(Some(channel)) = self.channels.get_mut(slot as usize) else {
            return false;
        };
        let Some(is_bulk) = channel.outbound.write_frame(len, fill) else {
            return false;
        };
        if channel.outbound.is_bursting() {
            self.burst.begin(slot, &mut channel.outbound, len);
        }
        channel.note_unsignalled(slot, &mut self.unsignalled);
        if is_bulk {
            self.count_bulk(slot, len);
        }
        true
    }

    #[cold]
    #[inline(never)]
    fn renew_burst(&mut self, slot: u32, len: usize) {
        self.end_burst();
        if let Some(channel) = &mut self.channels[slot as usize] {
            self.burst.begin(slot, &mut channel.outbound, len);
            if self.burst.is_for(slot) {
                channel.outbound.note_long_burst();
            }
        }
    }

    #[inline(never)]
    fn end_burst(&mut self) {
        if let Some(slot) = self.burst.slot()
            && let Some(channel) = &mut self.channels[slot as usize]
        {
            self.burst.end(&mut channel.outbound);
        }
    }

    /// Has a flush leave its memory fence to a later turn. It then misses a peer that falls asleep at
    /// that very moment, so only an endpoint that is sure to be polled again may ask for this.
    pub fn defer_fences(&mut self, defers: bool) {
        self.defers_fences = defers;
    }

    /// Wakes the peers that a flush with no fence may have missed.
    #[inline(never)]
    fn pay_fences(&mut self, sockets: &mut Vec<SocketRequest>) {
        fence(Ordering::SeqCst);
        while let Some(slot) = self.unfenced.pop() {
            if let Some(channel) = self.channel(slot)
                && std::mem::take(&mut channel.unfenced)
                && channel.take_peer_asleep()
            {
                wake(sockets, slot);
            }
        }
    }
}

#[cold]
fn wake(sockets: &mut Vec<SocketRequest>, slot: u32) {
    sockets.push(SocketRequest::Wake(slot));
}

impl Transport for Shm {
    fn offer(&mut self, slot: u32, to: Acceptor) -> Option<Vec<u8>> {
        to.is_on_this_machine.then(|| self.offer_segment(slot))?
    }

    fn answer(&mut self, slot: u32, offer: &[u8]) -> Option<Vec<u8>> {
        self.open_segment(slot, offer)
    }

    fn confirm(&mut self, slot: u32, answer: &[u8]) -> Option<()> {
        self.keep_segment(slot, answer)
    }

    fn close(&mut self, slot: u32, parting: Parting) -> bool {
        self.offered.remove(&slot);
        // As over TCP, a reset drops what is staged, of which a panic may have left a frame half written.
        let delivers = parting != Parting::Reset;
        if self.burst.is_for(slot) {
            match delivers {
                true => self.end_burst(),
                false => self.burst = Burst::default(),
            }
        }
        if let Some(mut channel) = self.channels.get_mut(slot as usize).and_then(Option::take) {
            let lists = [
                &mut self.hot,
                &mut self.cold,
                &mut self.unsignalled,
                &mut self.holding,
                &mut self.exporting,
            ];
            for list in lists {
                list.retain(|&other| other != slot);
            }
            self.recount();
            // The peer will read to the end, and then free the whole segment.
            if delivers && channel.outbound.is_holding() {
                channel.move_to_small();
                channel.outbound.release();
            }
            if channel.cma.len() > 0 {
                channel.cma.revoke_all(&channel.segment);
                self.closed.push(*channel);
            }
        }
        false
    }

    fn drain(&mut self, slot: u32, sink: &mut impl Sink) -> bool {
        if let Some(channel) = self.channel(slot) {
            channel.read_until(lane_id(slot), sink, channel::MOST_RECORDS, |_| false);
        }
        true
    }

    fn limits(&self) -> Limits {
        Limits {
            pipelined: MAX_EAGER,
            direct: self.single_copy.then_some(self.longest_streamed),
            chunk: CHUNK,
            first_fragment: SMALL_RING_LOAD,
            ..Limits::copying(FRAME)
        }
    }

    fn adapt(&mut self, slot: u32, len: usize, limits: &mut Limits) {
        if len <= limits.longest_eager() {
            self.adapt_to_bulk(slot, len, limits);
        }
    }

    /// Only the frames of a burst are set aside. Any other is written by `emit`.
    #[inline(always)]
    fn reserve(&mut self, slot: u32, len: usize) -> Option<&mut [u8]> {
        while self.burst.is_for(slot) {
            if self.burst.fits(len) {
                return Some(self.burst.reserve(len));
            }
            self.renew_burst(slot, len);
        }
        None
    }

    #[inline(always)]
    fn emit(&mut self, slot: u32, len: usize, fill: impl FnOnce(&mut [u8], Stores)) -> bool {
        // `fill` must not go to a function that is not inlined, or all that it uses is kept in memory.
        let room = match self.reserve(slot, len) {
            Some(room) => room,
            None => match self.way(slot, len) {
                Way::Whole => return self.write(slot, len, fill),
                Way::Held => self.hold(slot, len),
                Way::Later => return false,
            },
        };
        fill(room, Stores::Cached);
        true
    }

    fn emit_pipelined(
        &mut self,
        slot: u32,
        header: &[u8],
        len: usize,
        fill: impl FnMut(usize, &mut [u8], Stores),
    ) -> bool {
        self.end_burst();
        if self.widen(slot) {
            return false;
        }
        let Some(Some(channel)) = self.channels.get_mut(slot as usize) else {
            return false;
        };
        let written = channel.outbound.write_pipelined(header, len, fill);
        if written {
            channel.spoke_last = true;
            channel.note_unsignalled(slot, &mut self.unsignalled);
            self.count_bulk(slot, len);
        }
        written
    }

    /// Ends a burst, and wakes the sleeping peers that have been written to.
    #[inline(always)]
    fn flush(&mut self, sockets: &mut Vec<SocketRequest>) {
        if !self.has_staged() {
            return;
        }
        if self.holds_frames() {
            self.end_burst();
            if !self.holding.is_empty() {
                self.release_held();
            }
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
            let is_asleep = channel.take_peer_asleep();
            if is_asleep {
                wake(sockets, slot);
            }
            channel.outbound.flushed(is_asleep);
        }
    }

    #[inline(always)]
    fn has_staged(&self) -> bool {
        self.unsignalled.len() | self.holding.len() != 0
    }

    #[inline(always)]
    fn holds_frames(&self) -> bool {
        self.burst.slot().is_some() | !self.holding.is_empty()
    }

    fn unsent(&mut self, slot: u32) -> Option<u64> {
        self.channel(slot)?.outbound.unsent()
    }

    fn export(&mut self, slot: u32, op: OpId, memory: &Memory, way: Direction) -> Option<Rkey> {
        let channel = self.channel(slot)?;
        let rkey = (channel.cma).export(&channel.segment, op, memory.contiguous()?, way)?;
        channel.idle = 0;
        if !self.exporting.contains(&slot) {
            self.exporting.push(slot);
        }
        (self.hot).extend(self.cold.extract_if(.., |cold| *cold == slot));
        Some(rkey)
    }

    fn import(&mut self, slot: u32, import: Import<'_>) -> bool {
        (self.channel(slot)).is_some_and(|channel| channel.cma.import(&channel.segment, import))
    }

    fn advance_import(&mut self, slot: u32, op: OpId) -> Progress {
        let fails = self.faults.strikes();
        let Some(Some(channel)) = self.channels.get_mut(slot as usize) else {
            return Progress::Failed;
        };
        (channel.cma).advance(&channel.segment, op, fails, &mut self.has_imported)
    }

    fn release(&mut self, slot: u32, op: OpId, _: Release) -> Hold {
        let open = (self.channels.get_mut(slot as usize)).and_then(|it| it.as_deref_mut());
        let mut channels = open.into_iter().chain(&mut self.closed);
        let hold = channels.find_map(|channel| channel.cma.release(&channel.segment, op));
        self.closed.retain(|channel| channel.cma.len() > 0);
        hold.unwrap_or(Hold::Nobody)
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink, turn: &mut Turn, sockets: &mut Vec<SocketRequest>) {
        if !self.is_unused() {
            turn.spins = true;
            turn.moved |= self.read_hot(sink, turn.thorough);
            if !self.exporting.is_empty() {
                turn.moved |= self.help_importers(turn.moved);
            }
            self.flush(sockets);
            if turn.thorough {
                self.pay_fences(sockets);
            }
        }
    }

    #[inline(always)]
    fn is_unused(&self) -> bool {
        self.links() == 0
    }

    #[inline(always)]
    fn skimps(&self) -> bool {
        self.defers_fences | !self.cold.is_empty()
    }

    fn arm(&mut self, sockets: &mut Vec<SocketRequest>) -> bool {
        self.tell_asleep(true);
        // Its fence also orders those flags before the looks below.
        self.pay_fences(sockets);
        if self.release_held() {
            return false;
        }
        let mut channels = self.channels.iter().flatten();
        !channels.any(|channel| channel.reader.is_ready() || channel.cma.is_copying())
    }

    fn add_stats(&self, stats: &mut Stats) {
        let open = self.channels.iter().flatten().map(|channel| &**channel);
        let held = open.chain(&self.closed).map(|channel| channel.cma.len());
        stats.in_use.fragments += held.sum::<usize>();
    }
}
