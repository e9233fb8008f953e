//! Senders that outrun their receiver.
//!
//! The long loops use the endpoint itself: a ledger would cost more than the messages.

use std::thread;
use std::time::Duration;

use spinwire::{Endpoint, Error, Kind, Memory, Operation, Peer, Tag};
use spinwire_tests::{KIB, MIB, Role, Scenario, Variant, pattern, scale, scenario};

use super::{each_path, peak_memory};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(bounded_under_two_million_unreceived_messages)
            .seconds(120)
            .only(each_path),
        scenario!(bounded_under_ten_million_tiny_messages)
            .seconds(120)
            .only(Variant::is_plain),
        scenario!(many_senders_are_served_fairly)
            .roles(9)
            .only(each_path),
        scenario!(slow_completion_reader_loses_nothing),
    ]
}

const FLOOD: Tag = Tag(1);

fn poll_or_sleep(endpoint: &mut Endpoint) {
    if !endpoint.poll() {
        endpoint.sleep(Some(Duration::from_millis(100)));
    }
}

/// Injects the pattern of `number`. False if the peer holds all that it will take.
fn offer(endpoint: &mut Endpoint, peer: Peer, number: usize, bytes: &mut [u8]) -> bool {
    pattern::fill(number as u64, bytes);
    // SAFETY: an inject reads it only during the submission.
    let raw = unsafe { Memory::from_raw(bytes.as_mut_ptr(), bytes.len()) };
    let inject = Operation::send(peer, FLOOD, raw).inject();
    let result = endpoint.submit(inject).map(drop).map_err(Error::from);
    assert!(
        matches!(result, Ok(()) | Err(Error::QueueFull)),
        "{result:?}"
    );
    result.is_ok()
}

/// Returns how many operations have ended.
fn reap(endpoint: &mut Endpoint) -> usize {
    let ended = std::iter::from_fn(|| endpoint.next_completion());
    ended.map(|done| done.result.unwrap()).count()
}

fn bounded_under_two_million_unreceived_messages(role: Role) {
    flood(role, scale::count(2_000_000), |_| KIB);
}

fn bounded_under_ten_million_tiny_messages(role: Role) {
    flood(role, scale::count(10_000_000), |number| number % 2 * 8);
}

/// No receive is posted until the sender has been refused for a while.
fn flood(role: Role, messages: usize, len_of: fn(usize) -> usize) {
    let headers = scale::count(65_536);
    let (mut me, peer) = role.linked_pair(role.config().unexpected_headers(headers as u32));
    if role.id == 0 {
        let (mut bytes, mut refused) = ([0; KIB], false);
        let mut ended = 0;
        for number in 0..messages {
            // Seldom, so that many messages share a system call.
            if number % 1024 == 0 {
                ended += reap(&mut me);
            }
            while !offer(&mut me, peer, number, &mut bytes[..len_of(number)]) {
                if !std::mem::replace(&mut refused, true) {
                    role.tell(1, number);
                }
                poll_or_sleep(&mut me);
            }
        }
        while ended < messages {
            poll_or_sleep(&mut me);
            ended += reap(&mut me);
        }
        return assert!(me.traffic().credit_stalls > 0);
    }
    let accepted: usize = me.hear(0);
    me.until(|me| me.stats().in_use.unexpected_messages >= accepted);
    me.poll_for(Duration::from_millis(100));
    let held = me.stats().in_use;
    assert!(held.unexpected_messages <= headers && held.unexpected_bytes <= 4 * MIB);

    let endpoint: &mut Endpoint = &mut me;
    let mut buffers: Vec<_> = (0..1024).map(|_| endpoint.buffer(KIB).unwrap()).collect();
    let (mut posted, mut received) = (0, 0);
    while received < messages {
        while posted < messages
            && let Some(buffer) = buffers.pop()
        {
            let receive = Operation::receive(peer, FLOOD, buffer).context(posted as u64);
            endpoint.submit(receive).unwrap();
            posted += 1;
        }
        poll_or_sleep(endpoint);
        while let Some(done) = endpoint.next_completion() {
            assert_eq!(
                (done.result, done.len),
                (Ok(()), len_of(done.context as usize))
            );
            pattern::check(done.context, done.bytes());
            buffers.extend(done.buffer);
            received += 1;
        }
    }
    println!("the receiver's peak: {} MiB", peak_memory() / MIB);
    assert!(peak_memory() < 128 * MIB);
}

