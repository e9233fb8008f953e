//! Runs the `spinwire` command as a user does.

mod bench;
mod check;
mod check_ranks;
mod exec;
mod exec_config;
mod forwarding;
mod info;
mod launch;
mod ping;
mod rdma;
mod signals;
mod slurm;
mod why;

use std::process::Command;

const SPINWIRE: &str = env!("CARGO_BIN_EXE_spinwire");
const ISOLATED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/isolated");

fn loopback() -> spinwire::Config {
    spinwire::Config::default().listen(([127, 0, 0, 1], 0).into())
}

/// A command that is killed if it hangs.
fn watched(program: &str) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "60", program]);
    command
}

/// The output of a command that must succeed.
fn output(command: &mut Command) -> String {
    let result = command.output().unwrap();
    assert!(
        result.status.success(),
        "{command:?}: {}",
        String::from_utf8_lossy(&result.stderr)
    );
    String::from_utf8(result.stdout).unwrap()
}

fn json(command: &mut Command) -> serde_json::Value {
    serde_json::from_str(&output(command.arg("--json"))).unwrap()
}

/// The one-line message of a command that must fail.
fn complaint(command: &mut Command) -> String {
    let result = command.output().unwrap();
    let message = String::from_utf8(result.stderr).unwrap();
    assert_eq!(
        (result.status.code(), message.lines().count()),
        (Some(1), 1),
        "{message}"
    );
    message
}
