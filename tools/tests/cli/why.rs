//! `why`, `top`, and `exec --stall` and `--report`, on real programs of the library that are stuck.
//! This test binary is those programs too. tests/mpi/stuck has the jobs for MPI and libfabric.

mod program;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use std::{env, fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::exec::Prefix;
use crate::{ISOLATED, SPINWIRE, complaint, json, output, watched};

use program::{AS_A_ROLE, Program, ROLE, SECRET};

#[track_caller]
fn assert_says(text: &str, start: &str, parts: &[&str]) {
    assert!(
        text.starts_with(start) && parts.iter().all(|it| text.contains(it)),
        "{start} {parts:?}\n{text}"
    );
}

#[test]
fn a_cycle_is_found_between_a_spinner_and_a_sleeper() {
    let [a, b] = &Program::pair("link receive:7 ready spin", "link receive:8 ready doze");
    let receive = format!(
        "{} waits in a receive from {} (its peer 1), tag 7\n",
        a.name(),
        b.name()
    );
    assert_says(
        &a.why(),
        "Stuck: ",
        &["wait for each other in a cycle", &receive],
    );
    let job = json(&mut b.asked("why"));
    assert!(
        job["verdict"] == "stuck" && job["causes"][0]["kind"] == "cycle",
        "{job}"
    );
    assert_eq!(job["processes"].as_array().unwrap().len(), 2);
}

#[test]
fn a_near_miss_comes_before_the_cycle_that_it_causes() {
    let [a, b] = &Program::pair(
        "link send:42 ready doze",
        "link receive:43 hold:1 ready nap",
    );
    let start = format!(
        "Stuck: a message has come to {}, but its tag differs",
        b.name()
    );
    let message = format!(
        "has an unreceived message from {} (its peer 1), tag 42, 1 MiB",
        a.name()
    );
    assert_says(&a.why(), &start, &[&message, "tag 43"]);
}

#[test]
fn a_process_that_does_not_poll_is_named_with_what_it_does() {
    for (step, what) in [
        ("block", "blocked on a lock, a channel or another thread"),
        ("compute", "computing"),
    ] {
        let [a, b] = &Program::pair("link receive:1 ready doze", &format!("link ready {step}"));
        let waits = format!("{} waits for {}, which is", a.name(), b.name());
        assert_says(&a.why(), &format!("Waiting: {waits} {what}"), &[]);
        b.signal(Signal::STOP);
        assert_says(&a.why(), &format!("Stuck: {waits} stopped"), &[]);
    }
}

#[test]
fn a_sender_with_no_credit_is_told_whose_messages_wait() {
    let [a, b] = &Program::pair("link ready flood:1", "link receive:2 hold:4 ready doze");
    let credit = format!(
        "{} is out of credit to send to {}, which has not received 4 messages",
        a.name(),
        b.name()
    );
    assert_says(&a.why(), "Stuck: ", &[&credit]);
}

#[test]
fn a_link_that_is_down_or_reconnecting_is_the_cause() {
    for (step, verdict, fault) in [
        ("send:1", "Waiting", "has broken, and is reconnecting"),
        ("ready", "Waiting", "is down: "),
    ] {
        let [mut server, mut client] =
            ["doze", &format!("link ready lose {step} ready doze")].map(Program::start);
        let socket = server.socket.clone();
        server.tell(&client.address);
        client.tell(&socket);
        client.hear();
        drop(server);
        assert_eq!(client.hear(), "lost");
        let _never_answers = TcpListener::bind(&socket).unwrap();
        client.tell("go on");
        client.hear();
        let link = format!(
            "the link from {} to the peer at {socket} over shm",
            client.name()
        );
        assert_says(&client.why(), &format!("{verdict}: {link} {fault}"), &[]);
    }
}

#[test]
fn a_dial_that_waits_for_a_busy_peer_is_no_fault_of_the_link() {
    let [a, b] = &Program::pair("send:1 ready doze", "ready block");
    let waits = format!(
        "Waiting: {} waits for {}, which is blocked",
        a.name(),
        b.name()
    );
    let text = a.why();
    assert!(
        text.starts_with(&waits) && !text.contains("dialled"),
        "{text}"
    );
}

/// A relay that stalls still acknowledges, so TCP sees nothing wrong at either end.
#[test]
fn a_link_that_does_not_deliver_is_the_cause_until_it_does() {
    let [mut server, mut client] =
        ["doze", "link ready pause inject:1 receive:2 ready doze"].map(|role| {
            let mut command = Command::new(env::current_exe().unwrap());
            Program::under(command.env("SPINWIRE_TRANSPORTS", "tcp"), role)
        });
    let (relay, gate) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        Arc::new(Mutex::new(())),
    );
    client.tell(&relay.local_addr().unwrap().to_string());
    let ends = [
        relay.accept().unwrap().0,
        TcpStream::connect(&server.socket).unwrap(),
    ];
    for at in 0..2 {
        let [mut from, mut to] = [at, 1 - at].map(|it| ends[it].try_clone().unwrap());
        let (gate, mut bytes) = (gate.clone(), [0; 4096]);
        thread::spawn(move || {
            while let Ok(len @ 1..) = from.read(&mut bytes) {
                drop(gate.lock());
                let _ = to.write_all(&bytes[..len]);
            }
        });
    }
    server.tell(&client.address);
    client.hear();
    let stalled = gate.lock();
    client.tell("go on");
    client.hear();
    let fault = "over tcp does not deliver, with 1 message on the way";
    let text = client.why();
    assert_says(&text, "Waiting: the link from ", &[fault]);
    assert!(!text.contains("Also"), "{text}");
    drop(stalled);
    let text = client.why();
    assert!(!text.contains("link"), "{text}");
}

