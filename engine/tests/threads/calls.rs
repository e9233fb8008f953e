//! Clients and servers. Where one must stop or die, it is a process of its own.

use std::io::{BufRead, BufReader};
use std::pin::Pin;
use std::process::{Child, Command, Stdio};
use std::task::{Context, Waker};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use spinwire::calls::{Bytes, Call, CallError, Client, MAX_BODY, Server};
use spinwire::{Address, Error, Idle, Peer, Rights, Transport, block_on};

use super::{PATIENCE, config, on_each_transport};

const BRIEF: Duration = Duration::from_millis(50);

fn open(transport: Transport) -> (Server, Client, Peer) {
    let config = config(transport, Idle::Sleep, 1);
    let server = Server::open(config.clone()).unwrap();
    let client = Client::open(config.firewalled(true)).unwrap();
    let peer = client.peer(server.address()).unwrap();
    (server, client, peer)
}

fn bytes(len: usize) -> Bytes {
    (0..len).map(|at| ((at + len) % 251) as u8).collect()
}

/// Sends the request, and then leaves the future alone.
fn start(mut call: Call) -> Call {
    let polled = Pin::new(&mut call).poll(&mut Context::from_waker(Waker::noop()));
    assert!(polled.is_pending(), "{polled:?}");
    call
}

