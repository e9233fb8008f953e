//! The endpoint as an embedder's callers use it.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::pacer::{Pace, Pacer};
use super::progress::{Signals, Snooze};
use crate::{
    AtomicOp, Claim, Completion, Element, Endpoint, Error, Event, Filter, Memory, MessageId, OpId,
    Operation, Peer, Probed, Rejected, RemoteAddress, Tag,
};

/// Past this size a message is likely to need further polls at both ends.
const LARGE: usize = 16 << 10;
/// While nothing is staged, one poll in this many reads the clock to see if the progress thread will wake.
const POLLS_PER_SNOOZE: u32 = 256;
/// It is also read after this many looks, so that a long wait does not pass for computing, and the alarm
/// does not go off among polls that are slow or all find something.
const LOOKS_PER_PRESENCE: u32 = 128;
const GLANCES_PER_POLL: u32 = 16;
/// That poll queues what it finds, which is then slower to receive.
const DIRECT_PER_POLL: u32 = 2048;
const DIRECT_LOOKS: u32 = 1024;

/// The endpoint inside a [`Guarded`](crate::Guarded). It tells the progress thread what its callers leave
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
    /// The looks since the clock was last read for them.
    looks: u32,
    glances: u32,
    /// A glance is a poll if its number has none of these bits.
    glance_mask: u32,
}

impl Attended {
    pub(super) fn new(mut endpoint: Endpoint, signals: Arc<Signals>) -> Attended {
        // If no caller polls, the progress thread does.
        endpoint.set_policy(|policy| policy.always_polled = true);
        Attended {
            endpoint,
            signals,
            snooze: Snooze::new(),
            pacer: Pacer::new(),
            holding: false,
            skipped: false,
            looks: 0,
            glances: 0,
            glance_mask: GLANCES_PER_POLL - 1,
        }
    }

    /// Says whether the host has more busy threads than CPUs. The progress thread then waits sixteen times as
    /// long before it takes over, since it would take a CPU from one of them.
    pub fn set_crowded(&mut self, crowded: bool) {
        self.signals.crowded.store(crowded, Relaxed);
    }

