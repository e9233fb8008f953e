//! The log beside a program's own subscriber, which takes a process of its own.

use std::process::Command;
use std::time::Instant;

use spinwire::{Endpoint, Idle, Transport};

use crate::{PATIENCE, config};

const INSIDE: &str = "LOGGING_TEST_INSIDE";

#[test]
fn a_program_installs_its_subscriber_after_opening_an_endpoint() {
    if std::env::var_os(INSIDE).is_some() {
        let open = || Endpoint::open(config(Transport::Tcp, Idle::Sleep, 1)).unwrap();
        let (mut early, mut late) = (open(), open());
        early.close(Instant::now() + PATIENCE).unwrap();
        tracing_subscriber::fmt()
            .with_writer(std::io::stdout)
            .init();
        return late.close(Instant::now() + PATIENCE).unwrap();
    }
    for (level, own_lines) in [("info", 1), ("off", 0), ("", 0)] {
        let result = Command::new("timeout")
            .arg("60")
            .arg(std::env::current_exe().unwrap())
            .args(["logging::", "--nocapture"])
            .envs([(INSIDE, "1"), ("SPINWIRE_LOG", level)])
            .output()
            .unwrap();
        let count = |bytes, text| String::from_utf8_lossy(bytes).matches(text).count();
        assert!(result.status.success(), "{result:?}");
        assert_eq!(count(&result.stderr, "] info: closed: "), own_lines);
        assert_eq!(count(&result.stdout, "closed: "), 1);
    }
}