fn eventually(condition: impl Fn() -> bool) {
    while !condition() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// This test program, running `other_process`. It is killed when this is dropped.
struct Other(Child);

impl Other {
    /// Returns the address of its server. With `callee`, it also calls that.
    fn start(transport: Transport, callee: Option<&Address>) -> (Other, Address) {
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args([
                "calls::other_process",
                "--exact",
                "--ignored",
                "--nocapture",
            ])
            .env("OTHER_TRANSPORT", transport.to_string())
            .envs(callee.map(|address| ("OTHER_CALLEE", address.to_string())))
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        let address = lines.find_map(|line| line.unwrap().split_once("at ")?.1.parse().ok());
        (Other(child), address.unwrap())
    }

    fn stop(&self) {
        let pid = Pid::from_child(&self.0);
        kill_process(pid, Signal::STOP).unwrap();
        waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
    }
}

impl Drop for Other {
    fn drop(&mut self) {
        self.0.kill().and(self.0.wait()).unwrap();
    }
}

#[test]
#[ignore = "the other tests run it as their peer"]
fn other_process() {
    let Ok(transport) = std::env::var("OTHER_TRANSPORT") else {
        return;
    };
    let (server, client, _) = open(transport.parse().unwrap());
    let region = client
        .domain()
        .register(vec![7u8; 8], Rights::READ)
        .unwrap();
    let _call = std::env::var("OTHER_CALLEE").map(|callee| {
        let callee = client.peer(&callee.parse().unwrap()).unwrap();
        start(client.call(callee, 1, "").expose(&region))
    });
    println!("at {}", server.address());
    std::thread::spawn(move || {
        loop {
            let request = block_on(server.accept());
            let echo = request.body().clone();
            request.reply(echo);
        }
    });
    std::thread::sleep(PATIENCE);
}

#[test]
fn tasks_on_several_threads_get_their_own_replies() {
    on_each_transport(|transport| {
        let (_, client, _) = open(transport);
        let (_other, address) = Other::start(transport, None);
        let peer = client.peer(&address).unwrap();
        let task = move |client: Client, task: usize| async move {
            for round in 0..200 {
                let len = [task, 5000 + task, 600_000 + task][round / 90];
                assert!(client.call(peer, 1, bytes(len)).await.unwrap() == bytes(len));
            }
        };
        let run = |first: usize| {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .build()
                .unwrap();
            let tasks = (first..first + 8).map(|it| runtime.spawn(task(client.clone(), it)));
            (Vec::from_iter(tasks).into_iter()).for_each(|it| runtime.block_on(it).unwrap());
        };
        std::thread::scope(|threads| _ = [0, 8].map(|first| threads.spawn(move || run(first))));
        assert_eq!(client.stats().links_over(transport), 1);
    });
}

#[test]
fn requests_are_answered_in_any_order_and_way() {
    on_each_transport(|transport| {
        let (server, client, peer) = open(transport);
        let methods = [0, 1, 2, u32::MAX];
        let calls = methods.map(|method| start(client.call(peer, method, "question")));
        let [a, b, c, d] = methods.map(|_| block_on(server.accept()));
        assert_eq!([&a, &b, &c, &d].map(|it| it.method()), methods);
        assert_eq!(d.body(), "question");
        d.reply("answer");
        c.refuse("no");
        b.reply(vec![0; MAX_BODY + 1]);
        drop((a, server));
        let [a, b, c, d] = calls.map(block_on);
        assert_eq!(
            [a, b],
            [Err(CallError::Unanswered), Err(CallError::TooLong)]
        );
        assert_eq!(
            [c, d],
            [Err(CallError::Refused("no".into())), Ok("answer".into())]
        );
        let too_long = client.call(peer, 0, vec![0; MAX_BODY + 1]);
        assert_eq!(block_on(too_long), Err(CallError::TooLong));
    });
}

/// These are more than a server holds, and more than an endpoint keeps for their receives.
#[test]
fn a_flood_of_calls_waits_and_none_is_lost() {
    on_each_transport(|transport| {
        let (server, client, peer) = open(transport);
        let calls = Vec::from_iter((0..80_000).map(|it| start(client.call(peer, it, ""))));
        eventually(|| server.stats().in_use.unexpected_messages > 60_000);
        for _ in &calls {
            let request = block_on(server.accept());
            let answer = request.method().to_string();
            request.reply(answer);
        }
        for (method, call) in calls.into_iter().enumerate() {
            assert_eq!(block_on(call).unwrap(), method.to_string());
        }
    });
}

/// Four requests fill the server by their bytes.
#[test]
fn a_full_server_forgets_a_call_that_was_dropped_while_it_waited() {
    on_each_transport(|transport| {
        let (server, client, peer) = open(transport);
        let longest = Bytes::from(vec![0; MAX_BODY]);
        let _calls = [0; 4].map(|_| start(client.call(peer, 0, longest.clone())));
        let requests = [0; 4].map(|_| block_on(server.accept()));
        let dropped = start(client.call(peer, 1, ""));
        eventually(|| server.stats().in_use.unexpected_messages == 1);
        drop(dropped);
        let _wanted = start(client.call(peer, 2, ""));
        eventually(|| server.stats().in_use.unexpected_messages == 2);
        drop(requests);
        assert_eq!(block_on(server.accept()).method(), 2);
    });
}

#[test]
fn calls_that_never_left_take_no_memory_once_dropped() {
    on_each_transport(|transport| {
        let (_, client, _) = open(transport);
        let (other, address) = Other::start(transport, None);
        let peer = client.peer(&address).unwrap();
        assert_eq!(block_on(client.call(peer, 1, "x")).unwrap(), "x");
        other.stop();
        let flood = |count| (0..count).for_each(|_| drop(start(client.call(peer, 1, ""))));
        flood(80_000);
        let held = client.stats().in_use.operations;
        flood(10_000);
        eventually(|| client.stats().in_use.operations <= held);
    });
}

#[test]
fn a_server_reaches_only_what_is_exposed() {
    on_each_transport(|transport| {
        const LEN: usize = 1 << 20;
        let (server, client, peer) = open(transport);
        let region = (client.domain()).register(bytes(LEN).to_vec(), Rights::READ_WRITE);
        let region = region.unwrap();
        let _call = start(client.call(peer, 1, "body").expose(&region));
        let request = block_on(server.accept());
        assert_eq!(
            (&request.body()[..], request.exposed_len()),
            (&b"body"[..], LEN)
        );
        assert!(block_on(request.pull(3..LEN, PATIENCE)).unwrap() == bytes(LEN)[3..]);
        block_on(request.push(1, bytes(LEN - 1), PATIENCE)).unwrap();
        let beyond = block_on(request.pull(1..LEN + 1, PATIENCE));
        assert_eq!(beyond, Err(Error::OutOfBounds.into()));

        let closing = region.deregister();
        eventually(|| closing.is_done());
        assert!(closing.finish().unwrap().unwrap()[1..] == bytes(LEN - 1));
        let closed = block_on(request.pull(0..1, PATIENCE));
        assert_eq!(closed, Err(Error::RegionClosed.into()));
        assert_eq!(server.stats().traffic.dials, 0);
    });
}

#[test]
fn a_call_that_is_dropped_or_late_is_cancelled_and_leaves_nothing() {
    on_each_transport(|transport| {
        let (server, client, peer) = open(transport);
        let dropped = start(client.call(peer, 1, ""));
        let mut request = block_on(server.accept());
        assert!(!request.is_cancelled());
        drop(dropped);
        block_on(request.cancelled());

        let late = client.call(peer, 2, "").timeout(BRIEF);
        assert_eq!(block_on(late), Err(CallError::TimedOut));
        eventually(|| server.stats().traffic.messages_received == 4);

        // These replies race their cancels.
        for len in [0, 100_000, 1 << 20].repeat(20) {
            let call = start(client.call(peer, 3, ""));
            let (request, reply) = (block_on(server.accept()), bytes(len));
            assert_eq!(request.method(), 3);
            drop(call);
            request.reply(reply);
        }
        // What stays is each side's watch on the other, and the client's alarm.
        for stats in [&(|| client.stats()) as &dyn Fn() -> _, &|| server.stats()] {
            eventually(|| {
                stats().in_use.operations <= 2 && stats().in_use.unexpected_messages == 0
            });
        }
    });
}

#[test]
fn a_stopped_server_is_a_timeout_and_a_dead_one_an_error() {
    on_each_transport(|transport| {
        let (_, client, _) = open(transport);
        let (other, address) = Other::start(transport, None);
        let peer = client.peer(&address).unwrap();
        assert_eq!(block_on(client.call(peer, 1, "x")).unwrap(), "x");
        other.stop();
        let patient = start(client.call(peer, 1, ""));
        let late = block_on(client.call(peer, 1, bytes(1 << 20)).timeout(BRIEF));
        assert_eq!(late, Err(CallError::TimedOut));
        drop(other);
        for call in [patient, client.call(peer, 1, "")] {
            let failure = block_on(call);
            assert!(
                matches!(failure, Err(CallError::Failed(Error::PeerDown(_)))),
                "{failure:?}"
            );
        }
    });
}

#[test]
fn a_stopped_client_is_a_timeout_and_a_dead_one_is_forgotten() {
    on_each_transport(|transport| {
        let (server, ..) = open(transport);
        let (other, _) = Other::start(transport, Some(server.address()));
        let mut request = block_on(server.accept());
        assert_eq!(block_on(request.pull(0..8, PATIENCE)).unwrap(), [7; 8][..]);
        other.stop();
        assert_eq!(
            block_on(request.pull(0..8, BRIEF)),
            Err(CallError::TimedOut)
        );
        drop(other);
        block_on(request.cancelled());
        drop(request);
        eventually(|| server.stats().in_use == Default::default());
    });
}