    /// As [`Endpoint::submit`].
    #[inline(always)]
    pub fn submit(&mut self, operation: Operation) -> Result<OpId, Rejected> {
        let inbound = operation.kind().is_incoming();
        let len = operation.memory.len();
        let id = self.endpoint.stage(operation)?;
        match inbound {
            true => self.received(),
            false => self.sent(len),
        }
        self.note_begun(len);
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

    /// As [`Endpoint::try_stage_write`], but it leaves when a send would.
    #[inline(always)]
    pub fn try_write(
        &mut self,
        peer: Peer,
        bytes: &[u8],
        to: RemoteAddress,
        arithmetic: Option<(AtomicOp, Element)>,
    ) -> bool {
        let is_staged = self.endpoint.try_stage_write(peer, bytes, to, arithmetic);
        if is_staged {
            self.sent(bytes.len());
        }
        is_staged
    }

    /// As [`Endpoint::try_receive`].
    #[inline(always)]
    pub fn try_receive(&mut self, filter: Filter, into: &mut Memory) -> Option<Probed> {
        let message = self.endpoint.try_receive(filter, into)?;
        self.received();
        Some(message)
    }

    /// As [`Endpoint::try_in_place`], for a caller that is about to wait for a message.
    ///
    /// It sends what is held back, and if `patient` waits about a microsecond. Now and then it finds
    /// nothing, for the sake of other work.
    #[inline(always)]
    pub fn try_in_place(
        &mut self,
        filter: Filter,
        into: Option<&mut Memory>,
        patient: bool,
    ) -> Option<Probed> {
        if self.pacer.has_run() {
            self.push();
            self.end_run();
        }
        let direct = self.signals.direct.load(Relaxed).wrapping_add(1);
        self.signals.direct.store(direct, Relaxed);
        if direct.is_multiple_of(DIRECT_PER_POLL) {
            return self.poll_instead();
        }
        let looks = if patient { DIRECT_LOOKS } else { 1 };
        self.endpoint.try_in_place(filter, into, looks)
    }

    #[cold]
    fn poll_instead(&mut self) -> Option<Probed> {
        self.poll();
        self.snooze.press(&self.signals, &mut self.endpoint);
        None
    }

    /// As [`Endpoint::try_post`].
    #[inline(always)]
    pub fn try_post(&mut self, filter: Filter, memory: Memory, context: u64) -> Result<(), Memory> {
        let len = memory.len();
        self.endpoint.try_post(filter, memory, context)?;
        self.note_begun(len);
        Ok(())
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
    pub(super) fn sent(&mut self, len: usize) {
        let endpoint = &self.endpoint;
        match self
            .pacer
            .sent(len, || endpoint.holds_frames().then(Instant::now))
        {
            Pace::Hold => {
                self.holding = true;
                self.snooze.note_staged(&self.signals);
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
            // What is left is mostly bookkeeping, which would keep the progress thread ticking.
            if self.endpoint.needs_polling() {
                self.endpoint.send_replies();
            }
        }
        self.note_unsent();
    }

    /// A message that has just been taken may have a sender that waits to hear so, or for credit.
    #[inline(always)]
    fn received(&mut self) {
        if self.endpoint.has_replies() {
            self.answer();
        }
    }

    #[inline(never)]
    fn answer(&mut self) {
        self.endpoint.send_replies();
        self.note_unsent();
    }

    /// More is staged than small sends that are held back.
    #[inline(always)]
    fn note_staged(&mut self) {
        self.signals.urgent.store(true, Relaxed);
        self.snooze.note_staged(&self.signals);
    }

    #[inline(always)]
    fn note_begun(&mut self, len: usize) {
        if len > LARGE {
            self.snooze.note_large();
            self.note_staged();
        }
    }

    #[inline(always)]
    pub(super) fn note_unsent(&mut self) {
        if self.endpoint.needs_polling() {
            self.note_staged();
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
        // Before the wait, where a system call is least likely to delay a message.
        if self.looks >= LOOKS_PER_PRESENCE {
            self.looks = 0;
            self.snooze.press_if_near(&self.signals, &mut self.endpoint);
        }
        let moved = self.endpoint.poll() || self.endpoint.spin(more);
        if self.endpoint.has_starving() {
            self.endpoint.relieve_starving();
        }
        let signals = &*self.signals;
        let polls = signals.polls.load(Relaxed);
        signals.polls.store(polls.wrapping_add(1), Relaxed);
        self.skipped = false;
        if signals.staged.load(Relaxed) {
            signals.set_staged(self.endpoint.needs_polling());
            self.snooze.press(signals, &mut self.endpoint);
        } else if !moved && polls.is_multiple_of(POLLS_PER_SNOOZE) {
            self.snooze.press(signals, &mut self.endpoint);
        } else {
            self.looks = self.looks.saturating_add(match moved {
                false => more.saturating_add(1),
                // A poll that takes a part of a large message can last a third of a tick.
                true if self.snooze.has_large() => LOOKS_PER_PRESENCE,
                // In shared memory the clock would be dearer than the rest of the poll.
                true => u32::from(!self.endpoint.has_only_shm()),
            });
        }
        moved
    }

    /// Whether a poll may be left out, because it would find nothing in shared memory and there is
    /// nothing to reap. It costs a fraction of one, for callers that test between small pieces of work.
    /// It says no now and then, so that timers fire and callers are answered.
    #[inline(always)]
    pub fn is_quiet(&mut self) -> bool {
        self.glances = self.glances.wrapping_add(1);
        if self.glances & self.glance_mask == 0 {
            // A look tells waiting from work by the time between polls.
            self.glance_mask = (GLANCES_PER_POLL - 1) * u32::from(!self.endpoint.is_watched());
            return false;
        }
        !self.pacer.has_run() && self.endpoint.is_quiet()
    }

    /// Whether a caller may reap with no poll: completions are ready, and no send waits for one.
    #[inline(always)]
    pub fn skip_poll(&mut self) -> bool {
        // A caller that only sends and reaps still has to poll every other time.
        let must_poll = self.holding || self.skipped && self.pacer.has_run();
        let skips = self.endpoint.has_completion() && !must_poll;
        if skips {
            self.skipped |= self.pacer.has_run();
            self.end_run();
        }
        skips
    }

    /// As [`Endpoint::next_completion`], but it sends nothing: the progress thread stands behind
    /// what is held.
    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<Completion> {
        let done = self.endpoint.take_completion();
        self.snooze.note_reaped(&self.signals, &mut self.endpoint);
        done
    }

    /// As [`Endpoint::take_received`].
    #[inline(always)]
    pub fn take_received(&mut self) -> Option<(u64, Probed)> {
        let received = self.endpoint.take_received()?;
        self.snooze.note_reaped(&self.signals, &mut self.endpoint);
        Some(received)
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

    /// The progress thread has had to take over.
    pub(super) fn note_desertion(&mut self) {
        self.end_run();
        self.signals.set_staged(false);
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
        self.note_staged();
        &mut self.endpoint
    }
}

#[test]
fn polls_that_all_find_something_put_the_alarm_off() {
    let config = crate::Config::default().bind(std::net::Ipv4Addr::LOCALHOST.into());
    let open = || Endpoint::open(config.clone().transports([crate::Transport::Tcp])).unwrap();
    let mut attended = Attended::new(open(), Arc::new(Signals::new().unwrap()));
    let mut other = open();
    let peer = other.peer(attended.address()).unwrap();
    let pool = other.domain().pool().clone();
    let mut pass = |attended: &mut Attended| {
        (other.send(peer, Tag(0), pool.copy_of(&[1]).unwrap())).unwrap();
        let heard = attended.stats().in_use.unexpected_messages;
        let has_come = (0..1_000_000).any(|_| {
            other.poll();
            attended.poll();
            attended.stats().in_use.unexpected_messages > heard
        });
        assert!(has_come);
    };
    pass(&mut attended);
    attended.snooze = Snooze::new();
    attended.signals.polls.store(1, Relaxed);
    let before = attended.snooze.again_at;
    (0..=LOOKS_PER_PRESENCE).for_each(|_| pass(&mut attended));
    assert!(attended.snooze.again_at > before);
}
