//! A buffer shows only what its owner wrote or received.

use spinwire::{Error, Fate, Operation, Tag};
use spinwire_tests::{KIB, MIB, Role, Scenario, pattern, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(an_echo_holds_only_its_message)]
}

/// The server has one buffer, and short messages follow long ones.
fn an_echo_holds_only_its_message(role: Role) {
    const ROOM: usize = 2 * MIB;
    const LENGTHS: [usize; 8] = [ROOM, 2, 40 * KIB, 0, MIB, 300 * KIB, 100, ROOM];
    let (mut me, peer) = role.linked_pair(role.config());
    if role.id == 0 {
        for len in LENGTHS {
            me.run(Operation::send(peer, Tag(1), me.patterned(len as u64, len)));
            let echo = me.start_receive(peer, Tag(2), ROOM);
            me.wait_pattern(echo, len as u64, len);
        }
        return me.send_pattern(peer, Tag(3), 2);
    }
    drop(me.poisoned(ROOM));
    let mut buffer = me.buffer(ROOM).unwrap();
    assert!(*buffer == [0; ROOM], "the last owner's bytes show");
    for round in 0..LENGTHS.len() {
        if round % 3 == 1 {
            me.until(|it| it.stats().in_use.unexpected_messages > 0);
        }
        buffer = me
            .run(Operation::receive(peer, Tag(1), buffer))
            .buffer
            .unwrap();
        buffer = me
            .run(Operation::send(peer, Tag(2), buffer))
            .buffer
            .unwrap();
    }
    buffer = me
        .run(Operation::receive(peer, Tag(3), buffer))
        .buffer
        .unwrap();

    // Neither a receive that takes nothing, nor a longer length, brings earlier messages back.
    let refused = me.submit(Operation::receive(peer, Tag(4), buffer).data(0));
    buffer = refused.unwrap_err().into_buffer().unwrap();
    let unmet = me.start(Operation::receive(peer, Tag(4), buffer));
    me.cancel(unmet);
    let done = me.wait(unmet);
    assert_eq!(done.result, Err(Error::Cancelled(Fate::NeverStarted)));
    buffer = done.buffer.unwrap();
    assert_eq!((buffer.len(), buffer.room()), (2, ROOM));
    buffer.set_len(ROOM);
    pattern::check(3, &buffer[..2]);
    assert!(buffer[2..] == [0; ROOM - 2], "an earlier message shows");
}
