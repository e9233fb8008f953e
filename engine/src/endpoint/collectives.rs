//! Groups of ranks, and their collectives.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::{fmt, mem, thread};

use crate::collective::{Collectives, Keeper, Key, Link, digest};
use crate::process::AbortOnUnwind;
use crate::{Collective, CollectiveError, Endpoint, Peer};

/// Unless its host is crowded, a rank that waits yields its CPU only after so many idle polls.
const POLLS_BEFORE_YIELDING: u32 = 256;
/// One collective in this many polls the endpoint even if it never has to wait.
const COLLECTIVES_PER_POLL: u64 = 64;

type Outcome = Result<(), CollectiveError>;

/// Ranks that take part in [`Collective`]s together, as one [`Endpoint`] knows them.
///
/// All ranks must start the same collectives on a group in the same order. Any number may be open, on
/// one group and on many, and each poll of the endpoint moves them. They are invisible to its
/// receives, probes and completions.
///
/// ```
/// use spinwire::{Collective, Config, Endpoint, Job, Reduction};
///
/// let mut job = Job::from_env()?;
/// let mut endpoint = Endpoint::open(Config::default())?;
/// let world = job.group(&mut endpoint)?;
/// let mut ranks = [1u64];
/// world.run(&mut endpoint, Collective::allreduce_in_place(&mut ranks, Reduction::Sum))?;
/// assert_eq!(ranks, [world.size() as u64]);
/// job.finish()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Group {
    pub(super) key: Key,
    rank: usize,
    size: usize,
}

impl Group {
    /// Makes a group of `peers`, by rank, among which is this endpoint's own. It waits for no peer.
    ///
    /// Each of its ranks must give the same order and the same `id`, which none of its other groups
    /// has. The id of a group that has failed must not be used again: the new group may fail the same way.
    pub fn new(endpoint: &mut Endpoint, id: u64, peers: &[Peer]) -> Result<Group, CollectiveError> {
        let own = endpoint.protocol.peer(&endpoint.address);
        let mut sorted = Vec::from(peers);
        sorted.sort_unstable();
        let is_a_set = sorted.windows(2).all(|pair| pair[0] != pair[1]);
        let rank = peers.iter().position(|&it| it == own).filter(|_| is_a_set);
        let why = "a group must have each of its peers once, and this endpoint's own among them";
        let rank = rank.ok_or(CollectiveError::Arguments(why))?;
        let (collectives, mut link) = endpoint.collectives();
        Ok(Group {
            key: collectives.add(&mut link, id, peers, rank)?,
            rank,
            size: peers.len(),
        })
    }

    /// This endpoint's rank in it, from 0.
    pub fn rank(self) -> usize {
        self.rank
    }

    /// How many ranks it has.
    pub fn size(self) -> usize {
        self.size
    }

    /// Makes a group of the ranks that give the same `color`, in the order of their keys and then of
    /// their ranks here. It is a collective itself.
    pub fn split(
        self,
        endpoint: &mut Endpoint,
        color: u64,
        key: u64,
    ) -> Result<Group, CollectiveError> {
        let own = [color, key, endpoint.collectives.get(self.key)?.nonce()];
        let mut all = vec![[0; 3]; self.size];
        self.run(
            endpoint,
            Collective::allgather(&own, all.as_flattened_mut()),
        )?;
        let mut ranks = Vec::from_iter((0..self.size).filter(|&rank| all[rank][0] == color));
        ranks.sort_by_key(|&rank| all[rank][1]);
        // It is new even if the parent's is not, since an earlier part with the same id may have failed.
        let id = digest(all.iter().map(|it| it[2]).chain([color]));
        let parent = endpoint.collectives.get(self.key)?;
        let peers = Vec::from_iter(ranks.iter().map(|&rank| parent.peers()[rank]));
        Group::new(endpoint, id, &peers)
    }

