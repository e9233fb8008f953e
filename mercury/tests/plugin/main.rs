//! Drives the plugin's table between real processes, from the stand-in for Mercury in `c/`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

static CASES: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("plugin-cases");
    let sources = ["calls", "harness", "promises"];
    let built = Command::new("cc")
        .args([
            "-O1",
            "-Wall",
            "-Wextra",
            "-Werror",
            "-pthread",
            "-rdynamic",
            "-o",
        ])
        .arg(&program)
        .args(sources.map(|name| project(&format!("mercury/tests/plugin/c/{name}.c"))))
        .arg("-ldl")
        .status();
    assert!(built.expect("install gcc").success());
    program
});

/// Runs a case in a network namespace of its own, and returns its log.
fn run(case: &str, protocol: &str) -> String {
    let this = std::env::current_exe().unwrap();
    let output = Command::new(project("tools/isolated"))
        .arg(&*CASES)
        .arg(this.with_file_name("libna_plugin_spinwire.so"))
        .args([protocol, case])
        .env("SPINWIRE_LOG", "info")
        .output()
        .unwrap();
    let log = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(
        output.status.success(),
        "{} over {protocol}:\n{log}",
        output.status
    );
    assert!(!log.contains("panicked"), "{log}");
    log
}

fn runs_over(case: &str, protocol: &str, transport: &str) {
    let log = run(case, protocol);
    assert!(log.contains(&format!("linked over {transport}")), "{log}");
}

macro_rules! cases {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            runs_over(stringify!($name), "tcp", "tcp");
            runs_over(stringify!($name), "shm", "shm");
        }
    )*};
}

cases! {
    replies_find_their_calls
    each_thread_has_its_context
    a_callers_address_can_be_passed_on
    puts_and_gets_keep_to_their_handles
    completed_sends_survive_an_exit
    cancel_needs_no_help_from_the_peer
    cancel_ends_a_transfer_that_is_under_way
    deregistering_needs_no_help_from_the_peer
    a_put_completes_only_once_delivered
    a_dead_peer_is_an_error
    clients_come_and_go
    an_oversized_request_does_not_use_up_a_receive
    a_firewalled_client_is_never_dialled
    late_replies_use_no_memory
    an_idle_server_sleeps
}

#[test]
fn auto_takes_shared_memory_on_one_host() {
    runs_over("a_put_completes_only_once_delivered", "auto", "shm");
}

#[test]
fn refusals_name_their_remedy() {
    let log = run("refuses_what_it_cannot_serve", "tcp");
    assert!(log.contains("give HOST, HOST:PORT"), "{log}");
    assert!(log.contains("use Mercury 2.4.1"), "{log}");
}
