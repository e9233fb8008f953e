//! The programs that are asked about: this test binary again, playing a role.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process};
use spinwire::{Address, Collective, Config, Endpoint, Job, Tag};

use crate::{SPINWIRE, loopback, output, watched};

pub const ROLE: &str = "WHY_TEST_ROLE";
pub const AS_A_ROLE: [&str; 3] = [
    "--exact",
    "why::program::a_program_plays_its_role",
    "--nocapture",
];
const LIFE: Duration = Duration::from_secs(60);
pub const SECRET: &[u8] = b"a secret payload";

fn poll_for(endpoint: &mut Endpoint, time: Duration, mut between: impl FnMut(&mut Endpoint)) {
    let end = Instant::now() + time;
    while Instant::now() < end {
        endpoint.poll();
        between(endpoint);
    }
}

fn poll_until(endpoint: &mut Endpoint, is_over: impl Fn(&mut Endpoint) -> bool) {
    let end = Instant::now() + LIFE;
    while !is_over(endpoint) {
        assert!(Instant::now() < end, "the watchdog has fired");
        endpoint.poll();
    }
}

fn doze(endpoint: &mut Endpoint) {
    while endpoint.next_completion().is_some() {}
    endpoint.sleep(Some(LIFE));
}

/// A role is a list of steps. The test's own process has none.
#[test]
fn a_program_plays_its_role() {
    let Ok(role) = env::var(ROLE) else {
        let stats = serde_json::to_value(Endpoint::open(loopback()).unwrap().stats()).unwrap();
        assert!(stats["traffic"]["routes"].is_object() && stats["longest_turn_ns"].is_u64());
        return assert!(
            stats["links"]["shm"] == 0 && stats["driver"].is_string(),
            "{stats}"
        );
    };
    // SAFETY: it only sets a timer, whose signal ends a program that hangs.
    unsafe { libc::alarm(LIFE.as_secs() as u32) };
    if role == "rank" {
        return play_a_rank();
    }
    let mut endpoint =
        Endpoint::open(loopback().connect_timeout(LIFE).unexpected_headers(4)).unwrap();
    println!(
        "\n> {} {}",
        endpoint.address(),
        endpoint.address().sockets()[0]
    );
    let mut lines = std::io::stdin().lines().map(Result::unwrap);
    let address = lines.next().map_or(endpoint.address().clone(), |it| {
        it.parse::<Address>().unwrap()
    });
    let peer = endpoint.peer(&address).unwrap();
    for step in role.split(' ') {
        let (verb, tag) = step
            .split_once(':')
            .map_or((step, Tag(0)), |it| (it.0, Tag(it.1.parse().unwrap())));
        match verb {
            "link" => {
                endpoint.connect(peer).unwrap();
                poll_until(&mut endpoint, |it| {
                    it.peer_stats(peer).unwrap().transport.is_some()
                });
            }
            "hold" => poll_until(&mut endpoint, |it| {
                it.stats().in_use.unexpected_messages as u64 == tag.0
            }),
            "receive" => drop(
                endpoint
                    .receive(peer, tag, endpoint.buffer(64).unwrap())
                    .unwrap(),
            ),
            "inject" => endpoint.inject(peer, tag, SECRET).unwrap(),
            "send" => drop(
                endpoint
                    .send(peer, tag, endpoint.buffer(1 << 20).unwrap())
                    .unwrap(),
            ),
            "lose" => {
                poll_until(&mut endpoint, |it| it.next_event().is_some());
                println!("> lost");
                lines.next();
            }
            "pause" => drop(lines.next()),
            "fail" => loop {
                endpoint.poll();
                if let Some(Err(failure)) = endpoint.next_completion().map(|it| it.check()) {
                    drop(endpoint);
                    return println!("> {failure:?}");
                }
            },
            "child" => {
                let mut child = Command::new(env::current_exe().unwrap());
                output(child.args(AS_A_ROLE).env(ROLE, "nod").stdin(Stdio::null()));
            }
            "nod" => thread::sleep(Duration::from_millis(300)),
            "ready" => println!("> ready"),
            "spin" => poll_for(&mut endpoint, LIFE, |_| {}),
            "doze" => poll_for(&mut endpoint, LIFE, doze),
            "nap" => poll_for(&mut endpoint, LIFE, |_| {
                thread::sleep(Duration::from_millis(20))
            }),
            "block" => thread::park_timeout(LIFE),
            "compute" => {
                let end = Instant::now() + LIFE;
                while Instant::now() < end {}
            }
            "flood" => poll_for(&mut endpoint, LIFE, |it| {
                let _ = it.inject(peer, tag, SECRET);
                thread::sleep(Duration::from_millis(1));
            }),
            "drain" => poll_for(&mut endpoint, LIFE, |it| {
                while it.next_completion().is_some() {
                    it.receive(peer, tag, it.buffer(64).unwrap()).unwrap();
                }
                it.sleep(Some(LIFE));
            }),
            _ => panic!("no step {step}"),
        }
    }
}

