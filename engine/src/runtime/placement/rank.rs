//! Which process of the job this is, as far as placement needs to know.

/// A process's place in its job and on its host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rank {
    /// The rank in the whole job.
    pub global: usize,
    /// The rank among the job's processes on this host.
    pub local: usize,
    /// How many of the job's processes are on this host, if the launcher tells.
    pub on_host: Option<usize>,
}

/// The variables in which Open MPI, MPICH and Slurm give the two ranks and the host's number of
/// ranks. Slurm is last because an `mpirun` inside an allocation passes on the values that Slurm
/// gave to its daemon.
const VARIABLES: [[&str; 3]; 3] = [
    [
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ],
    ["PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"],
];

impl Rank {
    /// A rank given outright.
    pub fn new(global: usize, local: usize) -> Self {
        Self {
            global,
            local,
            on_host: None,
        }
    }

    /// The same rank, known to be one of `ranks` on its host.
    #[must_use]
    pub fn among(self, ranks: usize) -> Self {
        Self {
            on_host: Some(ranks),
            ..self
        }
    }

    /// The rank that the launcher gave this process, or rank 0 if there is no launcher.
    pub fn from_env() -> Self {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    /// Whether it differs from the rank of a process with no launcher.
    pub fn is_launched(self) -> bool {
        self != Self::new(0, 0)
    }

    pub(super) fn from_variables(text: impl Fn(&str) -> Option<String>) -> Self {
        let number = |name| text(name)?.parse().ok();
        let read = |[global, local, sizes]: [&'static str; 3]| {
            let size = |sizes: String| size_of_host(&sizes, number("SLURM_NODEID").unwrap_or(0));
            Some(Self {
                on_host: text(sizes).and_then(size),
                ..Self::new(number(global)?, number(local)?)
            })
        };
        VARIABLES
            .into_iter()
            .find_map(read)
            .unwrap_or(Self::new(0, 0))
    }
}

/// Reads a plain number, or this host's element of a Slurm list such as `4(x2),3`.
fn size_of_host(sizes: &str, mut host: usize) -> Option<usize> {
    if let Ok(size) = sizes.parse() {
        return Some(size);
    }
    for run in sizes.split(',') {
        let (size, hosts) = run
            .trim_end_matches(')')
            .split_once("(x")
            .unwrap_or((run, "1"));
        match host.checked_sub(hosts.parse().ok()?) {
            Some(later) => host = later,
            None => return size.parse().ok(),
        }
    }
    None
}
