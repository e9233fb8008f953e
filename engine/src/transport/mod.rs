//! An endpoint's transports, as one [`Wire`].
//!
//! To add a transport, implement [`Transport`](crate::wire::Transport), give it a field here and a
//! line in each of the two macros, and a code in `choice.rs`.

/// Runs `$body` for each transport. TCP is last, since how it polls depends on what the others found.
macro_rules! each {
    (($($borrow:tt)+) $set:expr, |$it:ident| $body:expr) => {{
        let $it = $($borrow)+ $set.shm;
        $body;
        #[cfg(feature = "verbs")]
        if let Some($it) = $($borrow)+ $set.verbs {
            $body;
        }
        let $it = $($borrow)+ $set.local;
        $body;
        let $it = $($borrow)+ $set.tcp;
        $body;
    }};
}

/// Runs `$body` for the transport of that name, which must be open.
macro_rules! on {
    (($($borrow:tt)+) $set:expr, $name:expr, |$it:ident| $body:expr) => {
        match $name {
            Transport::Shm => { let $it = $($borrow)+ $set.shm; $body }
            Transport::Tcp => { let $it = $($borrow)+ $set.tcp; $body }
            Transport::Local => { let $it = $($borrow)+ $set.local; $body }
            #[cfg(feature = "verbs")]
            Transport::Verbs if let Some($it) = $($borrow)+ $set.verbs => $body,
            Transport::Verbs => unreachable!("a transport that is not open is never chosen"),
        }
    };
}

mod choice;
mod faults;
mod host;
mod local;
mod shm;
mod sleep;
mod tcp;
#[cfg(feature = "verbs")]
mod verbs;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use choice::Allowed;
pub(crate) use host::{loopback_id, machine_id};
use local::Local;
use shm::Shm;
pub(crate) use sleep::Sleeper;
use tcp::Tcp;

use crate::config::Settings;
use crate::memory::{Mapping, Piece, RegionTable, SegmentName, Stores};
use crate::wire::{
    Access, Direction, Ending, Hold, Import, LaneId, Limits, Parting, Progress, Release, Rkey,
    Role, Sink, SocketRequest, Transport as _, Trial, Turn, Wire,
};
use crate::{Cause, Memory, OpId, OpenError, Stats, Transport};

pub(crate) struct Transports {
    shm: Shm,
    #[cfg(feature = "verbs")]
    verbs: Option<verbs::Verbs>,
    local: Local,
    tcp: Tcp,
    /// What the others have yet to get from TCP.
    requests: Vec<SocketRequest>,
    allowed: Allowed,
    eager_limit: Option<usize>,
    chunk: Option<usize>,
}

impl Transports {
    #[cfg_attr(not(feature = "verbs"), allow(unused_variables))]
    pub fn open(settings: &Settings, regions: &Arc<RegionTable>) -> Result<Transports, OpenError> {
        host::allow_descriptors();
        let mut allowed = Allowed::new();
        allowed.admit(Transport::Shm, settings, shm::check)?;
        #[cfg(feature = "verbs")]
        let verbs = allowed.admit(Transport::Verbs, settings, || {
            verbs::Verbs::open(settings, regions)
        })?;
        #[cfg(not(feature = "verbs"))]
        allowed.admit::<()>(Transport::Verbs, settings, || {
            Err("this build has no verbs; build with `--features verbs`".into())
        })?;
        allowed.admit(Transport::Tcp, settings, || Ok(()))?;
        Ok(Transports {
            shm: Shm::new(settings),
            #[cfg(feature = "verbs")]
            verbs,
            local: Local::default(),
            tcp: Tcp::open(settings)?,
            requests: Vec::new(),
            allowed,
            eager_limit: settings.eager_limit,
            chunk: settings.chunk,
        })
    }

    /// The listener's port, and the addresses at which peers should look for it.
    pub fn listening(&self, settings: &Settings) -> Result<(u16, Vec<SocketAddr>), OpenError> {
        host::advertised(self.tcp.local_address(), settings)
    }

    /// The transports that may be used, best first, each with its limits.
    pub fn usable(&self) -> impl Iterator<Item = (Transport, Limits)> {
        let names = self.allowed.usable(u8::MAX).map(|(name, _)| name);
        names.map(|name| (name, self.limits(LaneId::new(0, name))))
    }

    /// Sends what is staged, and passes on what has arrived. Returns whether anything moved.
    ///
    /// Some checks are left out of most turns. `thorough` asks for all of them.
    #[inline(always)]
    pub fn turn(&mut self, sink: &mut impl Sink, thorough: bool) -> bool {
        let mut turn = Turn {
            thorough,
            ..Turn::default()
        };
        each!((&mut) self, |it| it.poll(sink, &mut turn, &mut self.requests));
        if self.tcp.has_losses() | !self.requests.is_empty() {
            self.tend_sockets(sink);
        }
        turn.moved
    }

