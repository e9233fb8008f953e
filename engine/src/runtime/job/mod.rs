//! Joins the job that a launcher has started.

mod pmi;
mod pmix;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use crate::inspect::Lookout;
use crate::{Address, CollectiveError, Endpoint, Group, Peer};

/// Why a job could not be joined, or could not go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum JobError {
    /// Several ranks were started with no way to find each other.
    #[error(
        "this is one of several ranks, but the launcher offers neither PMIx nor PMI_FD: {remedy}"
    )]
    #[non_exhaustive]
    Unsupported {
        /// How to launch it instead.
        remedy: &'static str,
    },
    /// The launcher speaks PMIx, and the client library is missing.
    #[error("cannot load PMIx ({reason}): install libpmix2, or add its folder to LD_LIBRARY_PATH")]
    #[non_exhaustive]
    NoLibrary {
        /// What the loader said.
        reason: String,
    },
    /// A launcher takes one client from each process.
    #[error("this process has already joined its job: call Job::from_env once")]
    AlreadyJoined,
    /// The launcher refused a request, or has gone.
    #[error("the launcher failed at {step} ({reason}): look for a rank that ended early")]
    #[non_exhaustive]
    Launcher {
        /// The request.
        step: &'static str,
        /// What came back.
        reason: String,
    },
    /// The launcher stopped waiting for the last ranks. Slurm does so after 300 s by default.
    #[error(
        "the launcher gave up waiting for the other ranks: under srun, set SLURM_PMIX_TIMEOUT \
         to more seconds than the ranks may be apart, or use --mpi=pmi2"
    )]
    TimedOut,
    /// Another rank's address could not be used.
    #[error("cannot use the address of rank {rank}: {reason}")]
    #[non_exhaustive]
    Address {
        /// Whose address it is.
        rank: usize,
        /// What is wrong with it.
        reason: String,
    },
    /// The group of all ranks could not be made.
    #[error(transparent)]
    Group(#[from] CollectiveError),
}

/// What a launcher offers its ranks: a table of text, and a fence that publishes it.
trait Launcher: Send {
    fn put(&mut self, key: &str, value: &str) -> Result<(), JobError>;
    fn get(&mut self, rank: usize, key: &str) -> Result<String, JobError>;
    fn start_fence(&mut self) -> Result<(), JobError>;
    /// Never blocks.
    fn fence_is_over(&mut self) -> Result<bool, JobError>;
    fn finish(&mut self) -> Result<(), JobError>;
}

/// This process's part in a parallel job.
///
/// It works under Open MPI's `mpirun` and `srun --mpi=pmix` (PMIx), under MPICH's `mpiexec` and
/// `srun --mpi=pmi2` (PMI), and with no launcher as a job of one. Every rank must make the same
/// calls in the same order, and end with [`finish`](Self::finish).
///
/// ```
/// use spinwire::{Config, Endpoint, Job};
///
/// let mut job = Job::from_env()?;
/// let mut endpoint = Endpoint::open(Config::default())?;
/// let peers = job.peers(&mut endpoint)?;
/// assert_eq!(peers.len(), job.size());
/// job.barrier(&mut endpoint)?;
/// job.finish()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Job {
    rank: usize,
    size: usize,
    /// How many exchanges there have been. Each has its own key, as PMI cannot overwrite one.
    exchanges: usize,
    groups: u64,
    launcher: Option<Box<dyn Launcher>>,
}

impl Job {
    /// Joins the job that this process was started in.
    pub fn from_env() -> Result<Self, JobError> {
        static JOINED: AtomicBool = AtomicBool::new(false);
        let Some(protocol) = Protocol::detect(|name| env::var(name).ok())? else {
            return Ok(Self::new(0, 1, None));
        };
        if JOINED.swap(true, Ordering::Relaxed) {
            return Err(JobError::AlreadyJoined);
        }
        match protocol {
            Protocol::Pmi => pmi::join(),
            Protocol::Pmix => pmix::join(),
        }
    }