    /// Makes the group's shared memory now, and not once it has been used enough, so that its first
    /// collectives are as fast as its later ones. It is a collective itself, and a barrier.
    pub fn prepare(self, endpoint: &mut Endpoint) -> Outcome {
        endpoint.hasten_setup(self);
        self.run(endpoint, Collective::barrier())
    }

    /// Does a collective, and polls the endpoint until it has ended. Completions stay on its queue.
    #[inline]
    pub fn run(self, endpoint: &mut Endpoint, mut collective: Collective<'_>) -> Outcome {
        let (borrowed, has_root) = (AbortOnUnwind, collective.has_root());
        // SAFETY: the borrow lasts until this returns, and it neither returns nor unwinds before the end.
        let (id, has_succeeded) = unsafe { endpoint.start_collective(self, &mut collective, true) };
        let outcome = if has_succeeded {
            if has_root {
                endpoint.push();
            }
            Ok(())
        } else {
            endpoint.wait_for_collective(id)
        };
        mem::forget(borrowed);
        if id.should_poll() {
            endpoint.poll();
        }
        outcome
    }

    /// Starts the collective that `describe` makes of `buffers`, which it owns until it has ended.
    ///
    /// ```
    /// # use spinwire::{Collective, Config, Endpoint, Job, Reduction};
    /// # let mut endpoint = Endpoint::open(Config::default())?;
    /// # let world = Job::from_env()?.group(&mut endpoint)?;
    /// let request = world.start(&mut endpoint, vec![0.5f32; 1000], |gradient| {
    ///     Collective::allreduce_in_place(gradient, Reduction::Sum)
    /// });
    /// // The rank can compute here, and poll now and then.
    /// let (outcome, gradient) = request.wait(&mut endpoint);
    /// outcome?;
    /// assert_eq!(gradient[999], 0.5 * world.size() as f32);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn start<B: Send + 'static>(
        self,
        endpoint: &mut Endpoint,
        buffers: B,
        describe: impl for<'a> FnOnce(&'a mut B) -> Collective<'a>,
    ) -> Request<B> {
        let buffers = Arc::new(Lent(UnsafeCell::new(buffers)));
        let keeper: Keeper = buffers.clone();
        let (collectives, mut link) = endpoint.collectives();
        // SAFETY: the keeper holds the buffers in their place until the end, and nothing else reaches
        // them while it does.
        let (number, _) = unsafe {
            let collective = &mut describe(&mut *buffers.0.get());
            collectives.start(&mut link, self.key, collective, Some(keeper), false)
        };
        endpoint.push();
        let id = CollectiveId(self.key, number);
        Request { id, buffers }
    }

    /// Frees what is kept for the group here. Its open collectives are cancelled, and its requests end
    /// with [`CollectiveError::Stale`]. The other ranks need not free it at the same time.
    pub fn free(self, endpoint: &mut Endpoint) {
        let (collectives, mut link) = endpoint.collectives();
        collectives.free(&mut link, self.key);
    }
}

struct Lent<B>(UnsafeCell<B>);

// SAFETY: a shared reference gives no access. The buffers are reached only by their collective, and
// then by the one owner that is left.
unsafe impl<B: Send> Sync for Lent<B> {}

/// A collective that has been [started](Group::start). If this is dropped, the collective goes on,
/// and its buffers are dropped at its end.
#[must_use = "only a request tells whether its collective has succeeded"]
pub struct Request<B> {
    id: CollectiveId,
    buffers: Arc<Lent<B>>,
}

impl<B> Request<B> {
    /// Polls the endpoint once, and says whether the collective has ended.
    pub fn test(&self, endpoint: &mut Endpoint) -> bool {
        endpoint.poll();
        endpoint.collective_outcome(self.id).is_some()
    }

    /// Asks the collective to stop. While the endpoint is polled it ends within the cancel grace, with
    /// no help from the other ranks. It then fails on those that need this one, as does every later
    /// collective of the group. Returns false if it had already ended.
    pub fn cancel(&self, endpoint: &mut Endpoint) -> bool {
        let (collectives, mut link) = endpoint.collectives();
        collectives.cancel(&mut link, (self.id.0, self.id.1))
    }

