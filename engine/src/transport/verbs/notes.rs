//! What the two ends of a lane say to each other about lent regions and rails. Notes travel in sends of
//! their own, so the protocol never sees them and they end with the lane.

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

/// A message of a trial: its length, and then its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Said([u8; 8 * (WORDS - 1)]);

impl Said {
    pub fn new(bytes: &[u8]) -> Said {
        let mut said = Said([bytes.len() as u8; _]);
        said.0[1..=bytes.len()].copy_from_slice(bytes);
        said
    }

    pub fn bytes(&self) -> &[u8] {
        (self.0[1..].get(..self.0[0].into())).unwrap_or_default()
    }
}

/// These travel on the trunk. A rail is named by the number of its dialler's path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RailNote {
    /// The dialler carries enough for rails to be worth having.
    Busy,
    /// A trial: the acceptor's request and the dialler's terms, in turn.
    Try(Said),
    Terms(Said),
    /// It has succeeded. This also says whether the rail's ports claim to be faster than the trunk's.
    Open(u8, bool, Said),
    /// The export that has this token on the trunk can be reached over the rail too.
    Grant(u8, u64, Grant),
    /// The sender has destroyed its queue pair.
    Gone(u8),
}

impl RailNote {
    fn to_words(self) -> [u64; WORDS] {
        let text = |said: Said| bytemuck::cast::<_, [[u8; 8]; 8]>(said.0).map(u64::from_le_bytes);
        let (head, [a, b, c, d, e, f, g, h]) = match self {
            RailNote::Busy => ([6, 0, 0], [0; 8]),
            RailNote::Try(said) => ([7, 0, 0], text(said)),
            RailNote::Terms(said) => ([8, 0, 0], text(said)),
            RailNote::Open(id, is_better, said) => ([9, id, is_better.into()], text(said)),
            RailNote::Grant(id, trunks, grant) => {
                let [data, flag, keys, token] = grant.to_words();
                ([10, id, 0], [trunks, data, flag, keys, token, 0, 0, 0])
            }
            RailNote::Gone(id) => ([11, id, 0], [0; 8]),
        };
        let head = u64::from_le_bytes([head[0], head[1], head[2], 0, 0, 0, 0, 0]);
        [head, a, b, c, d, e, f, g, h]
    }

    fn from_words([head, body @ ..]: [u64; WORDS]) -> Option<RailNote> {
        let ([kind, id, is_better, ..], [trunks, grant @ .., _, _, _]) = (head.to_le_bytes(), body);
        let said = Said(bytemuck::cast(body.map(u64::to_le_bytes)));
        match kind {
            6 => Some(RailNote::Busy),
            7 => Some(RailNote::Try(said)),
            8 => Some(RailNote::Terms(said)),
            9 => Some(RailNote::Open(id, is_better != 0, said)),
            10 => Some(RailNote::Grant(id, trunks, Grant::from_words(grant))),
            11 => Some(RailNote::Gone(id)),
            _ => None,
        }
    }
}

/// All but the last name a region by its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Note {
    Ask(u64),
    Answer(u64, Option<Lease>),
    /// These two also give the loan's token.
    Recall(u64, u64),
    Return(u64, u64),
    Rail(RailNote),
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
            Note::Rail(note) => note.to_words(),
        }
    }

    fn from_words(words: [u64; WORDS]) -> Option<Note> {
        let [kind, key, data, flag, keys, token, len, term, mark] = words;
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
            _ => RailNote::from_words(words).map(Note::Rail),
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
        Note::Rail(RailNote::Busy),
        Note::Rail(RailNote::Try(Said::new(&[]))),
        Note::Rail(RailNote::Terms(Said::new(&[7; 63]))),
        Note::Rail(RailNote::Open(1, true, Said::new(&[1, 2, 3]))),
        Note::Rail(RailNote::Grant(2, 3, lease.grant)),
        Note::Rail(RailNote::Gone(4)),
        ask,
    ];
    let (mut notes, mut packet) = (VecDeque::from(all), [0; 12 * 8 * WORDS - 1]);
    let len = pack(&mut notes, &mut packet);
    assert_eq!(Vec::from_iter(unpack(&packet[..len]).chain(notes)), all);
    assert_eq!(unpack(&[0xff; 100]).count(), 0);
    assert!(Said([0xff; _]).bytes().is_empty());
}
