//! Finding a new lane for a link whose lane has stalled or broken.
//!
//! Each side that may dial tries all of the peer's addresses, in rounds. The link ends when the peer
//! is shown to be gone, or when its patience runs out with no connection to wait on.

mod handshake;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use foldhash::HashSet;

use super::hello::credential;
use super::{Connector, Report, Role};
use crate::protocol::context::Context;
use crate::protocol::link::{Barren, Link};
use crate::protocol::operations::Op;
use crate::protocol::session::SessionId;
use crate::protocol::{drain, resume};
use crate::wire::{Ending, LaneId, Parting, Wire};
use crate::{Cause, Transport};

/// The wait before the next address is tried, and before the second round. Later rounds wait twice as
/// long each, up to the longest pause.
const STAGGER: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// How long a call may go unanswered before it is made anew.
const RINGING: Duration = Duration::from_secs(3);
/// The time for one round, or for the peer's. A reset that this side cannot look into gets no more.
const GRACE: Duration = Duration::from_secs(1);
/// An orderly end is a dead process's, unless a relay made it. So it gets this much, and a little more
/// once a call is connected: the listener may have been left to a child of that process.
const ORDERLY: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(4)];
/// How long a refusal waits for the peer's own call, where it may be from a firewall that lets calls
/// out and none in.
const CALL_BACK: Duration = Duration::from_millis(100);
/// How often a call that waited long and then failed earns another round. A relay that leads nowhere
/// treats every call so.
const REPRIEVES: u32 = 2;
/// How late a turn must be to show that the endpoint was not being polled.
const LATE: Duration = Duration::from_millis(100);
/// After this long, the log says what the endpoint is waiting for.
pub(super) const WARNING: Duration = Duration::from_secs(5);

#[derive(Debug)]
struct Attempt {
    lane: LaneId,
    to: SocketAddr,
    since: Instant,
}

#[derive(Debug)]
pub(super) struct Outage {
    cause: Cause,
    since: Instant,
    /// False while the lane has only stalled, and may yet go on.
    is_lost: bool,
    /// Whether this side only wants another path. It then makes one call.
    is_move: bool,
    is_orderly: bool,
    /// When it ends, unless a call is connected; and when it ends even so.
    deadline: Instant,
    limit: Option<Instant>,
    was_late: bool,
    reprieves: u32,
    has_warned: bool,
    /// The addresses that this round has yet to try, the next one last.
    untried: Vec<SocketAddr>,
    next_try: Instant,
    pause: Duration,
    attempts: Vec<Attempt>,
    /// When it sent the proof that has had no verdict.
    proved: Option<Instant>,
}

/// Whoever has forbidden a dial anywhere may be counting on never calling its callers.
pub(super) fn may_call(cx: &Context, id: SessionId) -> bool {
    let trunk = cx.sessions.trunk_of(id);
    let calls_back = cx.sessions[trunk].link.charter.is_dialler || !cx.has_forbidden_dials;
    let mut handles = cx.sessions.aliases_of(trunk).into_iter().chain([trunk]);
    calls_back && !cx.setup.no_connect && !handles.any(|it| cx.sessions[it].name.forbids_dials())
}

/// Whether a session has a link that another lane could carry on.
pub(super) fn is_resumable(cx: &Context, id: SessionId) -> bool {
    cx.sessions[id].link.charter.id != 0 && cx.reader(id).is_some_and(|it| !it.is_broken())
}

/// How long either side may wait before it calls. Every deadline must allow for that.
fn pause_after_barren_lanes(link: &Link) -> Duration {
    match link.barren.is_some_and(Barren::is_silence) {
        true => LONGEST_PAUSE,
        false => Duration::ZERO,
    }
}

/// An outage begins.
impl Connector {
    pub fn is_reconnecting(&self, id: SessionId) -> bool {
        self.outages.get(&id).is_some_and(|it| !it.is_move)
    }

    fn outage(&mut self, cx: &mut Context, id: SessionId, now: Instant) -> &mut Outage {
        self.note_change(cx);
        self.outages.entry(id).or_insert(Outage {
            cause: Cause::Silent,
            since: now,
            is_lost: false,
            is_move: false,
            is_orderly: false,
            deadline: now,
            limit: None,
            was_late: false,
            reprieves: 0,
            has_warned: false,
            untried: Vec::new(),
            next_try: now,
            pause: STAGGER,
            attempts: Vec::new(),
            proved: None,
        })
    }

