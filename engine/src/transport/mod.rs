//! The transports. They move frames and bytes, and know no tags.
//!
//! Every link starts as a TCP connection. One that moves to another transport keeps its socket,
//! which then shows that the peer lives and carries wake-ups.

mod choice;
mod host;
mod local;
mod shm;
mod sleep;
mod tcp;
#[cfg_attr(not(feature = "verbs"), path = "verbs/absent.rs")]
mod verbs;
mod wake;

use std::net::SocketAddr;
use std::ops::Range;
use std::time::Instant;

use choice::Allowed;
pub(crate) use host::loopback_id;
use local::Local;
use shm::Shm;
pub(crate) use sleep::Sleeper;
use tcp::Tcp;
use verbs::Verbs;
pub(crate) use wake::Bell;

use crate::memory::{Piece, Stores};
use crate::protocol::Core;
use crate::protocol::wire::{
    Direction, Hold, Limits, LinkId, Loan, Parting, Progress, Release, Role, Wire, first_part,
};
use crate::runtime::config::Settings;
use crate::{Cause, Memory, OpId, OpenError, Stats, Transport};

const VERBS_LIMITS: Limits = Limits {
    frame: 8 << 10,
    eager: 8 << 10,
    short: 8 << 10,
    long: 0,
    chunk: 8 << 10,
    head: 0,
    attaches: false,
};

pub(crate) struct Transports {
    tcp: Tcp,
    shm: Shm,
    verbs: Option<Verbs>,
    local: Local,
    allowed: Allowed,
    eager_limit: Option<usize>,
    chunk: Option<usize>,
}

#[inline(always)]
fn are_unused(tcp: &Tcp, local: &Local, verbs: &Option<Verbs>) -> bool {
    tcp.is_quiet() && !local.has_bytes() && !verbs.as_ref().is_some_and(Verbs::has_links)
}

impl Transports {
    pub fn open(settings: &Settings) -> Result<Transports, OpenError> {
        let (allowed, verbs) = Allowed::new(settings)?;
        Ok(Transports {
            allowed,
            verbs,
            tcp: Tcp::open(settings)?,
            shm: Shm::new(settings),
            local: Local::default(),
            eager_limit: settings.eager_limit,
            chunk: settings.chunk,
        })
    }

    /// The listener's port, and the addresses at which peers should look for it.
    pub fn listening(&self, settings: &Settings) -> Result<(u16, Vec<SocketAddr>), OpenError> {
        host::advertised(self.tcp.local_address(), settings)
    }

    /// Sends what is staged, and passes what has arrived to `core`. Returns whether anything moved.
    ///
    /// Some checks are left out of most turns. `thorough` asks for all of them.
    #[inline(always)]
    pub fn turn(&mut self, core: &mut Core, thorough: bool) -> bool {
        let mut moved = false;
        if self.shm.has_links() {
            moved |= self.shm.turn(core, thorough);
            self.shm.flush(&mut self.tcp);
            if thorough {
                self.shm.settle(&mut self.tcp);
            }
        }
        let mut linked = self.shm.has_links();
        if let Some(verbs) = self
            .verbs
            .as_mut()
            .filter(|verbs| verbs.has_links() | thorough)
        {
            moved |= verbs.turn(core, thorough);
            linked |= verbs.has_links();
            self.close_parted();
        }
        if self.tcp.wants_turn(thorough, linked.then_some(moved)) | self.local.has_bytes() {
            moved |= self.system_turn(core);
        }
        moved
    }

    /// Whether all links are in shared memory, and none has anything for a turn to do.
    #[inline(always)]
    pub fn is_quiet(&mut self) -> bool {
        self.shm.has_links()
            && are_unused(&self.tcp, &self.local, &self.verbs)
            && self.shm.is_quiet()
    }

    /// Apart, so that choosing a transport takes two comparisons and no table of jumps.
    #[inline(never)]
    fn reserve_elsewhere(&mut self, link: LinkId, len: usize) -> Option<&mut [u8]> {
        match link.transport {
            Transport::Verbs => self.verbs.as_mut()?.reserve(link.slot, len),
            _ => self.local.reserve(len),
        }
    }

    /// Passes the next bytes of a link in shared memory to `visit`, which says how many it has used
    /// if it `takes` any. Where there are no other links, it looks `looks` times for some.
    #[inline(always)]
    pub fn read_next<R>(
        &mut self,
        takes: bool,
        looks: u32,
        visit: impl FnOnce(LinkId, &[u8]) -> Option<(R, usize)>,
    ) -> Option<R> {
        let (tcp, local, verbs) = (&self.tcp, &self.local, &self.verbs);
        let looks = || {
            if are_unused(tcp, local, verbs) {
                looks
            } else {
                1
            }
        };
        self.shm.read_next(takes, looks, visit)
    }

    /// See [`Shm::defer_fences`].
    pub fn defer_fences(&mut self) {
        self.shm.defer_fences();
    }

