//! Which congestion control a connection gets.
//!
//! Within a host there is no queue to protect, and BBR's pacing costs a timer for each packet. The kernel
//! paces a socket for good once BBR has started on it, whatever replaces that. So where BBR is the
//! default, every socket starts with Reno, and one that leaves the host then takes the default.

use std::io;

use socket2::{Domain, Socket, Type};

/// Any process may choose it.
const UNPACED: &[u8] = b"reno";

fn paces(name: &[u8]) -> bool {
    name.starts_with(b"bbr")
}

pub(super) fn is_paced(socket: &Socket) -> bool {
    socket.tcp_congestion().is_ok_and(|name| paces(&name))
}

#[derive(Debug)]
pub(super) enum Congestion {
    Named(String),
    /// The system's default, with its name if it paces. Another may need to see the first packet, as
    /// DCTCP does.
    Default {
        paced: Option<Vec<u8>>,
    },
}

impl Congestion {
    pub fn new(named: Option<String>) -> Congestion {
        named.map(Congestion::Named).unwrap_or_else(|| {
            let fresh = Socket::new(Domain::IPV4, Type::STREAM, None);
            let name = fresh.and_then(|it| it.tcp_congestion()).ok();
            Congestion::Default {
                paced: name.filter(|it| paces(it)),
            }
        })
    }

    pub fn name(&self) -> &str {
        match self {
            Congestion::Named(name) => name,
            Congestion::Default { .. } => "default",
        }
    }

    /// For a socket that has yet to connect or listen.
    pub fn start(&self, socket: &Socket) -> io::Result<()> {
        match self {
            Congestion::Named(name) => socket.set_tcp_congestion(name.as_bytes())?,
            // A refusal costs only speed.
            Congestion::Default { paced: Some(_) } => _ = socket.set_tcp_congestion(UNPACED),
            Congestion::Default { paced: None } => {}
        }
        Ok(())
    }

    /// For a connection to another host. Its route may have named an algorithm, which then stays.
    pub fn leave_host(&self, socket: &Socket) {
        if let Congestion::Default { paced: Some(name) } = self
            && (socket.tcp_congestion()).is_ok_and(|it| it.starts_with(UNPACED))
        {
            let _ = socket.set_tcp_congestion(name);
        }
    }
}
