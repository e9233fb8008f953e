//! How a queue pair's packets are marked, and how long it waits for an answer.

use std::fs;
use std::time::Duration;

use crate::{Device, Error, Gid, GidKind};

/// Set in the key of a partition's full member. Two limited members cannot talk.
const FULL_MEMBER: u16 = 0x8000;

/// What the user asks of the network. Whatever is left open follows the port.
#[derive(Clone, Copy, Debug)]
pub struct Service {
    /// The partition key. By default, the port's first with full membership.
    pub partition: Option<u16>,
    /// The service level. By default 0, or on RoCE the priority that goes with the traffic class.
    pub level: Option<u8>,
    /// The traffic class. By default 0, or on RoCE the port's `default_roce_tos`.
    pub traffic_class: Option<u8>,
    /// How long a packet waits for its acknowledgement before it is sent again.
    pub timeout: Duration,
}

/// A [`Service`] in the terms of one port.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    /// The source address.
    pub gid: Gid,
    pub(crate) partition_index: u16,
    pub(crate) level: u8,
    pub(crate) traffic_class: u8,
    pub(crate) timeout_code: u8,
}

impl Routing {
    /// Fails if the port is not in the partition.
    pub fn new(device: &Device, service: &Service) -> Result<Self, Error> {
        let is_roce = device.gid().kind != GidKind::InfiniBand;
        let of_port = || is_roce.then(|| default_traffic_class(device))?;
        let traffic_class = service.traffic_class.or_else(of_port).unwrap_or(0);
        let priority = if is_roce { traffic_class >> 5 } else { 0 };
        Ok(Self {
            gid: device.gid(),
            partition_index: partition_index(device, service.partition)?,
            level: service.level.unwrap_or(priority),
            traffic_class,
            timeout_code: timeout_code(service.timeout),
        })
    }
}

/// What the administrator has set for the kernel's connection manager, as `cma_roce_tos` does.
fn default_traffic_class(device: &Device) -> Option<u8> {
    let (name, port) = (&device.port().device, device.port().number);
    let path = format!("/sys/kernel/config/rdma_cm/{name}/ports/{port}/default_roce_tos");
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

fn partition_index(device: &Device, wanted: Option<u16>) -> Result<u16, Error> {
    let (query, port) = (device.verbs().ibv_query_pkey, device.port());
    let keys = (0..port.partitions).filter_map(|index| {
        let mut key = 0;
        // SAFETY: the context is open, and the call writes only `key`.
        let status = unsafe { query(device.context(), port.number, index.into(), &mut key) };
        let key = u16::from_be(key);
        (status == 0 && key & !FULL_MEMBER != 0).then_some((index, key))
    });
    let is_wanted = |key: u16| wanted.is_none_or(|wanted| (wanted ^ key) & !FULL_MEMBER == 0);
    let mut fitting = keys.clone().filter(|&(_, key)| is_wanted(key));
    let full = fitting.clone().find(|(_, key)| key & FULL_MEMBER != 0);
    match (full.or_else(|| fitting.next()), wanted) {
        (Some((index, _)), _) => Ok(index),
        (None, None) => Ok(0),
        (None, Some(wanted)) => {
            let has = Vec::from_iter(keys.map(|(_, key)| format!("{key:#06x}"))).join(", ");
            Err(Error::NoUsablePort(format!(
                "{port} (it is not in partition {wanted:#06x}; its keys are {has})"
            )))
        }
    }
}

/// A try waits 4.096 us times two to the power of the code; zero would mean for ever.
fn timeout_code(timeout: Duration) -> u8 {
    let units = timeout.as_nanos().div_ceil(4096).clamp(2, 1 << 31);
    units.next_power_of_two().ilog2() as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_rounded_up_and_is_never_endless() {
        assert_eq!(timeout_code(Duration::from_millis(67)), 14);
        assert_eq!(timeout_code(Duration::from_millis(68)), 15);
        assert_eq!(timeout_code(Duration::ZERO), 1);
        assert_eq!(timeout_code(Duration::MAX), 31);
    }
}