    /// Tries to give a link a lane on another path. If that does not answer, it stays as it is.
    pub(in crate::protocol) fn move_link(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        id: SessionId,
        to: SocketAddr,
    ) {
        if !self.outages.contains_key(&id) {
            let now = wire.now();
            let outage = self.outage(cx, id, now);
            (outage.is_move, outage.deadline, outage.untried) = (true, now + GRACE, vec![to]);
        }
    }

    /// Gives up this side's move for the peer's. If both have paused the link, its dialler goes on.
    pub fn yield_to_peers_move(&mut self, cx: &mut Context, wire: &mut impl Wire, id: SessionId) {
        let Link { pause, charter, .. } = &cx.sessions[id].link;
        let yields = pause.is_peers && !(pause.is_own() && charter.is_dialler);
        if yields && (self.outages.get(&id)).is_some_and(|it| it.is_move && !it.is_lost) {
            self.end_outage(cx, wire, id);
        }
    }

    /// The transport says so again and again, for as long as it lasts.
    pub(super) fn lane_stalled(&mut self, cx: &mut Context, wire: &mut impl Wire, lane: LaneId) {
        if let Some(id) = cx.lanes.get(lane).map(|it| it.session()) {
            let now = wire.now();
            let outage = self.outage(cx, id, now);
            (outage.deadline, outage.is_move) = (now + GRACE, false);
        } else if let Some(Role::Redialler { session, .. }) =
            self.handshakes.get(&lane.slot).map(|it| it.role)
            && self.outages[&session].proved.is_some()
        {
            self.fail_handshake(cx, wire, lane.slot, Cause::Silent);
        }
    }

    /// A session's lane has failed or ended. Returns false if its link must end with it.
    pub(super) fn lane_lost(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        (id, lane): (SessionId, LaneId),
        cause: Cause,
    ) -> bool {
        let (now, ending, timeout) = (wire.now(), wire.ending(lane), cx.setup.peer_timeout);
        // The bytes of a matched transfer may follow a goodbye, and their send may have completed.
        let is_matched =
            |op: &Op| op.session() == id && op.transfer().is_some_and(|it| it.to_origin);
        let has_parted = cx.sessions[id].has_heard_goodbye()
            && (ending == Ending::Orderly || !cx.ops.all_pending().any(|it| is_matched(it.1)));
        if !is_resumable(cx, id) || has_parted {
            return false;
        }
        let link = &cx.sessions[id].link;
        let pause = pause_after_barren_lanes(link);
        let is_futile = cx.lanes[lane].received() == link.began_at[0];
        let can_check = link.charter.witness.is_some() && may_call(cx, id);
        // Whether the peer lives is for the trunk to find out.
        let is_rail = link.trunk.is_some();
        let patience = match ending {
            _ if is_rail => timeout,
            Ending::Orderly => ORDERLY[0],
            Ending::Silent(silence) => timeout.saturating_sub(silence).max(GRACE),
            // A killed process with unread input leaves the same trace as a firewall does.
            Ending::Abrupt if cause == Cause::Reset && !can_check => GRACE,
            Ending::Abrupt => timeout,
        };
        let outage = self.break_lane(cx, wire, id, cause, patience + pause);
        outage.is_orderly = ending == Ending::Orderly && !is_rail;
        outage.limit = outage.is_orderly.then(|| now + ORDERLY[1]);
        if is_futile {
            outage.next_try = now + pause;
        }
        true
    }

    /// Resets a session's lane, so that a device lets go of memory. The link goes on over another.
    pub fn reset_lane(&mut self, cx: &mut Context, wire: &mut impl Wire, id: SessionId) {
        self.break_lane(cx, wire, id, Cause::Reset, cx.setup.peer_timeout);
    }

    fn break_lane(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        id: SessionId,
        cause: Cause,
        patience: Duration,
    ) -> &mut Outage {
        self.suspend(cx, wire, id);
        let now = wire.now();
        let outage = self.outage(cx, id, now);
        (outage.cause, outage.is_lost, outage.deadline) = (cause, true, now + patience);
        (outage.next_try, outage.pause, outage.is_move) = (now, STAGGER, false);
        outage.reprieves = 0;
        outage
    }

    fn suspend(&mut self, cx: &mut Context, wire: &mut impl Wire, id: SessionId) {
        if let Some(lane) = resume::suspend(cx, id) {
            self.close(cx, wire, lane, Parting::Reset);
        }
    }
}

