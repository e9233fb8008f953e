//! Which process of the job this is, as far as placement needs to know.

/// A process's place in its job and on its host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rank {
    /// The rank in the whole job.
    pub global: usize,
    /// The rank among the job's processes on this host.
    pub local: usize,
}

/// The variables in which Open MPI, MPICH and Slurm give the two ranks. Slurm is last because an
/// `mpirun` inside an allocation passes on the values that Slurm gave to its daemon.
const VARIABLES: [(&str, &str); 3] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_LOCALID"),
];

impl Rank {
    /// A rank given outright.
    pub fn new(global: usize, local: usize) -> Self {
        Self { global, local }
    }

    /// The rank that the launcher gave this process, or rank 0 if there is no launcher.
    pub fn from_env() -> Self {
        let number = |name| std::env::var(name).ok()?.parse().ok();
        VARIABLES
            .into_iter()
            .find_map(|(global, local)| Some(Self::new(number(global)?, number(local)?)))
            .unwrap_or(Self::new(0, 0))
    }
}
