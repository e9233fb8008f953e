//! This process: its host, its place in a launcher's job, and the threads that the library adds to it.

mod global;

use std::io;
use std::sync::OnceLock;
use std::thread::{Builder, JoinHandle};

pub(crate) use global::Global;

/// What the launcher has put in the environment.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Launch {
    pub rank: Option<u32>,
    pub ranks: Option<u32>,
    /// The launcher's name for the job. It is empty if there is none.
    pub job: String,
    /// Slurm's `JOB` or `JOB.STEP`.
    pub batch_job: Option<String>,
}

impl Launch {
    /// The first call must come from a thread of the program's, which may be changing the environment.
    pub fn get() -> &'static Launch {
        static LAUNCH: OnceLock<Launch> = OnceLock::new();
        LAUNCH.get_or_init(|| Launch::read(|name| std::env::var(name).ok()))
    }

    /// Launchers nest, and Slurm is the outermost.
    fn read(text: impl Fn(&str) -> Option<String>) -> Launch {
        let number = |name| text(name)?.parse().ok();
        let step = text("SLURM_STEP_ID");
        let places = [
            ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
            ("PMI_RANK", "PMI_SIZE"),
            ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
            ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ];
        // A batch script has a SLURM_PROCID too, and is no rank.
        let places = &places[..places.len() - usize::from(step.is_none())];
        let place = (places.iter()).find_map(|&(rank, ranks)| Some((number(rank)?, number(ranks))));
        let batch_job = text("SLURM_JOB_ID").map(|job| match &step {
            Some(step) => format!("{job}.{step}"),
            None => job,
        });
        let job = text("PMIX_NAMESPACE").or(step.and(batch_job.clone()));
        Launch {
            rank: place.map(|it| it.0),
            ranks: place.and_then(|it| it.1),
            job: job.unwrap_or_default(),
            batch_job,
        }
    }
}

pub(crate) fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// Ends the process unless it is forgotten. It is held where unwinding would end a borrow of memory
/// that is still in flight.
pub(crate) struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}

/// Starts a thread that takes none of the program's signals.
pub(crate) fn spawn_unsignalled<R: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> R + Send + 'static,
) -> io::Result<JoinHandle<R>> {
    // SAFETY: zeroes are a valid set, and the calls touch only the two sets.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let started = Builder::new().name(name.into()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        started
    }
}

#[test]
fn the_innermost_launcher_gives_the_rank_and_a_batch_script_has_none() {
    let read = |variables: &str| {
        let pairs = Vec::from_iter(variables.split(' ').filter_map(|it| it.split_once('=')));
        let it = Launch::read(|name| Some(pairs.iter().find(|it| it.0 == name)?.1.into()));
        (it.rank, it.ranks, it.job)
    };
    let script = "SLURM_JOB_ID=9 SLURM_PROCID=0";
    assert_eq!(read(script), (None, None, "".into()));
    let step = format!("{script} SLURM_STEP_ID=2 SLURM_STEP_NUM_TASKS=3");
    assert_eq!(read(&step), (Some(0), Some(3), "9.2".into()));
    let mpirun = format!("{step} OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 PMIX_NAMESPACE=n");
    assert_eq!(read(&mpirun), (Some(5), Some(8), "n".into()));
}
