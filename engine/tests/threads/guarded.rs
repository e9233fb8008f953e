//! What a guarded endpoint sends with no help from its thread, and what that thread costs.

use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use spinwire::{Attended, Embedder, Endpoint, Guarded, Idle, Operation, Tag, Transport};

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

/// How often the thread with this id has gone to sleep.
fn sleeps_of(thread: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/self/task/{thread}/status")).unwrap();
    let count = |line: &str| {
        line.strip_prefix("voluntary_ctxt_switches:")?
            .trim()
            .parse()
            .ok()
    };
    status.lines().find_map(count).unwrap()
}

/// It tells the id of the thread that calls it.
struct Telltale(Attended, mpsc::Sender<String>);

impl Embedder for Telltale {
    fn attended(&mut self) -> &mut Attended {
        &mut self.0
    }

    fn progressed(&mut self) {
        let own = fs::read_link("/proc/thread-self").unwrap();
        let id = own.file_name().unwrap().to_string_lossy();
        self.1.send(id.into()).unwrap();
        self.0.nobody_waits();
    }
}

/// Also gives the id of its progress thread.
fn guarded(transport: Transport) -> (Guarded<Telltale>, String) {
    let endpoint = Endpoint::open(config(transport, Idle::Spin, 1)).unwrap();
    let (tell, told) = mpsc::channel();
    let guarded = Guarded::new(endpoint, |it| Telltale(it, tell)).unwrap();
    guarded.hand_over();
    (guarded, told.recv().unwrap())
}

/// Requires that `helper` wake no more than once in so many milliseconds while `action` runs.
fn seldom_looks(helper: &str, millis: u64, action: impl FnOnce()) {
    let (began, before) = (Instant::now(), sleeps_of(helper));
    action();
    let looks = sleeps_of(helper) - before;
    let most = 10 + began.elapsed().as_millis() as u64 / millis;
    assert!(looks <= most, "it looked {looks} times");
}

/// With many ranks to a core, frequent looks would leave no time for the one that holds its guard.
#[test]
fn the_progress_thread_seldom_looks_at_a_guard_that_stays_held() {
    on_each_transport(|transport| {
        let (guarded, helper) = guarded(transport);
        let mut held = guarded.lock();
        held.0.as_mut();
        seldom_looks(&helper, 4, || thread::sleep(Duration::from_millis(100)));
    });
}

/// Each look takes the core from the computing, which the sleep stands for.
#[test]
fn the_progress_thread_seldom_looks_while_a_caller_ends_what_it_stages() {
    on_each_transport(|transport| {
        let (guarded, helper) = guarded(transport);
        seldom_looks(&helper, 2, || {
            for _ in 0..200 {
                guarded.with(|it| {
                    it.0.as_mut();
                    it.0.poll();
                });
                thread::sleep(Duration::from_millis(1));
            }
        });
    });
}

#[test]
fn the_progress_thread_seldom_looks_between_large_exchanges() {
    on_each_transport(|transport| {
        let (guarded, helper) = guarded(transport);
        let mut other = Endpoint::open(config(transport, Idle::Spin, 1)).unwrap();
        let (pool, bytes) = (other.domain().pool().clone(), vec![7; 20 << 10]);
        let own_pool = guarded.lock().0.domain().pool().clone();
        let peer = other.peer(guarded.lock().0.address()).unwrap();
        let mut exchange = || {
            let room = own_pool.copy_of(&vec![0; bytes.len()]).unwrap();
            let attended = &mut guarded.lock().0;
            (attended.submit(Operation::receive(None, Tag(1), room))).unwrap();
            (other.send(peer, Tag(1), pool.copy_of(&bytes).unwrap())).unwrap();
            let done = loop {
                other.poll();
                other.next_completion();
                attended.poll();
                if let Some(done) = attended.next_completion() {
                    break done;
                }
            };
            assert!(done.bytes() == bytes);
        };
        exchange();
        seldom_looks(&helper, 2, || {
            for _ in 0..200 {
                exchange();
                thread::sleep(Duration::from_millis(1));
            }
        });
    });
}
