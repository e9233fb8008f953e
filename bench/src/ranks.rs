//! The two ends as the ranks of a job, under `mpirun` or `srun`. Rank 0 leads.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, bail};
use spinwire::{Address, Job};

/// The job, if this process is one of its two ranks.
pub fn join() -> Result<Option<Job>> {
    let job = Job::from_env()?;
    match job.size() {
        1 => Ok(job.finish().map(|()| None)?),
        2 => Ok(Some(job)),
        size => bail!(
            "a benchmark has two ends, and this job has {size} ranks: start 2, and use --pollers for more pairs"
        ),
    }
}

/// The address of the follower of each pair, which rank 1 gives to one exchange each.
pub fn followers(job: &mut Job, pairs: usize) -> Result<Vec<Address>> {
    // Nobody dials the leader.
    let nowhere = SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into();
    let follower = |_| Ok(job.exchange(&nowhere)?.swap_remove(1));
    (0..pairs).map(follower).collect()
}
