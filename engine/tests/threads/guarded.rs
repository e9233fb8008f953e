//! What a guarded endpoint sends with no help from its thread.

use spinwire::{Endpoint, Guarded, Idle, Operation, Tag};

use crate::{config, on_each_transport};

#[test]
fn a_lone_send_leaves_at_once_after_a_reap_with_no_poll() {
    on_each_transport(|transport| {
        let open = || Endpoint::open(config(transport, Idle::Spin, 1)).unwrap();
        let (sender, mut receiver) = (Guarded::new(open(), |it| it).unwrap(), open());
        sender.stop_progress_thread();
        let (mut sender, pool) = (sender.lock(), receiver.domain().pool().clone());
        let peer = sender.as_mut().peer(receiver.address()).unwrap();
        let send = |tag| Operation::send(peer, Tag(tag), pool.copy_of(&[tag as u8]).unwrap());
        sender.submit(send(0)).unwrap();
        while sender.next_completion().is_none() {
            receiver.poll();
            sender.poll();
        }
        sender.submit(send(1)).unwrap();
        assert!(sender.skip_poll() && sender.next_completion().is_some());
        sender.submit(send(2)).unwrap();
        for tag in 0..3 {
            (receiver.receive(None, Tag(tag), pool.copy_of(&[9]).unwrap())).unwrap();
            let done = loop {
                receiver.poll();
                if let Some(done) = receiver.next_completion() {
                    break done;
                }
            };
            assert_eq!(done.bytes(), [tag as u8]);
        }
    });
}