    /// The part of a turn that is for shared memory.
    #[inline(always)]
    pub fn turn_in_shm(&mut self, sink: &mut impl Sink) -> bool {
        let mut turn = Turn::default();
        self.shm.poll(sink, &mut turn, &mut self.requests);
        if !self.requests.is_empty() {
            self.tend_sockets(sink);
        }
        turn.moved
    }

    #[cold]
    fn tend_sockets(&mut self, sink: &mut impl Sink) {
        while let Some((lane, cause)) = self.tcp.next_loss() {
            if on!((&mut) self, lane.transport, |it| it.drain(lane.slot, sink)) {
                sink.lost(lane, cause);
            }
        }
        self.flush();
    }

    /// Sends what is staged.
    pub fn flush(&mut self) {
        each!((&mut) self, |it| it.flush(&mut self.requests));
    }

    /// Whether bulk for another core may be stored past the cache.
    pub fn may_bypass_cache(&mut self) -> bool {
        self.shm.may_bypass_cache()
    }

    /// Whether frames can come only through shared memory.
    #[inline(always)]
    pub fn has_only_shm(&self) -> bool {
        #[cfg(feature = "verbs")]
        if self.verbs.as_ref().is_some_and(|it| !it.is_unused()) {
            return false;
        }
        self.tcp.is_unused() && self.local.is_unused()
    }

    /// Whether all lanes are in shared memory, and none has anything for a turn to do.
    #[inline(always)]
    pub fn is_quiet(&mut self) -> bool {
        !self.shm.is_unused() && self.has_only_shm() && self.shm.is_quiet()
    }

    /// Passes the next bytes of a lane in shared memory to `visit`, which says how many it has used
    /// if it `takes` any. Where there are no other lanes, it looks `looks` times for some.
    #[inline(always)]
    pub fn read_next<R>(
        &mut self,
        takes: bool,
        looks: u32,
        visit: impl FnOnce(LaneId, &[u8]) -> Option<(R, usize)>,
    ) -> Option<R> {
        if !self.shm.is_first_ready()? {
            let looks = if self.has_only_shm() { looks } else { 1 };
            self.shm.bring_ready_forward(looks)?;
        }
        self.shm.read_first(takes, visit)
    }

    /// See [`Shm::has_input_on`].
    #[inline(always)]
    pub fn has_input_on(&self, nth: usize) -> bool {
        self.shm.has_input_on(nth)
    }

    /// See [`Shm::defer_fences`].
    pub fn defer_fences(&mut self, defers: bool) {
        self.shm.defer_fences(defers);
    }

    /// Whether a peer in shared memory has been given something that it may have to be woken for.
    #[inline(always)]
    pub fn has_unsignalled(&self) -> bool {
        self.shm.has_staged()
    }

    /// Whether a frame is held back, out of its peer's sight, until the next flush.
    #[inline(always)]
    pub fn holds_frames(&self) -> bool {
        let mut any = false;
        each!((&) self, |it| any = any || it.holds_frames());
        any
    }

    /// Whether something emitted needs another turn or flush to reach its peer.
    #[inline]
    pub fn has_staged(&self) -> bool {
        let mut any = false;
        each!((&) self, |it| any = any || it.has_staged());
        any
    }

    /// Whether something emitted could still be lost by shutting down. It makes system calls.
    pub fn is_delivering(&self) -> bool {
        self.has_staged() || self.tcp.is_delivering()
    }

    /// Whether a turn should read the clock, for a timer or to be thorough now and then.
    #[inline(always)]
    pub fn needs_clock(&self) -> bool {
        let mut any = false;
        each!((&) self, |it| any |= it.skimps() | it.due().is_some());
        any
    }

    pub fn due(&self) -> Option<Instant> {
        let mut due = None;
        each!((&) self, |it| due = due.into_iter().chain(it.due()).min());
        due
    }

    pub fn fire_timers(&mut self, now: Instant, sink: &mut impl Sink) {
        self.tcp.fire_timers(now, sink);
    }

    /// Has all later traffic wake the sleeper. False if there is traffic already.
    pub fn arm(&mut self) -> bool {
        self.flush();
        let mut armed = true;
        each!((&mut) self, |it| armed &= it.arm(&mut self.requests));
        armed
    }

    pub fn sleeper(&self) -> Result<Sleeper, OpenError> {
        let mut sources = Vec::new();
        each!((&) self, |it| sources.extend(it.descriptor()));
        Sleeper::new(&sources).map_err(OpenError::system("make the descriptor to sleep on"))
    }

    /// Stops listening and ends every lane, even where a forked child holds a copy of its socket.
    pub fn shut_down(&mut self) {
        each!((&mut) self, |it| it.shut_down(&mut self.requests));
    }

    pub fn rdma_port(&self) -> Option<String> {
        #[cfg(feature = "verbs")]
        return self.verbs.as_ref().map(verbs::Verbs::port);
        #[cfg(not(feature = "verbs"))]
        None
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        each!((&) self, |it| it.add_stats(stats));
    }

    /// Apart from `emit`, so that choosing a transport there takes no table of jumps.
    #[inline(never)]
    fn reserve(&mut self, lane: LaneId, len: usize) -> Option<&mut [u8]> {
        on!((&mut) self, lane.transport, |it| it.reserve(lane.slot, len))
    }
}