    fn new(rank: usize, size: usize, launcher: Option<Box<dyn Launcher>>) -> Self {
        Self {
            rank,
            size,
            exchanges: 0,
            groups: 0,
            launcher,
        }
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many processes the job has.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns a peer for every rank, this one included, indexed by rank. No link is made yet.
    pub fn peers(&mut self, endpoint: &mut Endpoint) -> Result<Vec<Peer>, JobError> {
        let address = endpoint.address().clone();
        let addresses = self.exchange_with(&address, || endpoint.poll())?;
        let peers = addresses.iter().enumerate().map(|(rank, address)| {
            endpoint
                .peer(address)
                .map_err(|error| unusable(rank, error))
        });
        peers.collect()
    }

    /// Returns the group of all ranks, for collectives. No link is made yet.
    pub fn group(&mut self, endpoint: &mut Endpoint) -> Result<Group, JobError> {
        /// Far from the ids that a program would choose for groups of its own.
        const FIRST_ID: u64 = u64::from_be_bytes(*b"job\0\0\0\0\0");
        let peers = self.peers(endpoint)?;
        self.groups += 1;
        Ok(Group::new(endpoint, FIRST_ID + self.groups, &peers)?)
    }

    /// Gives this rank's address to the others, and returns every rank's, indexed by rank.
    ///
    /// This is [`peers`](Self::peers) for a port. Call it once for each port of a rank.
    pub fn exchange(&mut self, mine: &Address) -> Result<Vec<Address>, JobError> {
        self.exchange_with(mine, || false)
    }

    fn exchange_with(
        &mut self,
        mine: &Address,
        progress: impl FnMut() -> bool,
    ) -> Result<Vec<Address>, JobError> {
        let Some(launcher) = self.launcher.as_deref_mut() else {
            return Ok(vec![mine.clone()]);
        };
        self.exchanges += 1;
        let key = format!("spinwire.{}", self.exchanges);
        let introduction = Lookout::introduction(self.rank == 0);
        launcher.put(&key, &format!("{mine}+{introduction}"))?;
        fence(launcher, progress)?;
        let ranks = (0..self.size).map(|rank| {
            let value = launcher.get(rank, &key)?;
            let (address, introduction) = value.split_once('+').unwrap_or((&value, ""));
            let address = address.parse().map_err(|error| unusable(rank, error))?;
            Ok((address, introduction.into()))
        });
        let ranks: Vec<(Address, String)> = ranks.collect::<Result<_, JobError>>()?;
        let addresses = ranks.iter().map(|it| it.0.clone()).collect();
        Lookout::meet(ranks);
        Ok(addresses)
    }

    /// Waits until every rank has arrived, polling `endpoint` so that the others are served.
    /// Completions stay on its queue.
    ///
    /// It goes through the launcher, so it is for the start and end of a run, not an inner loop.
    /// For that there is [`Collective::barrier`](crate::Collective::barrier).
    pub fn barrier(&mut self, endpoint: &mut Endpoint) -> Result<(), JobError> {
        self.barrier_with(|| endpoint.poll())
    }

    /// A [`barrier`](Self::barrier) that calls `progress` while it waits, which says whether it
    /// found work. With a port, whose poller runs anyway, pass `|| false`.
    pub fn barrier_with(&mut self, progress: impl FnMut() -> bool) -> Result<(), JobError> {
        self.launcher
            .as_deref_mut()
            .map_or(Ok(()), |launcher| fence(launcher, progress))
    }

    /// Tells the launcher that this rank has ended well.
    ///
    /// Dropping the job does not: a rank that fails then ends the whole job, instead of leaving
    /// the others waiting for it.
    pub fn finish(self) -> Result<(), JobError> {
        self.launcher
            .map_or(Ok(()), |mut launcher| launcher.finish())
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job(rank {} of {})", self.rank, self.size)
    }
}

fn unusable(rank: usize, error: impl fmt::Display) -> JobError {
    JobError::Address {
        rank,
        reason: error.to_string(),
    }
}

fn fence(launcher: &mut dyn Launcher, mut progress: impl FnMut() -> bool) -> Result<(), JobError> {
    /// After this long with no work, leave the core to the launcher and the slower ranks.
    const STAY_AWAKE: Duration = Duration::from_millis(1);
    const NAP: Duration = Duration::from_micros(200);

    launcher.start_fence()?;
    let mut last_work = Instant::now();
    while !launcher.fence_is_over()? {
        if progress() {
            last_work = Instant::now();
        } else if last_work.elapsed() < STAY_AWAKE {
            thread::yield_now();
        } else {
            thread::sleep(NAP);
        }
    }
    Ok(())
}

#[derive(Debug, PartialEq, Eq)]
enum Protocol {
    Pmi,
    Pmix,
}

impl Protocol {
    /// Launchers nest, as `mpirun` does inside a Slurm step, and the innermost one is ours.
    fn detect(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, JobError> {
        let has = |name| variable(name).is_some();
        let several = |name| variable(name).is_some_and(|count| count != "1");
        let unsupported = |remedy| Err(JobError::Unsupported { remedy });
        if has("PMIX_RANK") && (has("OMPI_COMM_WORLD_RANK") || !has("PMI_FD")) {
            Ok(Some(Self::Pmix))
        } else if has("PMI_FD") {
            Ok(Some(Self::Pmi))
        } else if has("PMI_PORT") {
            unsupported("run mpiexec without -pmi-port")
        } else if several("SLURM_STEP_NUM_TASKS") {
            unsupported("give srun --mpi=pmix or --mpi=pmi2")
        } else if several("OMPI_COMM_WORLD_SIZE") {
            unsupported("use Open MPI 3 or later")
        } else {
            Ok(None)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(names: &[&str]) -> Result<Option<Protocol>, JobError> {
        Protocol::detect(|name| names.contains(&name).then(|| "4".to_owned()))
    }

    #[test]
    fn the_innermost_launcher_is_chosen() {
        assert_eq!(detect(&["SLURM_NTASKS"]), Ok(None));
        assert_eq!(
            detect(&["SLURM_STEP_NUM_TASKS", "PMIX_RANK"]),
            Ok(Some(Protocol::Pmix))
        );
        assert_eq!(detect(&["PMIX_RANK", "PMI_FD"]), Ok(Some(Protocol::Pmi)));
        let mpirun_in_a_step = ["PMI_FD", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"];
        assert_eq!(detect(&mpirun_in_a_step), Ok(Some(Protocol::Pmix)));
    }

    #[test]
    fn ranks_that_cannot_meet_do_not_each_become_a_job_of_one() {
        let message = detect(&["SLURM_STEP_NUM_TASKS"]).unwrap_err().to_string();
        assert!(message.contains("--mpi=pmi2"));
    }
}
