//! The steps that most scenarios take. A message's pattern has its tag as the seed.

use spinwire::{
    Buffer, Completion, Error, OpId, Operation, Peer, Region, RemoteRegion, Rights, Tag, Traffic,
};

use crate::{Node, pattern};

const GREETING: Tag = Tag(0x6772_6565_7469_6e67);

impl Node {
    /// A buffer that holds the pattern of `seed`.
    pub fn patterned(&self, seed: u64, len: usize) -> Buffer {
        let mut buffer = self.buffer(len).expect("a buffer");
        pattern::fill(seed, &mut buffer);
        buffer
    }

    /// A buffer full of [poison](pattern::POISON).
    pub fn poisoned(&self, len: usize) -> Buffer {
        let mut buffer = self.buffer(len).expect("a buffer");
        buffer.fill(pattern::POISON);
        buffer
    }

    /// A buffer that holds `bytes`.
    pub fn copy_of(&self, bytes: &[u8]) -> Buffer {
        self.domain().pool().copy_of(bytes).expect("a buffer")
    }

    /// Waits for an operation, which must succeed.
    #[track_caller]
    pub fn wait_ok(&mut self, op: OpId) -> Completion {
        let done = self.wait(op);
        assert!(done.result.is_ok(), "{done:?}");
        done
    }

    /// Waits for an operation, which must fail.
    #[track_caller]
    pub fn wait_err(&mut self, op: OpId) -> Error {
        let done = self.wait(op);
        let Err(error) = done.result else {
            panic!("it should have failed: {done:?}")
        };
        error
    }

    /// Waits for operations, which must all succeed.
    #[track_caller]
    pub fn wait_all(&mut self, ops: impl IntoIterator<Item = OpId>) {
        for op in ops {
            self.wait_ok(op);
        }
    }

    /// Starts an operation and waits for it. It must succeed.
    #[track_caller]
    pub fn run(&mut self, operation: Operation) -> Completion {
        let op = self.start(operation);
        self.wait_ok(op)
    }

    /// Submits an operation, and gives its result whether it is rejected or accepted.
    #[track_caller]
    pub fn outcome(&mut self, operation: Operation) -> Result<(), Error> {
        let op = self.submit(operation)?;
        self.wait(op).result
    }

    /// Starts sending the pattern of `tag`.
    #[track_caller]
    pub fn start_send(&mut self, peer: Peer, tag: Tag, len: usize) -> OpId {
        self.start(Operation::send(peer, tag, self.patterned(tag.0, len)))
    }

    /// Posts a receive into a poisoned buffer.
    #[track_caller]
    pub fn start_receive(&mut self, from: impl Into<Option<Peer>>, tag: Tag, len: usize) -> OpId {
        self.start(Operation::receive(from, tag, self.poisoned(len)))
    }

    /// Waits for a receive or a get, which must yield `len` bytes of the pattern of `seed`.
    #[track_caller]
    pub fn wait_pattern(&mut self, op: OpId, seed: u64, len: usize) -> Completion {
        let done = self.wait_ok(op);
        assert_eq!(done.bytes().len(), len, "{done:?}");
        pattern::check(seed, done.bytes());
        done
    }

    /// Sends the pattern of `tag`, and waits until the send has succeeded and is on its way.
    #[track_caller]
    pub fn send_pattern(&mut self, peer: Peer, tag: Tag, len: usize) {
        let op = self.start_send(peer, tag, len);
        self.wait_ok(op);
    }

    /// Receives and checks what [`Node::send_pattern`] sent.
    #[track_caller]
    pub fn receive_pattern(&mut self, from: impl Into<Option<Peer>>, tag: Tag, len: usize) {
        let op = self.start_receive(from, tag, len);
        self.wait_pattern(op, tag.0, len);
    }

    /// Receives a pattern from any peer, over a link whose predecessor may have lost messages.
    #[track_caller]
    pub fn receive_after_a_reset(&mut self, tag: Tag, len: usize) {
        let op = self.start_receive(None, tag, len);
        match self.wait(op) {
            done if done.result == Err(Error::MessagesLost) => self.receive_pattern(None, tag, len),
            done => {
                assert_eq!((done.result, done.len), (Ok(()), len));
                pattern::check(tag.0, done.bytes());
            }
        }
    }

    /// Exchanges a message each way with a peer that does the same, but for `first`.
    #[track_caller]
    pub fn greet(&mut self, peer: Peer, first: bool) {
        if first {
            self.send_pattern(peer, GREETING, 8);
        }
        // From any peer, since a directed receive would dial.
        self.receive_pattern(None, GREETING, 8);
        if !first {
            self.send_pattern(peer, GREETING, 8);
        }
    }

    /// Registers a buffer for reading and writing, and tells every other role.
    pub fn expose(&self, buffer: Buffer) -> Region {
        let region = self
            .domain()
            .register(buffer, Rights::READ_WRITE)
            .expect("a region");
        self.announce(&region);
        region
    }

    /// Deregisters what was [exposed](Node::expose), and waits for its buffer.
    #[track_caller]
    pub fn deregister(&mut self, region: Region) -> Buffer {
        let closing = region.deregister();
        self.until(|_| closing.is_done());
        closing.finish().unwrap().expect("a registered buffer")
    }

    /// Tells every other role how to reach a region.
    pub fn announce(&self, region: &Region) {
        self.role
            .others()
            .for_each(|id| self.role.tell(id, region.remote().to_bytes()));
    }

    /// Hears what that role has [announced](Node::announce).
    #[track_caller]
    pub fn hear_region(&mut self, from: usize) -> RemoteRegion {
        RemoteRegion::from_bytes(self.hear(from))
    }

    /// The endpoint's traffic counters.
    pub fn traffic(&self) -> Traffic {
        self.stats().traffic
    }
}
