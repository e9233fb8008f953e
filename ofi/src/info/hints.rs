//! Checking an application's hints, which libfabric leaves to each provider.

use std::ffi::{CStr, c_char};

use super::*;

/// A copy of the hints, with zeroes for whatever the application left out.
pub(super) struct Hints {
    pub info: fi_info,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub endpoint: fi_ep_attr,
    pub domain: fi_domain_attr,
    fabric_name: Option<String>,
    domain_name: Option<String>,
}

/// The error says which hint was refused, and why.
type Verdict<T = ()> = std::result::Result<T, String>;

impl Hints {
    /// # Safety
    /// `hints` must be null or valid, and stay so while the copy is used.
    pub unsafe fn read(hints: *const fi_info) -> Hints {
        // SAFETY: each pointer in valid hints is null or valid.
        unsafe {
            let info = hints.as_ref().copied().unwrap_or_default();
            let domain = info.domain_attr.as_ref().copied().unwrap_or_default();
            Hints {
                tx: info.tx_attr.as_ref().copied().unwrap_or_default(),
                rx: info.rx_attr.as_ref().copied().unwrap_or_default(),
                endpoint: info.ep_attr.as_ref().copied().unwrap_or_default(),
                fabric_name: (info.fabric_attr.as_ref()).and_then(|fabric| text(fabric.name)),
                domain_name: text(domain.name),
                domain,
                info,
            }
        }
    }

    pub fn check(&self, api: u32) -> Verdict {
        // MPICH's first query gives no version at all.
        if (1..version(1, 5)).contains(&api) {
            return Err("API versions before 1.5 are not supported".into());
        }
        if ![FI_EP_UNSPEC, FI_EP_RDM].contains(&self.endpoint.type_) {
            return Err("ep_attr->type: only FI_EP_RDM is supported".into());
        }
        if ![FI_PROTO_UNSPEC, PROTOCOL].contains(&self.endpoint.protocol) {
            return Err("ep_attr->protocol: spinwire speaks only its own".into());
        }
        if self.domain.mr_mode == MR_BASIC {
            return Err("domain_attr->mr_mode: FI_MR_BASIC is not supported".into());
        }
        for (hint, name) in [("fabric", &self.fabric_name), ("domain", &self.domain_name)] {
            if let Some(name) = name
                .as_ref()
                .filter(|name| name.as_bytes() != NAME.to_bytes())
            {
                return Err(format!("{hint}_attr->name: {name:?} is not {NAME:?}"));
            }
        }
        self.check_bits()?;
        self.check_limits()
    }

    #[rustfmt::skip]
    fn check_bits(&self) -> Verdict {
        let (tx, rx) = (&self.tx, &self.rx);
        let sets = [
            ("caps", self.info.caps, CAPS, FI_TYPE_CAPS),
            ("tx_attr->caps", tx.caps, CAPS, FI_TYPE_CAPS),
            ("rx_attr->caps", rx.caps, CAPS, FI_TYPE_CAPS),
            ("domain_attr->caps", self.domain.caps, DOMAIN_CAPS, FI_TYPE_CAPS),
            ("tx_attr->op_flags", tx.op_flags, TX_FLAGS, FI_TYPE_OP_FLAGS),
            ("rx_attr->op_flags", rx.op_flags, RX_FLAGS, FI_TYPE_OP_FLAGS),
            ("tx_attr->msg_order", tx.msg_order, ORDERS, FI_TYPE_MSG_ORDER),
            ("rx_attr->msg_order", rx.msg_order, ORDERS, FI_TYPE_MSG_ORDER),
            ("tx_attr->comp_order", tx.comp_order, 0, FI_TYPE_MSG_ORDER),
            ("rx_attr->comp_order", rx.comp_order, 0, FI_TYPE_MSG_ORDER),
        ];
        match sets.into_iter().find(|(_, asked, offered, _)| asked & !offered != 0) {
            Some((hint, asked, offered, kind)) => {
                Err(format!("{hint}: {} not supported", bit_names(asked & !offered, kind)))
            }
            None => Ok(()),
        }
    }

