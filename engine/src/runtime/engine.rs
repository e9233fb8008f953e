//! Pinned threads, each with an endpoint of its own.

use std::panic::resume_unwind;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use super::port::{Gate, Port, Service};
use crate::{
    Address, Completion, Config, Domain, Endpoint, Error, Idler, Kind, OpenError, Placement, Pool,
};

/// How long an endpoint may take to close when the application has named no deadline.
const CLOSING: Duration = Duration::from_secs(2);

/// One pinned thread for each configured poller, each with its own [`Endpoint`] and [`Address`].
///
/// [`Engine::run`] puts the application's logic on those threads. [`Engine::start`] leaves them
/// polling, for application threads to reach through a [`Port`]. The pollers share one [`Domain`].
pub struct Engine {
    domain: Domain,
    pollers: Vec<(Arc<Gate>, thread::JoinHandle<()>)>,
    /// A forked child has no pollers to wait for.
    process: u32,
}

/// What a closure given to [`Engine::run`] has on its thread.
#[derive(Debug)]
#[non_exhaustive]
pub struct Worker<'a> {
    /// This poller's endpoint.
    pub endpoint: Endpoint,
    /// This poller's place in the configuration, from 0.
    pub index: usize,
    /// Where this thread is pinned.
    pub placement: Placement,
    /// Every poller's address, by index.
    pub addresses: &'a [Address],
    /// A pool of this thread's own, so that its buffers stay on its NUMA node.
    pub pool: Pool,
    idler: Idler,
}

impl Worker<'_> {
    /// Polls once, under the poller's idle policy.
    #[inline]
    pub fn poll(&mut self) {
        self.idler.poll(&mut self.endpoint);
    }

    /// Polls until an operation ends.
    #[inline]
    pub fn wait(&mut self) -> Completion {
        self.idler.wait(&mut self.endpoint)
    }
}

