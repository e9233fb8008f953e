//! Any frames from a linked peer, mixed with this side's own operations.

use std::time::Duration;

use super::Script;
use crate::protocol::Protocol;
use crate::protocol::frame::{Envelope, Frame, Lead, WORD};
use crate::protocol::fuzzing::stub::{ROOM, Stub};
use crate::protocol::rma::MAX_SERVING;
use crate::types::Space;
use crate::wire::MAX_HEADER;
use crate::wire::{LaneId, Sink};
use crate::{
    AtomicOp, Claim, Domain, Element, InUse, Kind, Level, OpId, Operation, Peer, Pool,
    RemoteRegion, Rights, Tag,
};

/// What the memory that a peer may only read is filled with.
const FILL: u8 = 0x5a;
const BYSTANDER_TAG: u64 = 0xb157_a2de;

struct Victim {
    protocol: Protocol,
    wire: Stub,
    pool: Pool,
    link: LaneId,
    peer: Peer,
    /// Every operation accepted so far, and whether it has ended.
    accepted: Vec<(OpId, bool)>,
    claims: Vec<Claim>,
}

/// Nothing that a linked peer sends makes this side panic, keep more than its limits, write what
/// it was not given, or harm another link; and every operation still ends once.
pub fn frames(input: &[u8]) {
    let script = &mut Script(input);
    let domain = Domain::new();
    let region = |rights, key| {
        let bytes = domain.pool().copy_of(&[FILL; 200]).expect("memory");
        domain
            .register_with_key(bytes, rights, key)
            .expect("a new key")
    };
    let (mut writable, readable) = (Some(region(Rights::READ_WRITE, 1)), region(Rights::READ, 2));
    let (mut protocol, mut wire) = Stub::start(&domain);
    wire.mood = script.byte();
    let [(link, peer), bystander] = [(); 2].map(|()| {
        let (link, index) = (wire.open(), protocol.cx.sessions.add());
        protocol.link(&mut wire, index, link);
        (link, protocol.cx.sessions[index].handle())
    });
    let mut victim = Victim {
        protocol,
        wire,
        pool: domain.pool().clone(),
        link,
        peer,
        accepted: Vec::new(),
        claims: Vec::new(),
    };
    while let Some(command) = script.next() {
        match command % 16 {
            15 => writable = None,
            command => victim.obey(command, script),
        }
        victim.reap();
    }
    victim.hear_from(bystander);
    victim.close();
    let mut bytes = [0; 200];
    assert_eq!((readable.read(0, &mut bytes), bytes), (Ok(()), [FILL; 200]));
    assert!(writable.is_none_or(|region| region.deregister().is_done()));
}

impl Victim {
    fn obey(&mut self, command: u8, script: &mut Script) {
        match command {
            0..=6 => {
                let frame = self.frame(script, command == 6);
                let (first, second) = frame.split_at(usize::from(script.byte()) % frame.len());
                self.hear(first);
                self.hear(second);
            }
            7 => self.hear(script.bytes()),
            8..=10 => self.submit(script),
            11 => {
                if let Some(&(op, _)) = self.accepted.get(usize::from(script.byte() % 16)) {
                    self.protocol.cancel(&mut self.wire, op);
                }
            }
            12 => self.wire.mood = script.byte(),
            13 => self.wire.run(&mut self.protocol, Duration::ZERO),
            _ => self
                .wire
                .run(&mut self.protocol, Duration::from_millis(400)),
        }
    }

    fn hear(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() && !self.wire.closed.contains(&self.link.slot) {
            self.protocol.received(self.link, bytes);
        }
    }

    /// A word that is likely to mean something: a small number, an operation's id, or an extreme.
    fn word(&self, script: &mut Script) -> u64 {
        match script.byte() {
            byte @ 0..128 => u64::from(byte % 4),
            byte @ 128..176 => (self.accepted.get(usize::from(byte % 8))).map_or(0, |op| op.0.0),
            176..240 => script.byte().into(),
            byte @ 240..248 => u64::MAX - u64::from(byte % 8),
            _ => 1 << (script.byte() % 64),
        }
    }

    /// A frame of the right shape for its kind, which is then `mutated` in one byte.
    fn frame(&self, script: &mut Script, mutated: bool) -> Vec<u8> {
        let (kind, flags, code) = (script.byte() % 25 + 1, script.byte(), script.byte());
        let lead = |words, len| [kind, flags, code, words, len, 0, 0, 0];
        let read = |lead, words: &[u8]| Frame::read(Lead::read(lead)?, words);
        let fits = |words, len| read(lead(words, len), &vec![0; WORD * usize::from(words)]).is_ok();
        let Some(words) = (0..9).find(|&words| fits(words, 0)) else {
            return vec![12, 0, 0, 0, 0, 0, 0, 0];
        };
        let len = if fits(words, 1) { script.byte() } else { 0 };
        let mut bytes = lead(words, len).to_vec();
        (0..words).for_each(|_| bytes.extend(self.word(script).to_le_bytes()));

        let frame = read(lead(words, len), &bytes[WORD..]).expect("its shape was tried");
        let mut again = [0; MAX_HEADER];
        frame.write(len.into(), &mut again);
        let lead = *again.first_chunk().expect("a header has a lead");
        assert_eq!(read(lead, &again[WORD..frame.header_len()]), Ok(frame));

        bytes.resize(bytes.len() + usize::from(len), 1);
        if mutated {
            let at = usize::from(script.byte()) % bytes.len();
            bytes[at] ^= script.byte();
        }
        bytes
    }

