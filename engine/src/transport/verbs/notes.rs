//! What the two ends of a lane say to each other about lent regions. Notes travel in sends of their
//! own, so the protocol never sees them and they end with the lane.

use std::collections::VecDeque;
use std::time::Duration;

use spinwire_rdma::RemoteAddress;

use crate::Rights;

/// Set in the immediate word of a send that holds notes.
pub(super) const FLAG: u32 = 1 << 31;
const WORDS: usize = 9;

/// A way into a peer's memory, which is open while the word at `flag` holds `token`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Grant {
    pub data: RemoteAddress,
    pub flag: RemoteAddress,
    pub token: u64,
}

impl Grant {
    pub fn to_words(self) -> [u64; 4] {
        let keys = u64::from(self.data.key) << 32 | u64::from(self.flag.key);
        [self.data.address, self.flag.address, keys, self.token]
    }

    pub fn from_words([data, flag, keys, token]: [u64; 4]) -> Grant {
        let place = |address, key| RemoteAddress {
            address,
            key: key as u32,
        };
        Grant {
            data: place(data, keys >> 32),
            flag: place(flag, keys),
            token,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Lease {
    pub grant: Grant,
    /// The word to set before the flag is first read.
    pub mark: RemoteAddress,
    pub len: u64,
    pub rights: Rights,
    /// For how long after the flag was seen up an access may start.
    pub term: Duration,
}

/// Each names a region by its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Note {
    Ask(u64),
    Answer(u64, Option<Lease>),
    /// These two also give the loan's token.
    Recall(u64, u64),
    Return(u64, u64),
}

impl Note {
    fn to_words(self) -> [u64; WORDS] {
        match self {
            Note::Ask(key) => [1, key, 0, 0, 0, 0, 0, 0, 0],
            Note::Answer(key, None) => [2, key, 0, 0, 0, 0, 0, 0, 0],
            Note::Answer(key, Some(lease)) => {
                let [data, flag, keys, token] = lease.grant.to_words();
                let kind = 3 | u64::from(lease.rights.0) << 8 | u64::from(lease.mark.key) << 32;
                let term = lease.term.as_micros() as u64;
                [
                    kind,
                    key,
                    data,
                    flag,
                    keys,
                    token,
                    lease.len,
                    term,
                    lease.mark.address,
                ]
            }
            Note::Recall(key, token) => [4, key, 0, 0, 0, token, 0, 0, 0],
            Note::Return(key, token) => [5, key, 0, 0, 0, token, 0, 0, 0],
        }
    }

    fn from_words(
        [kind, key, data, flag, keys, token, len, term, mark]: [u64; WORDS],
    ) -> Option<Note> {
        let lease = Lease {
            grant: Grant::from_words([data, flag, keys, token]),
            mark: RemoteAddress {
                address: mark,
                key: (kind >> 32) as u32,
            },
            len,
            rights: Rights((kind >> 8) as u8),
            term: Duration::from_micros(term),
        };
        match kind as u8 {
            1 => Some(Note::Ask(key)),
            2 => Some(Note::Answer(key, None)),
            3 => Some(Note::Answer(key, Some(lease))),
            4 => Some(Note::Recall(key, token)),
            5 => Some(Note::Return(key, token)),
            _ => None,
        }
    }
}

/// Moves as many notes as fit into `packet`, and returns the length that they take.
pub(super) fn pack(notes: &mut VecDeque<Note>, packet: &mut [u8]) -> usize {
    let count = notes.len().min(packet.len() / (8 * WORDS));
    let words = notes.drain(..count).flat_map(Note::to_words);
    for (place, word) in packet.as_chunks_mut().0.iter_mut().zip(words) {
        *place = word.to_le_bytes();
    }
    count * 8 * WORDS
}

/// Leaves out any that it does not know.
pub(super) fn unpack(packet: &[u8]) -> impl Iterator<Item = Note> {
    let notes = packet.as_chunks().0.as_chunks().0.iter();
    notes.filter_map(|words: &[[u8; 8]; WORDS]| Note::from_words(words.map(u64::from_le_bytes)))
}

#[test]
fn notes_survive_packing_and_wait_for_room() {
    let lease = Lease {
        grant: Grant::from_words([1, 2, 3 << 32 | 4, 5]),
        mark: RemoteAddress {
            address: 10,
            key: 11,
        },
        len: 6,
        rights: Rights::WRITE,
        term: Duration::from_millis(7),
    };
    let (ask, recall, give_back) = (Note::Ask(!0), Note::Recall(1, 2), Note::Return(3, 4));
    let all = [
        ask,
        Note::Answer(8, None),
        Note::Answer(9, Some(lease)),
        recall,
        give_back,
        ask,
    ];
    let (mut notes, mut packet) = (VecDeque::from(all), [0; 6 * 8 * WORDS - 1]);
    let len = pack(&mut notes, &mut packet);
    assert_eq!(Vec::from_iter(unpack(&packet[..len]).chain(notes)), all);
    assert_eq!(unpack(&[0xff; 100]).count(), 0);
}