/// Rank 1 stays out of a barrier. Rank 0 asks why from another thread, and then ends the job.
fn play_a_rank() {
    let (mut job, mut endpoint) = (
        Job::from_env().unwrap(),
        Endpoint::open(Config::default()).unwrap(),
    );
    let (world, first) = (
        job.group(&mut endpoint).unwrap(),
        job.peers(&mut endpoint).unwrap()[0],
    );
    world.run(&mut endpoint, Collective::barrier()).unwrap();
    if job.rank() == 1 {
        endpoint
            .receive(first, Tag(3), endpoint.buffer(8).unwrap())
            .unwrap();
        poll_for(&mut endpoint, LIFE, doze);
    }
    thread::spawn(|| {
        println!("{}", output(Command::new(SPINWIRE).arg("why")));
        std::process::exit(1)
    });
    let _ = world.run(&mut endpoint, Collective::barrier());
}

pub struct Program {
    pub child: Child,
    pub output: BufReader<ChildStdout>,
    pub address: String,
    pub socket: String,
}

impl Program {
    pub fn start(role: &str) -> Program {
        Program::under(&mut Command::new(env::current_exe().unwrap()), role)
    }

    pub fn under(command: &mut Command, role: &str) -> Program {
        command
            .args(AS_A_ROLE)
            .env(ROLE, role)
            .env("SPINWIRE_KEY", "sesame");
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (output, address, socket) = (
            BufReader::new(child.stdout.take().unwrap()),
            "".into(),
            "".into(),
        );
        let mut program = Program {
            child,
            output,
            address,
            socket,
        };
        let line = program.hear();
        (program.address, program.socket) = line
            .split_once(' ')
            .map(|it| (it.0.into(), it.1.into()))
            .unwrap();
        program
    }

    pub fn hear(&mut self) -> String {
        let mut lines = (&mut self.output).lines().map(Result::unwrap);
        lines
            .find_map(|it| Some(it.strip_prefix("> ")?.into()))
            .expect("it has ended")
    }

    pub fn tell(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    /// Two that know each other, once both are ready.
    pub fn pair(one: &str, other: &str) -> [Program; 2] {
        let mut pair = [one, other].map(Program::start);
        for at in 0..2 {
            let address = pair[1 - at].address.clone();
            pair[at].tell(&address);
        }
        pair.iter_mut()
            .for_each(|it| assert_eq!(it.hear(), "ready"));
        pair
    }

    pub fn name(&self) -> String {
        format!("process {}", self.child.id())
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn asked(&self, subcommand: &str) -> Command {
        let mut command = watched(SPINWIRE);
        command.args([subcommand, &self.child.id().to_string()]);
        command
    }

    pub fn why(&self) -> String {
        let (began, text) = (Instant::now(), output(&mut self.asked("why")));
        assert!(
            began.elapsed() < Duration::from_secs(2),
            "{:?}",
            began.elapsed()
        );
        assert!(
            !text.contains("secret") && !text.contains("sesame") && !text.contains("spinwire:"),
            "{text}"
        );
        text
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
