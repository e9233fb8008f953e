//! `spinwire bench`, between real processes.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::{SPINWIRE, complaint, json, output, watched};

const TRANSPORTS: [&str; 2] = ["tcp", "shm"];

fn bench(arguments: &str) -> Command {
    let mut command = watched(SPINWIRE);
    command.arg("bench").args(arguments.split_whitespace());
    command
}

fn rows(arguments: &str) -> Vec<Value> {
    let text = output(bench(arguments).arg("--json"));
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn figure(rows: &[Value], name: &str) -> f64 {
    let row = rows.iter().find(|row| row["figure"] == name);
    row.unwrap_or_else(|| panic!("no {name} in {rows:?}"))["median"]
        .as_f64()
        .unwrap()
}

#[test]
fn collectives_give_the_right_answers_on_the_transport_asked_for() {
    for transport in TRANSPORTS {
        for (test, size) in [
            ("barrier", 0),
            ("allreduce", 8),
            ("allreduce", 300_000),
            ("alltoall", 70_000),
        ] {
            let verify = if size > 0 { "--verify" } else { "" };
            let options = format!("--transport {transport} --size {size} --time 5ms {verify}");
            let row = json(&mut bench(&format!("{test} {options}")));
            assert!(row["test"] == test && row["size"] == size, "{row}");
            assert!(
                row["transport"] == transport && row["verified"] == (size > 0),
                "{row}"
            );
            assert!(row["median"].as_f64().unwrap() > 0.0, "{row}");
        }
    }
}

#[test]
fn every_test_moves_the_right_bytes_on_the_transport_asked_for() {
    let tests = [
        ("latency", "us"),
        ("rate", "M/s"),
        ("bandwidth", "GB/s"),
        ("bi-bandwidth", "GB/s"),
        ("put-rate", "M/s"),
        ("put-latency", "us"),
        ("get-latency", "us"),
    ];
    for transport in TRANSPORTS {
        for (test, unit) in tests {
            let window = if unit == "us" {
                "--window 64"
            } else {
                "--window 3"
            };
            let large = match &test[..3] {
                "put" | "get" => "130KiB --registered",
                _ => "130KiB",
            };
            for (size, bytes) in [("13", 13), (large, 130 << 10)] {
                let options = format!("--transport {transport} --size {size} {window}");
                let row = json(&mut bench(&format!("{test} {options} --time 5ms --verify")));
                assert!(
                    row["test"] == test && row["unit"] == unit && row["size"] == bytes,
                    "{row}"
                );
                assert!(
                    row["transport"] == transport && row["verified"] == true,
                    "{row}"
                );
                let figures = ["min", "median", "max"].map(|it| row[it].as_f64().unwrap());
                assert!(figures[0] > 0.0 && figures.is_sorted(), "{row}");
            }
        }
        let row = json(&mut bench(&format!(
            "atomic-latency --transport {transport} --time 5ms --verify"
        )));
        assert!(
            row["p99.9"].as_f64().unwrap() >= row["p99"].as_f64().unwrap(),
            "{row}"
        );
    }
}

#[test]
fn the_overview_has_a_table_for_each_transport_allowed() {
    let text = output(&mut bench("--time 1ms --window 2"));
    let lines: Vec<_> = text.lines().collect();
    assert!(lines[0].starts_with("tcp with "), "{text}");
    assert!(lines[1].contains("half a round trip"), "{text}");
    let words = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
    assert_eq!(
        words(lines[4]),
        "message latency latency latency rate bandwidth"
    );
    assert_eq!(
        words(lines[5]),
        "size median us p99 us p99.9 us median M/s median GB/s"
    );
    assert!(
        lines[12].trim().starts_with("1 MiB") && lines[14].starts_with("shm, "),
        "{text}"
    );

    let limited = output(bench("--time 1ms --size 0").env("SPINWIRE_TRANSPORTS", "shm"));
    assert!(
        limited.starts_with("shm, ") && limited.lines().count() == 7,
        "{limited}"
    );
}

#[test]
fn csv_has_a_line_for_each_size_and_counts_the_iterations() {
    let text = output(&mut bench("latency --size 3,8..32 --iterations 37 --csv"));
    let lines = Vec::from_iter(text.lines().map(|line| Vec::from_iter(line.split(','))));
    let column = |name| {
        let at = lines[0].iter().position(|it| *it == name).unwrap();
        Vec::from_iter(lines[1..].iter().map(|line| line[at]))
    };
    assert_eq!(column("size"), ["3", "8", "16", "32"]);
    assert_eq!(column("iterations"), ["37"; 4]);
    assert_eq!(column("transport"), ["shm"; 4]);
    let first = ["min", "p99", "max"].map(|name| column(name)[0].parse::<f64>().unwrap());
    assert!(first.is_sorted(), "{text}");
}

#[test]
fn a_plot_has_a_line_for_each_test_and_transport() {
    let file = tempfile::Builder::new().suffix(".svg").tempfile().unwrap();
    output(bench("--size 0,1KiB --iterations 1 --plot").arg(file.path()));
    let svg = std::fs::read_to_string(file.path()).unwrap();
    let count = |part| svg.matches(part).count();
    assert_eq!([count("<polyline"), count("<circle")], [6, 12], "{svg}");
    assert_eq!(
        [count(">tcp<"), count(">1 KiB<"), count("NaN")],
        [3, 3, 0],
        "{svg}"
    );
}

#[test]
fn a_file_gives_its_first_two_pollers_to_the_two_ends() {
    let spread = json(&mut bench("latency --size 8 --time 1ms"));
    let [first, second] = [0, 1].map(|end| spread["cpus"][0][end].as_u64().unwrap());
    assert_ne!(first, second, "this test needs two CPUs");
    let file = tempfile::NamedTempFile::new().unwrap();
    let with_file = |text: String| {
        std::fs::write(&file, text).unwrap();
        let mut command = bench("latency --size 8 --time 5ms --config");
        command.arg(file.path());
        command
    };
    let entry = |cpu| format!("[[poller]]\ncpus = \"{cpu}\"\nidle = \"sleep\"\n");
    let row = json(&mut with_file(entry(second) + &entry(first)));
    assert_eq!(row["cpus"], serde_json::json!([[second, first]]));
    assert!(complaint(&mut with_file(entry(first))).contains("needs 2 pollers"));
}

#[test]
fn more_pairs_than_cpus_still_finish() {
    for transport in TRANSPORTS {
        let row = json(&mut bench(&format!(
            "rate --pollers 4 --size 8 --time 20ms --verify --transport {transport}"
        )));
        assert_eq!(row["cpus"].as_array().unwrap().len(), 4);
    }
}

#[test]
fn the_surveys_report_memory_within_the_stated_limits() {
    let matching = rows("matching --transport shm");
    assert!(figure(&matching, "time-100000") > 0.0 && figure(&matching, "memory-100000") > 0.0);

    let links = rows("links --time 10ms");
    assert!(figure(&links, "memory-1000") < 64.0, "{links:?}");
    assert!(figure(&links, "memory-64") < 256.0, "{links:?}");

    for transport in TRANSPORTS {
        let footprint = rows(&format!(
            "footprint --count 1 --time 10ms --transport {transport}"
        ));
        assert!(figure(&footprint, "idle-endpoint") < 16.0, "{footprint:?}");
        assert!(figure(&footprint, "races-cancelled") > 0.0, "{footprint:?}");
    }
}

#[test]
fn two_commands_meet_by_port_and_key() {
    // Holding the port on one loopback address keeps other tests from taking it on another.
    let reserved = TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = format!("127.0.0.2:{}", reserved.local_addr().unwrap().port());
    let mut listen = bench(&format!("--listen {socket}"));
    assert!(complaint(&mut listen).contains("SPINWIRE_KEY"));
    let mut listener = listen
        .env("SPINWIRE_KEY", "right")
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut messages = BufReader::new(listener.stderr.take().unwrap()).lines();
    assert!(messages.next().unwrap().unwrap().starts_with("Listening"));

    let connect = || {
        bench(&format!(
            "rate --connect {socket} --transport tcp --size 1KiB --time 5ms --verify"
        ))
    };
    assert!(complaint(connect().env("SPINWIRE_KEY", "wrong")).contains("key was refused"));
    assert_eq!(
        json(connect().env("SPINWIRE_KEY", "right"))["transport"],
        "tcp"
    );
    assert!(listener.wait().unwrap().success());
    assert!(complaint(connect().env("SPINWIRE_KEY", "right")).contains("refused"));
}

#[test]
fn a_bad_flag_gets_one_line_that_names_it() {
    for (arguments, named) in [
        ("--size 8XB", "--size"),
        ("--size 9000GiB", "--size"),
        ("atomic-latency --size 16", "--size"),
        ("allreduce --size 13", "--size"),
        ("barrier --size 8", "--size"),
        ("--size 64..8", "--size"),
        ("links --size 8,16", "--size"),
        ("--window 0", "--window"),
        ("latency --window 8", "--window has no effect on latency"),
        ("rate --registered", "--registered has no effect"),
        ("rate --count 5", "--count has no effect"),
        ("matching --time 1s", "--time has no effect"),
        ("footprint --iterations 5", "--iterations has no effect"),
        (
            "--listen 127.0.0.1:1 --size 8",
            "--size has no effect with --listen",
        ),
        ("--iterations 5 --time 1s", "--iterations"),
        ("--csv --json", "--csv"),
        ("--plot figure.png", ".svg"),
        ("--plot /nonexistent/figure.svg", "--plot"),
        ("--time 5", "--time"),
        ("--transport udp", "udp"),
        ("--connect 127.0.0.1", "--connect"),
        ("--listen 127.0.0.1:1 --connect 127.0.0.1:1", "--listen"),
        ("links --pollers 2", "--pollers"),
        ("--config /nonexistent.toml", "/nonexistent.toml"),
        ("--sise 8", "--size"),
        ("latencies", "bandwidth"),
    ] {
        let result = bench(arguments).output().unwrap();
        let message = String::from_utf8(result.stderr).unwrap();
        assert!(
            !result.status.success() && result.stdout.is_empty(),
            "{arguments}"
        );
        assert!(
            message.lines().count() == 1 && message.contains(named),
            "{arguments}: {message}"
        );
    }
}

fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(20);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "it did not happen");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// A run that is under way and ends by itself in 30 seconds, and the id of its second process.
fn running_pair() -> (Child, i32) {
    let mut command = Command::new(SPINWIRE);
    command.args(["bench", "latency", "--size", "8", "--time", "30s"]);
    let mut parent = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // The heading follows the handshake.
    BufReader::new(parent.stdout.as_mut().unwrap())
        .lines()
        .next();
    let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", parent.id()));
    (parent, children.unwrap().trim().parse().unwrap())
}