    /// Whether a peer in shared memory has been given something that it may have to be woken for.
    #[inline(always)]
    pub fn has_unsignalled(&self) -> bool {
        self.shm.has_unsignalled()
    }

    #[inline(never)]
    fn system_turn(&mut self, core: &mut Core) -> bool {
        let moved = self.tcp.turn(core) | self.local.turn(core);
        while let Some((link, cause)) = self.tcp.next_loss() {
            if link.transport == Transport::Shm {
                // What the peer wrote before it went is still delivered.
                self.shm.drain(link, core);
            }
            if let (Transport::Verbs, Some(verbs)) = (link.transport, &mut self.verbs) {
                verbs.drain(core);
                if verbs.socket_ended(link.slot) {
                    continue;
                }
            }
            core.lost(link, cause);
        }
        self.close_parted();
        moved
    }

    /// Closes the sockets that were kept open for a queue pair's last frames.
    #[inline]
    fn close_parted(&mut self) {
        while let Some(slot) = self.verbs.as_mut().and_then(|verbs| verbs.next_parted()) {
            self.tcp.close(slot, Parting::Graceful);
        }
    }

    /// Sends what is staged.
    pub fn flush(&mut self) {
        self.shm.flush(&mut self.tcp);
        self.tcp.flush();
        if let Some(verbs) = &mut self.verbs {
            verbs.flush();
        }
    }

    /// Whether a frame is held back, out of its peer's sight, until the next flush.
    #[inline(always)]
    pub fn holds_frames(&self) -> bool {
        self.shm.is_packing()
            || self.tcp.has_staged()
            || self.verbs.as_ref().is_some_and(Verbs::has_staged)
    }

    /// Whether something emitted needs another turn or flush to reach its peer.
    #[inline]
    pub fn has_staged(&self) -> bool {
        self.tcp.has_staged()
            || self.shm.has_unsignalled()
            || self.local.has_bytes()
            || self.verbs.as_ref().is_some_and(Verbs::has_staged)
    }

    /// Whether something emitted could still be lost by shutting down. It makes system calls.
    pub fn is_delivering(&self) -> bool {
        self.has_staged() || self.tcp.is_delivering()
    }

    /// Whether a turn should be thorough now and then, because ordinary ones leave things out.
    #[inline(always)]
    pub fn skimps(&self) -> bool {
        self.tcp.skimps() | self.shm.skimps() | self.verbs.as_ref().is_some_and(Verbs::has_links)
    }

    #[inline(always)]
    pub fn due(&self) -> Option<Instant> {
        match self.verbs.as_ref().and_then(Verbs::due) {
            Some(due) => Some(self.tcp.due().map_or(due, |other| other.min(due))),
            None => self.tcp.due(),
        }
    }

    pub fn fire_timers(&mut self, now: Instant) {
        self.tcp.fire_timers(now);
    }

    /// Has all later traffic wake `sleeper`. False if there is traffic already.
    pub fn arm(&mut self) -> bool {
        self.shm.flush(&mut self.tcp);
        self.shm.settle(&mut self.tcp);
        self.flush();
        self.tcp.arm() & self.shm.arm() & self.verbs.as_mut().is_none_or(|verbs| verbs.arm())
            && !self.local.has_bytes()
    }

    pub fn sleeper(&self) -> Result<Sleeper, OpenError> {
        let mut sources = vec![self.tcp.descriptor()];
        sources.extend(self.verbs.as_ref().map(Verbs::descriptor));
        Sleeper::new(&sources).map_err(OpenError::system("make the descriptor to sleep on"))
    }

    /// Stops listening and ends every connection, even where a forked child holds a copy.
    pub fn shut_down(&mut self) {
        if let Some(verbs) = &mut self.verbs {
            verbs.shut_down();
        }
        self.close_parted();
        self.tcp.shut_down();
    }

    pub fn rdma_port(&self) -> Option<String> {
        self.verbs.as_ref().map(Verbs::port)
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        stats.in_use.fragments = self.tcp.fragments() + self.shm.fragments();
        (stats.driver, stats.zero_copy_sends) = (self.tcp.driver(), self.tcp.zero_copy_sends());
        if let Some(verbs) = &self.verbs {
            verbs.add_stats(stats);
        }
    }
}

impl Wire for Transports {
    fn now(&mut self) -> Instant {
        Instant::now()
    }

    fn dial(&mut self, to: SocketAddr) -> Result<LinkId, Cause> {
        self.tcp.dial(to)
    }

    fn close(&mut self, link: LinkId, how: Parting) {
        if link.transport != Transport::Local {
            // An unfinished handshake may have prepared any transport.
            self.shm.close(link.slot);
            if !self
                .verbs
                .as_mut()
                .is_some_and(|verbs| verbs.close(link.slot, how))
            {
                self.tcp.close(link.slot, how);
            }
        }
    }

