//! What the kernel has learned about a connection's path.

use std::io;
use std::os::fd::AsRawFd;

use socket2::{SockAddr, Socket};

/// Places in `struct tcp_info`, in words. The C library's declaration ends before the last two.
const SEGMENT: usize = 4;
const WINDOW: usize = 20;
const LEAST_ROUND_TRIP: usize = 37;
const DELIVERY_RATE: usize = 40;

/// The rate that one message has shown is less than the path's, so the next may be this much longer.
const HEADROOM: u128 = 4;

/// How many bytes can be on their way at once: the bandwidth-delay product, or TCP's window if less.
pub(super) fn capacity(socket: &Socket) -> Option<usize> {
    let mut info = [0u32; DELIVERY_RATE + 2];
    let (fd, mut len) = (socket.as_raw_fd(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: the call writes at most `len` bytes.
    let failed = unsafe {
        libc::getsockopt(
            fd,
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            info.as_mut_ptr().cast(),
            &mut len,
        )
    };
    let rate = [info[DELIVERY_RATE], info[DELIVERY_RATE + 1]].map(u32::to_ne_bytes);
    let bytes_per_second = u64::from_ne_bytes(rate.as_flattened().try_into().ok()?);
    let product = u128::from(bytes_per_second) * u128::from(info[LEAST_ROUND_TRIP]) / 1_000_000;
    let window = u128::from(info[SEGMENT]) * u128::from(info[WINDOW]);
    (failed == 0).then_some((HEADROOM * product).min(window).min(1 << 30) as usize)
}

pub(super) fn is_local(socket: &Socket) -> bool {
    let ip = |end: io::Result<SockAddr>| Some(end.ok()?.as_socket()?.ip().to_canonical());
    ip(socket.peer_addr())
        .is_some_and(|peer| peer.is_loopback() || Some(peer) == ip(socket.local_addr()))
}
