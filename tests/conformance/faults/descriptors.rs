//! Running short of file descriptors.

use std::fs::{self, File};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};
use spinwire::{Driver, Endpoint, Level, Operation, Rights, Tag};
use spinwire_tests::{Node, Role, Scenario, Variant, pattern, scale, scenario};

use super::{assert_within, each_driver, each_path};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(churn_leaks_no_descriptors)
            .seconds(120)
            .only(Variant::is_plain),
        scenario!(full_listener_backs_off_and_recovers).only(each_path),
        scenario!(last_descriptors_work_or_name_the_limit).only(each_path),
        scenario!(strangers_cannot_take_every_descriptor).only(each_driver),
    ]
}

const REMEDY: &str = "ulimit -n";

fn limit_descriptors(most: usize) {
    let limit = Rlimit {
        current: Some(most as u64),
        ..getrlimit(Resource::Nofile)
    };
    setrlimit(Resource::Nofile, limit).expect("a higher hard limit on descriptors");
}

/// Makes room for this many, besides the few that every role has.
pub fn allow_descriptors(count: usize) {
    limit_descriptors(count + 256);
}

fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Takes all but `spare` of the process's descriptors.
fn hog_descriptors(spare: usize) -> Vec<File> {
    limit_descriptors(64);
    let mut hogs: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    hogs.truncate(hogs.len() - spare);
    hogs
}

/// The harness sleeps on the endpoint's descriptor, which is made on first use.
fn open_with_descriptor(role: Role, config: spinwire::Config) -> Node {
    let mut me = role.open(config);
    me.descriptor().unwrap();
    me
}

fn churn_leaks_no_descriptors(role: Role) {
    let clients = scale::count(10_000) as u64;
    limit_descriptors(64);
    if role.id == 0 {
        let mut me = open_with_descriptor(role, role.config());
        let before = open_descriptors();
        role.tell_address(1, me.address());
        for client in 0..clients {
            me.receive_pattern(None, Tag(client), 8);
            let peer = me.wait_goodbye();
            me.forget(peer).unwrap();
        }
        me.until(|_| open_descriptors() == before);
        return assert_eq!((me.peers().count(), role.output()), (0, String::new()));
    }
    let (server, before) = (role.hear_address(0), open_descriptors());
    for client in 0..clients {
        // The kernel takes a while to take a ring down, which is not what this is about.
        let mut me = Endpoint::open(role.config().driver(Driver::Epoll)).unwrap();
        let peer = me.peer(&server).unwrap();
        let message = me.domain().pool().copy_of(&pattern::bytes(client, 8));
        let send = Operation::send(peer, Tag(client), message.unwrap());
        me.submit(send.level(Level::Applied)).unwrap();
        let done = loop {
            match me.next_completion() {
                Some(done) => break done,
                None if me.poll() => {}
                None => me.sleep(None),
            }
        };
        assert_eq!(
            done.result
                .and(me.close(Instant::now() + scale::seconds(10))),
            Ok(())
        );
    }
    assert_eq!(open_descriptors(), before);
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// A short lack of descriptors only delays a caller. A long one is an error that names the limit.
fn full_listener_backs_off_and_recovers(role: Role) {
    let timeout = scale::seconds(1);
    let mut me = open_with_descriptor(role, role.config().connect_timeout(timeout));
    if role.id == 0 {
        let hogs = hog_descriptors(0);
        let (start, used) = (Instant::now(), processor_time());
        role.tell_address(1, me.address());
        me.hear::<()>(1);
        assert!(processor_time() - used < start.elapsed() / 4, "it spun");
        drop(hogs);
        me.barrier();
        let hogs = hog_descriptors(0);
        role.tell(1, ());
        me.poll_for(timeout / 4);
        drop(hogs);
        me.receive_pattern(None, Tag(1), 8);
        let log = role.output();
        return assert!(log.contains(REMEDY) && log.lines().count() <= 4, "{log}");
    }
    let (server, start) = (me.peer(&role.hear_address(0)).unwrap(), Instant::now());
    let error = me.outcome(Operation::send(server, Tag(1), me.poisoned(8)));
    assert!(error.unwrap_err().to_string().contains(REMEDY), "{error:?}");
    assert_within(start, 3 * timeout);
    role.tell(0, ());
    me.barrier();
    role.hear::<()>(0);
    me.send_pattern(server, Tag(1), 8);
}

/// Opening, making a region and linking, with each small number of descriptors left at either end.
fn last_descriptors_work_or_name_the_limit(role: Role) {
    let worked = |what: &str, result: Result<(), String>| {
        let named = result
            .as_ref()
            .err()
            .is_none_or(|error| error.contains(REMEDY));
        assert!(named, "{what}: {result:?}");
        result.is_ok()
    };
    // A process's first endpoint raises its limit.
    drop(Endpoint::open(role.config()));
    let enough = (0..16).find(|&spare| {
        let _hogs = hog_descriptors(spare);
        let endpoint = Endpoint::open(role.config());
        let region = spinwire::Domain::new().allocate(8, Rights::READ);
        worked(
            "a region",
            region.map(drop).map_err(|error| error.to_string()),
        ) & worked(
            "opening",
            endpoint.map(drop).map_err(|error| error.to_string()),
        )
    });
    assert!(enough.is_some());
    for (short, spare) in [(0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (0, 4), (1, 4)] {
        limit_descriptors(256);
        let (mut me, peer) = role.pair(role.config());
        me.descriptor().unwrap();
        let hogs = (role.id == short).then(|| hog_descriptors(spare));
        role.barrier();
        if role.id == 0 {
            let sent = me.outcome(Operation::send(peer, Tag(1), me.patterned(1, 8)));
            let what = format!("role {short} with {spare} to spare");
            let linked = worked(&what, sent.map_err(|error| error.to_string()));
            assert!(linked || spare < 4);
            role.tell(1, linked);
        } else if me.hear(0) {
            me.receive_pattern(None, Tag(1), 8);
        }
        me.barrier();
        drop((hogs, me.into_endpoint()));
    }
}

/// With three times as many strangers as descriptors, the endpoint still answers and still dials.
fn strangers_cannot_take_every_descriptor(role: Role) {
    const LIMIT: usize = 128;
    let (mut me, peer) = role.pair(role.config());
    if role.id == 0 {
        limit_descriptors(LIMIT);
        role.tell_address(1, me.address());
        me.receive_pattern(None, Tag(1), 8);
        let other = me.peer(&role.hear_address(1)).unwrap();
        me.send_pattern(other, Tag(2), 8);
        return me.barrier();
    }
    let place = role.hear_address(0).sockets()[0];
    let call = |_| TcpStream::connect(place).unwrap();
    let _strangers: Vec<_> = (0..3 * LIMIT).map(call).collect();
    let start = Instant::now();
    me.send_pattern(peer, Tag(1), 8);
    let mut other = role.open(role.config());
    role.tell_address(0, other.address());
    other.receive_pattern(None, Tag(2), 8);
    assert_within(start, scale::seconds(3));
    me.barrier();
}
