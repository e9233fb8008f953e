//! Processes as they are: unprivileged, sandboxed, forking and interrupted.

use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{
    DumpableBehavior, Resource, Rlimit, Signal, geteuid, set_dumpable_behavior,
    set_parent_process_death_signal, setrlimit,
};
use spinwire::{Driver, Endpoint, Engine, Idle, Operation, Rights, Transport};
use spinwire_tests::{KIB, Node, Role, Scenario, Variant, refuse_system_calls, scale, scenario};

use super::{assert_within, use_every_operation};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(unprivileged_with_64_kib_of_locked_memory),
        scenario!(ring_that_cannot_be_entered_is_not_used)
            .only(|variant| variant == Variant::Uring),
        scenario!(fork_and_system_under_load),
        scenario!(forked_child_neither_ends_nor_keeps_a_link),
        scenario!(signals_interrupt_every_call),
    ]
}

fn unprivileged_with_64_kib_of_locked_memory(role: Role) {
    const NOBODY: u32 = 65534;
    let most = Some(64 * KIB as u64);
    let (current, maximum) = (most, most);
    setrlimit(Resource::Memlock, Rlimit { current, maximum }).unwrap();
    if geteuid().is_root() {
        // SAFETY: neither call touches memory.
        assert!(unsafe { libc::setgid(NOBODY) == 0 && libc::setuid(NOBODY) == 0 });
        // Changing user clears these two, which a process that began as that user would have.
        set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    }
    let mut config = role.config();
    if role.variant == Variant::Verbs {
        // The queues alone need more.
        let refusal = Endpoint::open(config.clone()).unwrap_err().to_string();
        assert!(refusal.contains("ulimit -l"), "{refusal}");
        config = config.transports([Transport::Tcp]);
    }
    let (mut me, peer) = role.pair(config);
    if role.variant == Variant::Verbs {
        me.expect_transports(&[Transport::Tcp]);
    }
    // Some kernels charge a ring to this limit, for all of a user's processes together.
    let driver = me.stats().driver;
    me.expect_driver(driver);
    use_every_operation(&mut me, peer);
}

/// A filter may let a ring be made, and refuse to let it be used.
fn ring_that_cannot_be_entered_is_not_used(role: Role) {
    refuse_system_calls(&[libc::SYS_io_uring_enter]);
    let named = Endpoint::open(role.config().driver(Driver::IoUring));
    assert!(named.unwrap_err().to_string().contains("io_uring"));
    let (mut me, peer) = role.linked_pair(role.config());
    me.expect_driver(Driver::Epoll);
    use_every_operation(&mut me, peer);
}

/// Runs `child` in a forked process, and returns its id.
fn fork(child: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the child runs only `child`, and exits without running the parent's handlers.
    unsafe {
        let pid = libc::fork();
        assert!(pid >= 0);
        if pid == 0 {
            child();
            libc::_exit(0);
        }
        pid
    }
}

fn reap(pid: libc::pid_t) -> i32 {
    let mut status = 0;
    // SAFETY: the status outlives the call.
    assert_eq!(unsafe { libc::waitpid(pid, &raw mut status, 0) }, pid);
    status
}

/// Keeps a pair busy until both have seen `enough`.
fn work_until(me: &mut Node, peer: spinwire::Peer, enough: impl Fn() -> bool) {
    loop {
        use_every_operation(me, peer);
        let (mine, other) = (enough(), me.role.other());
        me.role.tell(other, mine);
        if me.hear::<bool>(other) && mine {
            return assert_eq!((me.next_event(), me.traffic().links), (None, 1));
        }
    }
}

/// Each fork makes the pages of the transfers in flight copy-on-write.
fn fork_and_system_under_load(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    thread::scope(|scope| {
        let forker = scope.spawn(|| {
            for _ in 0..scale::count(20) {
                assert_eq!(reap(fork(|| thread::sleep(Duration::from_millis(2)))), 0);
                let no_leak = c"! ls -l /proc/self/fd/ | grep -v ' [012] ' | grep -E 'socket|memfd|anon_inode|infiniband'";
                // SAFETY: the command is a C string.
                assert_eq!(unsafe { libc::system(no_leak.as_ptr()) }, 0);
            }
        });
        work_until(&mut me, peer, || forker.is_finished());
    });
}

/// One child opens an endpoint of its own, and drops all that it inherited. Another holds on to it.
fn forked_child_neither_ends_nor_keeps_a_link(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 0 {
        let remote = me.hear_region(1);
        me.run(Operation::put(peer, me.patterned(1, 64), remote.at(0)));
        let get = me.start(Operation::get(peer, me.poisoned(64), remote.at(0)));
        me.wait_pattern(get, 1, 64);
        use_every_operation(&mut me, peer);
        me.barrier();
        let start = Instant::now();
        assert_eq!(me.wait_goodbye(), peer);
        assert_within(start, scale::seconds(5));
        return role.barrier();
    }
    let mut region = Some(me.domain().allocate(64, Rights::READ_WRITE).unwrap());
    let mut endpoint = Some(me.into_endpoint());
    let mut engine = Some(Engine::start(role.config().idle(Idle::Sleep)).unwrap());
    let child = fork(|| {
        let mut own = Endpoint::open(role.config().transports([Transport::Tcp])).unwrap();
        assert_eq!(endpoint.take().unwrap().close(Instant::now()), Ok(()));
        drop((region.take(), engine.take()));
        own.poll();
    });
    assert_eq!(reap(child), 0);
    let mut me = Node::new(role, endpoint.unwrap());
    me.announce(region.as_ref().unwrap());
    use_every_operation(&mut me, peer);
    let holder = fork(|| {
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        thread::sleep(scale::seconds(60));
    });
    me.barrier();
    let place = me.address().sockets()[0];
    let mut endpoint = me.into_endpoint();
    assert_eq!(endpoint.close(Instant::now() + scale::seconds(10)), Ok(()));
    role.open(role.config().listen(place));
    role.barrier();
    // SAFETY: the child has not been reaped, so the id is still its own.
    unsafe { libc::kill(holder, libc::SIGKILL) };
    reap(holder);
}

/// A profiler's timer, with a handler that does not restart calls.
fn signals_interrupt_every_call(role: Role) {
    static SIGNALS: AtomicUsize = AtomicUsize::new(0);
    static QUIET: AtomicBool = AtomicBool::new(false);
    extern "C" fn count(_: i32) {
        SIGNALS.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: all zeros is a valid `sigaction`, and the handler touches only an atomic.
    let victim = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = count as *const () as usize;
        libc::sigaction(libc::SIGPROF, &raw const action, ptr::null_mut());
        libc::pthread_self()
    };
    let pest = thread::spawn(move || {
        while !QUIET.load(Ordering::Relaxed) {
            // SAFETY: the thread is the process's first, and so outlives this one.
            unsafe { libc::pthread_kill(victim, libc::SIGPROF) };
            thread::sleep(scale::millis(1) / 20);
        }
    });
    while SIGNALS.load(Ordering::Relaxed) < 20 {
        Endpoint::open(role.config()).unwrap();
    }
    let (mut me, peer) = role.linked_pair(role.config());
    work_until(&mut me, peer, || {
        SIGNALS.load(Ordering::Relaxed) > scale::count(2000)
    });
    me.barrier();
    assert_eq!(me.close(Instant::now() + scale::seconds(10)), Ok(()));
    QUIET.store(true, Ordering::Relaxed);
    pest.join().unwrap();
}