/// Each sender always has more to send. The receiver is the bottleneck, and takes from anyone.
fn many_senders_are_served_fairly(role: Role) {
    const HEADERS: usize = 64;
    let (mut me, peers) = role.mesh(role.config().unexpected_headers(HEADERS as u32));
    if role.id != 0 {
        let mut number = 0;
        loop {
            match offer(&mut me, peers[0], number, &mut [0; 256]) {
                true => number += 1,
                false => poll_or_sleep(&mut me),
            }
        }
    }
    let (senders, share) = (role.count - 1, scale::count(2000).max(4 * HEADERS));
    me.until(|me| me.stats().in_use.unexpected_messages == senders * HEADERS);
    let mut served = vec![0; role.count];
    for count in 0..senders * share {
        let done = me.run(Operation::receive(None, FLOOD, me.poisoned(256)));
        let from = peers.iter().position(|&peer| Some(peer) == done.peer);
        pattern::check(served[from.unwrap()] as u64, done.bytes());
        served[from.unwrap()] += 1;
        if count % HEADERS == 0 {
            me.poll_for(scale::millis(2));
        }
    }
    println!("served: {served:?}");
    assert!(
        served[1..].iter().all(|&count| count > share / 2),
        "{served:?}"
    );
    for id in role.others() {
        role.kill(id);
        me.forget(peers[id]).unwrap();
    }
}

/// Both sides poll, with a short queue, while role 1 reaps nothing: neither receives nor notices of
/// puts. It then takes them a few at a time.
fn slow_completion_reader_loses_nothing(role: Role) {
    const DEPTH: usize = 32;
    let rounds = scale::count(2000).max(4 * DEPTH) as u64;
    let config = role.config().queue_depth(DEPTH).unexpected_headers(64);
    let (mut me, peer) = role.linked_pair(config);
    let len_of = |round: u64| [8, 50 * KIB][round as usize % 2];
    if role.id == 0 {
        let remote = me.hear_region(1);
        for round in 0..rounds {
            let message = me.patterned(round, len_of(round));
            me.start(Operation::send(peer, FLOOD, message));
            me.start(
                Operation::put(peer, me.patterned(round, 8), remote.at(8 * round)).data(round),
            );
        }
        return me.barrier();
    }
    let region = me.expose(me.poisoned(8 * rounds as usize));
    let endpoint: &mut Endpoint = &mut me;
    let (mut posted, mut received, mut noticed, mut refusals) = (0, 0, 0, 0);
    while received < rounds || noticed < rounds {
        while posted < rounds {
            let receive = Operation::receive(peer, FLOOD, endpoint.buffer(50 * KIB).unwrap());
            match endpoint.submit(receive.context(posted)) {
                Ok(_) => posted += 1,
                Err(full) => {
                    assert_eq!(full.error, Error::QueueFull);
                    refusals += 1;
                    break;
                }
            }
        }
        for _ in 0..if received < DEPTH as u64 { 4 } else { 0 } {
            endpoint.poll();
            thread::sleep(Duration::from_millis(1));
        }
        poll_or_sleep(endpoint);
        for done in std::iter::from_fn(|| endpoint.next_completion()).take(3) {
            done.result.unwrap();
            if done.kind == Kind::RemotePut {
                let mut word = [0; 8];
                region.read(done.offset, &mut word).unwrap();
                pattern::check(done.data.unwrap(), &word);
                noticed += 1;
            } else {
                assert_eq!(done.len, len_of(done.context));
                pattern::check(done.context, done.bytes());
                received += 1;
            }
        }
    }
    assert!(refusals > 0);
    me.barrier();
}
