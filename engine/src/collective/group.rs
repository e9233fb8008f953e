//! One group's collectives, from their start to their end.

mod snapshot;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::call::Call;
use super::link::{Link, Members};
use super::notice::{self, Failure, Notices};
use super::patience::Patience;
use super::runner::{Progress, Runner};
use super::setup::{Setup, Whereabouts};
use super::short::{self, Reach};
use crate::{Algorithm, AlgorithmCounts, CollectiveError, Peer};

/// A collective that waits looks for notices and deaths once in so many turns.
const TURNS_PER_WATCH: u32 = 16;
/// An endpoint keeps so many runners for later, each with its scratch memory.
const SPARE_RUNNERS: usize = 4;

/// Owns a collective's memory until it has ended.
pub(crate) type Keeper = Arc<dyn Send + Sync>;

type Outcome = Result<(), CollectiveError>;

/// What an endpoint's groups share, so that an idle one costs next to nothing.
#[derive(Default)]
pub struct Shared {
    pub counts: AlgorithmCounts,
    pub notices: Notices,
    #[expect(
        clippy::vec_box,
        reason = "each is taken out and put back for every collective"
    )]
    runners: Vec<Box<Runner>>,
    /// Each board holds a clone.
    boards: Arc<()>,
    whereabouts: Option<Whereabouts>,
}

impl Shared {
    /// The first to ask must be a thread of the program's, since those are the CPUs that count.
    pub fn whereabouts(&mut self, link: &Link) -> Whereabouts {
        (self.whereabouts)
            .get_or_insert_with(|| Whereabouts::find(link.may_share_memory()))
            .polled(link.protocol.is_always_polled())
    }

    #[inline(always)]
    fn keep(&mut self, runner: Box<Runner>) {
        if self.runners.len() < SPARE_RUNNERS {
            self.runners.push(runner);
        }
    }
}

struct Open {
    call: Call,
    _keeper: Option<Keeper>,
}

pub(crate) struct GroupState {
    serial: u64,
    is_freed: bool,
    members: Members,
    setup: Setup,
    /// How many collectives have been started, and the number of the first in the queue.
    started: u64,
    oldest: u64,
    queue: VecDeque<Open>,
    /// How many of those have a deadline.
    deadlines: usize,
    /// Whether the setup has counted the first.
    is_considered: bool,
    /// It is loaded with the first, or with the setup's collective before that.
    runner: Option<Box<Runner>>,
    failure: Option<Failure>,
    idle_turns: u32,
    /// The rank that a collective last waited for.
    awaited: u32,
    /// Whether it is among its endpoint's busy groups, and whether it should be.
    is_listed: bool,
    has_news: bool,
}

/// Its place in its endpoint.
impl GroupState {
    pub(super) fn new(
        link: &Link,
        serial: u64,
        tag: u64,
        peers: &[Peer],
        rank: usize,
    ) -> Result<GroupState, CollectiveError> {
        if peers.len() > notice::MOST_RANKS {
            return Err(CollectiveError::Arguments("a group has at most 2^24 ranks"));
        }
        Ok(GroupState {
            serial,
            is_freed: false,
            members: Members::new(link, peers, rank, tag)?,
            setup: Setup::default(),
            started: 0,
            oldest: 0,
            queue: VecDeque::new(),
            deadlines: 0,
            is_considered: false,
            runner: None,
            failure: None,
            idle_turns: 0,
            awaited: 0,
            is_listed: false,
            has_news: false,
        })
    }

    #[inline(always)]
    pub(super) fn answers_to(&self, serial: u64) -> bool {
        self.serial == serial && !self.is_freed
    }

    pub(super) fn serial(&self) -> u64 {
        self.serial
    }

    pub fn peers(&self) -> &[Peer] {
        self.members.peers()
    }

    pub fn is_crowded(&self) -> bool {
        self.setup.is_crowded()
    }

    pub fn hasten_setup(&mut self) {
        self.setup.hasten();
    }

    /// A value that is new after each collective, and for each group that has had this id here.
    pub fn nonce(&self) -> u64 {
        super::digest([self.members.tag(), self.started, self.serial])
    }

