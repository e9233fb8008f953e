//! An endpoint over time: sleeping, moving between threads, and closing.

use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use spinwire::{Error, Fate, Level, OpId, Operation, Tag};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, Variant, pattern, scale, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(traffic_wakes_a_sleeper),
        scenario!(room_wakes_a_sleeping_sender).only(|variant| variant == Variant::Shm),
        scenario!(wakers_and_deadlines_wake_a_sleeper),
        scenario!(polling_alone_makes_progress),
        scenario!(endpoint_outlives_its_threads),
        scenario!(close_delivers_before_there_is_a_link).unlinked(),
        scenario!(both_close_at_once),
        scenario!(last_messages_wait_for_a_slow_closer)
            .namespaces()
            .only(|variant| matches!(variant, Variant::Uring | Variant::Epoll)),
        scenario!(close_gives_up_on_a_stopped_peer),
        scenario!(drop_says_goodbye),
        scenario!(drop_delivers_to_a_late_receiver),
    ]
}

/// Waits with [`Endpoint::sleep`](spinwire::Endpoint::sleep), and returns how often it slept.
fn sleep_through(me: &mut Node, op: OpId) -> usize {
    let (began, limit, mut sleeps) = (Instant::now(), scale::seconds(20), 0);
    loop {
        me.turn();
        assert!(began.elapsed() < limit, "nothing woke the endpoint");
        if !me.is_pending(op) {
            return sleeps;
        }
        me.sleep(Some(limit));
        sleeps += 1;
    }
}

/// The first message brings a new connection, and the last needs more room than a link has.
fn traffic_wakes_a_sleeper(role: Role) {
    let (mut me, peer) = role.pair(role.config());
    for len in [8, 8, 8 * MIB, 8] {
        let op = if role.id == 0 {
            role.barrier();
            thread::sleep(scale::millis(40));
            me.start_send(peer, Tag(1), len)
        } else {
            role.barrier();
            me.start_receive(None, Tag(1), len)
        };
        let sleeps = sleep_through(&mut me, op);
        assert!(
            len > 8 || sleeps < 30,
            "it woke {sleeps} times for one small message"
        );
        me.wait_pattern(op, 1, len);
        me.barrier();
    }
    // Each side falls asleep just as the other wakes it.
    for round in 0..scale::count(1000) {
        let op = match round % 2 == role.id {
            true => me.start_send(peer, Tag(2), 8),
            false => me.start_receive(peer, Tag(2), 8),
        };
        sleep_through(&mut me, op);
        me.wait_pattern(op, 2, 8);
    }
}

/// The long send is one record, which may find no room in a ring that holds only the short one. A
/// timer would end a real sleep sooner or later, so the descriptor is looked at instead.
fn room_wakes_a_sleeping_sender(role: Role) {
    const LONG: usize = 30 * KIB;
    // So much credit that no `Status` comes to wake the sender.
    let (mut me, peer) = role.linked_pair(role.config().unexpected_bytes(1024 * MIB));
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..scale::count(300) {
        let short = random.usize(..8 * KIB);
        // The receiver has stopped polling.
        role.barrier();
        if role.id == 1 {
            role.barrier();
            me.receive_pattern(peer, Tag(1), short);
            (0..10).for_each(|_| _ = me.turn());
            role.barrier();
            me.receive_pattern(peer, Tag(2), LONG);
        } else {
            me.send_pattern(peer, Tag(1), short);
            let long = Operation::send(peer, Tag(2), me.patterned(2, LONG));
            let long = me.start(long.level(Level::Applied));
            while !me.prepare_to_sleep() {
                me.turn();
            }
            role.barrier();
            role.barrier();
            let mut woken = [PollFd::from_borrowed_fd(
                me.descriptor().unwrap(),
                PollFlags::IN,
            )];
            let patience = Timespec::try_from(scale::millis(50)).unwrap();
            assert_eq!(poll(&mut woken, Some(&patience)), Ok(1));
            me.wait_ok(long);
        }
        me.barrier();
    }
}

fn wakers_and_deadlines_wake_a_sleeper(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    let deadline = Instant::now() + scale::millis(50);
    let receive = me.start(Operation::receive(peer, Tag(1), me.poisoned(8)).deadline(deadline));
    assert!(sleep_through(&mut me, receive) < 30);
    assert!(Instant::now() >= deadline);
    assert_eq!(me.wait_err(receive), Error::TimedOut(Fate::NeverStarted));

    let (waker, limit) = (me.waker().unwrap(), scale::seconds(20));
    let began = Instant::now();
    let thread = thread::spawn(move || {
        thread::sleep(Duration::from_millis(30));
        waker.wake();
    });
    while began.elapsed() < Duration::from_millis(30) {
        me.turn();
        me.sleep(Some(limit));
    }
    assert!(began.elapsed() < limit, "the waker did not wake it");
    thread.join().unwrap();
}

