//! What TCP does differently on a long path, and within a host.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::thread;
use std::time::{Duration, Instant};

use spinwire::{Config, Endpoint, Peer, Tag, Transport};
use spinwire_tests::{KIB, MIB, Role, Scenario, Variant, pattern, scenario};

pub fn scenarios() -> Vec<Scenario> {
    let is_plain_tcp = |variant| matches!(variant, Variant::Uring | Variant::Epoll);
    vec![
        scenario!(a_message_that_fits_the_path_takes_one_trip)
            .unlinked()
            .namespaces()
            .only(is_plain_tcp),
        scenario!(a_zero_copy_send_waits_for_no_timer)
            .unlinked()
            .namespaces()
            .only(|variant| variant == Variant::ZeroCopy),
        scenario!(only_a_link_within_a_host_is_never_paced)
            .namespaces()
            .only(is_plain_tcp),
        scenario!(only_a_paced_link_with_a_backlog_sends_in_short_calls)
            .unlinked()
            .unless(lacks_bbr)
            .only(is_plain_tcp),
    ]
}

const DELAY: Duration = Duration::from_millis(20);

/// Makes 10.7.0.2 a distant mirror of this host: its packets come back late, with their addresses swapped.
/// A swap leaves every checksum right.
fn start_mirror(role: Role) {
    let mut options = File::options();
    let options = options
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK);
    let mut tunnel = options
        .open("/dev/net/tun")
        .expect("the test needs a tun device");
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..6].copy_from_slice(b"mirror");
    request[libc::IFNAMSIZ..][..2]
        .copy_from_slice(&((libc::IFF_TUN | libc::IFF_NO_PI) as u16).to_ne_bytes());
    // SAFETY: the request is as long as the kernel's.
    let failed = unsafe { libc::ioctl(tunnel.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    assert_eq!(failed, 0);
    role.shell("ip address add 10.7.0.1/24 dev mirror && ip link set mirror mtu 65000 up");
    thread::spawn(move || {
        let (mut packet, mut late) = (vec![0; 1 << 16], VecDeque::new());
        loop {
            while let Ok(len) = tunnel.read(&mut packet) {
                packet[12..20].rotate_left(4);
                late.push_back((Instant::now() + DELAY, packet[..len].to_vec()));
            }
            while let Some((_, packet)) = late.pop_front_if(|it| it.0 <= Instant::now()) {
                let _ = tunnel.write(&packet);
            }
            thread::sleep(Duration::from_micros(200));
        }
    });
}

/// The last message is too long to be eager. Its sender is not polled, and so never hears the CTS.
fn a_message_that_fits_the_path_takes_one_trip(role: Role) {
    if role.id != 0 {
        return;
    }
    start_mirror(role);
    let config = role.config().key("a key").bind([10, 7, 0, 1].into());
    // Told of the real address, the link would move there. Reno's window does not depend on the load.
    let config = config.advertise([[10, 7, 0, 2].into()]).congestion("reno");
    let [mut near, mut far] = [(); 2].map(|()| Endpoint::open(config.clone()).unwrap());
    let mirrored = SocketAddr::from(([10, 7, 0, 2], far.address().sockets()[0].port()));
    let peer = near.peer(&mirrored.into()).unwrap();
    (0..3).for_each(|_| pass(&mut near, peer, &mut far, 2 * MIB, true));
    pass(&mut near, peer, &mut far, 600 * KIB, false);
    // A receive is still in time while the message is arriving.
    send(&mut near, peer, 600 * KIB);
    while far.stats().in_use.copies == 0 {
        far.poll();
    }
    far.receive(None, Tag(1), far.buffer(600 * KIB).unwrap())
        .unwrap();
    finish(&mut near, peer, &mut far, 600 * KIB, false);
}

/// Without `polls_sender`, the message must arrive on what its submission sends.
fn pass(from: &mut Endpoint, peer: Peer, to: &mut Endpoint, len: usize, polls_sender: bool) {
    to.receive(None, Tag(1), to.buffer(len).unwrap()).unwrap();
    send(from, peer, len);
    finish(from, peer, to, len, polls_sender);
}

fn send(from: &mut Endpoint, peer: Peer, len: usize) {
    let bytes = from.domain().pool().copy_of(&pattern::bytes(1, len));
    from.send(peer, Tag(1), bytes.unwrap()).unwrap();
    from.push();
}

fn finish(from: &mut Endpoint, peer: Peer, to: &mut Endpoint, len: usize, polls_sender: bool) {
    let received = loop {
        _ = polls_sender && from.poll();
        to.poll();
        match to.next_completion() {
            Some(done) => break done,
            None => thread::yield_now(),
        }
    };
    assert_eq!(received.len, len);
    pattern::check(1, received.bytes());
    // Nor may its send need the receiver again.
    while from.next_completion().is_none() {
        from.poll();
        _ = polls_sender && to.poll();
    }
    assert_eq!(
        from.peer_stats(peer).unwrap().transport,
        Some(Transport::Tcp)
    );
}

/// After a ping-pong the receiver's kernel expects a reply, and keeps its acknowledgement for that. It
/// does so for up to one packet, which on loopback is 64 KiB.
fn a_zero_copy_send_waits_for_no_timer(role: Role) {
    if role.id != 0 {
        return;
    }
    // The second packet is then the only one that the receiver has not answered.
    let config = role.config().eager_limit(1024).chunk(40 * KIB);
    let [mut one, mut other] = [(); 2].map(|()| Endpoint::open(config.clone()).unwrap());
    let (forth, back) = (
        one.peer(other.address()).unwrap(),
        other.peer(one.address()).unwrap(),
    );
    for _ in 0..40 {
        for _ in 0..20 {
            pass(&mut one, forth, &mut other, 8, true);
            pass(&mut other, back, &mut one, 8, true);
        }
        pass(&mut one, forth, &mut other, 80 * KIB, true);
    }
    assert!(one.stats().zero_copy_sends >= 40);
    let delayed = role.shell("nstat -asz TcpExtDelayedACKs | awk 'NR > 1 { print $2 }'");
    assert!(
        delayed.trim().parse::<u32>().unwrap() < 6,
        "{delayed} were delayed"
    );
}

fn only_a_link_within_a_host_is_never_paced(role: Role) {
    let algorithm = role.shell("cat /proc/sys/net/ipv4/tcp_congestion_control");
    let uses = |name: &str| {
        role.shell("ss -Htin state established")
            .matches(&format!("\t {name} "))
            .count()
    };
    let (mut me, _) = role.linked_pair(role.config());
    assert_eq!(uses(algorithm.trim()), 1);
    let mut other = role.open(role.config());
    let neighbour = me.peer(other.address()).unwrap();
    me.connect(neighbour).unwrap();
    me.until(|me| {
        other.poll();
        me.peer_stats(neighbour).unwrap().transport.is_some() && other.stats().traffic.links == 1
    });
    let is_paced = algorithm.starts_with("bbr");
    let local = if is_paced { "reno" } else { algorithm.trim() };
    assert_eq!(uses(local), 3 - usize::from(is_paced));
    // A socket on which BBR has started stays paced, so it must not wait for the handshake.
    let (before, port) = (uses(local), other.address().sockets()[0].port());
    let _caller = TcpStream::connect(("127.0.0.1", port)).unwrap();
    me.until(|_| uses(local) == before + 2 - usize::from(is_paced));
    me.barrier();
}

fn lacks_bbr() -> Option<&'static str> {
    let config = Config::default()
        .bind([127, 0, 0, 1].into())
        .congestion("bbr");
    (Endpoint::open(config).is_err()).then_some("the right to use BBR: run as root")
}

