//! Gets the variables to ranks on other hosts.
//!
//! MPICH's mpiexec forwards everything. Open MPI forwards only `OMPI_*` unless it is told more.

mod parameters;
mod slurm;
mod slurm_options;

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};

use parameters::Parameters;
pub use slurm::only_queues;

use super::{Variables, say, users};

/// The variables that libfabric and spinwire read in a rank.
const PREFIXES: [&str; 2] = ["FI_", "SPINWIRE_"];
const ENV_LIST: &str = "OMPI_MCA_mca_base_env_list";

/// Tells each launcher what to forward. Of the command, only Slurm's `--export` is changed.
pub fn add(variables: &mut Variables, command: &mut [OsString]) {
    let inherited =
        env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let added = variables
        .iter()
        .map(|(name, value)| (name.to_string(), value.clone()));
    let mut wanted: BTreeMap<String, OsString> = inherited.chain(added).collect();
    wanted.retain(|name, _| PREFIXES.iter().any(|prefix| name.starts_with(prefix)));

    open_mpi_4(variables, &wanted, command);
    open_mpi_5(variables);

    // A batch job needs the lists above too, for the launcher that it starts.
    let mut names = Vec::new();
    let set = super::selection::names().chain(variables.keys().copied());
    for name in set.map(str::to_owned).chain(wanted.into_keys()) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    slurm::add(variables, &names, command);
}

/// Open MPI 4 refuses `-x` together with `mca_base_env_list`. So unless the user has that list,
/// this fills the one behind a tuning file's `-x` lines, which goes with `-x` and yields to it.
fn open_mpi_4(
    variables: &mut Variables,
    wanted: &BTreeMap<String, OsString>,
    command: &[OsString],
) {
    let takes_the_list = [
        "mca_base_env_list",
        "mca_base_envar_file_prefix",
        "-tune",
        "--tune",
    ];
    if let Some(word) = command
        .iter()
        .find(|word| takes_the_list.iter().any(|option| word == option))
    {
        return say(&format!(
            "with {}, Open MPI 4 gives other hosts only the variables that you list: include {}",
            word.display(),
            wanted.keys().cloned().collect::<Vec<_>>().join(", ")
        ));
    }
    let parameters = Parameters::of(&command[0]);
    let theirs = env::var_os(ENV_LIST).or_else(|| parameters.get(ENV_LIST));
    let (list, separator) = match theirs {
        Some(_) => (
            ENV_LIST,
            parameters.get("OMPI_MCA_mca_base_env_list_delimiter"),
        ),
        None => ("OMPI_MCA_mca_base_env_list_internal", None),
    };
    let separator = separator.unwrap_or(";".into());
    let holds =
        |text: &OsStr, part: &OsStr| text.to_string_lossy().contains(&*part.to_string_lossy());

    let mut entries = Vec::new();
    for (name, value) in wanted {
        // Given only a name, Open MPI cuts a value at its first equals sign.
        match (holds(value, "=".as_ref()), holds(value, &separator)) {
            (false, _) => entries.push(name.into()),
            (true, false) => entries.push([name.as_ref(), value.as_os_str()].join(OsStr::new("="))),
            (true, true) => say(&format!(
                "{name} holds both = and {}, so Open MPI 4 gives it to other hosts only with -x {name}",
                separator.display()
            )),
        }
    }
    // The later of two entries wins.
    entries.extend(parameters.get(list));
    variables.insert(list, entries.join(&separator));
}

/// Open MPI 5 leaves the choice to PMIx, which takes patterns.
fn open_mpi_5(variables: &mut Variables) {
    const PATTERNS: &str = "PMIX_MCA_pmdl_ompi_include_envars";
    let mut patterns = users(PATTERNS).unwrap_or("OMPI_*,OPAL_*".into());
    for prefix in PREFIXES {
        patterns.push(format!(",{prefix}*"));
    }
    variables.insert(PATTERNS, patterns);
}
