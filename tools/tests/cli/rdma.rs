use crate::{SPINWIRE, complaint, json, watched};

const BRIEF: [&str; 4] = ["--size", "8", "--time", "1ms"];

/// Naming a device that is not there gives every machine the lot of one with none.
#[test]
fn with_no_device_tcp_is_used_and_verbs_is_an_error() {
    let spinwire = || {
        let mut command = watched(SPINWIRE);
        command.env("SPINWIRE_RDMA_DEVICE", "absent0");
        command
    };
    let found = &json(spinwire().arg("info"))["rdma"];
    assert_eq!(found["ok"], false);
    assert!(found["detail"].as_str().unwrap().contains("over TCP"));
    let message = complaint(
        spinwire()
            .args(["bench", "latency", "--transport", "verbs"])
            .args(BRIEF),
    );
    assert!(
        message.contains("verbs transport cannot be had"),
        "{message}"
    );
    assert!(
        message.contains(found["remedy"].as_str().unwrap()),
        "{message}"
    );
    let result = json(spinwire().args(["bench", "latency"]).args(BRIEF));
    assert_ne!(result["transport"], "verbs");
}

#[cfg(feature = "verbs")]
mod verbs {
    use std::io::Write;

    use super::*;

    fn have_device() -> bool {
        let found = spinwire_rdma::ports().is_ok();
        if !found {
            assert!(
                std::env::var("CI").as_deref() != Ok("true"),
                "there is no RDMA device"
            );
            // Written directly, since the test harness hides what `eprintln!` prints.
            let notice = b"NOT RUN for lack of an RDMA device: use `make test-verbs`\n";
            std::io::stderr().write_all(notice).unwrap();
        }
        found
    }

    #[test]
    fn bench_runs_and_counts_the_work() {
        if !have_device() {
            return;
        }
        let bench = |test, size, window| {
            let mut command = watched(SPINWIRE);
            command.args(["bench", test, "--size", size, "--window", window]);
            let result = json(command.args(["--transport", "verbs", "--time", "1ms", "--verify"]));
            assert_eq!(result["transport"], "verbs");
            move |name: &str| result["per_message"][name].as_f64().unwrap()
        };
        let small = bench("rate", "8", "64");
        assert!(small("doorbells") > 0.0 && small("doorbells") <= 1.0 / 8.0);
        assert!(small("signalled") <= 1.0 / 16.0);
        let large = bench("bandwidth", "256KiB", "2");
        assert!(large("bytes_copied") < 256.0 && large("registrations") == 0.0);
    }

    #[test]
    fn the_survey_of_links_shows_buffers_that_do_not_grow_with_them() {
        // An emulated machine is too slow for so many.
        if std::env::var_os("RDMA_GUEST").is_some() || !have_device() {
            return;
        }
        let mut command = watched(SPINWIRE);
        command.args(["bench", "links", "--transport", "verbs", "--count", "200"]);
        let output = command.args(["--time", "10ms", "--json"]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let rows = String::from_utf8(output.stdout).unwrap();
        let figure = |name: &str| {
            let row = rows.lines().find(|row| row.contains(name)).unwrap();
            serde_json::from_str::<serde_json::Value>(row).unwrap()["median"].as_f64()
        };
        let (few, many) = (figure("\"buffers-20\""), figure("\"buffers-200\""));
        assert!(
            few > Some(0.0) && many < few.map(|few| 1.25 * few),
            "{rows}"
        );
    }

    #[test]
    fn a_limit_of_64_kib_on_locked_memory_is_named() {
        if !have_device() {
            return;
        }
        let limited = || {
            let mut command = watched("prlimit");
            command.arg("--memlock=65536");
            if rustix::process::geteuid().is_root() {
                command.args(["setpriv", "--bounding-set", "-ipc_lock"]);
            }
            command.arg(SPINWIRE);
            command
        };
        let found = &json(watched(SPINWIRE).arg("info"))["rdma"];
        assert!(
            found["detail"].as_str().unwrap().starts_with("using "),
            "{found}"
        );
        let message = complaint(limited().args(["bench", "latency", "--transport", "verbs"]));
        assert!(
            message.contains("64 KiB") && message.contains("ulimit -l"),
            "{message}"
        );
        let result = json(limited().args(["bench", "rate"]).args(BRIEF));
        assert_ne!(result["transport"], "verbs");
    }
}
