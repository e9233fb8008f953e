//! The ways in which every scenario is run.

use std::{env, fs};

use spinwire::{Config, Driver, Transport, ZeroCopy};

/// A transport, with a driver and the options that choose its paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    /// TCP on io_uring.
    Uring,
    /// TCP on epoll.
    Epoll,
    /// TCP on io_uring, with every large send made without a copy.
    ZeroCopy,
    /// Shared memory.
    Shm,
    /// Shared memory, where one side does the whole of a single copy, and records stay in the cache.
    ShmUnsplit,
    /// Shared memory, where a seccomp filter refuses `process_vm_readv` and `process_vm_writev`.
    ShmRing,
    /// RDMA queue pairs.
    Verbs,
}

impl Variant {
    const ALL: [Variant; 7] = [
        Self::Uring,
        Self::Epoll,
        Self::ZeroCopy,
        Self::Shm,
        Self::ShmUnsplit,
        Self::ShmRing,
        Self::Verbs,
    ];

    /// What its tests' names start with.
    pub fn name(self) -> &'static str {
        match self {
            Self::Uring => "uring",
            Self::Epoll => "epoll",
            Self::ZeroCopy => "zero_copy",
            Self::Shm => "shm",
            Self::ShmUnsplit => "shm_unsplit",
            Self::ShmRing => "shm_ring",
            Self::Verbs => "verbs",
        }
    }

    pub(crate) fn named(name: &str) -> Variant {
        let found = Self::ALL
            .into_iter()
            .find(|each| each.name() == name.trim());
        found.unwrap_or_else(|| panic!("{name:?} is not among {:?}", Self::ALL.map(Self::name)))
    }

    pub(crate) fn selected() -> Vec<Variant> {
        let built = |variant: &Variant| *variant != Self::Verbs || cfg!(feature = "verbs");
        match env::var("SPINWIRE_TEST_VARIANTS") {
            Ok(names) => names.split(',').map(Self::named).collect(),
            Err(_) => Self::ALL.into_iter().filter(built).collect(),
        }
    }

    /// What this machine lacks for it.
    pub(crate) fn lack(self) -> Option<&'static str> {
        let has_device = || fs::read_dir("/sys/class/infiniband").is_ok_and(|all| all.count() > 0);
        let lacks = self == Self::Verbs && env::var_os("STAND_IN_VERBS").is_none() && !has_device();
        lacks.then_some("an RDMA device: use `make test-verbs`")
    }

    /// The transport that its links must use.
    pub fn transport(self) -> Transport {
        match self {
            Self::Uring | Self::Epoll | Self::ZeroCopy => Transport::Tcp,
            Self::Shm | Self::ShmUnsplit | Self::ShmRing => Transport::Shm,
            Self::Verbs => Transport::Verbs,
        }
    }

    /// Whether it is one of the TCP variants.
    pub fn is_tcp(self) -> bool {
        self.transport() == Transport::Tcp
    }

    /// Whether it is one of the shared-memory variants.
    pub fn is_shm(self) -> bool {
        self.transport() == Transport::Shm
    }

    /// Whether large transfers go straight between the two ends' memory.
    pub fn is_direct(self) -> bool {
        matches!(self, Self::Shm | Self::ShmUnsplit | Self::Verbs)
    }

    /// Whether it is its transport with default settings.
    pub fn is_plain(self) -> bool {
        matches!(self, Self::Uring | Self::Shm | Self::Verbs)
    }

    /// The driver that it must report, if it names one.
    pub(crate) fn driver(self) -> Option<Driver> {
        match self {
            Self::Uring | Self::ZeroCopy => Some(Driver::IoUring),
            Self::Epoll => Some(Driver::Epoll),
            _ => None,
        }
    }

    pub(crate) fn config(self) -> Config {
        let config = Config::default().transports([self.transport()]);
        match self {
            Self::Epoll => config.driver(Driver::Epoll),
            Self::ZeroCopy => config.zero_copy(ZeroCopy::Always),
            Self::ShmUnsplit => config.split_copy(false).bypass_cache(false),
            Self::ShmRing => config.bypass_cache(true),
            _ => config,
        }
    }

    /// Prepares a role's process.
    pub(crate) fn enter(self) {
        if self == Self::ShmRing {
            crate::refuse_system_calls(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev]);
        }
    }
}
