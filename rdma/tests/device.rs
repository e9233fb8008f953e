//! The layer against a kernel driver. `make test-verbs` provides one.

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use spinwire_rdma::*;

const SLOT: usize = 4096;
const MEMORY: usize = 64 * SLOT;
const WATCHDOG: Duration = Duration::from_secs(30);

struct End {
    pair: QueuePair,
    receives: SharedReceiveQueue,
    events: Events,
    memory: PinnedMemory,
    chain: SendChain,
}

fn device() -> Device {
    Device::open(&Selector::default()).unwrap()
}

fn have_device() -> bool {
    let Err(error) = Device::open(&Selector::default()) else {
        return true;
    };
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{error}");
    // Written directly, since the test harness hides what `eprintln!` prints.
    let notice = format!("NOT RUN (use `make test-verbs`): {error}\n");
    std::io::stderr().write_all(notice.as_bytes()).unwrap();
    false
}

impl End {
    fn new(timeout: Duration) -> Self {
        let device = device();
        let service = Service {
            partition: None,
            level: None,
            traffic_class: None,
            timeout,
        };
        let routing = Routing::new(&device, &service).unwrap();
        let completions = CompletionQueue::new(&device, 128).unwrap();
        let receives = SharedReceiveQueue::new(&completions, 64).unwrap();
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        Self {
            pair: QueuePair::new(&receives, 64, routing).unwrap(),
            receives,
            events: Events::new(&completions).unwrap(),
            memory: PinnedMemory::new(&device, MEMORY, access).unwrap(),
            chain: SendChain::default(),
        }
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the tests look at memory only while no work that uses it is in flight.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_ptr(), MEMORY) }
    }

    fn fill(&mut self) {
        for (index, byte) in self.bytes().iter_mut().enumerate() {
            *byte = (index % 251) as u8;
        }
    }

    fn post(&mut self) {
        // SAFETY: the memory outlives the queue pair.
        unsafe { self.pair.post(&mut self.chain) }.unwrap();
    }

    fn post_receives(&mut self, count: usize) {
        let mut chain = ReceiveChain::default();
        for slot in 0..count {
            chain.push(slot as u64, self.memory.segment(slot * SLOT, SLOT));
        }
        // SAFETY: the memory outlives the queue pair.
        unsafe { self.receives.post(&mut chain) }.unwrap();
    }

    fn wait(&self, count: usize) -> Vec<Completion> {
        let (mut all, mut batch) = (Vec::new(), Completions::with_capacity(8));
        let start = Instant::now();
        while all.len() < count {
            assert!(start.elapsed() < WATCHDOG, "only {all:?}");
            self.receives.completions().poll(&mut batch).unwrap();
            all.extend_from_slice(&batch);
            std::thread::yield_now();
        }
        all
    }

    fn outcomes(&self, count: usize) -> Vec<(u64, Result<(), WorkError>)> {
        self.wait(count)
            .iter()
            .map(|done| (done.id(), done.result()))
            .collect()
    }
}

fn connected(timeout: Duration) -> (End, End) {
    let (mut a, mut b) = (End::new(timeout), End::new(timeout));
    a.pair.connect(&b.pair.address()).unwrap();
    b.pair.connect(&a.pair.address()).unwrap();
    (a, b)
}