/// Neither has used a `Job`, and the first knows the second only by its port.
#[test]
fn logs_and_errors_name_the_rank_and_the_host() {
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    for survivor in 0..2 {
        let mut pair = Vec::from_iter(["0", "1"].map(|rank| {
            let mut command = Command::new(env::current_exe().unwrap());
            command.envs([("PMI_RANK", rank), ("PMI_SIZE", "2")]);
            Program::under(command.stderr(Stdio::piped()), "link receive:1 ready fail")
        }));
        let (socket, address) = (pair[1].socket.clone(), pair[0].address.clone());
        pair[0].tell(&socket);
        pair[1].tell(&address);
        pair.iter_mut()
            .for_each(|it| assert_eq!(it.hear(), "ready"));
        let (mut job, name) = (
            pair.remove(survivor),
            format!("rank {} on {}", 1 - survivor, host.trim()),
        );
        drop(pair);
        assert_says(
            &job.hear(),
            &format!("a receive from {name} failed: the peer is down: "),
            &[],
        );
        let log = std::io::read_to_string(job.child.stderr.take().unwrap()).unwrap();
        assert_says(
            &log,
            "spinwire[",
            &[&format!(
                " rank {survivor}] error: lost the link to {name} at "
            )],
        );
    }
}

#[test]
fn a_peer_that_was_never_reached_is_named_by_its_address() {
    let mut client = Program::start("send:1 fail");
    let closed = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    client.tell(&closed.to_string());
    assert_says(
        &client.hear(),
        "a send to peer 1 on 127.0.0.1 failed: ",
        &[],
    );
}

#[test]
fn a_job_that_moves_raises_no_alarm_and_shows_in_top() {
    let [a, b] = &Program::pair(
        "link receive:9 ready flood:1",
        "link receive:1 ready drain:1",
    );
    assert_says(
        &a.why(),
        "Making progress: messages are moving.\n\nJob ",
        &[],
    );
    let sample = json(a.asked("top").args(["--interval", "500ms"]));
    let ranks = sample["jobs"][0]["ranks"].as_array().unwrap();
    let of = |it: &Program| {
        ranks
            .iter()
            .find(|rank| rank["pid"] == it.child.id())
            .unwrap()
    };
    let (peer, number) = (&of(a)["peers"][0], |it: &Value| it.as_f64().unwrap());
    assert!(
        peer["name"] == b.name() && peer["transport"] == "shm" && peer["posted"] == 1,
        "{sample}"
    );
    assert!(number(&peer["routes"]["eager-copy"]) > 0.0, "{sample}");
    let (messages, bytes) = (
        number(&peer["rates"]["messages_sent"]),
        number(&peer["rates"]["bytes_sent"]),
    );
    assert!(
        messages > 0.0 && (bytes / messages).round() == SECRET.len() as f64,
        "{sample}"
    );
    assert!(
        number(&of(b)["waiting"]) > number(&of(a)["waiting"])
            && number(&of(b)["peers"][0]["waiting"]) > number(&peer["waiting"]),
        "{sample}"
    );
}