fn signal(id: i32, signal: Signal) {
    kill_process(Pid::from_raw(id).unwrap(), signal).unwrap();
}

#[test]
fn even_a_stopped_child_dies_with_its_parent() {
    let (mut parent, child) = running_pair();
    signal(child, Signal::STOP);
    parent.kill().unwrap();
    parent.wait().unwrap();
    let is_alive = |status: String| !status.contains("zombie");
    let status = || std::fs::read_to_string(format!("/proc/{child}/status"));
    eventually(|| (!status().is_ok_and(is_alive)).then_some(()));
}

#[test]
fn a_listener_that_has_stopped_ends_the_run_with_one_line() {
    let stop = |is_midway: bool| {
        let reserved = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = format!("127.0.0.2:{}", reserved.local_addr().unwrap().port());
        let start = |command: &mut Command| {
            let command = command.stdout(Stdio::piped()).stderr(Stdio::piped());
            command
                .env("SPINWIRE_KEY", "key")
                .env("SPINWIRE_IDLE", "sleep")
                .spawn()
                .unwrap()
        };
        let mut listener = start(Command::new(SPINWIRE).args(["bench", "--listen", &socket]));
        BufReader::new(listener.stderr.as_mut().unwrap())
            .lines()
            .next();
        let connect = || {
            start(&mut bench(&format!(
                "latency --time 30s --connect {socket}"
            )))
        };
        let running = is_midway.then(|| {
            let mut leader = connect();
            BufReader::new(leader.stdout.as_mut().unwrap())
                .lines()
                .next();
            leader
        });
        signal(listener.id() as i32, Signal::STOP);
        let result = running.unwrap_or_else(connect).wait_with_output().unwrap();
        listener.kill().and(listener.wait()).unwrap();
        let message = String::from_utf8(result.stderr).unwrap();
        assert_eq!(
            (result.status.code(), message.lines().count()),
            (Some(1), 1),
            "{message}"
        );
        assert!(message.contains("whether it is stopped"), "{message}");
    };
    std::thread::scope(|threads| _ = [false, true].map(|it| threads.spawn(move || stop(it))));
}