fn readable(descriptors: &[BorrowedFd<'_>], wait: Duration) -> bool {
    let mut watched: Vec<_> = descriptors
        .iter()
        .map(|fd| PollFd::new(fd, PollFlags::IN))
        .collect();
    poll(&mut watched, Some(&Timespec::try_from(wait).unwrap())).unwrap() > 0
}

mod verbs {
    use super::*;

    #[test]
    fn a_port_is_opened_once_and_a_wrong_name_lists_the_right_ones() {
        if !have_device() {
            return;
        }
        let device = device();
        let named = |name: &str| Selector {
            device: Some(name.into()),
            port: Some(device.port().number),
            gid_index: Some(device.gid().index),
            numa_node: None,
        };
        assert_eq!(Device::open(&named(&device.port().device)).unwrap(), device);
        assert!(device.limits().message_bytes >= 1 << 20 && device.port().mtu >= 256);
        let error = Device::open(&named("absent0")).unwrap_err();
        assert!(error.to_string().contains(&device.port().device), "{error}");
        let error = CompletionQueue::new(&device, u32::MAX).unwrap_err();
        assert!(matches!(error, Error::DeviceLimit { .. }), "{error}");
    }

    #[test]
    fn a_chain_of_sends_arrives_in_order_with_one_signal() {
        if !have_device() {
            return;
        }
        let (mut a, mut b) = connected(WATCHDOG / 8);
        a.fill();
        b.post_receives(4);
        let lengths = [0, 1, a.pair.inline_limit(), SLOT];
        for (index, &len) in lengths.iter().enumerate() {
            let request = a.chain.send(
                index as u64,
                a.memory.segment(index, len),
                0x0102_0300 + index as u32,
            );
            if len < SLOT {
                request.inline()
            } else {
                request.signalled()
            };
        }
        a.post();
        assert_eq!(a.outcomes(1), [(3, Ok(()))]);
        for (index, done) in b.wait(4).iter().enumerate() {
            assert_eq!((done.id(), done.result()), (index as u64, Ok(())));
            assert_eq!(done.queue_pair(), b.pair.number());
            assert_eq!(done.immediate(), Some(0x0102_0300 + index as u32));
            assert_eq!(
                b.bytes()[index * SLOT..][..done.received()],
                a.bytes()[index..][..lengths[index]]
            );
        }
    }

    #[test]
    fn a_write_is_read_back() {
        if !have_device() {
            return;
        }
        const HALF: usize = MEMORY / 2;
        let (mut a, mut b) = connected(WATCHDOG / 8);
        a.fill();
        let remote = b.memory.remote(0, MEMORY).offset(3);
        a.chain.write(1, a.memory.segment(0, HALF), remote);
        a.chain.read(2, a.memory.segment(HALF, HALF), remote);
        a.chain
            .write(3, Segment::EMPTY, RemoteAddress::default())
            .fenced()
            .signalled();
        a.post();
        assert_eq!(a.outcomes(1), [(3, Ok(()))]);
        let (written, read) = a.bytes().split_at(HALF);
        assert!(written == read && written == &b.bytes()[3..][..HALF]);
    }

    #[test]
    fn a_registration_names_only_its_own_range() {
        if !have_device() {
            return;
        }
        let mut bytes = [0u8; 64];
        let start = bytes[8..].as_mut_ptr();
        // SAFETY: the bytes outlive the registration, and nothing is posted.
        let registration =
            unsafe { Registration::new(&device(), start, 16, Access::LOCAL_READ) }.unwrap();
        assert!(registration.segment(start, 16).is_some());
        assert!(registration.segment(start.wrapping_add(1), 16).is_none());
        assert!(registration.remote(start.wrapping_sub(1), 2).is_none());
        assert!(
            registration
                .remote(start.wrapping_add(1), usize::MAX)
                .is_none()
        );
    }

    #[test]
    fn a_revoked_key_fails_the_request_and_flushes_the_next() {
        if !have_device() {
            return;
        }
        let (mut a, _b) = connected(WATCHDOG / 8);
        let revoked = PinnedMemory::new(&device(), SLOT, Access::REMOTE_WRITE)
            .unwrap()
            .remote(0, 8);
        a.chain.write(1, a.memory.segment(0, 8), revoked);
        a.chain
            .write(2, Segment::EMPTY, RemoteAddress::default())
            .signalled();
        a.post();
        assert_eq!(
            a.outcomes(2),
            [
                (1, Err(WorkError::REMOTE_ACCESS)),
                (2, Err(WorkError::FLUSHED))
            ]
        );
    }

    #[test]
    fn the_error_state_flushes_stalled_sends_and_tells_only_its_owner() {
        if !have_device() {
            return;
        }
        let (mut a, b) = connected(WATCHDOG / 8);
        // The peer has posted no receive, so these cannot finish.
        a.chain.send(1, a.memory.segment(0, 8), 0);
        a.post();
        a.pair.fail().unwrap();
        a.chain
            .write(2, Segment::EMPTY, RemoteAddress::default())
            .signalled();
        a.post();
        assert_eq!(
            a.outcomes(2),
            [(1, Err(WorkError::FLUSHED)), (2, Err(WorkError::FLUSHED))]
        );
        // Not every driver reports the last receive: Linux 6.1's Soft-RoCE does not.
        let reported = readable(&a.events.descriptors(), Duration::from_secs(5));
        assert_eq!(b.events.take(), None);
        assert!(!reported || readable(&a.events.descriptors(), WATCHDOG));
        let last = Event::LastReceiveTaken(a.pair.number());
        assert!(a.events.take().map_or(!reported, |event| event == last));
    }

    #[test]
    fn a_vanished_peer_exhausts_the_retries() {
        if !have_device() {
            return;
        }
        let (mut a, b) = connected(Duration::from_millis(16));
        drop(b);
        a.chain.send(1, Segment::EMPTY, 0).signalled();
        a.post();
        assert_eq!(a.outcomes(1), [(1, Err(WorkError::RETRIES_EXHAUSTED))]);
        assert!(WorkError::RETRIES_EXHAUSTED.to_string().contains("retry"));
    }

    #[test]
    fn an_armed_queue_wakes_its_sleeper_and_keeps_entries_when_resized() {
        if !have_device() {
            return;
        }
        let (mut a, mut b) = connected(WATCHDOG / 8);
        b.post_receives(2);
        let queue = b.receives.completions();
        for round in 0..2 {
            queue.arm().unwrap();
            assert!(!readable(&[queue.as_fd()], Duration::ZERO));
            a.chain.send(0, Segment::EMPTY, round);
            a.post();
            assert!(readable(&[queue.as_fd()], WATCHDOG));
            queue.resize(1024 << round).unwrap();
            assert_eq!(b.wait(1)[0].immediate(), Some(round));
        }
    }
}
