//! What `spinwire exec` gets to the ranks, whatever the launcher's own settings say.

use std::fs;

use crate::exec::Prefix;
use crate::{ISOLATED, output};

/// The value of the list that forwards variables, and of `THEIRS`, in a rank of Open MPI 4.
fn under_open_mpi(parameters: &str) -> String {
    let prefix = Prefix::new();
    fs::create_dir(prefix.at(".openmpi")).unwrap();
    fs::write(prefix.at(".openmpi/mca-params.conf"), parameters).unwrap();
    let rank = "echo $THEIRS $OMPI_MCA_mca_base_env_list$OMPI_MCA_mca_base_env_list_internal";
    let launch = ["exec", ISOLATED, "mpirun.openmpi", "-n", "1", "sh", "-c"];
    output(prefix.spinwire().args(launch).arg(rank))
}

#[test]
fn a_list_in_open_mpis_parameter_file_is_extended() {
    let seen =
        under_open_mpi("mca_base_env_list = A=1+THEIRS=a:b\nmca_base_env_list_delimiter = +\n");
    assert!(seen.starts_with("a:b FI_PROVIDER+"), "{seen}");
}

#[test]
fn the_x_lines_of_open_mpis_parameter_file_are_kept() {
    let seen = under_open_mpi("-x THEIRS=a:b\n");
    assert!(seen.starts_with("a:b FI_PROVIDER;"), "{seen}");
}