    fn submit(&mut self, script: &mut Script) {
        let (peer, choice, options) = (self.peer, script.byte(), script.byte());
        let mut bytes = self.pool.take(script.byte().into()).expect("memory");
        bytes.fill(FILL);
        let (tag, at) = (Tag(u64::from(choice >> 6)), RemoteRegion::from_key(1).at(0));
        let operation = match (choice % 12, self.claims.last()) {
            (0, _) => Operation::send(peer, tag, bytes),
            (1, _) => Operation::receive(peer, tag, bytes),
            (2, _) => Operation::receive_many(peer, tag, bytes, 8),
            (3, _) => Operation::put(peer, bytes, at),
            (4, _) => Operation::get(peer, bytes, at),
            (5, _) => Operation::atomic(peer, AtomicOp::Sum, Element::U8, bytes, at),
            (6, _) => Operation::fetch_atomic(peer, AtomicOp::CompareSwap, Element::U8, bytes, at),
            (7, _) => Operation::flush(peer),
            (8, _) => Operation::fence(peer),
            (9, Some(&claim)) => Operation::receive_claimed(claim, bytes),
            (10, Some(&claim)) => Operation::discard(claim),
            _ => Operation::claim(peer, tag),
        };
        let level = [Level::Reusable, Level::Received, Level::Applied][usize::from(options % 3)];
        let (kind, mut operation) = (operation.kind, operation);
        if matches!(kind, Kind::Send | Kind::Put | Kind::Atomic | Kind::Fence) {
            operation = operation.level(level);
        }
        if options & 128 != 0 && matches!(kind, Kind::Send | Kind::Put) {
            operation = operation.data(1);
        }
        if let Ok(op) = self.protocol.submit(&mut self.wire, operation) {
            self.accepted.push((op, false));
        }
    }

    fn reap(&mut self) {
        while let Some(done) = self.protocol.next_completion() {
            self.claims.extend(done.claim);
            if !matches!(done.kind, Kind::Piece | Kind::RemotePut) {
                let found = self.accepted.iter_mut().find(|op| **op == (done.op, false));
                found.expect("a completion is for a pending operation").1 = true;
            }
            if let (Kind::Send | Kind::Put | Kind::Atomic, Some(source)) = (done.kind, done.buffer)
            {
                assert!(
                    source.iter().all(|&byte| byte == FILL),
                    "a source was written"
                );
            }
        }
        let used = self.protocol.stats().in_use;
        assert!(used.unexpected_messages as u64 <= ROOM.headers);
        assert!(used.unexpected_bytes as u64 <= ROOM.bytes);
        assert!(used.operations.max(used.copies) <= 2 * MAX_SERVING);
    }

    fn hear_from(&mut self, (link, peer): (LaneId, Peer)) {
        self.wire.mood = 0;
        self.wire.run(&mut self.protocol, Duration::ZERO);
        self.reap();
        assert!(self.wire.closed.iter().all(|&slot| slot == self.link.slot));
        let envelope = Envelope {
            space: Space::Tagged,
            tag: BYSTANDER_TAG,
            data: None,
        };
        let (id, ack) = (None, false);
        let mut message = [9; 3 * WORD];
        Frame::Eager { envelope, id, ack }.write(WORD, &mut message);
        self.protocol.received(link, &message);
        let into = self.pool.take(WORD).expect("memory");
        let receive = Operation::receive(peer, Tag(BYSTANDER_TAG), into);
        if self.protocol.submit(&mut self.wire, receive).is_ok() {
            let done = self.protocol.next_completion().expect("the message waits");
            assert_eq!((done.result, done.bytes()), (Ok(()), &[9; WORD][..]));
        }
    }

    fn close(&mut self) {
        self.protocol.begin_close(&mut self.wire);
        self.wire.run(&mut self.protocol, Duration::ZERO);
        _ = self.protocol.finish_close(&mut self.wire);
        self.wire.run(&mut self.protocol, Duration::ZERO);
        self.reap();
        assert!(self.accepted.iter().all(|&(_, ended)| ended));
        assert_eq!(self.protocol.stats().in_use, InUse::default());
    }
}
