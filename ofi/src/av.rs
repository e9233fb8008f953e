//! Address vectors. Both types are tables: an `fi_addr_t` is the lowest index that was free.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{c_char, c_int, c_void};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex};

use spinwire::Address;
use spinwire::inspect::{Front, State, Terms};

use crate::boundary::{
    Class, Object, array, copy_out, copy_text, counted, locked, put, refuse4, required, status,
    table, text,
};
use crate::domain::Domain;
use crate::endpoint::{Enabled, Members};
use crate::error::{Errno, Result};
use crate::name::bare_socket;
use crate::sys::*;

pub struct Entry {
    pub address: Address,
    /// It was inserted with `FI_FIREWALL_ADDR`.
    pub firewalled: bool,
}

#[derive(Default)]
struct Table {
    entries: Vec<Option<Entry>>,
    free: BTreeSet<usize>,
}

pub struct AddressVector {
    /// Taken before any endpoint's guard.
    table: Arc<Mutex<Table>>,
    pub endpoints: Members,
    domain: Arc<Object<Domain>>,
}

/// Has a look name each peer by its `fi_addr_t`.
struct Libfabric(Arc<Mutex<Table>>);

impl Front for Libfabric {
    fn terms(&self) -> Terms {
        Terms::Libfabric
    }

    fn translate(&self, state: &mut State) {
        // An insertion holds the table while it waits for an endpoint, which may be the stuck one.
        let Ok(table) = self.0.try_lock() else {
            return;
        };
        let (mut by_id, mut by_socket) = (HashMap::new(), HashMap::new());
        // Backwards, so that the first of two entries counts.
        for (index, entry) in table.entries.iter().enumerate().rev() {
            let address = entry.as_ref().map(|it| &it.address);
            by_id.extend(address.and_then(Address::id).map(|it| (it, index as u64)));
            by_socket.extend(address.and_then(bare_socket).map(|it| (it, index as u64)));
        }
        for peer in &mut state.peers {
            let index = peer.id.and_then(|it| by_id.get(&it));
            peer.handle = index.or_else(|| by_socket.get(&peer.socket?)).copied();
        }
    }
}

impl Class for AddressVector {
    type Handle = fid_av;
    const CLASS: u32 = FI_CLASS_AV;
}

impl AddressVector {
    /// Gives an endpoint the entries so far, and all later changes.
    pub fn attach(&self, enabled: &Arc<Enabled>) {
        let table = locked(&self.table);
        let mut state = enabled.lock();
        let front = Arc::new(Libfabric(self.table.clone()));
        state.engine.as_mut().set_front(front);
        for (index, entry) in table.entries.iter().enumerate() {
            entry.iter().for_each(|entry| state.add_peer(index, entry));
        }
        drop(state);
        self.endpoints.add(enabled, 0);
    }

    fn insert(&self, address: Address, flags: u64) -> fi_addr_t {
        let entry = Entry {
            address,
            firewalled: flags & FIREWALL_ADDR != 0,
        };
        let mut table = locked(&self.table);
        let index = table.free.pop_first().unwrap_or_else(|| {
            table.entries.push(None);
            table.entries.len() - 1
        });
        self.endpoints.each(|state| state.add_peer(index, &entry));
        table.entries[index] = Some(entry);
        index as fi_addr_t
    }

    /// Returns how many were inserted.
    ///
    /// # Safety
    /// `out` must be null or have room for each, and so must `context` with `FI_SYNC_ERR`.
    unsafe fn insert_all(
        &self,
        addresses: impl Iterator<Item = Option<Address>>,
        out: *mut fi_addr_t,
        flags: u64,
        context: *mut c_void,
    ) -> Result<usize> {
        Errno::BAD_FLAGS.unless(flags & !(FI_MORE | FI_SYNC_ERR | FIREWALL_ADDR) == 0)?;
        let can_be_dialled =
            |address: &Address| bare_socket(address).is_none_or(|socket| socket.port() != 0);
        let mut inserted = 0;
        for (at, address) in addresses.enumerate() {
            let index = address
                .filter(can_be_dialled)
                .map(|address| self.insert(address, flags));
            inserted += usize::from(index.is_some());
            // SAFETY: the contract is the same.
            unsafe {
                if !out.is_null() {
                    out.add(at).write(index.unwrap_or(NO_ADDRESS));
                }
                if flags & FI_SYNC_ERR != 0 && !context.is_null() {
                    let errno = index.map_or(libc::EADDRNOTAVAIL, |_| 0);
                    context.cast::<c_int>().add(at).write(errno);
                }
            }
        }
        Ok(inserted)
    }

    fn remove(&self, index: usize) -> Result {
        let mut table = locked(&self.table);
        let entry = table.entries.get_mut(index).and_then(Option::take);
        entry.ok_or(Errno::INVALID)?;
        table.free.insert(index);
        self.endpoints.each(|state| state.remove_peer(index));
        Ok(())
    }
}

