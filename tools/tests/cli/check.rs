use std::process::Command;

use spinwire::Machine;
use tempfile::TempDir;

use crate::{SPINWIRE, complaint, json, output, watched};

fn folder_with(config: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("job.toml"), config).unwrap();
    folder
}

/// Runs `check` bound to one CPU, as a launcher might leave it.
fn check_on(cpu: usize, folder: &TempDir) -> Command {
    let mut command = watched("taskset");
    command
        .args(["-c", &cpu.to_string(), SPINWIRE, "check"])
        .arg(folder.path().join("job.toml"));
    command
}

fn last_allowed_cpu() -> usize {
    Machine::detect()
        .unwrap()
        .cpus()
        .iter()
        .rfind(|cpu| cpu.allowed)
        .unwrap()
        .id
}

#[test]
fn every_spelling_of_a_cpu_gives_that_cpu() {
    let cpu = last_allowed_cpu();
    let mask = format!("{:x}{}", 1 << (cpu % 4), "0".repeat(cpu / 4));
    for place in [
        format!("cpus = {cpu}"),
        format!("cpus = [{cpu}]"),
        format!("cpus = ' {cpu} - {cpu} '"),
        format!("mask = 0x{mask}"),
        format!("mask = '0X{mask}'"),
        format!("slurm = 'map_cpu:{cpu}*2'"),
        format!("slurm = 'map_cpu:{cpu:#x}'"),
        "cpus = 'all'".into(),
        "cpus = '+0'".into(),
        "near = 'lo'".into(),
        String::new(),
    ] {
        let folder = folder_with(&format!(
            "\u{feff}[[poller]]\r\n{place}\r\nidle = ' Sleep'\r\n"
        ));
        let pollers = json(&mut check_on(cpu, &folder))["pollers"].take();
        assert_eq!(pollers.as_array().unwrap().len(), 1, "{place}");
        assert_eq!(
            (&pollers[0]["cpu"], &pollers[0]["idle"]),
            (&cpu.into(), &"sleep".into())
        );
    }
}

#[test]
fn a_bad_cpu_is_reported_with_its_line_and_the_allowed_ones() {
    let cpu = last_allowed_cpu();
    let absent = folder_with("[[poller]]\nidle = 'spin'\ncpus = 8000\n");
    let expected =
        format!("line 3: cpus: this machine has no CPU 8000; the allowed CPUs are {cpu}");
    assert!(complaint(&mut check_on(cpu, &absent)).contains(&expected));

    let twice = folder_with(&format!(
        "[[poller]]\ncpus = {cpu}\n[[poller]]\ncpus = {cpu}\n"
    ));
    let expected = format!("line 4: cpus: CPU {cpu} is used twice, first on line 2");
    assert!(complaint(&mut check_on(cpu, &twice)).contains(&expected));
}

#[test]
fn the_example_configuration_is_valid() {
    let folder = folder_with(include_str!("../../../docs/spinwire.toml"));
    let cpu = last_allowed_cpu();
    assert!(output(&mut check_on(cpu, &folder)).contains(&format!("*{cpu}")));
}

#[cfg(feature = "hwloc")]
#[test]
fn a_rankfile_is_drawn_on_another_host_s_topology() {
    let folder = folder_with("[[poller]]\nrankfile = 'ranks'\n");
    let ranks = "rank 0=a slot=0\rrank 1=b slot=1:1\r\nrank 2=b slot=0:0\n";
    std::fs::write(folder.path().join("ranks"), ranks).unwrap();
    let mut check = check_on(last_allowed_cpu(), &folder);
    check.env("HWLOC_SYNTHETIC", "pack:2 numa:1 core:2 pu:2");
    let shown = output(check.args(["--ranks", "2", "--first-rank", "1"]));
    assert!(
        shown.contains("   2       0     0     0          0  yield  2-3\n"),
        "{shown}"
    );

    let mut check = watched(SPINWIRE);
    check.env("HWLOC_SYNTHETIC", "pack:2 numa:1 core:2 pu:2");
    let shown = output(
        check
            .args(["check", "--first-rank", "2"])
            .arg(folder.path().join("ranks")),
    );
    let expected = "\
rank  poller   CPU  core  NUMA node  idle
   1       0     6     3          1  yield
   2       0     0     0          0  yield

package 0, NUMA node 0
  [*0  1] [ 2  3]

package 1, NUMA node 1
  [ 4  5] [*6  7]
";
    assert!(shown.starts_with(expected), "{shown}");
}

#[test]
fn with_no_file_the_variables_are_checked() {
    let cpu = last_allowed_cpu();
    let folder = folder_with(&format!("[[poller]]\ncpus = {cpu}\nidle = 'sleep'"));
    let mut check = watched(SPINWIRE);
    assert!(output(check.arg("check")).contains("yield"));
    assert!(output(check.env("SPINWIRE_CONFIG", folder.path().join("job.toml"))).contains("sleep"));
    assert!(complaint(check.env("SPINWIRE_POLLERS", "cpus:3-1")).contains("runs backwards"));
}
