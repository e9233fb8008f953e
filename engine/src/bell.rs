//! Descriptors that become readable to end a sleep.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::io::Result;

/// A descriptor that is readable from a ring until it is silenced. An [`Embedder`](crate::Embedder)
/// gives one to callers that sleep, and rings it when it has news for them.
#[derive(Debug)]
pub struct Bell(OwnedFd);

impl Bell {
    /// A silent bell.
    pub fn new() -> std::io::Result<Bell> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        Ok(Bell(eventfd(0, flags)?))
    }

    /// Makes it readable.
    pub fn ring(&self) {
        // It fails only if the count is full, and then it is readable anyway.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Makes it unreadable. Returns whether it had been rung.
    pub fn silence(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// An epoll set that is readable while any of its sources is.
#[derive(Debug)]
pub(crate) struct AnyOf(OwnedFd);

impl AnyOf {
    pub fn new<'a>(sources: impl IntoIterator<Item = BorrowedFd<'a>>) -> Result<AnyOf> {
        let set = AnyOf(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        set.add(sources).map(|()| set)
    }

    pub fn add<'a>(&self, sources: impl IntoIterator<Item = BorrowedFd<'a>>) -> Result<()> {
        let (data, flags) = (epoll::EventData::new_u64(0), epoll::EventFlags::IN);
        (sources.into_iter()).try_for_each(|source| epoll::add(&self.0, source, data, flags))
    }
}

impl AsFd for AnyOf {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
