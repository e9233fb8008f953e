//! Messages in steady state allocate nothing, on any thread.
//!
//! The count is the whole process's, so this file has one test.

use std::alloc::{GlobalAlloc, Layout, System};
use std::net::Ipv4Addr;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use spinwire::{
    AtomicOp, Buffer, Config, Driver, Element, Endpoint, Engine, Idle, Operation, Pool, Rights,
    Tag, Transport,
};

const WINDOW: usize = 16;
const PATIENCE: Duration = Duration::from_secs(60);

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

#[global_allocator]
static COUNTING: Counting = Counting;

struct Counting;

// SAFETY: the system's allocator does the work. The other methods default to these two.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// Queues grow until they have seen their longest burst, so steady state is reached when a whole
/// stretch of rounds allocates nothing. One allocation in each stretch is already a failure.
fn assert_steady(what: &str, rounds: usize, mut round: impl FnMut()) {
    let stretches = (0..10).map(|_| {
        let before = ALLOCATIONS.load(Relaxed);
        (0..rounds).for_each(|_| round());
        ALLOCATIONS.load(Relaxed) - before
    });
    let counts = Vec::from_iter(stretches.take_while(|count| *count > 0));
    assert!(
        counts.len() < 10,
        "{what}: each {rounds} rounds allocated {counts:?}"
    );
}

fn buffers(len: usize) -> Vec<Buffer> {
    let pool = Pool::new();
    (0..2 * WINDOW).map(|_| pool.take(len).unwrap()).collect()
}

/// Polls both endpoints until `count` operations have ended.
fn reap(ends: &mut [Endpoint; 2], buffers: &mut Vec<Buffer>, mut count: usize) {
    let deadline = Instant::now() + PATIENCE;
    while count > 0 {
        assert!(Instant::now() < deadline, "stuck");
        for end in &mut *ends {
            end.poll();
            while let Some(done) = end.next_completion() {
                done.result.unwrap();
                buffers.extend(done.buffer);
                count -= 1;
            }
        }
    }
}

fn check_endpoints(config: &Config, transport: Transport) {
    let mut ends = [(); 2].map(|()| Endpoint::open(config.clone()).unwrap());
    let address = ends[1].address().clone();
    let peer = ends[0].peer(&address).unwrap();
    let region = ends[1]
        .domain()
        .register(Pool::new().take(1 << 20).unwrap(), Rights::READ_WRITE)
        .unwrap();
    let at = region.remote().at(0);
    for (len, rounds) in [(8, 500), (4096, 100), (256 << 10, 8)] {
        let mut buffers = buffers(len);
        let mut tags = (0..).map(Tag);
        for unexpected in [false, true] {
            assert_steady(&format!("{transport} messages of {len}"), rounds, || {
                for tag in tags.by_ref().take(WINDOW) {
                    ends[0]
                        .submit(Operation::send(peer, tag, buffers.pop().unwrap()))
                        .unwrap();
                    if unexpected {
                        ends[0].poll();
                        ends[1].poll();
                    }
                    ends[1]
                        .submit(Operation::receive(None, tag, buffers.pop().unwrap()))
                        .unwrap();
                }
                reap(&mut ends, &mut buffers, 2 * WINDOW);
            });
        }
        assert_steady(
            &format!("{transport} one-sided operations of {len}"),
            rounds,
            || {
                ends[0]
                    .submit(Operation::put(peer, buffers.pop().unwrap(), at))
                    .unwrap();
                ends[0]
                    .submit(Operation::get(peer, buffers.pop().unwrap(), at))
                    .unwrap();
                if len == 8 {
                    let add = Operation::fetch_atomic(
                        peer,
                        AtomicOp::Sum,
                        Element::U64,
                        buffers.pop().unwrap(),
                        at,
                    );
                    ends[0].submit(add).unwrap();
                }
                ends[0].submit(Operation::flush(peer)).unwrap();
                reap(&mut ends, &mut buffers, 3 + usize::from(len == 8));
            },
        );
    }
    assert_eq!(ends[0].peer_stats(peer).unwrap().transport, Some(transport));
}

fn check_ports(config: &Config, transport: Transport) {
    let engines = [(); 2].map(|()| Engine::start(config.clone().idle(Idle::Sleep)).unwrap());
    let [mut from, mut to] = engines.each_ref().map(|engine| engine.port(0));
    let (peer, mut buffers) = (from.peer(to.address()).unwrap(), buffers(8));
    assert_steady(&format!("{transport} ports"), 100, || {
        for _ in 0..WINDOW {
            to.submit(Operation::receive(None, Tag(0), buffers.pop().unwrap()))
                .unwrap();
            from.submit(Operation::send(peer, Tag(0), buffers.pop().unwrap()))
                .unwrap();
        }
        for port in [&mut from, &mut to] {
            for _ in 0..WINDOW {
                assert!(port.wait(PATIENCE));
                let done = port.next_completion().unwrap();
                buffers.extend(done.result.map(|()| done.buffer).unwrap());
            }
        }
    });
    assert_steady(&format!("{transport} futures"), 100, || {
        let received = pin!(to.start(Operation::receive(None, Tag(0), buffers.pop().unwrap())));
        let sent = pin!(from.start(Operation::send(peer, Tag(0), buffers.pop().unwrap())));
        let deadline = Instant::now() + PATIENCE;
        for mut future in [sent, received] {
            let done = loop {
                assert!(Instant::now() < deadline, "stuck");
                match future
                    .as_mut()
                    .poll(&mut Context::from_waker(Waker::noop()))
                {
                    Poll::Ready(done) => break done,
                    Poll::Pending => std::thread::sleep(Duration::from_micros(20)),
                }
            };
            buffers.extend(done.result.map(|()| done.buffer).unwrap());
        }
    });
}

#[test]
fn steady_state_allocates_nothing() {
    let drivers = [
        (Transport::Tcp, Driver::Auto),
        (Transport::Tcp, Driver::Epoll),
        (Transport::Shm, Driver::Auto),
    ];
    for (transport, driver) in drivers {
        let config = Config::default()
            .bind(Ipv4Addr::LOCALHOST.into())
            .transports([transport])
            .driver(driver);
        check_endpoints(&config, transport);
        check_ports(&config, transport);
    }
}
