//! Asking libibverbs for the machine's ports.

use std::ffi::{CStr, c_char};
use std::net::Ipv6Addr;
use std::ptr::NonNull;
use std::{fs, io, slice};

use ibverbs_sys::*;

use crate::error::{Error, check};
use crate::library::{Library, Owned, library};
use crate::{Gid, GidKind, Limits, Port};

/// `IBV_QPF_GRH_REQUIRED`, which the bindings lack.
const GRH_REQUIRED: u8 = 1;

/// Lists every port of every device, usable or not. The list is never empty.
pub fn ports() -> Result<Vec<Port>, Error> {
    DeviceList::get().map(|list| list.ports())
}

/// The devices that libibverbs has a driver for.
pub(crate) struct DeviceList {
    pub verbs: &'static Library,
    devices: NonNull<*mut ibv_device>,
    len: usize,
}

impl DeviceList {
    pub fn get() -> Result<Self, Error> {
        let verbs = library()?;
        let mut len = 0;
        // SAFETY: the call writes only `len`.
        let devices = NonNull::new(unsafe { (verbs.ibv_get_device_list)(&mut len) });
        // Null means that the kernel has no RDMA support.
        let devices = devices.ok_or(Error::NoDevice)?;
        let list = Self {
            verbs,
            devices,
            len: len as usize,
        };
        if list.len == 0 {
            return Err(Error::NoDevice);
        }
        Ok(list)
    }

    fn devices(&self) -> impl Iterator<Item = &ibv_device> {
        // SAFETY: the list has `len` entries until it is freed.
        let pointers = unsafe { slice::from_raw_parts(self.devices.as_ptr(), self.len) };
        // SAFETY: the list holds a reference to each device, whose fields never change.
        pointers.iter().map(|&device| unsafe { &*device })
    }

    pub fn open(&self, name: &str) -> Result<Owned<ibv_context>, Error> {
        let mut devices = self.devices();
        let device = devices.find(|device| text(&device.name) == name);
        let device = std::ptr::from_ref(device.ok_or(Error::NoDevice)?).cast_mut();
        // SAFETY: the device is in the list; the context takes its own reference to it.
        unsafe {
            let context = (self.verbs.ibv_open_device)(device);
            Owned::new("ibv_open_device", context, self.verbs.ibv_close_device)
        }
        .map_err(|error| error.while_pinning("a device context"))
    }

    pub fn ports(&self) -> Vec<Port> {
        let describe = |device: &ibv_device| {
            self.ports_of(device).unwrap_or_else(|error| {
                vec![Port {
                    device: text(&device.name),
                    number: 1,
                    problem: Some(format!("{error}; check access to /dev/infiniband")),
                    ..Port::default()
                }]
            })
        };
        self.devices().flat_map(describe).collect()
    }

    fn ports_of(&self, device: &ibv_device) -> Result<Vec<Port>, Error> {
        let name = text(&device.name);
        let context = self.open(&name)?;
        let mut attributes = ibv_device_attr::default();
        // SAFETY: the context is open, and the call writes only `attributes`.
        let status = unsafe { (self.verbs.ibv_query_device)(context.as_ptr(), &mut attributes) };
        check("ibv_query_device", status)?;
        let states = (1..=attributes.phys_port_cnt)
            .map(|number| self.query_port(&context, number))
            .collect::<Result<Vec<_>, _>>()?;
        let gids = self.query_gids(&context, &states)?;
        let numa_node =
            fs::read_to_string(format!("{}/device/numa_node", text(&device.ibdev_path)));
        // The file says -1 where the firmware names no node.
        let numa_node = numa_node.ok().and_then(|node| node.trim().parse().ok());

        let describe = |(number, state): (u8, &ibv_port_attr)| Port {
            device: name.clone(),
            number,
            mtu: 128 << state.active_mtu.min(IBV_MTU_4096),
            rate_mbps: rate_mbps(state),
            lid: state.lid,
            needs_grh: state.flags & GRH_REQUIRED != 0,
            partitions: state.pkey_tbl_len,
            numa_node,
            gids: gids.iter().filter_map(|entry| gid(entry, number)).collect(),
            limits: limits(&attributes, state),
            problem: problem(device, &attributes, state).map(String::from),
        };
        Ok((1..=u8::MAX).zip(&states).map(describe).collect())
    }