#[test]
fn another_user_sees_nothing_and_the_setting_hides_a_process() {
    let mut hidden = Command::new(env::current_exe().unwrap());
    let hidden = Program::under(hidden.env("SPINWIRE_INSPECT", "off"), "doze");
    assert!(complaint(&mut hidden.asked("why")).contains("none of your jobs"));

    if !rustix::process::geteuid().is_root() {
        assert!(
            env::var_os("CI").is_none(),
            "only root can become another user"
        );
        return eprintln!("NOT RUN: only root can become another user");
    }
    let [a, _b] = &Program::pair("link receive:1 ready doze", "link ready doze");
    let as_nobody = |program: &str, arguments: &[&str]| {
        // The binary's own folder may be closed to that user.
        let mut command = Command::new(program);
        command
            .args(arguments)
            .stdin(fs::File::open(SPINWIRE).unwrap())
            .uid(65534)
            .gid(65534);
        command
    };
    let pid = a.child.id().to_string();
    assert!(
        complaint(&mut as_nobody("/proc/self/fd/0", &["why", &pid])).contains("none of your jobs")
    );
    let listed = as_nobody("ls", &[&format!("/proc/{pid}/fd")])
        .output()
        .unwrap();
    assert!(
        !listed.status.success(),
        "its notice and its socket are open to others"
    );
    assert_says(&a.why(), "Waiting: ", &["polling, with nothing pending"]);
}

/// Each rank has a PID namespace of its own, so only the network leads from one to the other.
#[test]
fn the_ranks_of_a_job_find_each_other_with_no_exec() {
    let mut command = watched(ISOLATED);
    command.args("mpiexec.mpich -n 2 unshare --pid --fork --mount-proc --kill-child".split(' '));
    command
        .arg(env::current_exe().unwrap())
        .args(AS_A_ROLE)
        .env(ROLE, "rank");
    let printed = String::from_utf8(command.output().unwrap().stdout).unwrap();
    let cause = "Stuck: rank 0 waits in a barrier on a group of 2, which rank 1 has not entered.";
    assert_says(
        &printed,
        "",
        &[cause, "rank 1 waits in a receive from rank 0, tag 3"],
    );
}

/// The stand-in for ssh leaves the PID namespace in which the first `why` sees no job.
#[test]
fn another_host_is_asked_through_ssh() {
    let [a, _b] = &Program::pair("link receive:7 ready doze", "link receive:8 ready doze");
    let folder = tempfile::tempdir().unwrap();
    let script = r#"mkfifo line answer
        echo 'shift; echo "$*" >line; cat answer' >ssh
        (sh -c "$(cat line)" >answer) &
        why() { unshare $UNSHARE --pid --fork --mount-proc "$0" why "$@"; }
        why "$1" --host far --ssh 'sh ssh' && ! why "$1""#;
    let mut command = watched("sh");
    command
        .args(["-c", script, SPINWIRE, &a.child.id().to_string()])
        .current_dir(&folder);
    command.env(
        "UNSHARE",
        if rustix::process::geteuid().is_root() {
            ""
        } else {
            "--map-root-user"
        },
    );
    assert_says(&output(&mut command), "Stuck: ", &["in a cycle"]);
}

/// `spinwire exec` with these options, in a network of its own, and its one process.
fn exec(prefix: &Prefix, options: &[&str], role: &str) -> Program {
    start(exec_command(prefix, options), role)
}

fn exec_command(prefix: &Prefix, options: &[&str]) -> Command {
    let mut command = Command::new(ISOLATED);
    command
        .arg(prefix.at("bin/spinwire"))
        .arg("exec")
        .args(options)
        .arg(env::current_exe().unwrap());
    command
        .current_dir(prefix.at(""))
        .envs(["HOME", "TMPDIR"].map(|it| (it, prefix.at(""))));
    command
}

fn start(mut command: Command, role: &str) -> Program {
    let mut program = Program::under(command.stderr(Stdio::piped()), role);
    program.tell(&program.address.clone());
    program
}

#[test]
fn a_stall_and_the_time_limit_are_explained_and_a_killed_job_has_its_report() {
    let prefix = Prefix::new();
    let options = ["--stall", "1", "--report", "r.json", "--report", "r.html"];
    let mut job = exec(&prefix, &options, "inject:1 receive:2 doze");
    let mut log = BufReader::new(job.child.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap);
    assert_eq!(log.next().unwrap(), "spinwire: nothing has moved for 1s.");
    assert_says(&log.next().unwrap(), "Stuck: a message has come", &[]);
    job.signal(Signal::TERM);
    assert_says(
        &Vec::from_iter(log).join("\n"),
        "",
        &[
            "spinwire: the job is being ended",
            "\nStuck: a message has come",
        ],
    );
    job.child.wait().unwrap();
    let report: Value = fs::read_to_string(prefix.at("r.json"))
        .unwrap()
        .parse()
        .unwrap();
    let (rank, size) = (&report["ranks"][0], &report["sizes"][0]);
    assert!(
        rank["bytes_sent"] == SECRET.len() && rank["is_final"] == false,
        "{report}"
    );
    assert!(size["least"] == 16 && size["messages"] == 1, "{report}");
    assert!(
        fs::read_to_string(prefix.at("r.html"))
            .unwrap()
            .contains("There was no last word from process")
    );
}