/// The harness waits by sleeping, after which a turn looks at everything. These turns may not.
fn polling_alone_makes_progress(role: Role) {
    let (mut me, peer) = role.pair(role.config());
    let _region = me.expose(me.patterned(1, MIB));
    let place = spinwire::RemoteRegion::from_bytes(role.hear(role.other())).at(0);
    let mut ops = Vec::new();
    for len in [8, 20 * KIB, MIB] {
        ops.push((me.start_send(peer, Tag(1), len), len));
        ops.push((me.start_receive(peer, Tag(1), len), len));
        ops.push((me.start(Operation::get(peer, me.poisoned(len), place)), len));
        ops.push((
            me.start(Operation::put(peer, me.patterned(1, len), place)),
            len,
        ));
    }
    let deadline = Instant::now() + scale::millis(20);
    let late = me.start(Operation::receive(peer, Tag(2), me.poisoned(8)).deadline(deadline));
    while me.pending() > 0 {
        if !me.turn() {
            thread::sleep(Duration::from_micros(50));
        }
    }
    ops.into_iter()
        .for_each(|(op, len)| _ = me.wait_pattern(op, 1, len));
    assert_eq!(me.wait_err(late), Error::TimedOut(Fate::NeverStarted));
    me.barrier();
}

/// Runs one step on a thread that then exits, which ends any io_uring request that it submitted.
fn on_a_new_thread<T: Send>(step: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(step).join().unwrap())
}

fn endpoint_outlives_its_threads(role: Role) {
    let len = scale::size(16 * MIB);
    let (mut me, peer) = on_a_new_thread(|| role.pair(role.config()));
    on_a_new_thread(|| me.poll_for(Duration::from_millis(2)));
    on_a_new_thread(|| me.greet(peer, role.id == 0));
    let ops = on_a_new_thread(|| {
        [
            me.start_send(peer, Tag(1), len),
            me.start_receive(peer, Tag(1), len),
        ]
    });
    while me.pending() > 0 {
        on_a_new_thread(|| {
            me.turn();
            me.sleep(Some(Duration::from_micros(200)));
            me.turn();
        });
    }
    ops.into_iter()
        .for_each(|op| _ = me.wait_pattern(op, 1, len));

    // One thread arms the descriptor and exits, and another must be woken.
    let last = me.start_receive(peer, Tag(2), 8);
    on_a_new_thread(|| me.poll_for(Duration::from_millis(5)));
    me.barrier();
    me.send_pattern(peer, Tag(2), 8);
    me.wait_pattern(last, 2, 8);
    assert_eq!((me.traffic().links, me.next_event()), (1, None));
}

fn close_delivers_before_there_is_a_link(role: Role) {
    let (mut me, peer) = role.pair(role.config());
    if role.id == 0 {
        (0..100).for_each(|tag| {
            me.inject(peer, Tag(tag), &pattern::bytes(tag, 4 * KIB))
                .unwrap()
        });
        return assert_eq!(me.close(Instant::now() + scale::seconds(30)), Ok(()));
    }
    me.receive_pattern(None, Tag(0), 4 * KIB);
    assert_eq!(me.wait_goodbye(), peer);
    (1..100).for_each(|tag| me.receive_pattern(peer, Tag(tag), 4 * KIB));
}

/// Each has more to deliver than the link holds, so each must read while it closes.
fn both_close_at_once(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    let count = scale::count(300);
    let receives = Vec::from_iter((0..count).map(|_| me.start_receive(peer, Tag(1), 8 * KIB)));
    let unmatched = me.start_send(peer, Tag(2), MIB);
    role.barrier();
    (0..count).for_each(|_| {
        me.inject(peer, Tag(1), &pattern::bytes(1, 8 * KIB))
            .unwrap()
    });
    assert_eq!(me.close(Instant::now() + scale::seconds(30)), Ok(()));
    receives
        .into_iter()
        .for_each(|op| _ = me.wait_pattern(op, 1, 8 * KIB));
    assert!(matches!(
        me.wait_err(unmatched),
        Error::Closed | Error::PeerClosed
    ));
}

/// Waits until `ss` lists a socket in `state` whose line passes `check`.
fn await_socket(role: Role, state: &str, check: impl Fn(&str) -> bool) {
    let list = format!("ss -Htn state {state}");
    while !role.shell(&list).lines().any(&check) {
        thread::sleep(Duration::from_millis(5));
    }
}

