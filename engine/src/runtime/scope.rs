//! Operations on borrowed memory, which cannot outlast the borrow.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use bytemuck::Pod;

use crate::process::AbortOnUnwind;
use crate::{
    Completion, Endpoint, Error, Memory, OpId, Operation, Peer, Pending, Port, RemoteAddress, Tag,
};

/// Starts operations on borrowed slices of plain values, with no copy.
///
/// [`Port::scope`] and [`Endpoint::scope`] return only when every one has ended, even if the closure
/// panics. There is no guard that could be leaked.
///
/// ```
/// use spinwire::{Config, Endpoint, Tag};
/// use std::time::Duration;
///
/// let mut endpoint = Endpoint::open(Config::default().listen("127.0.0.1:0".parse()?))?;
/// let myself = endpoint.peer(&endpoint.address().clone())?;
/// let (edge, mut halo) = ([1.5, 2.5], [0.0; 2]);
/// endpoint.scope(Duration::from_secs(60), |scope| {
///     scope.receive(myself, Tag(7), &mut halo);
///     scope.send(myself, Tag(7), &edge);
/// })?;
/// assert_eq!(halo, edge);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// A slice stays borrowed until the scope ends:
///
/// ```compile_fail,E0506
/// # fn early(port: &spinwire::Port, mut halo: [f64; 2]) {
/// port.scope(std::time::Duration::MAX, |scope| {
///     scope.receive(None, spinwire::Tag(7), &mut halo);
///     halo[0] = 1.0;
/// });
/// # }
/// ```
///
/// So it cannot be the closure's own:
///
/// ```compile_fail,E0597
/// # fn local(port: &spinwire::Port) {
/// port.scope(std::time::Duration::MAX, |scope| {
///     let mut halo = [0.0; 2];
///     scope.receive(None, spinwire::Tag(7), &mut halo);
/// });
/// # }
/// ```
#[derive(Debug)]
pub struct Scope<'env>(
    /// The cell makes `'env` invariant, so that it cannot shrink to a borrow inside the closure.
    RefCell<Started<'env>>,
);

#[derive(Debug)]
enum Started<'env> {
    OnPort(&'env Port, Vec<Pending>),
    /// With the first refusal, after which nothing more starts.
    OnEndpoint(&'env mut Endpoint, Vec<OpId>, Result<(), Error>),
}

impl<'env> Scope<'env> {
    /// Starts an [`Operation::send`].
    pub fn send<T: Pod + Sync>(&self, peer: Peer, tag: Tag, values: &'env [T]) {
        self.start(Operation::send(peer, tag, Self::to_read(values)));
    }

    /// Starts an [`Operation::receive`]. Its completion has the message's length in bytes.
    pub fn receive<T: Pod + Send>(
        &self,
        from: impl Into<Option<Peer>>,
        tag: Tag,
        values: &'env mut [T],
    ) {
        self.start(Operation::receive(from, tag, Self::to_fill(values)));
    }

    /// Starts an [`Operation::put`].
    pub fn put<T: Pod + Sync>(&self, peer: Peer, values: &'env [T], to: RemoteAddress) {
        self.start(Operation::put(peer, Self::to_read(values), to));
    }

    /// Starts an [`Operation::get`].
    pub fn get<T: Pod + Send>(&self, peer: Peer, values: &'env mut [T], from: RemoteAddress) {
        self.start(Operation::get(peer, Self::to_fill(values), from));
    }

    fn to_read<T: Pod>(values: &'env [T]) -> Memory {
        // SAFETY: the borrow outlasts `run`, which outlasts the operation. That only reads, and `Pod`
        // values have no padding.
        unsafe { Memory::from_raw(values.as_ptr().cast_mut().cast(), size_of_val(values)) }
    }

    fn to_fill<T: Pod>(values: &'env mut [T]) -> Memory {
        let len = size_of_val(values);
        // SAFETY: the borrow outlasts `run`, which outlasts the operation. Any bytes are `Pod` values.
        unsafe { Memory::from_raw(values.as_mut_ptr().cast(), len) }
    }

    fn start(&self, operation: Operation) {
        match &mut *self.0.borrow_mut() {
            Started::OnPort(port, all) => all.push(port.start(operation)),
            Started::OnEndpoint(endpoint, all, refusal @ Ok(())) => {
                match endpoint.submit(operation) {
                    Ok(op) => all.push(op),
                    Err(rejected) => *refusal = Err(rejected.error),
                }
                // The closure may compute next.
                endpoint.push();
            }
            Started::OnEndpoint(..) => {}
        }
    }

    fn run(self, timeout: Duration, work: impl FnOnce(&Self)) -> Result<Vec<Completion>, Error> {
        let worked = catch_unwind(AssertUnwindSafe(|| work(&self)));
        let patience = |is_well| if is_well { timeout } else { Duration::ZERO };
        // A user's `Packer` may panic in a poll.
        let must_end = AbortOnUnwind;
        let result = match self.0.into_inner() {
            Started::OnPort(_, all) => Pending::wait_all(all, patience(worked.is_ok())),
            Started::OnEndpoint(endpoint, all, refusal) => {
                refusal.and(endpoint.wait_all(all, patience(worked.is_ok() && refusal.is_ok())))
            }
        };
        std::mem::forget(must_end);
        worked.map_or_else(|panic| resume_unwind(panic), |()| result)
    }
}

impl Port {
    /// Runs `work`, which starts operations on borrowed memory and may compute while the poller moves
    /// them. It then waits for them as [`Pending::wait_all`] does, with the same result.
    ///
    /// # Panics
    /// If the poller has panicked, as in a [`Packer`](crate::Packer), the first scope to fail passes
    /// that panic on. The memory is free by then. Later scopes fail with [`Error::Closed`].
    pub fn scope<'env>(
        &'env self,
        timeout: Duration,
        work: impl FnOnce(&Scope<'env>),
    ) -> Result<Vec<Completion>, Error> {
        let scope = Scope(RefCell::new(Started::OnPort(self, Vec::new())));
        scope
            .run(timeout, work)
            .inspect_err(|_| self.pass_panic_on())
    }
}

impl Endpoint {
    /// Runs `work`, which starts operations on borrowed memory. It then waits for them as
    /// [`wait_all`](Endpoint::wait_all) does, with the same result.
    pub fn scope<'env>(
        &'env mut self,
        timeout: Duration,
        work: impl FnOnce(&Scope<'env>),
    ) -> Result<Vec<Completion>, Error> {
        Scope(RefCell::new(Started::OnEndpoint(self, Vec::new(), Ok(())))).run(timeout, work)
    }
}
