//! Drives the provider through the system's libfabric: with the C cases in `c/`, which are written
//! from libfabric's manual, and with libfabric's own tools.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

const TRANSPORTS: [&str; 2] = ["tcp", "shm"];

fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

static CASES: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("provider-cases");
    let sources = [
        "closing", "harness", "messages", "peers", "progress", "promises", "rma",
    ];
    let built = Command::new("cc")
        .args(["-O1", "-Wall", "-Wextra", "-Werror", "-pthread", "-o"])
        .arg(&program)
        .args(sources.map(|name| project(&format!("ofi/tests/provider/c/{name}.c"))))
        .arg("-lfabric")
        .status();
    assert!(built.expect("install gcc").success());
    program
});

/// A home folder and a network namespace, in which libfabric sees only this build's provider.
struct Sandbox(TempDir);

impl Sandbox {
    fn new() -> Sandbox {
        let home = TempDir::new().unwrap();
        let built = std::env::current_exe()
            .unwrap()
            .with_file_name("libspinwire_fi.so");
        std::os::unix::fs::symlink(built, home.path().join("libspinwire_fi.so")).unwrap();
        Sandbox(home)
    }

    /// Runs a shell command. Returns whether it succeeded, and all that it printed.
    fn run(&self, transport: &str, script: &str) -> (bool, String) {
        let output = Command::new(project("tools/isolated"))
            .args(["timeout", "-k", "1", "90", "sh", "-ec", script])
            .current_dir(self.0.path())
            .env("HOME", self.0.path())
            .env("FI_PROVIDER_PATH", self.0.path())
            .env("FI_PROVIDER", "spinwire")
            .env("SPINWIRE_TRANSPORTS", transport)
            .env("SPINWIRE_LOG", "info")
            .env("CASES", &*CASES)
            .output()
            .unwrap();
        let printed = [output.stdout, output.stderr].concat();
        (
            output.status.success(),
            String::from_utf8_lossy(&printed).into(),
        )
    }
}

fn passes_on_each_transport(script: &str) {
    for transport in TRANSPORTS {
        let (passed, printed) = Sandbox::new().run(transport, script);
        assert!(passed, "over {transport}:\n{printed}");
        assert!(
            printed.contains(&format!("linked over {transport}")),
            "{printed}"
        );
        assert!(!printed.contains("panicked"), "{printed}");
    }
}

macro_rules! cases {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            let case = concat!("exec \"$CASES\" ", stringify!($name));
            passes_on_each_transport(case);
            passes_on_each_transport(&format!("export SPINWIRE_DRIVER=io_uring; {case}"));
        }
    )*};
}

cases! {
    entries_describe_each_message
    vectors_gather_and_scatter
    truncation_gives_len_and_olen
    peek_claim_and_discard
    one_buffer_takes_many_messages
    selective_completion_still_counts
    a_match_needs_a_receive_and_a_fence_waits_for_it
    cancel_needs_no_help_from_the_peer
    cancelling_a_matched_receive_loses_no_message
    a_receive_that_outruns_its_cancel_is_the_next_entry
    a_dead_peer_is_an_error_entry
    a_goodbye_leaves_receives_pending
    a_broken_connection_loses_nothing
    a_lost_message_is_an_error_before_any_later_one
    the_no_connect_flag_never_dials
    an_address_inserted_as_firewalled_is_never_dialled
    an_endpoint_says_that_it_is_firewalled
    a_removed_address_can_be_inserted_again
    sends_leave_without_another_call
    the_helper_takes_over_from_a_caller_that_was_spinning
    closing_delivers_a_flood
    more_messages_than_any_default_cap_are_taken
    an_idle_process_sleeps
    the_wait_descriptor_wakes_a_sleeper
    no_call_of_the_program_is_interrupted
    a_signal_ends_a_blocking_read
    a_sleeper_hears_of_an_endpoint_enabled_later
    a_flood_of_injects_does_not_hide_news_from_a_sleeper
    threads_share_an_endpoint
    progress_is_manual_unless_asked_for
    a_delivered_write_is_visible
    a_region_is_made_from_attributes
    write_data_and_fenced_sends_follow_the_bytes
    an_order_that_was_asked_for_is_kept
    bad_accesses_are_error_entries
    atomics_apply_in_order_and_fetch
    a_directed_receive_passes_over_other_sources
    delivery_needs_the_peer_but_no_receive
    a_burst_leaves_within_about_a_millisecond
    idle_polls_share_one_cpu
    prompt_an_absent_peer_is_an_error_and_others_carry_on
    bounded_a_cap_holds_the_sender_back_and_loses_nothing
    closed_a_send_arrives_though_no_link_existed_at_the_close
    private_a_name_with_another_token_gets_no_link
    private_a_socket_address_needs_the_same_key
    a_posted_receive_takes_a_restarted_servers_message
    a_region_may_be_the_whole_address_space
    a_handled_signal_ends_every_blocking_call
    either_ip_family_may_be_asked_for
    a_raw_key_reaches_its_region
    atomics_need_no_alignment
    closing_waits_for_a_late_receiver
    closing_waits_for_a_stopped_receiver
    closing_does_not_wait_for_a_dead_receiver
    a_forked_child_closes_what_it_inherited
    a_child_that_is_forked_beside_a_poller_closes_its_sockets
    released_a_closed_region_is_never_written
}