impl Engine {
    /// Runs `logic` on every poller's thread, once all endpoints are open, and returns the results
    /// by index. Each endpoint is closed when its closure returns; a panic is passed on.
    ///
    /// If that closing drops a send or a write, or cannot confirm their delivery, the run fails with
    /// [`OpenError::Undelivered`]. A closure that closes its endpoint itself has the outcome instead.
    ///
    /// ```
    /// use spinwire::{Config, Engine, Operation, Poller, Tag};
    ///
    /// let config = Config::default().poller(Poller::auto().count(2));
    /// let heard = Engine::run(config, |worker| {
    ///     let other = worker.endpoint.peer(&worker.addresses[1 - worker.index])?;
    ///     let buffer = worker.pool.copy_of(&[worker.index as u8 + 7])?;
    ///     worker.endpoint.submit(match worker.index {
    ///         0 => Operation::send(other, Tag(1), buffer),
    ///         _ => Operation::receive(other, Tag(1), buffer),
    ///     })?;
    ///     let done = worker.wait();
    ///     done.result.map(|()| done.bytes()[0])
    /// })?;
    /// assert_eq!(heard[1], Ok(7));
    /// # Ok::<(), spinwire::OpenError>(())
    /// ```
    pub fn run<R: Send>(
        config: Config,
        logic: impl Fn(&mut Worker<'_>) -> R + Sync,
    ) -> Result<Vec<R>, OpenError> {
        let (placements, domain) = (config.placements()?, Domain::new());
        let (config, domain, logic, all) = (&config, &domain, &logic, &OnceLock::<Vec<_>>::new());
        thread::scope(|scope| {
            let mut started = Vec::new();
            let mut addresses = Vec::new();
            for (index, placement) in placements.into_iter().enumerate() {
                let (opened, address) = mpsc::channel();
                // Dropping `go` unsent ends the threads that have started, if a later one cannot.
                let (go, signal) = mpsc::channel();
                let work = move || {
                    let endpoint = open_pinned(config, domain, placement);
                    let endpoint = endpoint
                        .map_err(|error| drop(opened.send(Err(error))))
                        .ok()?;
                    opened.send(Ok(endpoint.address().clone())).ok()?;
                    signal.recv().ok()?;
                    let (addresses, idler) = (all.get()?, Idler::new(placement.idle));
                    let mut worker = Worker {
                        endpoint,
                        index,
                        placement,
                        addresses,
                        pool: Pool::on_node(placement.numa_node),
                        idler,
                    };
                    let result = logic(&mut worker);
                    let closed = close_after_run(&mut worker.endpoint);
                    Some(
                        closed
                            .map(|()| result)
                            .map_err(|error| OpenError::Undelivered {
                                poller: index,
                                error,
                            }),
                    )
                };
                started.push((
                    go,
                    named(index)
                        .spawn_scoped(scope, work)
                        .map_err(no_thread())?,
                ));
                addresses.push(report(&address)?);
            }
            all.get_or_init(|| addresses);
            let threads = Vec::from_iter(started.into_iter().map(|(go, thread)| {
                go.send(()).expect("a poller waits for the signal");
                thread
            }));
            let join = |thread: thread::ScopedJoinHandle<'_, _>| thread.join();
            let results = threads.into_iter().map(join);
            // All are joined first, so that a panic is passed on ahead of the losses that it caused.
            let results =
                results.filter_map(|result| result.unwrap_or_else(|panic| resume_unwind(panic)));
            Vec::from_iter(results).into_iter().collect()
        })
    }

    /// Starts the pollers, which then make progress whatever the application's threads are doing.
    pub fn start(config: Config) -> Result<Engine, OpenError> {
        let mut engine = Engine {
            domain: Domain::new(),
            pollers: Vec::new(),
            process: std::process::id(),
        };
        let depth = config.resolve()?.queue_depth;
        for (index, placement) in config.placements()?.into_iter().enumerate() {
            let (config, domain) = (config.clone(), engine.domain.clone());
            let (opened, gate) = mpsc::channel();
            let work = move || {
                let serve =
                    |mut endpoint| Ok((Service::new(&mut endpoint, placement, depth)?, endpoint));
                match open_pinned(&config, &domain, placement).and_then(serve) {
                    Ok(((gate, service), endpoint)) => {
                        drop(opened.send(Ok(gate)));
                        service.run(endpoint);
                    }
                    Err(error) => drop(opened.send(Err(error))),
                }
            };
            let thread = named(index).spawn(work).map_err(no_thread())?;
            engine.pollers.push((report(&gate)?, thread));
        }
        Ok(engine)
    }

    /// The number of pollers.
    pub fn pollers(&self) -> usize {
        self.pollers.len()
    }

    /// The domain whose regions peers reach through any of the pollers.
    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    /// A new port to the poller with this index. Give each application thread its own.
    ///
    /// # Panics
    /// If there is no such poller.
    pub fn port(&self, poller: usize) -> Port {
        Port::open(self.pollers[poller].0.clone())
    }

    /// Closes every endpoint by `deadline`, as [`Endpoint::close`] does.
    ///
    /// Sends and one-sided operations that ports have accepted get the first half of the time to
    /// finish. Ports can still reap afterwards: every accepted operation has its completion. One
    /// whose buffer the endpoint had to leak ends with [`Error::Closed`] and no buffer.
    pub fn close(mut self, deadline: Instant) -> Result<(), Error> {
        self.close_pollers(deadline, false)
    }

    fn close_pollers(&mut self, deadline: Instant, dropped: bool) -> Result<(), Error> {
        if self.process != std::process::id() {
            std::mem::forget(std::mem::take(&mut self.pollers));
        }
        let closing = Vec::from_iter(
            self.pollers
                .iter()
                .map(|(gate, _)| gate.close(deadline, dropped)),
        );
        let mut outcome = Ok(());
        for ((gate, thread), closed) in self.pollers.drain(..).zip(closing) {
            outcome = outcome.and(closed.recv().unwrap_or(Err(Error::Closed)));
            // A thread with ports stays to answer them, and ends with the last one.
            if Arc::into_inner(gate).is_some() {
                thread.thread().unpark();
                drop(thread.join());
            }
        }
        outcome
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Engine({} pollers)", self.pollers.len())
    }
}

impl Drop for Engine {
    /// Closes with a deadline of two seconds. Sends that have completed are still delivered after
    /// that, as when an [`Endpoint`] is dropped.
    fn drop(&mut self) {
        let _ = self.close_pollers(Instant::now() + CLOSING, !thread::panicking());
    }
}

/// Fails if outgoing data may have been lost, and the closure has not been told.
fn close_after_run(endpoint: &mut Endpoint) -> Result<(), Error> {
    if endpoint.is_closed() {
        return Ok(());
    }
    let closed = endpoint.close(Instant::now() + CLOSING);
    while let Some(done) = endpoint.next_completion() {
        let is_outgoing = matches!(done.kind, Kind::Send | Kind::Put | Kind::Atomic);
        match done.result {
            Ok(()) | Err(Error::Cancelled(_)) => {}
            Err(error) if is_outgoing => return closed.and(Err(error)),
            Err(_) => {}
        }
    }
    // One that only received loses nothing by a missing goodbye.
    let traffic = endpoint.stats().traffic;
    if traffic.messages_sent + traffic.rma_started == 0 {
        Ok(())
    } else {
        closed
    }
}

/// Pins first, so that the endpoint's memory is near its CPU.
fn open_pinned(
    config: &Config,
    domain: &Domain,
    placement: Placement,
) -> Result<Endpoint, OpenError> {
    placement
        .pin()
        .map_err(OpenError::system("start a poller"))?;
    Endpoint::open_in(domain, config.clone())
}

fn report<T>(opened: &mpsc::Receiver<Result<T, OpenError>>) -> Result<T, OpenError> {
    opened
        .recv()
        .expect("a poller panicked while opening its endpoint")
}

fn named(index: usize) -> thread::Builder {
    thread::Builder::new().name(format!("spinwire-{index}"))
}

fn no_thread() -> impl FnOnce(std::io::Error) -> OpenError {
    OpenError::system("start a poller's thread")
}