/// It lasts.
impl Connector {
    /// Returns when there will be more to do.
    pub(super) fn run_outages(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        now: Instant,
    ) -> Option<Instant> {
        let ids = Vec::from_iter(self.outages.keys().copied());
        let callers = (self.handshakes.values())
            .filter(|it| !ids.is_empty() && matches!(it.role, Role::Acceptor { .. }));
        let callers = HashSet::from_iter(callers.filter_map(|it| it.instance));
        (ids.into_iter())
            .filter_map(|id| self.run_outage(cx, wire, id, &callers, now))
            .min()
    }

    /// `callers` are the instances that claim to be calling this side.
    fn run_outage(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        id: SessionId,
        callers: &HashSet<u64>,
        now: Instant,
    ) -> Option<Instant> {
        let calls = may_call(cx, id);
        self.hang_up(cx, wire, id, |attempt, connected| {
            !connected && (!calls || now >= attempt.since + RINGING)
        });
        let outage = self.outages.get_mut(&id)?;
        // A connection shows that the peer may only be busy.
        let instance = cx.sessions[cx.sessions.trunk_of(id)].name.instance();
        let is_calling = instance.is_some_and(|it| callers.contains(&it));
        let is_answered = is_calling
            || (outage.attempts.iter()).any(|it| self.handshakes[&it.lane.slot].is_connected());
        if !outage.is_lost && now >= outage.deadline {
            match cx.sessions[id].live_lane() {
                Some(_) => self.end_outage(cx, wire, id),
                // It is a rail that never had a lane.
                None => self.give_up(id),
            }
            return None;
        }
        if !is_answered && now > outage.deadline + LATE && !outage.was_late {
            // It has had no chance to try.
            (outage.was_late, outage.deadline, outage.next_try) = (true, now + GRACE, now);
            outage.limit = outage.limit.map(|_| now + ORDERLY[1]);
        }
        let is_over = now >= outage.deadline;
        if is_over && (!is_answered || outage.limit.is_some_and(|limit| now >= limit)) {
            self.give_up(id);
            return None;
        }
        let is_rail = cx.sessions[id].link.trunk.is_some();
        if now >= outage.since + WARNING
            && !is_rail
            && !std::mem::replace(&mut outage.has_warned, true)
        {
            let (peer, cause, limit) = (&cx.sessions[id], outage.cause, cx.setup.peer_timeout);
            crate::log::warn!("cannot reach {peer}, and will try for up to {limit:?}: {cause}");
        }
        let has_waited = cx.sessions[id].link.pause.is_own() && outage.proved.is_none();
        if has_waited && (!outage.is_move || drain::is_done(cx, id)) {
            (self.heard).extend(outage.attempts.iter().map(|it| it.lane.slot));
        }
        let has_tried = outage.is_move && !outage.is_lost && outage.untried.is_empty();
        let tries = calls && !is_over && !has_tried && outage.proved.is_none();
        // A call would cross that of a peer that is moving the link, and count as a break.
        let awaits_move = is_calling && cx.sessions[id].link.pause.is_peers;
        if tries && now >= outage.next_try && !awaits_move {
            self.call_next(cx, wire, id, now);
        }
        let outage = &self.outages[&id];
        let times = [
            Some(outage.deadline),
            outage.limit,
            Some(outage.since + WARNING),
            tries.then_some(outage.next_try),
        ];
        times.into_iter().flatten().filter(|&at| at > now).min()
    }

    fn call_next(&mut self, cx: &mut Context, wire: &mut impl Wire, id: SessionId, now: Instant) {
        let outage = self.outages.get_mut(&id).expect("it is being run");
        if outage.untried.is_empty() {
            let charter = &cx.sessions[id].link.charter;
            let others = (charter.sockets.iter().rev()).filter(|&&it| Some(it) != charter.witness);
            outage.untried.extend(others);
            // A reset came along a path that works, and silence did not.
            let place = usize::from(outage.cause == Cause::Reset) * outage.untried.len();
            charter
                .witness
                .inspect(|&it| outage.untried.insert(place, it));
            (outage.untried).retain(|&to| outage.attempts.iter().all(|it| it.to != to));
        }
        let to = outage.untried.pop();
        outage.next_try = now + STAGGER;
        if outage.untried.is_empty() {
            outage.next_try = now + outage.pause;
            outage.pause = LONGEST_PAUSE.min(2 * outage.pause);
        }
        let Some(to) = to else { return };
        match wire.dial(to) {
            Ok(lane) => {
                outage.attempts.push(Attempt {
                    lane,
                    to,
                    since: now,
                });
                let (session, connected) = (id, false);
                self.say_hello(cx, wire, id, lane, Role::Redialler { session, connected });
            }
            Err(cause) => self.note_refusal(cx, id, (to, cause), now),
        }
    }