    fn descriptor_limit(&self) -> usize {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        limit.current.map_or(usize::MAX, |limit| limit as usize)
    }

    fn is_out_of_descriptors(&self) -> bool {
        self.tcp.is_out_of_descriptors()
    }

    fn abilities(&self) -> Vec<u8> {
        self.allowed.abilities()
    }

    fn offer(&mut self, link: LinkId, abilities: &[u8]) -> Vec<u8> {
        self.make_offer(link.slot, abilities)
    }

    fn answer(&mut self, link: LinkId, offer: &[u8]) -> Option<(LinkId, Vec<u8>)> {
        self.choose(link.slot, offer)
    }

    fn confirm(&mut self, link: LinkId, answer: &[u8]) -> Option<LinkId> {
        self.adopt(link.slot, answer)
    }

    fn limits(&self, link: LinkId) -> Limits {
        let own = match link.transport {
            Transport::Shm => shm::LIMITS,
            Transport::Verbs => VERBS_LIMITS,
            Transport::Local => local::LIMITS,
            _ => tcp::LIMITS,
        };
        let largest_chunk = if own.attaches { 1 << 30 } else { own.frame };
        let eager = self.eager_limit.unwrap_or(own.eager).min(own.frame);
        Limits {
            eager,
            short: own.short.min(eager),
            long: own.long.min(self.eager_limit.unwrap_or(usize::MAX)),
            chunk: self.chunk.unwrap_or(own.chunk).min(largest_chunk),
            head: own.head.min(self.chunk.unwrap_or(usize::MAX)),
            ..own
        }
    }

    #[inline(always)]
    fn emit(&mut self, link: LinkId, len: usize, fill: impl FnOnce(&mut [u8], Stores)) -> bool {
        if link.transport == Transport::Shm {
            let Some(room) = self.shm.reserve(link.slot, len) else {
                return self.shm.emit(link.slot, len, fill);
            };
            fill(room, Stores::Cached);
            return true;
        }
        let room = match link.transport {
            Transport::Tcp => self.tcp.reserve(link.slot, len),
            _ => self.reserve_elsewhere(link, len),
        };
        let Some(room) = room else { return false };
        fill(room, Stores::Cached);
        true
    }

    fn takes_whole(&mut self, link: LinkId, len: usize) -> bool {
        link.transport != Transport::Shm || self.shm.takes_whole(link.slot, len)
    }

    fn emit_in_parts(
        &mut self,
        link: LinkId,
        header: &[u8],
        len: usize,
        fill: impl FnMut(usize, &mut [u8], Stores),
    ) -> bool {
        match link.transport {
            Transport::Shm => self.shm.emit_in_parts(link.slot, header, len, fill),
            _ => self.emit(link, header.len() + len, first_part(header, fill)),
        }
    }

    fn attach(
        &mut self,
        link: LinkId,
        header: &[u8],
        op: OpId,
        payload: Piece,
        role: Role,
    ) -> bool {
        self.tcp.attach(link.slot, header, op, payload, role)
    }

    fn lend(
        &mut self,
        link: LinkId,
        op: OpId,
        memory: &Memory,
        direction: Direction,
    ) -> Option<Loan> {
        match link.transport {
            Transport::Shm => self
                .shm
                .lend(link.slot, op, memory.contiguous()?, direction),
            Transport::Verbs => self.verbs.as_mut()?.lend(link.slot, op, memory, direction),
            _ => None,
        }
    }

    fn start_transfer(
        &mut self,
        link: LinkId,
        op: OpId,
        loan: Loan,
        memory: &Memory,
        Range { start, end }: Range<usize>,
        direction: Direction,
    ) -> bool {
        match (link.transport, memory.contiguous()) {
            (Transport::Shm, Some(all)) => {
                let rest = all.first(end).skip(start);
                (self.shm).borrow(link.slot, op, loan, start, rest, direction)
            }
            // Its offers have no head start.
            (Transport::Verbs, _) if start == 0 => self
                .verbs
                .as_mut()
                .is_some_and(|verbs| verbs.borrow(link.slot, op, loan, memory, end, direction)),
            _ => false,
        }
    }

    fn advance_transfer(&mut self, link: LinkId, op: OpId) -> Progress {
        match (link.transport, &mut self.verbs) {
            (Transport::Shm, _) => self.shm.advance(link.slot, op),
            (Transport::Verbs, Some(verbs)) => verbs.advance(link.slot, op),
            _ => Progress::Failed,
        }
    }

    fn release(&mut self, link: LinkId, op: OpId, why: Release) -> Hold {
        match (link.transport, &mut self.verbs) {
            (Transport::Shm, _) => self.shm.release(link.slot, op),
            (Transport::Verbs, Some(verbs)) => verbs.release(link.slot, op, why),
            (Transport::Tcp, _) => self.tcp.release(link.slot, op, why.hurry),
            _ => Hold::Nobody,
        }
    }
}
