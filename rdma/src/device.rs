//! An open port, with the protection domain that its queue pairs and registrations share.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use ibverbs_sys::{ibv_context, ibv_context_ops, ibv_pd};

use crate::discovery::DeviceList;
use crate::event::Subscribers;
use crate::library::{Library, Owned};
use crate::{Error, Gid, Limits, Port, Selector};

/// An open RDMA port. Clones are cheap, and equal when their registrations are interchangeable.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    domain: Owned<ibv_pd>,
    context: Owned<ibv_context>,
    verbs: &'static Library,
    port: Port,
    gid: Gid,
    subscribers: Subscribers,
}

impl Device {
    /// Opens the port that `selector` picks. A process opens each port and address once and
    /// shares it, so memory is pinned once however many threads use it.
    pub fn open(selector: &Selector) -> Result<Self, Error> {
        static OPEN: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

        let list = DeviceList::get()?;
        let ports = list.ports();
        let (port, gid) = selector.choose(&ports)?;
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|device| device.strong_count() > 0);
        let same = |other: &Arc<Shared>| {
            let identity = |port: &Port| (port.number, port.lid, port.mtu, port.gids.clone());
            other.port.device == port.device
                && identity(&other.port) == identity(port)
                && other.gid == gid
                && other.context.is_of_this_process()
                && !other.subscribers.device_failed()
        };
        if let Some(shared) = open.iter().filter_map(Weak::upgrade).find(same) {
            return Ok(Self(shared));
        }
        let device = Self::open_port(&list, port.clone(), gid)?;
        open.push(Arc::downgrade(&device.0));
        Ok(device)
    }

    fn open_port(list: &DeviceList, port: Port, gid: Gid) -> Result<Self, Error> {
        let verbs = list.verbs;
        let context = list.open(&port.device)?;
        // SAFETY: the context is open, and outlives the domain.
        let domain = unsafe {
            let domain = (verbs.ibv_alloc_pd)(context.as_ptr());
            Owned::new("ibv_alloc_pd", domain, verbs.ibv_dealloc_pd)?
        };
        let subscribers = Subscribers::default();
        let device = Self(Arc::new(Shared {
            domain,
            context,
            verbs,
            port,
            gid,
            subscribers,
        }));
        set_nonblocking(device.event_descriptor())?;
        Ok(device)
    }

    /// The port, as it was when opened.
    pub fn port(&self) -> &Port {
        &self.0.port
    }

    /// The best of the port's addresses that the selector allows.
    pub fn gid(&self) -> Gid {
        self.0.gid
    }

    /// What the device allows.
    pub fn limits(&self) -> &Limits {
        &self.0.port.limits
    }

    pub(crate) fn verbs(&self) -> &'static Library {
        self.0.verbs
    }

    pub(crate) fn context(&self) -> *mut ibv_context {
        self.0.context.as_ptr()
    }

    pub(crate) fn domain(&self) -> *mut ibv_pd {
        self.0.domain.as_ptr()
    }

    pub(crate) fn subscribers(&self) -> &Subscribers {
        &self.0.subscribers
    }

    /// Looks up one of the driver's fast-path functions.
    pub(crate) fn driver<F>(
        &self,
        call: &'static str,
        pick: impl FnOnce(&ibv_context_ops) -> Option<F>,
    ) -> Result<F, Error> {
        // SAFETY: the context is open, and its table does not change.
        let table = unsafe { &(*self.context()).ops };
        pick(table).ok_or_else(|| Error::call(call, std::io::ErrorKind::Unsupported))
    }

    pub(crate) fn event_descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.context()).async_fd) }
    }
}

pub(crate) fn set_nonblocking(descriptor: BorrowedFd<'_>) -> Result<(), Error> {
    rustix::io::ioctl_fionbio(descriptor, true).map_err(|error| Error::call("ioctl", error))
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.port(), self.gid().index)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Device({self})")
    }
}