    fn query_port(&self, context: &Owned<ibv_context>, number: u8) -> Result<ibv_port_attr, Error> {
        let mut state = ibv_port_attr::default();
        // SAFETY: the call fills the older, shorter form of the structure, which is its prefix.
        let status = unsafe {
            (self.verbs.ibv_query_port)(context.as_ptr(), number, (&raw mut state).cast())
        };
        check("ibv_query_port", status).map(|()| state)
    }

    fn query_gids(
        &self,
        context: &Owned<ibv_context>,
        ports: &[ibv_port_attr],
    ) -> Result<Vec<ibv_gid_entry>, Error> {
        let room = ports.iter().map(|port| port.gid_tbl_len as usize).sum();
        let mut entries = vec![ibv_gid_entry::default(); room];
        let (table, entry_size) = (entries.as_mut_ptr(), size_of::<ibv_gid_entry>());
        // SAFETY: the table has room for that many entries of that size.
        let found = unsafe {
            (self.verbs._ibv_query_gid_table)(context.as_ptr(), table, room, 0, entry_size)
        };
        let failed = |_| {
            Error::call(
                "ibv_query_gid_table",
                io::Error::from_raw_os_error(-found as i32),
            )
        };
        entries.truncate(usize::try_from(found).map_err(failed)?);
        Ok(entries)
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and open contexts do not depend on it.
        unsafe { (self.verbs.ibv_free_device_list)(self.devices.as_ptr()) }
    }
}

fn text(field: &[c_char]) -> String {
    // SAFETY: libibverbs ends its names and paths with a zero inside the field.
    unsafe { CStr::from_ptr(field.as_ptr()) }
        .to_string_lossy()
        .into_owned()
}

fn gid(entry: &ibv_gid_entry, port: u8) -> Option<Gid> {
    let kind = match entry.gid_type {
        IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
        IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
        _ => GidKind::InfiniBand,
    };
    // SAFETY: both members of the union are plain bytes.
    let address = Ipv6Addr::from(unsafe { entry.gid.raw });
    // A queue pair names its source address in eight bits.
    let index = u8::try_from(entry.gid_index).ok()?;
    (entry.port_num == u32::from(port)).then_some(Gid {
        index,
        kind,
        address,
    })
}

fn rate_mbps(state: &ibv_port_attr) -> u32 {
    // Each field has one bit set; the tables are in the order of the bits.
    const LANES: [u32; 5] = [1, 4, 8, 12, 2];
    const LANE_MBPS: [u32; 8] = [
        2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000,
    ];
    let look_up = |table: &[u32], bit: u8| table.get(bit.trailing_zeros() as usize).copied();
    look_up(&LANES, state.active_width).unwrap_or(0)
        * look_up(&LANE_MBPS, state.active_speed).unwrap_or(0)
}

fn limits(device: &ibv_device_attr, port: &ibv_port_attr) -> Limits {
    Limits {
        message_bytes: port.max_msg_sz,
        send_depth: device.max_qp_wr as u32,
        receive_depth: device.max_srq_wr as u32,
        completion_depth: device.max_cqe as u32,
        reads_started: device.max_qp_init_rd_atom as u32,
        reads_served: device.max_qp_rd_atom as u32,
    }
}

fn problem(
    device: &ibv_device,
    attributes: &ibv_device_attr,
    port: &ibv_port_attr,
) -> Option<&'static str> {
    if device.transport_type != IBV_TRANSPORT_IB {
        return Some("it is neither InfiniBand nor RoCE (iWARP and EFA are not supported)");
    }
    if attributes.max_srq == 0 {
        return Some("the device has no shared receive queues");
    }
    match port.state {
        ibv_port_state::IBV_PORT_ACTIVE => None,
        ibv_port_state::IBV_PORT_INIT | ibv_port_state::IBV_PORT_ARMED => {
            Some("the port is not active yet; start a subnet manager, such as opensm")
        }
        _ => Some("the port is down; check the cable and `ip link`"),
    }
}
