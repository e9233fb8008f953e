//! `spinwire exec` around a stand-in for Slurm's commands.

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
    assert!(has("MPIR_CVAR_NOLOCAL=1"), "{environment}");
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