    /// Closes the calls for which `chosen(attempt, connected)`.
    fn hang_up(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        id: SessionId,
        chosen: impl Fn(&Attempt, bool) -> bool,
    ) {
        let attempts = self
            .outages
            .get(&id)
            .into_iter()
            .flat_map(|it| &it.attempts);
        let chosen =
            attempts.filter(|it| chosen(it, self.handshakes[&it.lane.slot].is_connected()));
        for lane in Vec::from_iter(chosen.map(|it| it.lane)) {
            self.close(cx, wire, lane, Parting::Reset);
        }
    }

    pub(super) fn forget_call(&mut self, id: SessionId, slot: u32) {
        if let Some(outage) = self.outages.get_mut(&id) {
            outage.attempts.retain(|it| it.lane.slot != slot);
            outage.proved.take_if(|_| outage.attempts.is_empty());
        }
    }

    /// A call is about to be closed for `cause`.
    pub(super) fn call_failed(
        &mut self,
        cx: &mut Context,
        wire: &mut impl Wire,
        (id, slot): (SessionId, u32),
        cause: Cause,
    ) {
        let (now, connected) = (wire.now(), self.handshakes[&slot].is_connected());
        let outage = self.outages.get_mut(&id).expect("a call has its outage");
        let &Attempt { to, since, .. } = outage.attempt(slot);
        // The time that it waited for a busy peer does not count against that peer.
        let has_waited = connected && now >= since + GRACE && cause != Cause::Unreachable;
        // Calls that fail together share one reprieve.
        if has_waited && outage.deadline < now + GRACE / 2 && outage.reprieves < REPRIEVES {
            (outage.deadline, outage.reprieves) = (now + GRACE, outage.reprieves + 1);
        }
        self.note_refusal(cx, id, (to, cause), now);
    }

    fn note_refusal(
        &mut self,
        cx: &Context,
        id: SessionId,
        (to, cause): (SocketAddr, Cause),
        now: Instant,
    ) {
        use Cause::{NotSpinwire, Refused, Version, WrongEndpoint};
        let link = &cx.sessions[id].link;
        let outage = self.outages.get_mut(&id).expect("a call has its outage");
        if !matches!(cause, Refused | WrongEndpoint | NotSpinwire | Version(_))
            || link.charter.witness != Some(to)
            || link.trunk.is_some()
            || !outage.is_lost
        {
            return;
        }
        let is_sure = link.charter.is_dialler || to.ip().is_loopback() || outage.is_orderly;
        if cause != Refused || is_sure {
            return self.give_up(id);
        }
        outage.deadline = (outage.deadline).min(now + CALL_BACK + pause_after_barren_lanes(link));
        outage.limit.get_or_insert(now + ORDERLY[1]);
    }

    pub fn end_outage(&mut self, cx: &mut Context, wire: &mut impl Wire, id: SessionId) {
        self.hang_up(cx, wire, id, |_, _| true);
        if self.outages.remove(&id).is_some() {
            // A rail goes with its trunk, and its session may then be another's.
            (self.reports).retain(|it| !matches!(*it, Report::Unreachable(it, _) if it == id));
            self.note_change(cx);
        }
    }

    fn give_up(&mut self, id: SessionId) {
        (self.reports).push_back(Report::Unreachable(id, self.outages[&id].cause));
    }
}

impl Outage {
    fn credential(&self) -> u8 {
        match self.is_move {
            true => credential::MOVE,
            false => credential::LINK,
        }
    }

    fn attempt(&self, slot: u32) -> &Attempt {
        let found = self.attempts.iter().find(|it| it.lane.slot == slot);
        found.expect("a call is on its outage's list")
    }
}

/// Whether a link is in shared memory, and so needs only a socket.
pub(super) fn keeps_lane(cx: &Context, id: SessionId) -> bool {
    (cx.sessions[id].lane()).is_some_and(|lane| lane.transport == Transport::Shm)
}