#[allow(clippy::needless_update)]
static OPS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert: Some(insert),
    insertsvc: Some(insertsvc),
    insertsym: Some(insertsym),
    remove: Some(remove),
    lookup: Some(lookup),
    straddr: Some(straddr),
    av_set: Some(refuse4),
    // SAFETY: the slots that newer headers add are optional, and null says so.
    ..unsafe { std::mem::zeroed() }
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let attributes = attributes.as_mut().ok_or(Errno::INVALID)?;
        let plain = attributes.name.is_null() && attributes.flags & !FI_SYMMETRIC == 0;
        Errno::NOT_IMPLEMENTED.unless(plain)?;
        if attributes.type_ == FI_AV_UNSPEC {
            attributes.type_ = FI_AV_TABLE;
        }
        let vector = AddressVector {
            table: Arc::default(),
            endpoints: Members::default(),
            domain: Object::share(domain)?,
        };
        let ops = table(&OPS);
        Object::publish(vector, context, out, |fid| fid_av { fid, ops })
    })
}

unsafe extern "C" fn insert(
    vector: *mut fid_av,
    addresses: *const c_void,
    count: usize,
    out: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    counted(|| unsafe {
        let vector = Object::<AddressVector>::of(vector);
        let format = vector.domain.format;
        let each = array(addresses.cast::<u8>(), count * format.len())?.chunks(format.len());
        let addresses = each.map(|bytes| format.decode(bytes.as_ptr().cast()));
        vector.insert_all(addresses, out, flags, context)
    }) as c_int
}

unsafe extern "C" fn insertsvc(
    vector: *mut fid_av,
    node: *const c_char,
    service: *const c_char,
    out: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { insertsym(vector, node, 1, service, 1, out, flags, context) }
}

unsafe extern "C" fn insertsym(
    vector: *mut fid_av,
    node: *const c_char,
    nodes: usize,
    service: *const c_char,
    services: usize,
    out: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    counted(|| unsafe {
        let vector = Object::<AddressVector>::of(vector);
        let (node, service) = (text(node).ok_or(Errno::INVALID)?, text(service));
        let addresses = (0..nodes * services).map(|at| {
            let node = count_up(&node, at / services)?;
            let service = match &service {
                Some(service) => Some(count_up(service, at % services)?),
                None => None,
            };
            let found = (vector.domain.format).resolve(Some(&node), service.as_deref(), 0);
            found.inspect_err(|reason| tracing::warn!("{reason}")).ok()
        });
        vector.insert_all(addresses, out, flags, context)
    }) as c_int
}

/// The name that comes `steps` after `first`: an IP address, or a text that ends in a number.
fn count_up(first: &str, steps: usize) -> Option<String> {
    if steps == 0 {
        return Some(first.into());
    }
    Some(match first.parse() {
        Ok(IpAddr::V4(ip)) => Ipv4Addr::from(ip.to_bits().checked_add(steps as u32)?).to_string(),
        Ok(IpAddr::V6(ip)) => Ipv6Addr::from(ip.to_bits().checked_add(steps as u128)?).to_string(),
        Err(_) => {
            let stem = first.trim_end_matches(|letter: char| letter.is_ascii_digit());
            let digits = &first[stem.len()..];
            let number = digits.parse::<usize>().ok()?.checked_add(steps)?;
            format!("{stem}{number:0width$}", width = digits.len())
        }
    })
}

unsafe extern "C" fn remove(
    vector: *mut fid_av,
    indexes: *mut fi_addr_t,
    count: usize,
    flags: u64,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        Errno::BAD_FLAGS.unless(flags == 0)?;
        let vector = Object::<AddressVector>::of(vector);
        let mut outcome = Ok(());
        for &index in array(indexes, count)? {
            outcome = outcome.and(vector.remove(index as usize));
        }
        outcome
    })
}

unsafe extern "C" fn lookup(
    vector: *mut fid_av,
    index: fi_addr_t,
    out: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let vector = Object::<AddressVector>::of(vector);
        let table = locked(&vector.table);
        let entry = table.entries.get(index as usize).and_then(Option::as_ref);
        let bytes = entry.and_then(|entry| vector.domain.format.encode(&entry.address));
        copy_out(&bytes.ok_or(Errno::INVALID)?, out, len).map(drop)
    })
}

unsafe extern "C" fn straddr(
    vector: *mut fid_av,
    address: *const c_void,
    out: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: the caller's promise.
    let failure = status(|| unsafe {
        let format = Object::<AddressVector>::of(vector).domain.format;
        let text = format.describe(&format.decode(address).ok_or(Errno::INVALID)?);
        copy_text(text.as_bytes(), out, *required(len)?);
        put(len, text.len() + 1)
    });
    if failure == 0 { out } else { std::ptr::null() }
}
