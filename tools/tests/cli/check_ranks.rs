//! `spinwire check` on MPI ranks: described by `--ranks`, or started by a real launcher.

use std::process::Command;

use serde_json::{Value, json};
use spinwire::Machine;

use crate::{ISOLATED, SPINWIRE, output, watched};

/// `check` with these pollers, started by `launcher`.
fn check(launcher: &[&str], pollers: &str) -> Command {
    let mut command = watched(ISOLATED);
    command
        .args(launcher)
        .args([SPINWIRE, "check"])
        .env("SPINWIRE_POLLERS", pollers);
    command
}

#[test]
fn two_ranks_on_one_cpu_are_reported_whichever_form_put_them_there() {
    let cpu = Machine::detect().unwrap().cpuset()[0];
    for form in ["cpus:", "map_cpu:"] {
        let mut command = check(&[], &format!("{form}{cpu}"));
        let result = command
            .args(["--ranks", "2", "--bind-to", "none"])
            .output()
            .unwrap();
        let [shown, warned] =
            [result.stdout, result.stderr].map(|it| String::from_utf8(it).unwrap());
        assert!(
            shown.contains(&format!("clash: CPU {cpu} has 2 pollers, of ranks 0-1")),
            "{shown}"
        );
        assert_eq!(
            warned.matches("pin to the same CPUs").count(),
            1,
            "{warned}"
        );
    }
}

#[test]
fn a_launcher_s_own_binding_is_shown_once_for_the_host() {
    let cpuset = Machine::detect().unwrap().cpuset();
    let [low, high, ..] = cpuset[..] else {
        return eprintln!("skipped: it takes two CPUs");
    };
    // Against the usual order, so that it cannot have been inferred.
    let bind = format!(
        r#"exec taskset -c $((${{PMI_RANK:-$OMPI_COMM_WORLD_RANK}} ? {low} : {high})) "$@""#
    );
    for launcher in [
        &["mpirun.openmpi", "--oversubscribe"][..],
        &["mpiexec.mpich"],
    ] {
        let launcher = [launcher, &["-n", "2", "sh", "-c", &bind, "sh"]].concat();
        let printed = output(check(&launcher, &format!("map_cpu:{low},{high}")).arg("--json"));
        let mut objects =
            Vec::from_iter(printed.lines().map(|line| line.parse::<Value>().unwrap()));
        assert_eq!(objects.len(), 2, "{printed}");
        objects.retain(|object| !object["ranks"].is_null());
        let [found] = &objects[..] else {
            panic!("{printed}")
        };
        assert_eq!(found["ranks"][0]["binding"], json!([high]));
        assert_eq!(found["ranks"][1]["binding"], json!([low]));
        let expected = format!("CPU {low} has a poller of rank 0, and the launcher binds rank 1");
        assert!(
            found["clashes"][0].as_str().unwrap().starts_with(&expected),
            "{found}"
        );
    }
}

#[test]
fn a_rank_that_hears_from_no_other_reports_for_itself() {
    let mut command = check(&[], "");
    command.envs([
        ("PMI_RANK", "0"),
        ("MPI_LOCALRANKID", "0"),
        ("MPI_LOCALNRANKS", "2"),
    ]);
    let shown = output(&mut command);
    assert!(
        shown.contains("   0    none") && shown.contains("Not every rank"),
        "{shown}"
    );
}

#[cfg(feature = "hwloc")]
#[test]
fn ranks_and_pollers_are_shown_together() {
    let on_node = |pollers, ranks, unit| {
        let mut command = check(&[], pollers);
        command.env("HWLOC_SYNTHETIC", "pack:2 numa:1 core:2 pu:2");
        output(command.args(["--ranks", ranks, "--bind-to", unit]))
    };
    let expected = "\
rank  poller   CPU  core  NUMA node  idle   computes on
   0       0     6     3          1  yield  0-1
   1       0     4     2          1  yield  2-3

package 0, NUMA node 0
  [r0 r1] [r2 r3]

package 1, NUMA node 1
  [*4  5] [*6  7]
";
    let shown = on_node("1", "2", "core");
    assert!(shown.starts_with(expected), "{shown}");
    assert!(
        shown.contains("in place of MPI gets these pollers"),
        "{shown}"
    );
    for (pollers, ranks, unit) in [
        ("1", "4", "core"),
        ("1", "4", "numa"),
        ("cpus:+1", "2", "core"),
    ] {
        let shown = on_node(pollers, ranks, unit);
        assert!(!shown.contains("clash"), "{shown}");
    }
    for (pollers, expected) in [
        (
            "map_cpu:2,6",
            "clash: CPU 2 has a poller of rank 0, and the launcher binds rank 1",
        ),
        (
            "cpus:+0-1",
            "clash: CPU 0 has a poller of rank 0, and the launcher binds rank 0",
        ),
        ("2", "Open MPI takes one poller for each rank"),
    ] {
        let shown = on_node(pollers, "2", "core");
        assert!(shown.contains(expected), "{shown}");
    }
}

#[cfg(feature = "hwloc")]
#[test]
fn a_mask_that_may_be_a_slurm_list_keeps_its_meaning_with_a_warning() {
    let mut command = check(&[], "mask:0x1,0x2");
    command.env("HWLOC_SYNTHETIC", "core:64 pu:1");
    let warned = String::from_utf8(command.output().unwrap().stderr).unwrap();
    assert!(warned.contains("for a Slurm list"), "{warned}");
    assert_eq!(crate::json(&mut command)["pollers"][1]["cpu"], 32);
}
