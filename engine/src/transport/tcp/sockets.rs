//! Making sockets, and asking the kernel about them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, Socket, TcpKeepalive, Type};

use super::congestion::Congestion;
use crate::config::Settings;
use crate::{Cause, OpenError};

/// Caps the wait between retransmissions and window probes, from Linux 6.15.
const TCP_RTO_MAX_MS: i32 = 44;

/// How long sent bytes go unanswered before another path is looked for.
const STALL: Duration = Duration::from_millis(500);

/// How every connection is set up.
#[derive(Debug)]
pub(super) struct Options {
    /// How long a connection lasts with no answer.
    pub silence: Duration,
    pub congestion: Congestion,
}

impl Options {
    pub fn apply(&self, socket: &Socket) -> io::Result<()> {
        socket.set_tcp_nodelay(true)?;
        self.congestion.start(socket)?;
        // The kernel answers probes even for a stopped process, so only a dead host or path fails
        // them. TCP_USER_TIMEOUT would not do: it also ends a connection whose window stays full.
        let timeout = self.silence.as_secs().max(2);
        let (idle, interval) = ((timeout / 3).max(1), (timeout / 6).max(1));
        let probes = TcpKeepalive::new()
            .with_time(Duration::from_secs(idle))
            .with_interval(Duration::from_secs(interval));
        socket.set_tcp_keepalive(&probes.with_retries(((timeout - idle) / interval) as u32))?;
        let longest_wait = (timeout as i32 / 4).clamp(1, 120) * 1000;
        // SAFETY: the value outlives the call. An older kernel refuses it, and then notices a
        // partition later if the window was full.
        unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                libc::IPPROTO_TCP,
                TCP_RTO_MAX_MS,
                (&raw const longest_wait).cast(),
                4,
            )
        };
        Ok(())
    }
}

fn stream_for(address: SocketAddr) -> io::Result<Socket> {
    Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )
}

/// Listens on the first free port of the range. Accepted sockets inherit the options.
pub(super) fn listen(
    settings: &Settings,
    options: &Options,
) -> Result<(Socket, SocketAddr), OpenError> {
    let both_families = || stream_for((Ipv6Addr::UNSPECIFIED, 0).into()).is_ok();
    let ip = settings.bind.unwrap_or_else(|| {
        if both_families() {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            IpAddr::from(Ipv4Addr::UNSPECIFIED)
        }
    });
    let mut address = SocketAddr::new(ip, *settings.ports.start());
    loop {
        let socket = stream_for(address).map_err(OpenError::system("make a socket"))?;
        let congestion = options.congestion.name();
        options.apply(&socket).map_err(OpenError::system(format!(
            "set up TCP with the {congestion} congestion control"
        )))?;
        match bind(&socket, address) {
            Ok(bound) => return Ok((socket, bound)),
            Err(error)
                if error.kind() == io::ErrorKind::AddrInUse
                    && address.port() < *settings.ports.end() =>
            {
                address.set_port(address.port() + 1);
            }
            Err(error) => return Err(OpenError::system(format!("listen on {address}"))(error)),
        }
    }
}

fn bind(socket: &Socket, address: SocketAddr) -> io::Result<SocketAddr> {
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(address.port() != 0)?;
    socket.bind(&address.into())?;
    // The kernel cuts this down to `net.sink.somaxconn`.
    socket.listen(i32::MAX)?;
    // Connections inherit it, so that those in TIME_WAIT do not keep the port from a successor.
    socket.set_reuse_address(true)?;
    Ok(socket.local_addr()?.as_socket().unwrap_or(address))
}

/// Starts connecting. The socket becomes writable when that has succeeded or failed.
pub(super) fn connect(to: SocketAddr, options: &Options) -> io::Result<Socket> {
    let socket = stream_for(to)?;
    options.apply(&socket)?;
    match socket.connect(&to.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// Whether a connecting socket has had neither an answer nor an error.
pub(super) fn is_calling(socket: &Socket) -> bool {
    let mut outcome = [PollFd::new(socket, PollFlags::OUT)];
    poll(&mut outcome, Some(&Timespec::default())) == Ok(0)
}

/// Resets the connection and drops what it has queued, whoever else holds the socket.
pub(super) fn reset(socket: &Socket) {
    // It fails only if there is no connection left to reset.
    let _ = rustix::net::connect_unspec(socket);
}

/// Whether the kernel holds bytes that it has yet to send for the first time.
pub(super) fn has_unsent(socket: &Socket) -> bool {
    let mut unsent: libc::c_int = 0;
    // SAFETY: the call writes only that value.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCOUTQNSD as _, &raw mut unsent) };
    unsent > 0
}

pub(super) enum Health {
    /// Everything sent has been acknowledged, so keepalive is watching.
    Quiet,
    Sending,
    /// It has tried more than once with no answer.
    Stalled,
    Silent,
}

/// Keepalive does not run while data is outstanding, and retransmission gives up only after a
/// quarter of an hour. This covers that gap.
pub(super) fn health(socket: &Socket, timeout: Duration) -> Health {
    let (fd, mut outstanding, mut len) = (
        socket.as_raw_fd(),
        0,
        size_of::<libc::tcp_info>() as libc::socklen_t,
    );
    // SAFETY: all zeros is a valid `tcp_info`, and each call writes only the value that it is given.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        libc::ioctl(fd, libc::TIOCOUTQ, &raw mut outstanding);
        libc::getsockopt(
            fd,
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut len,
        );
        info
    };
    let unanswered = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
    let silence = Duration::from_millis(info.tcpi_last_ack_recv.into());
    match outstanding {
        0i32 => Health::Quiet,
        _ if unanswered && silence >= timeout => Health::Silent,
        _ if info.tcpi_retransmits.max(info.tcpi_probes) > 1 && silence >= STALL => Health::Stalled,
        _ => Health::Sending,
    }
}

pub(super) fn cause_of(errno: i32, connecting: bool) -> Cause {
    match errno {
        libc::ECONNREFUSED => Cause::Refused,
        libc::ECONNRESET | libc::EPIPE | libc::ECONNABORTED | libc::ENOTCONN => Cause::Reset,
        libc::ETIMEDOUT
        | libc::EHOSTUNREACH
        | libc::ENETUNREACH
        | libc::EHOSTDOWN
        | libc::ENETDOWN => {
            if connecting {
                Cause::Unreachable
            } else {
                Cause::Silent
            }
        }
        other => Cause::System(other),
    }
}
