//! Taking a message back, and seeing one out.

use std::time::{Duration, Instant};

use spinwire::{Error, Fate, Level, Memory, MessageId, OpId, Operation, Peer, Tag};
use spinwire_tests::{KIB, MIB, Node, Role, Scenario, pattern, scale, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(recall_takes_back_one_unmatched_message),
        scenario!(recall_leaves_a_matched_message_alone),
        scenario!(recall_ends_without_its_peer),
        scenario!(close_waits_for_a_lingering_send),
    ]
}

const LENGTHS: [usize; 6] = [0, 100, 20 * KIB, 100 * KIB, 600 * KIB, 2 * MIB];
const TAG: Tag = Tag(1);
const RECALLED: Result<(), Error> = Err(Error::Cancelled(Fate::NeverStarted));

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    At(Level),
    Injected,
    Untagged,
}

fn cases() -> impl Iterator<Item = (Way, usize)> {
    let levels = [Level::Reusable, Level::Received, Level::Applied].map(Way::At);
    let ways = levels.into_iter().chain([Way::Injected, Way::Untagged]);
    ways.flat_map(|way| LENGTHS.map(|len| (way, len)))
}

impl Way {
    fn in_its_space(self, operation: Operation) -> Operation {
        match self {
            Way::Untagged => operation.untagged(),
            _ => operation,
        }
    }

    /// Returns once something of it has left.
    fn send(self, me: &mut Node, peer: Peer, seed: u64, len: usize) -> (OpId, MessageId) {
        let mut bytes = me.patterned(seed, len);
        let op = match self {
            Way::At(level) => me.start(Operation::send(peer, TAG, bytes).level(level)),
            Way::Untagged => me.start(Operation::send(peer, TAG, bytes).untagged()),
            Way::Injected => {
                // SAFETY: an inject reads it only during the submission.
                let raw = unsafe { Memory::from_raw(bytes.as_mut_ptr(), len) };
                me.start(Operation::send(peer, TAG, raw).inject())
            }
        };
        loop {
            match me.message_id(op) {
                Some(message) => return (op, message),
                None => _ = me.poll(),
            }
        }
    }

    fn recall(self, me: &mut Node, peer: Peer, message: MessageId) -> Result<(), Error> {
        me.outcome(self.in_its_space(Operation::recall(peer, TAG, message)))
    }

    fn receive(self, me: &mut Node, peer: Peer, len: usize) -> OpId {
        me.start(self.in_its_space(Operation::receive(peer, TAG, me.poisoned(len))))
    }
}

/// It is the second of three with one tag.
fn recall_takes_back_one_unmatched_message(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    for (way, len) in cases() {
        if role.id == 1 {
            me.barrier();
            for seed in [0, 2] {
                let receive = way.receive(&mut me, peer, len);
                me.wait_pattern(receive, seed, len);
            }
            assert_eq!(me.stats().in_use.unexpected_messages, 0, "{way:?}, {len}");
            me.barrier();
            continue;
        }
        let [first, (second, message), third] =
            [0, 1, 2].map(|seed| way.send(&mut me, peer, seed, len));
        assert_eq!(way.recall(&mut me, peer, message), Ok(()), "{way:?}, {len}");
        let done = me.wait(second);
        let may_have_ended = way != Way::At(Level::Applied);
        assert!(
            done.result == RECALLED || done.result.is_ok() && may_have_ended,
            "{way:?}: {done:?}"
        );
        assert_eq!((done.message, me.message_id(second)), (Some(message), None));
        me.barrier();
        me.wait_all([first.0, third.0]);
        me.barrier();
    }
}

fn recall_leaves_a_matched_message_alone(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    for ((way, len), claims) in cases().flat_map(|case| [(case, false), (case, true)]) {
        if role.id == 0 {
            me.barrier();
            let (send, message) = way.send(&mut me, peer, 1, len);
            if claims {
                me.barrier();
            }
            assert_eq!(
                way.recall(&mut me, peer, message),
                Err(Error::Matched),
                "{way:?}, {len}"
            );
            me.barrier();
            me.wait_ok(send);
        } else if claims {
            me.barrier();
            me.until(|it| it.stats().in_use.unexpected_messages == 1);
            let claim = me
                .run(way.in_its_space(Operation::claim(peer, TAG)))
                .claim
                .unwrap();
            me.barrier();
            me.barrier();
            let receive = me.start(Operation::receive_claimed(claim, me.poisoned(len)));
            me.wait_pattern(receive, 1, len);
        } else {
            let receive = way.receive(&mut me, peer, len);
            me.barrier();
            me.barrier();
            me.wait_pattern(receive, 1, len);
        }
    }
}

fn recall_ends_without_its_peer(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 1 {
        return me.hear(0);
    }
    role.stop(1);
    let message = me.try_send(peer, TAG, None, b"regretted").unwrap();
    let recall = || Operation::recall(peer, TAG, message);
    let late = me.outcome(recall().deadline(Instant::now() + Duration::from_millis(50)));
    assert_eq!(late, Err(Error::TimedOut(Fate::MayHaveTakenEffect)));
    let waiting = me.start(recall());
    role.kill(1);
    assert!(matches!(me.wait_err(waiting), Error::PeerDown(_)));
    assert!(matches!(me.outcome(recall()), Err(Error::PeerDown(_))));
}

fn close_waits_for_a_lingering_send(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    let cases = [Level::Reusable, Level::Applied].map(|level| LENGTHS.map(|len| (level, len)));
    let cases = (0..).zip(cases.concat());
    if role.id == 1 {
        me.hear::<()>(0);
        me.poll_for(Duration::from_millis(200));
        assert_eq!(me.next_event(), None, "the sender did not wait");
        cases.for_each(|(tag, (_, len))| me.receive_pattern(peer, Tag(tag), len));
        return assert_eq!(me.wait_goodbye(), peer);
    }
    let abandoned = me.start_send(peer, Tag(100), MIB);
    let sends = Vec::from_iter(cases.map(|(tag, (level, len))| {
        let bytes = me.copy_of(&pattern::bytes(tag, len));
        me.start(Operation::send(peer, Tag(tag), bytes).level(level).linger())
    }));
    role.tell(1, ());
    assert_eq!(me.close(Instant::now() + scale::seconds(30)), Ok(()));
    me.wait_all(sends);
    assert_eq!(me.wait_err(abandoned), Error::Closed);
}
