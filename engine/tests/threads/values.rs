//! Vectors, shared bytes and borrowed slices as the memory of operations.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use spinwire::{Buffer, Endpoint, Error, Fate, Idle, Operation, Packer, Pending, Rights, Tag};

use super::{PATIENCE, config, on_each_transport, pair};

const COUNTS: [usize; 4] = [0, 3, 5000, 1 << 18];

fn values(count: usize) -> Vec<f64> {
    (0..count).map(|at| at as f64 + 0.5).collect()
}

#[test]
fn a_vector_comes_back_with_no_copy() {
    on_each_transport(|transport| {
        let [near, far] = pair(config(transport, Idle::Sleep, 1));
        for count in COUNTS {
            let (out, room) = (values(count), vec![0.0; count + 2]);
            let places = [out.as_ptr(), room.as_ptr()];
            let both = [
                near.port.start(Operation::send(near.peer, Tag(1), out)),
                far.port.start(Operation::receive(far.peer, Tag(1), room)),
            ];
            let done = Pending::wait_all(both, PATIENCE).unwrap();
            for (done, place) in done.into_iter().zip(places) {
                let vector = done.into_vec::<f64>().unwrap();
                assert!(vector == values(count) && vector.as_ptr() == place);
            }
        }
        let link = near.port.peer_stats(near.peer).unwrap();
        assert_eq!(link.transport, Some(transport));
    });
}

#[test]
fn other_buffers_are_copied_to_values() {
    let mut head = Buffer::from(vec![1u16, 2, 3, 4]);
    let tail = head.split_off(2);
    assert_eq!(head.into_vec::<u16>(), Ok(vec![1]));
    assert_eq!(tail.into_vec::<u16>(), Ok(vec![2, 3, 4]));
    assert_eq!(Buffer::from(vec![0u8; 8]).into_vec(), Ok(vec![0.0f64]));
    let odd = Buffer::from(vec![0u8; 9]).into_vec::<f64>();
    assert_eq!(odd, Err(Error::PartialValue));
}

#[test]
fn shared_bytes_are_sent_and_let_go() {
    on_each_transport(|transport| {
        let [near, far] = pair(config(transport, Idle::Sleep, 1));
        for len in [5, 1 << 20] {
            let owner = Arc::<[u8]>::from_iter((0..len).map(|at| (at % 251) as u8));
            let send = Operation::send(near.peer, Tag(1), Bytes::from_owner(owner.clone()));
            let receive = Operation::receive(far.peer, Tag(1), vec![0u8; len]);
            let both = [near.port.start(send), far.port.start(receive)];
            let done = Pending::wait_all(both, PATIENCE).unwrap();
            assert!(done[0].buffer.is_none() && done[1].bytes() == &owner[..]);
            assert_eq!(Arc::strong_count(&owner), 1);
        }
    });
}

#[test]
fn a_scope_moves_slices_in_place() {
    on_each_transport(|transport| {
        let [near, _] = pair(config(transport, Idle::Sleep, 1));
        let mut far = Endpoint::open(config(transport, Idle::Sleep, 1)).unwrap();
        let to_far = near.port.peer(far.address()).unwrap();
        let to_near = far.peer(near.port.address()).unwrap();
        for count in COUNTS {
            let (out, mut there, mut back) = (values(count), vec![0.0; count], vec![0.0; count]);
            std::thread::scope(|threads| {
                let send = || {
                    near.port
                        .scope(PATIENCE, |it| it.send(to_far, Tag(1), &out))
                };
                threads.spawn(move || send().unwrap());
                let done = far.scope(PATIENCE, |it| it.receive(to_near, Tag(1), &mut there));
                assert_eq!(done.unwrap()[0].len, 8 * count);
            });
            let region = (near.engine.domain()).register(vec![0.0; count], Rights::READ_WRITE);
            let place = region.as_ref().unwrap().remote().at(0);
            (far.scope(PATIENCE, |it| it.put(to_near, &there, place))).unwrap();
            (far.scope(PATIENCE, |it| it.get(to_near, &mut back, place))).unwrap();
            assert!(back == out);
        }
        assert_eq!(far.stats().links_over(transport), 1);
    });
}

