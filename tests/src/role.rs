//! One process of a scenario, and its end of the side channel.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;
use std::{fs, process};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use spinwire::{Address, Config, Endpoint, Peer};

use crate::channel::{self, Notice, Request, Stage};
use crate::{Node, Scenario, Variant, network, node, scale};

/// The director gives each role its socket as standard input.
static SOCKET: LazyLock<UnixStream> = LazyLock::new(|| {
    io::stdin()
        .as_fd()
        .try_clone_to_owned()
        .expect("the side channel")
        .into()
});
static INBOX: LazyLock<Mutex<Inbox>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Inbox {
    unparsed: Vec<u8>,
    told: HashMap<usize, VecDeque<Value>>,
    done: bool,
}

/// Sleeps until the side channel or one of `others` is readable. Returns whether the channel is.
pub(crate) fn doze(others: &[BorrowedFd<'_>], timeout: Option<Duration>) -> bool {
    let all = [SOCKET.as_fd()].into_iter().chain(others.iter().copied());
    let mut all: Vec<_> = all
        .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
        .collect();
    let timeout = timeout.map(|timeout| Timespec::try_from(timeout).expect("a short timeout"));
    poll(&mut all, timeout.as_ref()).is_ok() && !all[0].revents().is_empty()
}

/// Takes in what the director has sent. Panics if the test has failed elsewhere.
#[track_caller]
pub(crate) fn read_notices() {
    let mut inbox = INBOX.lock().unwrap();
    // Another thread of this role may have read it first.
    if !doze(&[], Some(Duration::ZERO)) {
        return;
    }
    let mut bytes = [0; 4096];
    let len = (&*SOCKET).read(&mut bytes).expect("the side channel");
    assert!(len > 0, "the director has gone");
    inbox.unparsed.extend(&bytes[..len]);
    while let Some(end) = inbox.unparsed.iter().position(|&byte| byte == b'\n') {
        let line: Vec<u8> = inbox.unparsed.drain(..=end).collect();
        match serde_json::from_slice(&line).expect("a notice") {
            Notice::Told(from, value) => inbox.told.entry(from).or_default().push_back(value),
            Notice::Done => inbox.done = true,
            Notice::Abort => panic!("was waiting here when the test was ended"),
        }
    }
}

pub(crate) fn ask(request: &Request) {
    // The lock keeps two threads' lines apart.
    let _inbox = INBOX.lock().unwrap();
    channel::write(&SOCKET, request).expect("the side channel");
}

pub(crate) fn take_done() -> Option<()> {
    std::mem::take(&mut INBOX.lock().unwrap().done).then_some(())
}

#[track_caller]
fn block_on<T>(mut ready: impl FnMut() -> Option<T>) -> T {
    loop {
        if let Some(value) = ready() {
            return value;
        }
        doze(&[], None);
        read_notices();
    }
}

#[track_caller]
fn call(request: &Request) {
    ask(request);
    block_on(take_done);
}

/// The whole life of a role's process.
pub(crate) fn play(scenario: &Scenario, variant: Variant, id: usize, life: usize) {
    LazyLock::force(&SOCKET);
    spinwire::log_to_stderr();
    variant.enter();
    let (count, namespaces) = (scenario.roles, scenario.namespaces);
    let script = || {
        (scenario.script)(Role {
            id,
            count,
            life,
            variant,
            namespaces,
        });
        node::check_all();
    };
    if std::panic::catch_unwind(script).is_err() {
        node::dump_all();
        process::exit(101);
    }
}

/// One process of a scenario. Its methods wait without polling any endpoint; those of the same
/// name on a [`Node`] keep that endpoint polled.
#[derive(Clone, Copy, Debug)]
pub struct Role {
    /// Which role this is, from zero.
    pub id: usize,
    /// How many roles there are.
    pub count: usize,
    /// How many times this role has been [restarted](Role::restart).
    pub life: usize,
    /// The variant that is being run.
    pub variant: Variant,
    namespaces: bool,
}

impl Role {
    /// The other role of a pair.
    pub fn other(self) -> usize {
        self.id ^ 1
    }

    /// The ids of all other roles.
    pub fn others(self) -> impl Iterator<Item = usize> {
        (0..self.count).filter(move |&id| id != self.id)
    }

    /// The variant's settings, on loopback unless the role has a namespace of its own.
    pub fn config(self) -> Config {
        let config = self.variant.config().connect_timeout(scale::seconds(4));
        let config = config
            .peer_timeout(scale::seconds(15))
            .cancel_grace(scale::seconds(1));
        match self.namespaces {
            true => config,
            false => config.bind(Ipv4Addr::LOCALHOST.into()),
        }
    }

    /// Opens an endpoint.
    #[track_caller]
    pub fn open(self, config: Config) -> Node {
        match Endpoint::open(config) {
            Ok(endpoint) => Node::new(self, endpoint),
            Err(error) => panic!("cannot open an endpoint: {error}"),
        }
    }

    /// Opens an endpoint in every role, and returns a handle for each, by id. Nothing is dialled.
    #[track_caller]
    pub fn mesh(self, config: Config) -> (Node, Vec<Peer>) {
        let mut node = self.open(config);
        (0..self.count).for_each(|id| self.tell_address(id, node.address()));
        let addresses: Vec<_> = (0..self.count).map(|id| self.hear_address(id)).collect();
        let peers = addresses
            .iter()
            .map(|address| node.peer(address).unwrap())
            .collect();
        (node, peers)
    }

    /// A [`mesh`](Role::mesh) of two.
    #[track_caller]
    pub fn pair(self, config: Config) -> (Node, Peer) {
        let (node, peers) = self.mesh(config);
        (node, peers[self.other()])
    }

    /// A [`pair`](Role::pair) whose link is up, and has carried a message each way.
    #[track_caller]
    pub fn linked_pair(self, config: Config) -> (Node, Peer) {
        let (mut node, peer) = self.pair(config);
        node.greet(peer, self.id == 0);
        node.barrier();
        (node, peer)
    }

    /// Sends a value over the side channel. Values from one role arrive in order.
    pub fn tell(self, to: usize, value: impl Serialize) {
        ask(&Request::Tell(
            to,
            serde_json::to_value(value).expect("a plain value"),
        ));
    }

    /// The next value from that role, if it has been read from the side channel yet.
    #[track_caller]
    pub(crate) fn heard<T: DeserializeOwned>(self, from: usize) -> Option<T> {
        let value = INBOX.lock().unwrap().told.get_mut(&from)?.pop_front()?;
        Some(serde_json::from_value(value).expect("the type that was told"))
    }

    /// The next value from that role, if there is one.
    #[track_caller]
    pub fn try_hear<T: DeserializeOwned>(self, from: usize) -> Option<T> {
        read_notices();
        self.heard(from)
    }

    /// Waits for the next value from that role.
    #[track_caller]
    pub fn hear<T: DeserializeOwned>(self, from: usize) -> T {
        block_on(|| self.heard(from))
    }

    /// [Tells](Role::tell) an address.
    pub fn tell_address(self, to: usize, address: &Address) {
        self.tell(to, address.to_string());
    }

    /// [Hears](Role::hear) an address.
    #[track_caller]
    pub fn hear_address(self, from: usize) -> Address {
        self.hear::<String>(from).parse().expect("an address")
    }

    /// Waits until every living role is at a barrier, or has finished.
    #[track_caller]
    pub fn barrier(self) {
        call(&Request::Barrier(Stage::Script));
    }

    /// Sends SIGSTOP to a role, and returns once it has stopped.
    pub fn stop(self, id: usize) {
        call(&Request::Stop(id));
    }

    /// Sends SIGCONT to a role.
    pub fn resume(self, id: usize) {
        call(&Request::Resume(id));
    }

    /// Sends SIGKILL to a role, and returns once it is dead. Barriers no longer wait for it.
    pub fn kill(self, id: usize) {
        call(&Request::Kill(id));
    }

    /// Kills a role if it lives, and starts its function again with the next [`life`](Role::life).
    pub fn restart(self, id: usize) {
        call(&Request::Restart(id));
    }

    /// Runs a shell script in this role's network namespace, and returns what it printed.
    #[track_caller]
    pub fn shell(self, script: &str) -> String {
        assert!(self.namespaces, "this scenario has no namespaces");
        network::shell(script).unwrap_or_else(|report| panic!("{report}"))
    }

    /// Runs a shell script in the router's network namespace.
    pub fn shell_on_router(self, script: &str) {
        call(&Request::OnRouter(script.to_owned()));
    }

    /// Joins a pair of roles directly too, as `eth1` at `10.1.0.<id + 1>`. Both call it.
    #[track_caller]
    pub fn add_second_network(self) {
        if self.id == 0 {
            let other: u32 = self.hear(1);
            self.shell(&format!(
                "ip link add eth1 type veth peer name eth1 netns {other}"
            ));
        } else {
            self.tell(0, process::id());
        }
        self.barrier();
        self.shell(&format!(
            "ip address add 10.1.0.{}/24 dev eth1; ip link set eth1 up
             until ip link show eth1 | grep -q 'state UP'; do sleep 0.02; done",
            self.id + 1
        ));
    }

    /// Loads nftables rules in this role's network namespace.
    #[track_caller]
    pub fn nft(self, rules: &str) {
        self.shell(&nft_script(rules));
    }

    /// Loads nftables rules in the router's network namespace.
    pub fn nft_on_router(self, rules: &str) {
        self.shell_on_router(&nft_script(rules));
    }

    /// All that this role has printed so far, with the library's warnings.
    pub fn output(self) -> String {
        fs::read_to_string("/proc/self/fd/2").expect("the role's output")
    }
}

fn nft_script(rules: &str) -> String {
    format!("nft -f - <<'END_OF_RULES'\n{rules}\nEND_OF_RULES")
}