    /// Whether it must be added to the busy groups, which the caller then does.
    #[inline(always)]
    pub(super) fn needs_listing(&mut self) -> bool {
        let needs = (self.has_news || !self.queue.is_empty()) && !self.is_listed;
        self.is_listed |= needs;
        needs
    }

    /// Whether it stays among them. If not, the caller removes it.
    pub(super) fn stays_listed(&mut self) -> bool {
        (self.is_listed, self.has_news) = (!self.queue.is_empty(), false);
        self.is_listed
    }

    pub(super) fn is_gone(&self) -> bool {
        self.is_freed && !self.is_listed
    }

    /// If a freed group with its id has failed, this one's messages may have been dropped. So it fails too.
    pub(super) fn revive(&mut self, link: &mut Link, shared: &mut Shared) {
        if let Some(notice) = link.protocol.revive(self.members.tag()) {
            let Failure { error, .. } = Failure::from_word(notice, 0);
            self.adopt(link, shared, Failure { number: 0, error }, false);
        }
    }

    /// Cancels what is open. Returns its tag.
    pub(super) fn free(&mut self, link: &mut Link, shared: &mut Shared) -> u64 {
        self.cancel(link, shared, self.oldest);
        self.is_freed = true;
        let (members, tag) = (&self.members, self.members.tag());
        let failure = (self.failure).or_else(|| Failure::heard(link, members, 0));
        (link.protocol).retire(tag, failure.map(|it| it.to_word(members.rank())));
        tag
    }
}

/// Running collectives.
impl GroupState {
    /// Returns the collective's number, and whether it has already succeeded.
    ///
    /// # Safety
    /// Its memory stays valid until it has.
    #[inline(always)]
    pub(super) unsafe fn start(
        &mut self,
        link: &mut Link,
        shared: &mut Shared,
        call: &mut Call,
        keeper: &mut Option<Keeper>,
        is_patient: bool,
    ) -> (u64, bool) {
        let (number, mut reach) = (self.started, Reach::Nowhere);
        self.started += 1;
        let fit = call.fit(self.members.rank(), self.members.peers().len());
        if self.is_ready(link)
            && fit.is_ok()
            && let Some((board, is_crowded)) = self.setup.whole_board(&self.members)
        {
            let patience = Patience::new(link, is_patient && !is_crowded);
            // SAFETY: the caller's promise.
            reach = unsafe { short::exchange(board, call, number, patience) };
        }
        if reach == Reach::Done {
            shared.counts.add(1 << Algorithm::Shared as u16);
            self.oldest += 1;
            return (number, true);
        }
        let so_far = fit.map(|()| reach).map_err(CollectiveError::Arguments);
        let is_patient = is_patient && reach == Reach::Nowhere;
        // SAFETY: the caller's promise.
        let has_succeeded =
            unsafe { self.start_by_plan(link, shared, (call, keeper), so_far, is_patient) };
        (number, has_succeeded)
    }

    /// Whether a collective that starts now can run at once.
    #[inline(always)]
    fn is_ready(&self, link: &Link) -> bool {
        self.setup.is_final()
            && self.queue.is_empty()
            && self.failure.is_none()
            && !link.protocol.is_closing()
    }

    /// It never queues a collective that has no need to wait long.
    ///
    /// # Safety
    /// As for [`GroupState::start`].
    #[inline(never)]
    unsafe fn start_by_plan(
        &mut self,
        link: &mut Link,
        shared: &mut Shared,
        (call, keeper): (&mut Call, &mut Option<Keeper>),
        so_far: Result<Reach, CollectiveError>,
        is_patient: bool,
    ) -> bool {
        let Some(reach) = so_far.ok().filter(|_| self.is_ready(link)) else {
            return self.enqueue(link, shared, (call, keeper), so_far.map(drop), is_patient);
        };
        let (stamp, mut runner) = (self.stamp(), shared.runners.pop().unwrap_or_default());
        let setting = &mut self.setup.setting(&self.members);
        let progress = match runner.load(call, setting, stamp) {
            Ok(algorithms) => {
                shared.counts.add(algorithms);
                if reach == Reach::Posted {
                    runner.skip_post();
                }
                // SAFETY: the caller's promise.
                unsafe { runner.run(link, call, setting, is_patient) }
            }
            Err(error) => Err(error),
        };
        if let Ok(Progress::Done) = progress {
            // Collectives with a root can follow each other as a stream, whose sends leave together.
            if !call.shape.kind.has_root() || link.protocol.has_new_replies() {
                runner.push(link);
            }
            shared.keep(runner);
            self.oldest += 1;
            return true;
        }
        (self.runner, self.is_considered) = (Some(runner), true);
        self.enqueue(link, shared, (call, keeper), progress.map(drop), is_patient)
    }

