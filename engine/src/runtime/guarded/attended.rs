//! The endpoint as an embedder's callers use it.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::pacer::{Pace, Pacer};
use super::progress::{Signals, Snooze};
use crate::{
    Claim, Completion, Endpoint, Error, Event, Filter, Kind, Memory, MessageId, OpId, Operation,
    Peer, Probed, Rejected, Tag,
};

/// Past this size a message is likely to need further polls at both ends.
const LARGE: usize = 16 << 10;
/// While nothing is staged, one poll in this many reads the clock to see if the helper will wake.
const POLLS_PER_SNOOZE: u32 = 256;
const GLANCES_PER_POLL: u32 = 16;
/// That poll queues what it finds, which is then slower to receive.
const DIRECT_PER_POLL: u32 = 2048;
const DIRECT_LOOKS: u32 = 1024;

/// The endpoint inside a [`Guarded`](crate::Guarded). It tells the helper what its callers leave
/// undone.
///
/// A lone send leaves at once. The sends of a burst are held back and leave together, at the next
/// [`poll`](Attended::poll) or [`push`](Attended::push). Where callers compute before that, it
/// learns to send earlier.
#[derive(Debug)]
pub struct Attended {
    pub(super) endpoint: Endpoint,
    signals: Arc<Signals>,
    snooze: Snooze,
    pacer: Pacer,
    /// Whether a send is held back.
    holding: bool,
    /// Whether the last run was ended by reaping alone.
    skipped: bool,
    glances: u32,
    direct: u32,
}

impl Attended {
    pub(super) fn new(mut endpoint: Endpoint, signals: Arc<Signals>) -> Attended {
        // If no caller polls, the helper does.
        endpoint.wire.defer_fences();
        Attended {
            endpoint,
            signals,
            snooze: Snooze::new(),
            pacer: Pacer::new(),
            holding: false,
            skipped: false,
            glances: 0,
            direct: 0,
        }
    }

    /// Makes the caps on unexpected messages elastic, for programs that cannot answer
    /// [`Error::QueueFull`]. Call it while the [`Guarded`](crate::Guarded) is being made.
    ///
    /// A send that has no credit then waits for some, so a slow receiver slows its sender. A cap
    /// gives way only while callers here poll and take none of that peer's messages, since what they
    /// wait for may lie behind the backlog. It then grows by its own size: after a millisecond if a
    /// posted receive or a probe could be met by that peer, and otherwise after a tenth of a second.
    pub fn make_elastic(&mut self) {
        self.endpoint.core.setup.elastic = true;
    }

    /// Has a peer that is down or closed stay so: it is never dialled again, and operations toward it
    /// are rejected with the same error. Messages on a new link would follow a gap.
    pub fn never_redial(&mut self) {
        self.endpoint.core.setup.redials = false;
    }

    /// Says whether the host has more busy threads than CPUs. The helper then waits sixteen times as
    /// long before it takes over, since it would take a CPU from one of them.
    pub fn set_crowded(&mut self, crowded: bool) {
        self.signals.crowded.store(crowded, Relaxed);
    }

    /// As [`Endpoint::submit`].
    #[inline(always)]
    pub fn submit(&mut self, operation: Operation) -> Result<OpId, Rejected> {
        let inbound = matches!(
            operation.kind,
            Kind::Receive | Kind::ReceiveMany | Kind::Peek | Kind::Discard
        );
        let len = operation.memory.len();
        let id = self.endpoint.stage(operation)?;
        match inbound {
            true => self.received(),
            false => self.sent(len),
        }
        if len > LARGE {
            self.signals.note_staged();
        }
        Ok(id)
    }

    /// As [`Endpoint::try_send`].
    #[inline(always)]
    pub fn try_send(
        &mut self,
        peer: Peer,
        tag: Tag,
        data: Option<u64>,
        bytes: &[u8],
    ) -> Option<MessageId> {
        let message = self.endpoint.try_stage(peer, tag, data, bytes)?;
        self.sent(bytes.len());
        Some(message)
    }

