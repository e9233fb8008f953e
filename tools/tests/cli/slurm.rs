//! `spinwire exec` around a stand-in for Slurm's commands.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use crate::exec::Prefix;
use crate::output;

const STAND_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/stand-in-slurm");

fn slurm(prefix: &Prefix, name: &str) -> Command {
    let program = prefix.at(name);
    if !program.exists() {
        symlink(STAND_IN, &program).unwrap();
    }
    let mut command = prefix.spinwire();
    command.env("UNLISTED", "1").current_dir(prefix.at(""));
    command.arg("exec").arg(program);
    command
}

fn assert_selects_spinwire_alone(environment: &str) {
    let has = |start| environment.lines().any(|line| line.starts_with(start));
    assert!(has("FI_PROVIDER=spinwire"), "{environment}");
    assert!(has("MPIR_CVAR_CH4_NETMOD=ofi"), "{environment}");
    assert!(!has("UNLISTED="), "{environment}");
}

#[test]
fn whichever_variable_narrows_srun_is_extended() {
    let prefix = Prefix::new();
    for name in ["SLURM_EXPORT_ENV", "SRUN_EXPORT_ENV"] {
        for list in ["NONE", "A=1"] {
            let seen = output(slurm(&prefix, "srun").arg("env").env(name, list));
            assert_selects_spinwire_alone(&seen);
            assert_eq!(seen.lines().any(|line| line == "A=1"), list == "A=1");
        }
    }
}

#[test]
fn an_export_option_is_extended() {
    let prefix = Prefix::new();
    for options in [
        "--export=NONE",
        "-l -n 2 --export NIL",
        "-J test --label --export=A=1",
    ] {
        let mut srun = slurm(&prefix, "srun");
        assert_selects_spinwire_alone(&output(srun.args(options.split(' ')).arg("env")));
    }
}

#[test]
fn the_programs_own_options_are_left_alone() {
    let prefix = Prefix::new();
    for option in ["-l", "--label", "-n2", "--mpi=pmix"] {
        let words = [option, "echo", "--export=NONE"];
        assert_eq!(
            output(slurm(&prefix, "srun").args(words)),
            "--export=NONE\n"
        );
    }
}

#[test]
fn a_queued_job_gets_the_settings_and_no_verdict() {
    let prefix = Prefix::new();
    fs::write(prefix.at("plain"), "#!/bin/sh\n").unwrap();
    fs::write(
        prefix.at("narrow"),
        "#!/bin/sh\n\n#SBATCH -n 2 --export=NONE\n",
    )
    .unwrap();
    for (words, variable) in [
        ("--export=NONE plain", ""),
        ("plain", "NONE"),
        ("-n 2 narrow --wait", ""),
    ] {
        let mut sbatch = slurm(&prefix, "sbatch");
        sbatch.args(words.split(' ')).env("SBATCH_EXPORT", variable);
        let result = sbatch.output().unwrap();
        assert!(
            result.status.success() && result.stderr.is_empty(),
            "{result:?}"
        );
        assert_selects_spinwire_alone(&fs::read_to_string(prefix.at("queued")).unwrap());
    }
    let waited = slurm(&prefix, "sbatch")
        .args(["--wait", "/bin/true"])
        .output();
    assert!(String::from_utf8_lossy(&waited.unwrap().stderr).contains("no rank"));
}
