//! What `spinwire exec` gets to the ranks, whatever the launcher's own settings say.

use std::fs;

use crate::exec::Prefix;
use crate::{ISOLATED, output, watched};

/// A rank gets `THEIRS` as it does with no spinwire, and then the list of variables begins with ours.
/// Open MPI 5 itself ignores these two forms of its parameter file.
fn assert_kept(parameters: &str, delimiter: char) {
    let prefix = Prefix::new();
    fs::create_dir(prefix.at(".openmpi")).unwrap();
    fs::write(prefix.at(".openmpi/mca-params.conf"), parameters).unwrap();
    let rank = "echo \"$THEIRS,$OMPI_MCA_mca_base_env_list$OMPI_MCA_mca_base_env_list_internal\"";
    let launch = [ISOLATED, "mpirun.openmpi", "-n", "1", "sh", "-c", rank];
    let plain = output(watched("env").env("HOME", prefix.at("")).args(launch));
    let seen = output(prefix.spinwire().arg("exec").args(launch));
    match plain.starts_with("a:b,") {
        true => assert!(
            seen.starts_with(&format!("a:b,FI_PROVIDER{delimiter}")),
            "{seen}"
        ),
        false => assert!(
            seen.starts_with(',') && seen.contains("FI_PROVIDER;"),
            "{seen}"
        ),
    }
}

#[test]
fn a_list_in_open_mpis_parameter_file_is_extended() {
    assert_kept(
        "mca_base_env_list = A=1+THEIRS=a:b\nmca_base_env_list_delimiter = +\n",
        '+',
    );
}

#[test]
fn the_x_lines_of_open_mpis_parameter_file_are_kept() {
    assert_kept("-x THEIRS=a:b\n", ';');
}