    /// As [`Endpoint::try_receive`].
    #[inline(always)]
    pub fn try_receive(&mut self, filter: Filter, into: &mut Memory) -> Option<Probed> {
        let message = self.endpoint.try_receive(filter, into)?;
        self.received();
        Some(message)
    }

    /// For a caller that is about to wait for a message: describes it while it is still in shared
    /// memory, and receives it if there is memory to do so `into`. That is the cheapest way to do either.
    ///
    /// It sends what is held back, and if `patient` waits about a microsecond. It finds nothing while
    /// any operation is under way or any message is queued, nor now and then for the sake of other
    /// work. The caller then goes the usual way, and polls.
    #[inline(always)]
    pub fn try_directly(
        &mut self,
        filter: Filter,
        into: Option<&mut Memory>,
        patient: bool,
    ) -> Option<Probed> {
        let pattern = self.endpoint.core.direct_pattern(filter)?;
        if self.pacer.has_run() {
            self.push();
            self.end_run();
        }
        self.direct = self.direct.wrapping_add(1);
        if self.direct.is_multiple_of(DIRECT_PER_POLL) {
            return self.poll_instead();
        }
        let Endpoint { core, wire, .. } = &mut self.endpoint;
        let takes = into.is_some();
        let message = wire.read_next(
            takes,
            if patient { DIRECT_LOOKS } else { 1 },
            #[inline(always)]
            |link, bytes| core.receive_directly(link, bytes, pattern, into),
        )?;
        if takes && core.has_new_replies() | wire.has_unsignalled() {
            self.answer();
        }
        Some(message)
    }

    #[cold]
    fn poll_instead(&mut self) -> Option<Probed> {
        self.poll();
        self.snooze.press(&self.signals);
        None
    }

    /// As [`Endpoint::try_post`].
    #[inline(always)]
    pub fn try_post(
        &mut self,
        filter: Filter,
        memory: Memory,
        context: u64,
    ) -> Result<OpId, Memory> {
        if memory.len() > LARGE {
            self.signals.note_staged();
        }
        self.endpoint.try_post(filter, memory, context)
    }

    /// As [`Endpoint::probe`].
    #[inline(always)]
    pub fn probe(&mut self, filter: Filter) -> Result<Probed, Error> {
        self.endpoint.probe(filter)
    }

    /// As [`Endpoint::claim`].
    pub fn claim(&mut self, filter: Filter) -> Result<(Probed, Claim), Error> {
        self.endpoint.claim(filter)
    }

    #[inline(always)]
    fn sent(&mut self, len: usize) {
        let wire = &self.endpoint.wire;
        match self
            .pacer
            .sent(len, || wire.holds_frames().then(Instant::now))
        {
            Pace::Hold => {
                self.holding = true;
                self.signals.note_staged();
            }
            pace => self.send_now(pace),
        }
    }

    #[inline(never)]
    fn send_now(&mut self, pace: Pace) {
        if pace == Pace::Poll {
            self.poll();
        } else {
            self.pacer.pushed(Instant::now);
            self.holding = false;
            self.endpoint.push();
        }
        self.note_unsent();
    }

    /// A message that has just been taken may have a sender that waits to hear so, or for credit.
    #[inline(always)]
    fn received(&mut self) {
        if self.endpoint.core.has_new_replies() {
            self.answer();
        }
    }

    #[inline(never)]
    fn answer(&mut self) {
        self.endpoint.advance();
        self.note_unsent();
    }

    #[inline(always)]
    fn note_unsent(&mut self) {
        if self.endpoint.has_unsent() {
            self.signals.note_staged();
        }
    }

    /// Sends what is held back, and reads nothing. Call it when a burst of sends is known to be over.
    #[inline(always)]
    pub fn push(&mut self) {
        if self.holding {
            self.end_run();
            self.endpoint.push();
        }
    }