#[test]
fn the_childs_death_ends_the_run_with_one_line() {
    let (mut parent, child) = running_pair();
    signal(child, Signal::KILL);
    eventually(|| parent.try_wait().unwrap());
    let message = String::from_utf8(parent.wait_with_output().unwrap().stderr).unwrap();
    assert!(
        message.lines().count() == 1 && message.contains("SIGKILL"),
        "{message}"
    );
}

#[test]
fn a_crowd_and_a_tenth_of_it_show_their_shared_memory() {
    let rows = rows("crowd --count 12 --verify");
    for ranks in [2, 12] {
        let each = figure(&rows, &format!("pair-{ranks}"));
        assert!((12.0..=160.0).contains(&each), "{rows:?}");
    }
    assert!(rows.iter().all(|row| row["transport"] == "shm"));
}

#[test]
fn a_flood_is_held_to_the_endpoints_cap_and_then_all_received() {
    for transport in TRANSPORTS {
        let arguments =
            format!("flood --count 12 --size 16KiB --verify --json --transport {transport}");
        let text = output(bench(&arguments).env("SPINWIRE_UNEXPECTED_TOTAL", "8 MiB"));
        let rows = Vec::from_iter(text.lines().map(|line| serde_json::from_str(line).unwrap()));
        assert_eq!(
            (figure(&rows, "sent-2"), figure(&rows, "sent-12")),
            (8.0, 48.0)
        );
        assert!((2.0..=8.0).contains(&figure(&rows, "held-12")), "{rows:?}");
    }
}