#[test]
fn nothing_outlives_a_scope_that_panics_or_times_out() {
    on_each_transport(|transport| {
        let [near, far] = pair(config(transport, Idle::Sleep, 1));
        let mut halo = [0u64; 2];
        let panicked = catch_unwind(AssertUnwindSafe(|| {
            near.port.scope(PATIENCE, |scope| {
                scope.receive(near.peer, Tag(1), &mut halo);
                panic!("the work has failed, as this test means it to");
            })
        }));
        assert!(panicked.is_err());
        let late = (near.port).scope(Duration::from_millis(5), |scope| {
            scope.receive(near.peer, Tag(1), &mut halo)
        });
        assert_eq!(late.err(), Some(Error::TimedOut(Fate::NeverStarted)));

        (far.port
            .scope(PATIENCE, |it| it.send(far.peer, Tag(1), &[7u64, 8])))
        .unwrap();
        let next = Operation::receive(near.peer, Tag(1), vec![0u64; 2]);
        let next = near.port.start(next).wait(PATIENCE).unwrap();
        assert_eq!((next.into_vec(), halo), (Ok(vec![7u64, 8]), [0, 0]));
    });
}

/// It panics at this offset.
struct Faulty(usize);

// SAFETY: it fills each part that it returns from.
unsafe impl Packer for Faulty {
    fn pack(&self, offset: usize, part: &mut [u8]) {
        self.unpack(offset, part);
        part.fill(1);
    }

    fn unpack(&self, offset: usize, part: &[u8]) {
        if offset + part.len() > self.0 {
            std::panic::resume_unwind(Box::new(Faulty(self.0)));
        }
    }
}

#[test]
fn a_scope_passes_on_the_panic_of_its_poller() {
    on_each_transport(|transport| {
        let faults = [(8, 0), (30_000, 20_000), (1 << 20, 0), (1 << 20, 900_000)];
        for ((len, at), packs) in faults.into_iter().flat_map(|it| [(it, true), (it, false)]) {
            let [near, far] = pair(config(transport, Idle::Sleep, 1));
            let (mut early, mut late) = ([0u8; 8], [0u8; 8]);
            let (faulty, other) = match packs {
                true => (
                    Operation::send(near.peer, Tag(1), vec![0u8]),
                    Operation::receive(far.peer, Tag(1), vec![0u8; len]),
                ),
                false => (
                    Operation::receive(near.peer, Tag(1), vec![0u8]),
                    Operation::send(far.peer, Tag(1), vec![1u8; len]),
                ),
            };
            if at > 0 {
                // With a link already made, the operation skips the backlog.
                let hello = near
                    .port
                    .start(Operation::send(near.peer, Tag(0), vec![0u8]));
                hello.wait(PATIENCE).unwrap();
            }
            let other = far.port.start(other);
            let panicked = catch_unwind(AssertUnwindSafe(|| {
                near.port.scope(Duration::MAX, |scope| {
                    scope.receive(None, Tag(2), &mut early);
                    let ended = near
                        .port
                        .start(faulty.packed(len, Faulty(at)))
                        .wait(PATIENCE);
                    assert_eq!(ended.err(), Some(Error::Closed));
                    scope.receive(None, Tag(2), &mut late);
                })
            }));
            assert!(panicked.unwrap_err().is::<Faulty>());

            let again = (near.port).scope(PATIENCE, |it| it.receive(None, Tag(2), &mut late));
            assert_eq!(again.err(), Some(Error::Closed));
            assert_eq!(near.port.stats().err(), Some(Error::Closed));
            assert!(!near.engine.port(0).wait(PATIENCE));
            assert_eq!(near.engine.close(Instant::now()), Err(Error::Closed));
            // What was never packed must not be delivered.
            assert!(!packs || other.wait(Duration::from_millis(50)).is_err());
        }
    });
}

#[test]
fn an_endpoint_that_its_packers_panic_drops_delivers_nothing_unpacked() {
    on_each_transport(|transport| {
        for earlier in [1, 9] {
            let [_, far] = pair(config(transport, Idle::Sleep, 1));
            let receive = far
                .port
                .start(Operation::receive(None, Tag(1), vec![0u8; 8]));
            let panicked = catch_unwind(AssertUnwindSafe(|| {
                let mut near = Endpoint::open(config(transport, Idle::Sleep, 1)).unwrap();
                let peer = near.peer(far.port.address()).unwrap();
                let send = |tag| Operation::send(peer, Tag(tag), vec![0u8]);
                let hello = near.submit(send(0)).unwrap();
                near.wait_for(hello, PATIENCE).unwrap();
                (0..earlier).for_each(|_| drop(near.submit(send(0))));
                let _ = near.submit(send(1).packed(8, Faulty(0)));
            }));
            assert!(panicked.unwrap_err().is::<Faulty>());
            assert!(receive.wait(Duration::from_millis(50)).is_err());
        }
    });
}