    #[inline(always)]
    fn end_run(&mut self) {
        if self.pacer.has_run() {
            self.pacer.ended(Instant::now);
            self.holding = false;
        }
    }

    /// As [`Endpoint::poll`].
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        self.spin(0)
    }

    /// Polls, and while nothing moves looks up to `more` times again. Each further look is much
    /// shorter than a poll, so a caller that waits sees a message sooner.
    #[inline(always)]
    pub fn spin(&mut self, more: u32) -> bool {
        self.end_run();
        let moved = self.endpoint.poll() || more > 0 && self.endpoint.spin(more);
        if self.endpoint.core.has_starving() {
            self.relieve();
        }
        let signals = &*self.signals;
        let polls = signals.polls.load(Relaxed);
        signals.polls.store(polls.wrapping_add(1), Relaxed);
        self.skipped = false;
        if signals.staged.load(Relaxed) {
            signals.staged.store(self.endpoint.has_unsent(), Relaxed);
            self.snooze.press(signals);
        } else if polls.is_multiple_of(POLLS_PER_SNOOZE) && !moved {
            self.snooze.press(signals);
        }
        moved
    }

    /// Whether a poll may be left out, because it would find nothing in shared memory and there is
    /// nothing to reap. It costs a fraction of one, for callers that test between small pieces of work.
    /// It says no now and then, so that timers fire and callers are answered.
    #[inline(always)]
    pub fn is_quiet(&mut self) -> bool {
        let Endpoint { core, wire, .. } = &mut self.endpoint;
        self.glances = self.glances.wrapping_add(1);
        let busy = core.has_work() | core.has_completion() | core.has_starving();
        !(busy | self.pacer.has_run() | self.glances.is_multiple_of(GLANCES_PER_POLL))
            && core.due().is_none()
            && wire.is_quiet()
    }

    #[cold]
    fn relieve(&mut self) {
        self.endpoint.core.relieve(Instant::now());
    }

    /// Whether a caller may reap with no poll: completions are ready, and no send waits for one.
    #[inline(always)]
    pub fn skip_poll(&mut self) -> bool {
        // A caller that only sends and reaps still has to poll every other time.
        let must_poll = self.holding || self.skipped && self.pacer.has_run();
        let skips = self.endpoint.core.has_completion() && !must_poll;
        if skips {
            self.skipped |= self.pacer.has_run();
            self.end_run();
        }
        skips
    }

    /// As [`Endpoint::next_completion`], but it sends nothing: the helper stands behind what is held.
    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<Completion> {
        self.endpoint.core.next_completion()
    }

    /// Whether there is a completion to reap.
    #[inline(always)]
    pub fn has_completion(&self) -> bool {
        self.endpoint.core.has_completion()
    }

    /// The context and the message of the next completion, if that is of a receive into raw memory
    /// that has succeeded. It costs half as much as [`next_completion`](Attended::next_completion),
    /// which takes any other.
    #[inline(always)]
    pub fn next_received(&mut self) -> Option<(u64, Probed)> {
        self.endpoint.core.next_received()
    }

    /// As [`Endpoint::next_event`].
    #[inline(always)]
    pub fn next_event(&mut self) -> Option<Event> {
        self.endpoint.next_event()
    }

    /// Ends what [`Guarded::hand_over`](crate::Guarded::hand_over) began: every sleeper has been
    /// woken.
    pub fn nobody_waits(&mut self) {
        self.signals.awaited.store(false, Relaxed);
    }

    /// The helper has had to take over.
    pub(super) fn note_desertion(&mut self) {
        self.end_run();
        self.signals.staged.store(false, Relaxed);
    }
}

impl Deref for Attended {
    type Target = Endpoint;

    #[inline(always)]
    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

/// The rest of the endpoint's methods. Whatever they do is taken to need a poll.
impl AsMut<Endpoint> for Attended {
    fn as_mut(&mut self) -> &mut Endpoint {
        self.signals.note_staged();
        &mut self.endpoint
    }
}
