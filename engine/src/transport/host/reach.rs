//! How likely another host is to reach an interface. An address has room for only a few.

use std::os::fd::AsRawFd;

use if_addrs::{IfAddr, Interface};
use socket2::{Domain, Socket, Type};

/// `ETHTOOL_GDRVINFO`, and the start of the structure that it fills.
const GET_DRIVER: u32 = 3;

#[repr(C)]
struct DriverInfo {
    command: u32,
    name: [u8; 32],
    rest: [u8; 160],
}

/// From the most likely to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reach {
    Network,
    /// A bridge, or a virtual link that starts its subnet. It may still join hosts.
    Virtual,
    /// A bridge that starts its subnet, as the gateway of this host's containers or guests does.
    Guests,
}

pub(super) fn of(interface: &Interface) -> Reach {
    let starts_subnet = match &interface.addr {
        IfAddr::V4(it) => (it.ip & !it.netmask).to_bits() <= 1,
        IfAddr::V6(it) => (it.ip & !it.netmask).to_bits() <= 1,
    };
    match (driver(&interface.name).as_deref(), starts_subnet) {
        (Some("bridge" | "openvswitch" | "dummy"), true) => Reach::Guests,
        (Some("bridge" | "openvswitch" | "dummy"), false) | (Some("veth" | "tun"), true) => {
            Reach::Virtual
        }
        _ => Reach::Network,
    }
}

/// Unlike sysfs, a socket answers for this thread's network namespace.
fn driver(interface: &str) -> Option<String> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).ok()?;
    let mut info = DriverInfo {
        command: GET_DRIVER,
        name: [0; 32],
        rest: [0; 160],
    };
    // SAFETY: all zeros is a valid request, its name stays terminated, and the kernel writes only
    // `info`, which has the size that this command fills.
    let result = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        let name = request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut();
        name.zip(interface.bytes())
            .for_each(|(place, byte)| *place = byte as _);
        request.ifr_ifru.ifru_data = (&raw mut info).cast();
        libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request)
    };
    let name = info.name.split(|&byte| byte == 0).next()?;
    (result == 0).then(|| String::from_utf8_lossy(name).into_owned())
}