#[test]
fn a_batch_job_that_gets_only_sigkill_leaves_its_cause_and_its_report() {
    let prefix = Prefix::new();
    let end = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() + 15;
    let options = ["--stall", "10m", "--report", "r.json"];
    let mut command = exec_command(&prefix, &options);
    command.env("SLURM_JOB_END_TIME", end.to_string());
    let mut job = start(command, "inject:1 receive:2 doze");
    let mut log = BufReader::new(job.child.stderr.take().unwrap()).lines();
    let mut line = || log.next().unwrap().unwrap();
    assert_eq!(line(), "spinwire: the job is near its time limit.");
    // A program that is slow to start is first told of as idle.
    while !line().starts_with("Stuck: a message has come") {}
    let read = || {
        fs::read_to_string(prefix.at("r.json"))
            .ok()?
            .parse::<Value>()
            .ok()
    };
    while read().is_none_or(|report| report["ranks"][0]["bytes_sent"] != SECRET.len()) {
        // The program ends by itself within a minute.
        assert_eq!(job.child.try_wait().unwrap(), None, "no report was written");
        thread::sleep(Duration::from_millis(10));
    }
    job.signal(Signal::KILL);
    job.child.wait().unwrap();
    let report = read().unwrap();
    assert_eq!(report["ending"], "unfinished");
    assert_eq!(report["ranks"][0]["bytes_sent"], SECRET.len());
}

#[test]
fn a_child_that_has_inherited_a_rank_and_ended_is_not_taken_for_it() {
    let prefix = Prefix::new();
    let mut job = exec(
        &prefix,
        &["env", "PMI_RANK=0", "PMI_SIZE=1"],
        "child ready doze",
    );
    job.hear();
    let job = json(&mut job.asked("why"));
    let processes = job["processes"].as_array().unwrap();
    kill_process(
        Pid::from_raw(processes[0]["pid"].as_i64().unwrap() as i32).unwrap(),
        Signal::KILL,
    )
    .unwrap();
    assert!(
        processes.len() == 1 && processes[0]["state"] == "idle",
        "{job}"
    );
}

#[test]
fn sigkill_leaves_nothing_behind() {
    let (prefix, elsewhere) = (Prefix::new(), Prefix::new());
    let report = elsewhere.at("r.html");
    let mut job = exec(
        &prefix,
        &["--report", report.to_str().unwrap(), "--stall", "1h"],
        "ready doze",
    );
    job.hear();
    let pid = json(&mut job.asked("why"))["processes"][0]["pid"]
        .as_i64()
        .unwrap();
    let links = fs::read_dir(format!("/proc/{pid}/fd"))
        .unwrap()
        .filter_map(|it| it.unwrap().path().read_link().ok());
    let files = Vec::from_iter(
        links
            .map(|it| it.display().to_string())
            .filter(|it| it.contains("spinwire")),
    );
    assert!(
        !files.is_empty() && files.iter().all(|it| it.ends_with(" (deleted)")),
        "{files:?}"
    );
    job.signal(Signal::STOP);
    kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).unwrap();
    drop(job);
    assert_eq!(
        fs::read_dir(prefix.at("")).unwrap().count(),
        2,
        "only bin and lib"
    );
}

#[test]
fn a_report_keeps_its_file_s_mode_and_a_full_disk_keeps_the_old_one() {
    let prefix = Prefix::new();
    let script = r#"mkdir disk; mount -t tmpfs -o size=64k tmpfs disk; cd disk
        umask 022; : >r.html; chmod 664 r.html
        "$0" exec --report r.html true; stat -c %a r.html
        echo old >r.html; ! cat /dev/zero >rest
        "$0" exec --report r.html true 2>&1; cat r.html"#;
    let mut command = watched("unshare");
    command
        .args(["--map-root-user", "--mount", "sh", "-ec", script])
        .arg(prefix.at("bin/spinwire"))
        .current_dir(prefix.at(""));
    let parts = ["cannot write the report", "No space left", "\nold\n"];
    assert_says(&output(&mut command), "664\n", &parts);
}

#[test]
fn options_that_cannot_work_are_refused_before_the_job_starts() {
    let prefix = Prefix::new();
    for (words, cause) in [
        (
            "--report missing/r.html true",
            "cannot write missing/r.html",
        ),
        ("--report bin true", "is a folder"),
        ("--stall 1m sbatch job.sh", "in the script"),
    ] {
        let mut command = prefix.spinwire();
        command
            .arg("exec")
            .args(words.split(' '))
            .current_dir(prefix.at(""));
        assert_says(&complaint(&mut command), "spinwire: ", &[cause]);
    }
}
