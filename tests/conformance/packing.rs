//! Messages whose bytes are reached through a packer.

use std::sync::{Arc, Mutex};

use spinwire::{Error, Memory, Operation, Packer, Tag};
use spinwire_tests::pattern::{self, POISON};
use spinwire_tests::{KIB, MIB, Role, Scenario, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(packed_sizes_around_every_threshold),
        scenario!(packed_messages_are_truncated),
    ]
}

/// Bytes, and how far they have been packed or unpacked.
#[derive(Clone)]
struct Parts(Arc<Mutex<(Vec<u8>, usize)>>);

impl Parts {
    fn new(bytes: Vec<u8>) -> Parts {
        Parts(Arc::new(Mutex::new((bytes, 0))))
    }
}

// SAFETY: `pack` sets its whole part.
unsafe impl Packer for Parts {
    fn pack(&self, offset: usize, part: &mut [u8]) {
        let (bytes, end) = &mut *self.0.lock().unwrap();
        assert!(offset <= *end, "packing skipped from {end} to {offset}");
        *end = offset + part.len();
        part.copy_from_slice(&bytes[offset..*end]);
    }

    fn unpack(&self, offset: usize, part: &[u8]) {
        let (bytes, end) = &mut *self.0.lock().unwrap();
        assert_eq!(offset, *end, "parts were unpacked out of order");
        *end = offset + part.len();
        bytes[offset..*end].copy_from_slice(part);
    }
}

/// Moves a message of each length into each room: with either end packed or both, and with the
/// receive posted before it and after.
fn exchange(role: Role, cases: impl IntoIterator<Item = (usize, usize)>) {
    let (mut me, peer) = role.linked_pair(role.config());
    let ways =
        [[true, false], [false, true], [true, true]].map(|ends| [(ends, true), (ends, false)]);
    for (seed, (len, room)) in (0..).zip(cases) {
        let (message, fits) = (pattern::bytes(seed, len), len.min(room));
        for (ends, expected) in ways.concat() {
            let case = format!("{len} into {room}, packed {ends:?}, expected {expected}");
            if role.id == 0 {
                me.barrier();
                me.run(match ends[0] {
                    true => Operation::send(peer, Tag(seed), Memory::empty())
                        .packed(len, Parts::new(message.clone())),
                    false => Operation::send(peer, Tag(seed), me.copy_of(&message)),
                });
                continue;
            }
            if !expected {
                me.barrier();
                me.until(|it| it.stats().in_use.unexpected_messages == 1);
            }
            let parts = ends[1].then(|| Parts::new(vec![POISON; room]));
            let receive = me.start(match parts.clone() {
                Some(parts) => {
                    Operation::receive(peer, Tag(seed), Memory::empty()).packed(room, parts)
                }
                None => Operation::receive(peer, Tag(seed), me.poisoned(room)),
            });
            if expected {
                me.barrier();
            }
            let done = me.wait(receive);
            let result = if len > room {
                Err(Error::Truncated)
            } else {
                Ok(())
            };
            assert_eq!(
                (done.result, done.len, done.message_len),
                (result, fits, len),
                "{case}"
            );
            let Some(Parts(parts)) = parts else {
                assert!(done.bytes() == &message[..fits], "{case}");
                continue;
            };
            let parts = Arc::into_inner(parts).expect("the packer outlived its completion");
            let (bytes, end) = parts.into_inner().unwrap();
            assert!(end == fits && bytes[..fits] == message[..fits], "{case}");
        }
    }
}

fn packed_sizes_around_every_threshold(role: Role) {
    let thresholds = [3, 8, 16, 30, 32, 48, 60, 64, 128, 512, 1024, 1536].map(|it| it * KIB);
    let lengths = [1, 80]
        .into_iter()
        .chain(thresholds)
        .flat_map(|it| it - 1..=it + 1);
    exchange(role, lengths.map(|len| (len, len + len % 2)));
}

fn packed_messages_are_truncated(role: Role) {
    let lengths = [8, 5000, 20 * KIB, 31 * KIB, 100 * KIB, MIB + 1];
    exchange(
        role,
        lengths
            .into_iter()
            .flat_map(|len| [0, 5, len / 2, len - 1].map(|room| (len, room))),
    );
}