    /// Polls the endpoint until the collective has ended, and hands back the buffers however it has.
    ///
    /// # Panics
    /// If it is still open on another endpoint than this.
    pub fn wait(self, endpoint: &mut Endpoint) -> (Outcome, B) {
        let outcome = endpoint.wait_for_collective(self.id);
        // A group that has been freed may still be stopping its messages.
        while Arc::strong_count(&self.buffers) > 1 && endpoint.collectives.holds(self.id.0) {
            endpoint.poll();
        }
        let buffers = Arc::into_inner(self.buffers).expect("the endpoint that started it");
        (outcome, buffers.0.into_inner())
    }
}

impl<B> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.id).finish()
    }
}

/// A collective that an embedder has [started](Endpoint::start_collective).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CollectiveId(Key, u64);

impl CollectiveId {
    /// Whether its caller should poll even though it has ended. A rank whose collectives never wait
    /// would otherwise answer no peer.
    #[inline(always)]
    pub fn should_poll(self) -> bool {
        self.1 % COLLECTIVES_PER_POLL == COLLECTIVES_PER_POLL - 1
    }
}

/// # Embedding collectives
impl Endpoint {
    #[inline(always)]
    pub(super) fn collectives(&mut self) -> (&mut Collectives, Link<'_>) {
        let (protocol, wire) = (&mut *self.protocol, &mut *self.wire);
        (&mut self.collectives, Link { protocol, wire })
    }

    /// Starts a collective, and says whether it has already succeeded. A caller that is about to
    /// wait is `patient`, and then spins for a microsecond or two on the other ranks of its host.
    ///
    /// The last sends of one with a root may stay staged until the next push or poll.
    ///
    /// The collective is used up. It is passed in place, since a copy would slow a short one.
    ///
    /// # Safety
    /// The collective's memory stays valid, and the caller leaves it alone, until it has an outcome.
    /// Its group is not freed before that.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn start_collective(
        &mut self,
        group: Group,
        collective: &mut Collective<'_>,
        patient: bool,
    ) -> (CollectiveId, bool) {
        let (collectives, mut link) = self.collectives();
        // SAFETY: the caller's promise.
        let (number, has_succeeded) =
            unsafe { collectives.start(&mut link, group.key, collective, None, patient) };
        (CollectiveId(group.key, number), has_succeeded)
    }

    /// Has the group's next collective do what [`Group::prepare`] does. All its ranks must call this
    /// before the same one.
    pub fn hasten_setup(&mut self, group: Group) {
        self.collectives.hasten_setup(group.key);
    }

    /// Moves a collective on, and gives its outcome once it has ended. It does not poll.
    pub fn collective_outcome(&mut self, id: CollectiveId) -> Option<Outcome> {
        let (collectives, mut link) = self.collectives();
        collectives.outcome(&mut link, (id.0, id.1))
    }

    #[inline(never)]
    fn wait_for_collective(&mut self, id: CollectiveId) -> Outcome {
        let mut idle_polls = 0;
        loop {
            if let Some(outcome) = self.collective_outcome(id) {
                return outcome;
            }
            if self.poll() {
                idle_polls = 0;
            } else if idle_polls == POLLS_BEFORE_YIELDING
                || self.collectives.get(id.0)?.is_crowded()
            {
                thread::yield_now();
            } else {
                idle_polls += 1;
            }
        }
    }

    /// A poll while collectives are open.
    #[inline(never)]
    pub(super) fn turn_with_collectives(&mut self) -> bool {
        self.turn() | self.advance_collectives()
    }

    pub(super) fn advance_collectives(&mut self) -> bool {
        let (collectives, mut link) = self.collectives();
        let moved = collectives.advance(&mut link);
        self.collective_steps += u64::from(moved);
        moved
    }
}