/// The first to say goodbye goes on granting credit, which must not reset a socket that is still
/// full of the other's last messages.
fn last_messages_wait_for_a_slow_closer(role: Role) {
    /// Longer than a closed socket is kept when it has nothing left to deliver.
    const PAUSE: Duration = Duration::from_millis(2600);
    // The sender's kernel takes all the messages, and the receiver's only a few.
    role.shell(
        "echo 4096 4194304 4194304 >/proc/sys/net/ipv4/tcp_wmem
         echo 4096 65536 65536 >/proc/sys/net/ipv4/tcp_rmem",
    );
    // With this cap, credit goes back while most of them have yet to arrive.
    let (mut me, peer) = role.linked_pair(role.config().unexpected_headers(128));
    let (tags, len) = (0..100, 8 * KIB);
    if role.id == 1 {
        let receives = Vec::from_iter(tags.map(|tag| (me.start_receive(peer, Tag(tag), len), tag)));
        role.barrier();
        assert_eq!(me.close(Instant::now() + scale::seconds(30)), Ok(()));
        return (receives.into_iter()).for_each(|(op, tag)| _ = me.wait_pattern(op, tag, len));
    }
    role.barrier();
    // The goodbye stays unread, since a send after it would be rejected.
    await_socket(role, "established", |line| !line.starts_with("0 "));
    role.stop(1);
    tags.for_each(|tag| {
        me.inject(peer, Tag(tag), &pattern::bytes(tag, len))
            .unwrap()
    });
    thread::scope(|scope| {
        scope.spawn(|| {
            // The link has ended here, and only the kernel has the messages.
            await_socket(role, "fin-wait-1", |_| true);
            thread::sleep(PAUSE);
            role.resume(1);
        });
        assert_eq!(me.close(Instant::now() + scale::seconds(30)), Ok(()));
    });
}

fn close_gives_up_on_a_stopped_peer(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        me.barrier();
        assert_eq!(me.wait_goodbye(), peer);
        // On verbs it is too long to travel whole.
        if role.variant != Variant::Verbs {
            me.receive_pattern(peer, Tag(1), 20 * KIB);
        }
        return;
    }
    role.stop(1);
    // Neither one that waits for a match nor one that waits for a receipt holds up the goodbye.
    let receipted = Operation::send(peer, Tag(1), me.patterned(1, 20 * KIB)).level(Level::Received);
    let sends = [me.start(receipted), me.start_send(peer, Tag(1), MIB)];
    let deadline = Instant::now() + scale::millis(50);
    assert_eq!(
        me.close(deadline),
        Err(Error::TimedOut(Fate::MayHaveTakenEffect))
    );
    assert!(Instant::now() >= deadline && deadline.elapsed() < scale::seconds(5));
    assert_eq!(sends.map(|send| me.wait_err(send)), [Error::Closed; 2]);
    role.resume(1);
    role.barrier();
}

fn drop_says_goodbye(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 0 {
        let mut endpoint = me.into_endpoint();
        return endpoint
            .inject(peer, Tag(1), &pattern::bytes(1, 100))
            .unwrap();
    }
    assert_eq!(me.wait_goodbye(), peer);
    me.receive_pattern(peer, Tag(1), 100);
}

/// The sender is a child of role 0, since a role cannot exit early. The receiver starts only after the
/// drop has returned, and the child has begun to exit.
fn drop_delivers_to_a_late_receiver(role: Role) {
    let messages = (0..).zip([vec![MIB], vec![4 * KIB; 900], vec![3 * MIB]].concat());
    if role.id == 1 {
        let mut me = role.open(role.config());
        role.tell_address(0, me.address());
        me.receive_pattern(None, Tag(u64::MAX), 8);
        me.hear::<()>(0);
        role.tell(0, ());
        role.hear::<()>(0);
        thread::sleep(Duration::from_millis(300));
        messages.for_each(|(tag, len)| me.receive_pattern(None, Tag(tag), len));
        me.wait_goodbye();
        return;
    }
    // SAFETY: this process has one thread.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let mut me = role.open(role.config());
        let peer = me.peer(&role.hear_address(1)).unwrap();
        me.send_pattern(peer, Tag(u64::MAX), 8);
        let mut endpoint = me.into_endpoint();
        role.tell(1, ());
        role.hear::<()>(1);
        for (tag, len) in messages {
            endpoint
                .inject(peer, Tag(tag), &pattern::bytes(tag, len))
                .unwrap();
        }
        drop(endpoint);
        role.tell(1, ());
        std::process::exit(0);
    }
    let mut status = -1;
    // SAFETY: the status is valid to write.
    unsafe { libc::waitpid(child, &raw mut status, 0) };
    assert_eq!(status, 0);
}