    #[rustfmt::skip]
    fn check_limits(&self) -> Verdict {
        let (tx, rx, endpoint, domain) = (&self.tx, &self.rx, &self.endpoint, &self.domain);
        let limits = [
            ("tx_attr->inject_size", tx.inject_size, INJECT_SIZE),
            ("tx_attr->size", tx.size, MAX_QUEUE),
            ("rx_attr->size", rx.size, MAX_QUEUE),
            ("tx_attr->iov_limit", tx.iov_limit, IOV_LIMIT),
            ("rx_attr->iov_limit", rx.iov_limit, IOV_LIMIT),
            ("tx_attr->rma_iov_limit", tx.rma_iov_limit, 1),
            ("ep_attr->protocol_version", endpoint.protocol_version as usize, 1),
            ("ep_attr->max_msg_size", endpoint.max_msg_size, MAX_MESSAGE),
            ("ep_attr->max_order_raw_size", endpoint.max_order_raw_size, MAX_MESSAGE),
            ("ep_attr->max_order_war_size", endpoint.max_order_war_size, MAX_MESSAGE),
            ("ep_attr->max_order_waw_size", endpoint.max_order_waw_size, MAX_MESSAGE),
            ("ep_attr->tx_ctx_cnt", endpoint.tx_ctx_cnt, 1),
            ("ep_attr->rx_ctx_cnt", endpoint.rx_ctx_cnt, 1),
            ("ep_attr->auth_key_size", endpoint.auth_key_size, 0),
            ("domain_attr->auth_key_size", domain.auth_key_size, 0),
            ("domain_attr->mr_key_size", domain.mr_key_size, 8),
            ("domain_attr->cq_data_size", domain.cq_data_size, 8),
            ("domain_attr->max_ep_tx_ctx", domain.max_ep_tx_ctx, 1),
            ("domain_attr->max_ep_rx_ctx", domain.max_ep_rx_ctx, 1),
            ("domain_attr->max_ep_stx_ctx", domain.max_ep_stx_ctx, 0),
            ("domain_attr->max_ep_srx_ctx", domain.max_ep_srx_ctx, 0),
            ("domain_attr->mr_iov_limit", domain.mr_iov_limit, 1),
        ];
        match limits.into_iter().find(|(_, asked, most)| asked > most) {
            Some((hint, asked, most)) => Err(format!("{hint}: {asked} is over the limit of {most}")),
            None => Ok(()),
        }
    }

    /// The node and service take the place of one of the hints' two addresses.
    pub fn places(&self, node: Option<&str>, service: Option<&str>, flags: u64) -> Verdict<Places> {
        let info = &self.info;
        let mut format = Format::from_code(info.addr_format).ok_or(
            "addr_format: only FI_FORMAT_UNSPEC and the IP socket address formats are supported",
        )?;
        let longest = info.src_addrlen.max(info.dest_addrlen);
        let ipv6_node = node.is_some_and(|node| node.parse::<std::net::Ipv6Addr>().is_ok());
        let takes_either = matches!(info.addr_format, FI_SOCKADDR | SOCKADDR_IP);
        if takes_either && (ipv6_node || longest == Format::Ipv6.len()) {
            format = Format::Ipv6;
        }
        let named = node
            .or(service)
            .map(|_| format.resolve(node, service, flags));
        let (source, destination) = match named.transpose()? {
            named if flags & FI_SOURCE != 0 => (named, None),
            named => (None, named),
        };
        let or_hinted = |named: Option<Address>, hint, start: *mut c_void, len| {
            if named.is_some() || start.is_null() {
                return Ok(named);
            }
            // SAFETY: the hints give each address with its length.
            let hinted = unsafe { format.decode_sized(start, len) };
            let refusal = || format!("{hint} is not an address in the format of addr_format");
            hinted.map(Some).ok_or_else(refusal)
        };
        let source = or_hinted(source, "src_addr", info.src_addr, info.src_addrlen)?;
        Ok(Places {
            format,
            source: source.unwrap_or_else(|| format.wildcard().into()),
            destination: or_hinted(destination, "dest_addr", info.dest_addr, info.dest_addrlen)?,
        })
    }
}

fn bit_names(bits: u64, kind: fi_type) -> String {
    let mut names = [0 as c_char; 512];
    // SAFETY: these kinds describe a 64-bit value, and the result is a C string in the buffer.
    let names = unsafe {
        fi_tostr_r(
            names.as_mut_ptr(),
            names.len(),
            (&raw const bits).cast(),
            kind,
        );
        CStr::from_ptr(names.as_ptr())
    };
    format!("{bits:#x} ({})", names.to_string_lossy())
}