/// The receiver is not polled, so the first burst closes its window and leaves a backlog. The sender
/// has one poll for each burst, in which all of it must reach the kernel.
fn only_a_paced_link_with_a_backlog_sends_in_short_calls(role: Role) {
    const LEN: usize = 16 * KIB;
    const BURST: u64 = 26;
    if role.id != 0 {
        return;
    }
    for (algorithm, further_calls) in [("reno", 0), ("bbr", 6)] {
        let config = role.config().congestion(algorithm);
        let [mut from, mut to] = [(); 2].map(|()| Endpoint::open(config.clone()).unwrap());
        let peer = from.peer(to.address()).unwrap();
        pass(&mut from, peer, &mut to, 8, true);
        let calls = [0, BURST].map(|first| {
            let before = from.stats().system_calls;
            for seed in first..first + BURST {
                let bytes = from.domain().pool().copy_of(&pattern::bytes(seed, LEN));
                from.send(peer, Tag(2), bytes.unwrap()).unwrap();
            }
            from.poll();
            from.stats().system_calls - before
        });
        assert!(
            calls[0] < 6 && (further_calls..further_calls + 6).contains(&calls[1]),
            "{algorithm}: {calls:?}"
        );
        for seed in 0..2 * BURST {
            to.receive(None, Tag(2), to.buffer(LEN).unwrap()).unwrap();
            let received = loop {
                to.poll();
                if let Some(done) = to.next_completion() {
                    break done;
                }
            };
            assert_eq!(received.len, LEN);
            pattern::check(seed, received.bytes());
        }
    }
}