    /// What tells this group's plans from others, and the number of the collective that runs.
    #[inline(always)]
    fn stamp(&self) -> (Option<u64>, u64) {
        (Some(self.serial << 2 | self.setup.epoch()), self.oldest)
    }

    #[inline(never)]
    fn enqueue(
        &mut self,
        link: &mut Link,
        shared: &mut Shared,
        (call, keeper): (&mut Call, &mut Option<Keeper>),
        so_far: Outcome,
        is_patient: bool,
    ) -> bool {
        let (number, has_run) = (self.started - 1, self.runner.is_some());
        // Another rank may have told of a failure that is still some collectives ahead.
        if self.failure.is_none_or(|it| number < it.number) {
            self.deadlines += usize::from(call.deadline.is_some());
            let (call, _keeper) = (call.take(), keeper.take());
            self.queue.push_back(Open { call, _keeper });
        } else if self.queue.is_empty() {
            link.protocol.drop_leftovers(self.members.tag());
        }
        if let Err(error) = so_far {
            self.fail(link, shared, number, error);
        }
        if !has_run || so_far.is_err() {
            self.advance(link, shared, is_patient);
        }
        self.outcome(number) == Some(Ok(()))
    }

    #[inline(always)]
    pub(super) fn outcome(&self, number: u64) -> Option<Outcome> {
        let is_open = (self.oldest..self.oldest + self.queue.len() as u64).contains(&number);
        let failure = self.failure.filter(|it| it.number <= number);
        (!is_open).then_some(failure.map_or(Ok(()), |it| Err(it.error)))
    }

    /// Does what it can, up to the end of a slice. Returns whether anything moved.
    pub(super) fn advance(
        &mut self,
        link: &mut Link,
        shared: &mut Shared,
        is_patient: bool,
    ) -> bool {
        let mut moved = self.deadlines > 0 && self.check_deadlines(link, shared);
        while !self.queue.is_empty() {
            if link.protocol.is_closing() {
                self.fail(link, shared, self.oldest, CollectiveError::Closed);
            }
            if self.failure.is_some_and(|it| it.number <= self.oldest) {
                return self.wind_up(link, shared) | moved;
            }
            let before = self.runner.as_ref().map(|it| it.mark());
            let mut progress = self.run_oldest(link, shared, is_patient);
            if let Ok(Progress::Waits(rank)) = progress {
                progress = self.watch(link, shared, rank);
            }
            moved |= self.runner.as_ref().map(|it| it.mark()) != before;
            match progress {
                Ok(Progress::Done) => self.end_run(link, shared),
                Ok(Progress::Paused) => return true,
                Ok(Progress::Waits(_)) => return moved,
                Err(error) => self.fail(link, shared, self.oldest, error),
            }
            moved = true;
        }
        moved
    }

    fn run_oldest(
        &mut self,
        link: &mut Link,
        shared: &mut Shared,
        is_patient: bool,
    ) -> Result<Progress, CollectiveError> {
        let (stamp, programs) = (self.stamp(), &self.queue[0].call);
        if !std::mem::replace(&mut self.is_considered, true) {
            let own = shared.whereabouts(link);
            self.setup
                .consider(programs, &self.members, own, &shared.boards);
        }
        let setups = self.setup.call(&self.members);
        let call = setups.as_ref().unwrap_or(programs);
        let setting = &mut self.setup.setting(&self.members);
        let runner = match &mut self.runner {
            Some(runner) => runner,
            none => {
                let runner = none.insert(shared.runners.pop().unwrap_or_default());
                match setups {
                    Some(_) => _ = runner.load(call, setting, (None, stamp.1))?,
                    None => shared.counts.add(runner.load(call, setting, stamp)?),
                }
                runner
            }
        };
        // SAFETY: the queue keeps the promise that `start` was given, and the setup keeps its memory.
        unsafe { runner.run(link, call, setting, is_patient) }
    }