impl Wire for Transports {
    fn now(&mut self) -> Instant {
        Instant::now()
    }

    fn dial(&mut self, to: SocketAddr) -> Result<LaneId, Cause> {
        self.tcp.dial(to)
    }

    fn close(&mut self, lane: LaneId, how: Parting) {
        // An unfinished handshake may have prepared any transport.
        if lane != LaneId::LOCAL {
            each!((&mut) self, |it| if it.close(lane.slot, how) {
                return;
            });
        }
    }

    fn ending(&mut self, lane: LaneId) -> Ending {
        self.tcp.ending(lane.slot)
    }

    fn replace_socket(&mut self, lane: LaneId, handshake: LaneId) {
        self.tcp.replace_socket(lane, handshake.slot);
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

    fn offer(&mut self, lane: LaneId, abilities: &[u8]) -> Vec<u8> {
        self.make_offer(lane.slot, abilities)
    }

    fn answer(&mut self, lane: LaneId, offer: &[u8], resumes: bool) -> Option<(LaneId, Vec<u8>)> {
        self.choose(lane.slot, offer, resumes)
    }

    fn trial(&self, lane: LaneId) -> Option<Trial> {
        let mut trial = None;
        each!((&) self, |it| trial = trial.or(it.trial(lane.slot)));
        trial
    }

    fn offer_again(&mut self, lane: LaneId, request: &[u8]) -> Option<Vec<u8>> {
        self.make_next_offer(lane.slot, request)
    }

    fn confirm(&mut self, lane: LaneId, answer: &[u8]) -> Option<LaneId> {
        self.adopt(lane.slot, answer)
    }

    fn keep_tcp(&mut self, lane: LaneId) {
        self.tcp.establish(lane);
    }

    #[cfg(feature = "verbs")]
    fn has_better_lane(&mut self, lane: LaneId) -> bool {
        (self.verbs.as_mut()).is_some_and(|it| it.has_better_lane(lane))
    }

    fn map_region(&mut self, name: SegmentName) -> Option<Mapping> {
        Mapping::open(name)
    }

    fn limits(&self, lane: LaneId) -> Limits {
        on!((&) self, lane.transport, |it| it.limits()).configured(self.eager_limit, self.chunk)
    }

    fn adapt(&mut self, lane: LaneId, len: usize, limits: &mut Limits) {
        on!((&mut) self, lane.transport, |it| it.adapt(lane.slot, len, limits));
        let most = self.chunk.unwrap_or(usize::MAX);
        limits.first_fragment = limits.first_fragment.min(most);
        limits.chunk = limits.chunk.min(most);
    }

    #[inline(always)]
    fn emit(&mut self, lane: LaneId, len: usize, fill: impl FnOnce(&mut [u8], Stores)) -> bool {
        // Only shared memory has work to do once a frame is filled.
        if lane.transport == Transport::Shm {
            return self.shm.emit(lane.slot, len, fill);
        }
        let room = match lane.transport {
            Transport::Tcp => self.tcp.reserve(lane.slot, len),
            _ => self.reserve(lane, len),
        };
        let Some(room) = room else { return false };
        fill(room, Stores::Cached);
        true
    }

    fn emit_pipelined(
        &mut self,
        lane: LaneId,
        header: &[u8],
        len: usize,
        fill: impl FnMut(usize, &mut [u8], Stores),
    ) -> bool {
        on!((&mut) self, lane.transport, |it| it.emit_pipelined(lane.slot, header, len, fill))
    }

    fn attach(
        &mut self,
        lane: LaneId,
        header: &[u8],
        op: OpId,
        payload: Piece,
        role: Role,
    ) -> bool {
        on!((&mut) self, lane.transport, |it| it.attach(lane.slot, header, op, payload, role))
    }

    #[inline(always)]
    fn is_congested(&self) -> bool {
        self.holds_frames()
    }

    fn unsent(&mut self, lane: LaneId) -> Option<u64> {
        on!((&mut) self, lane.transport, |it| it.unsent(lane.slot))
    }

    fn export(&mut self, lane: LaneId, op: OpId, memory: &Memory, way: Direction) -> Option<Rkey> {
        on!((&mut) self, lane.transport, |it| it.export(lane.slot, op, memory, way))
    }

    fn import(&mut self, lane: LaneId, import: Import<'_>) -> bool {
        on!((&mut) self, lane.transport, |it| it.import(lane.slot, import))
    }

    fn access(&mut self, lane: LaneId, access: Access<'_>) -> bool {
        on!((&mut) self, lane.transport, |it| it.access(lane.slot, access))
    }

    fn advance_import(&mut self, lane: LaneId, op: OpId) -> Progress {
        on!((&mut) self, lane.transport, |it| it.advance_import(lane.slot, op))
    }

    fn release(&mut self, lane: LaneId, op: OpId, why: Release) -> Hold {
        on!((&mut) self, lane.transport, |it| it.release(lane.slot, op, why))
    }
}