#[test]
fn fi_pingpong_checks_its_data() {
    passes_on_each_transport(
        "for mode in msg tagged; do
           fi_pingpong -p spinwire -e rdm -m $mode -c -I 2 & server=$!
           until ss -Hltn | grep -q :47592; do kill -0 $server; sleep 0.05; done
           fi_pingpong -p spinwire -e rdm -m $mode -c -I 2 192.0.2.1
           wait $server
         done",
    );
}

#[test]
fn a_refused_hint_is_named() {
    for (hint, reason) in [
        ("-c FI_HMEM", "(FI_HMEM) not supported"),
        ("-t FI_EP_MSG", "only FI_EP_RDM"),
        ("-d eth0", "domain_attr->name"),
        ("-a FI_SOCKADDR_IB", "addr_format"),
    ] {
        let script = format!("SPINWIRE_LOG= FI_LOG_LEVEL=info fi_info -p spinwire {hint}");
        let (passed, printed) = Sandbox::new().run("tcp", &script);
        assert!(!passed && printed.contains(reason), "{hint}:\n{printed}");
    }
}

#[test]
fn a_bad_setting_is_explained() {
    let (passed, printed) =
        Sandbox::new().run("pigeon", "SPINWIRE_LOG= \"$CASES\" an_idle_process_sleeps");
    assert!(
        !passed && printed.contains("\"pigeon\" is not a transport"),
        "{printed}"
    );
}

#[test]
fn a_poller_that_never_had_an_endpoint_is_reported() {
    let script = "SPINWIRE_LOG= SPINWIRE_POLLERS=2 \"$CASES\" vectors_gather_and_scatter";
    let (passed, printed) = Sandbox::new().run("shm", script);
    let is_reported = printed.contains("1 of this rank's pollers never ran");
    assert!(passed && is_reported, "{printed}");
}

#[test]
fn each_endpoint_bears_witness() {
    let sandbox = Sandbox::new();
    let script = "SPINWIRE_EXEC_WITNESS=seen \"$CASES\" vectors_gather_and_scatter";
    assert!(sandbox.run("shm", script).0);
    let seen = fs::read_to_string(sandbox.0.path().join("seen")).unwrap();
    assert_eq!(seen.lines().count(), 2);
}

#[test]
fn the_users_key_is_private_and_made_only_when_needed() {
    use std::os::unix::fs::PermissionsExt;
    let sandbox = Sandbox::new();
    let key = sandbox.0.path().join(".spinwire-key");
    let by_name = "\"$CASES\" a_removed_address_can_be_inserted_again";
    assert!(
        sandbox
            .run("tcp", "\"$CASES\" vectors_gather_and_scatter")
            .0
    );
    assert!(
        sandbox
            .run("tcp", &format!("SPINWIRE_KEY=secret {by_name}"))
            .0
    );
    assert!(!key.exists());
    assert!(sandbox.run("tcp", by_name).0);
    assert_eq!(key.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