    fn end_run(&mut self, link: &mut Link, shared: &mut Shared) {
        let mut runner = self.runner.take().expect("it has run");
        runner.push(link);
        shared.keep(runner);
        if self.setup.call(&self.members).is_some() {
            self.setup.step(link, &self.members, &shared.boards);
        } else {
            self.pop();
        }
    }

    fn pop(&mut self) {
        let open = self.queue.pop_front().expect("one is open");
        self.deadlines -= usize::from(open.call.deadline.is_some());
        (self.oldest, self.is_considered) = (self.oldest + 1, false);
    }
}

/// Failures.
impl GroupState {
    /// The oldest collective waits for `rank`. Now and then this asks whether that is in vain.
    fn watch(
        &mut self,
        link: &mut Link,
        shared: &mut Shared,
        rank: usize,
    ) -> Result<Progress, CollectiveError> {
        (self.idle_turns, self.awaited) = (self.idle_turns.wrapping_add(1), rank as u32);
        if !self.idle_turns.is_multiple_of(TURNS_PER_WATCH) {
            return Ok(Progress::Waits(rank));
        }
        self.hear(link, shared);
        if let Some(failure) = self.failure.filter(|it| it.number <= self.oldest) {
            return Err(failure.error);
        }
        let Err(error) = self.members.watch(link, rank) else {
            return Ok(Progress::Waits(rank));
        };
        // It may have done its part just before it went.
        match self.run_oldest(link, shared, false)? {
            Progress::Waits(again) if again == rank => Err(error),
            progress => Ok(progress),
        }
    }

    fn check_deadlines(&mut self, link: &mut Link, shared: &mut Shared) -> bool {
        let (now, mut calls) = (Instant::now(), self.queue.iter().map(|it| &it.call));
        let late = calls.position(|it| it.deadline.is_some_and(|at| at <= now));
        let failure = late.map(|place| Failure {
            number: self.oldest + place as u64,
            error: CollectiveError::TimedOut,
        });
        failure.is_some_and(|it| self.adopt(link, shared, it, false))
    }

    /// False if it had already ended.
    pub(super) fn cancel(&mut self, link: &mut Link, shared: &mut Shared, number: u64) -> bool {
        let (is_open, error) = (self.outcome(number).is_none(), CollectiveError::Cancelled);
        if is_open {
            self.adopt(link, shared, Failure { number, error }, false);
            self.advance(link, shared, false);
        }
        is_open
    }

    fn hear(&mut self, link: &mut Link, shared: &mut Shared) {
        if let Some(failure) = Failure::heard(link, &self.members, self.oldest) {
            self.adopt(link, shared, failure, true);
        }
    }

    /// A message may have failed only because its rank had given up, so that rank's reason comes first.
    #[cold]
    fn fail(&mut self, link: &mut Link, shared: &mut Shared, number: u64, error: CollectiveError) {
        if !matches!(error, CollectiveError::Arguments(_)) {
            self.hear(link, shared);
        }
        self.adopt(link, shared, Failure { number, error }, false);
    }

    /// Returns whether it is earlier than any failure so far.
    #[cold]
    fn adopt(
        &mut self,
        link: &mut Link,
        shared: &mut Shared,
        failure: Failure,
        is_hearsay: bool,
    ) -> bool {
        if self.failure.is_some_and(|it| it.number <= failure.number) {
            return false;
        }
        (self.failure, self.has_news) = (Some(failure), true);
        shared
            .notices
            .tell(link, &self.members, failure, is_hearsay);
        // Those behind the first have touched nothing, and so end at once.
        self.queue
            .truncate((failure.number - self.oldest).max(1) as usize);
        self.deadlines = self
            .queue
            .iter()
            .filter(|it| it.call.deadline.is_some())
            .count();
        true
    }

    /// Ends the oldest, which has failed, once its messages have. Returns whether it has.
    fn wind_up(&mut self, link: &mut Link, shared: &mut Shared) -> bool {
        if !self.runner.as_mut().is_none_or(|it| it.drain(link)) {
            return false;
        }
        self.runner
            .take()
            .into_iter()
            .for_each(|it| shared.keep(it));
        self.pop();
        self.setup.abandon();
        link.protocol.drop_leftovers(self.members.tag());
        link.push();
        true
    }
}
