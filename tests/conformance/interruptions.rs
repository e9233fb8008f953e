//! A thread that has polled goes on to blocking calls of its own.

use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use spinwire::Tag;
use spinwire_tests::{MIB, Role, Scenario, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(the_programs_own_calls_are_never_interrupted)]
}

/// The kernel never restarts a read that has a timeout.
fn block_undisturbed() {
    let (mut near, _far) = UnixStream::pair().unwrap();
    near.set_read_timeout(Some(Duration::from_millis(200)))
        .unwrap();
    assert_eq!(
        near.read(&mut [0]).unwrap_err().kind(),
        ErrorKind::WouldBlock
    );
}

/// By a message, by the end of a large send, by the peer's going, or by its own closing.
fn the_programs_own_calls_are_never_interrupted(role: Role) {
    let (mut me, peer) = role.linked_pair(role.config());
    let soon = || Instant::now() + Duration::from_secs(30);
    if role.id == 1 {
        role.hear::<()>(0);
        std::thread::sleep(Duration::from_millis(50));
        me.send_pattern(peer, Tag(1), 8);
        me.receive_pattern(peer, Tag(2), 4 * MIB);
        return me.close(soon()).unwrap();
    }
    me.sleep(Some(Duration::from_millis(1)));
    role.tell(1, ());
    block_undisturbed();
    me.receive_pattern(peer, Tag(1), 8);
    let send = me.start_send(peer, Tag(2), 4 * MIB);
    for _ in 0..3 {
        (0..100).for_each(|_| _ = me.poll());
        block_undisturbed();
    }
    me.wait_ok(send);
    me.close(soon()).unwrap();
    drop(me);
    block_undisturbed();
}
