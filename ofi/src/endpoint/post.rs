//! Submitting an operation: what libfabric's flags mean, and what a refusal turns into.

use std::ffi::c_void;

use spinwire::{Error, Level, Memory, Operation, Peer};

use super::completions::Failure;
use super::requests::{ENTRY_FLAGS, NO_REQUEST};
use super::state::TX;
use super::{Endpoint, State};
use crate::boundary::{array, status};
use crate::cq::Entry;
use crate::error::{Errno, Result};
use crate::info::{INJECT_SIZE, IOV_LIMIT, LEVELS};
use crate::sys::*;

/// Flags that ask for something which the provider does not offer.
const REFUSED: u64 = FI_TRIGGER | FI_MULTICAST | FI_COMMIT_COMPLETE;

pub(super) type Context = *mut c_void;
/// Local buffers need no registration, so descriptors are ignored.
pub(super) type Descriptor = *mut c_void;
pub(super) type Descriptors = *mut *mut c_void;

/// Where a call's flags come from.
#[derive(Clone, Copy)]
pub(super) enum Flags {
    /// The endpoint's defaults.
    Default,
    /// The argument of a call whose name ends in `msg`.
    Given(u64),
    /// An inject call, which has no entry unless it fails.
    Inject,
}

/// What every call that posts an operation gives.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub address: fi_addr_t,
    pub context: usize,
    pub flags: Flags,
    /// Remote CQ data.
    pub data: Option<u64>,
}

impl Call {
    #[inline(always)]
    pub fn plain(address: fi_addr_t, context: *mut c_void) -> Call {
        Call {
            address,
            context: context.expose_provenance(),
            flags: Flags::Default,
            data: None,
        }
    }

    #[inline(always)]
    pub fn inject(address: fi_addr_t) -> Call {
        Call {
            flags: Flags::Inject,
            ..Call::plain(address, std::ptr::null_mut())
        }
    }

    #[inline(always)]
    pub fn given(address: fi_addr_t, context: *mut c_void, data: u64, flags: u64) -> Call {
        Call {
            flags: Flags::Given(flags),
            data: (flags & FI_REMOTE_CQ_DATA != 0).then_some(data),
            ..Call::plain(address, context)
        }
    }

    #[inline(always)]
    pub fn data(self, data: u64) -> Call {
        Call {
            data: Some(data),
            ..self
        }
    }
}

/// The application's memory for one operation. It has nothing to drop, so it stays in registers.
#[derive(Clone, Copy)]
pub(super) struct Local<'a> {
    pub start: *mut u8,
    pub len: usize,
    /// Empty unless there are several.
    parts: &'a [iovec],
}

impl Local<'_> {
    /// # Safety
    /// The range must be the application's to give, until the operation completes.
    #[inline(always)]
    pub unsafe fn one(start: *const c_void, len: usize) -> Self {
        Local {
            start: start.cast_mut().cast(),
            len,
            parts: &[],
        }
    }

    /// # Safety
    /// `parts` must be null or hold `count` ranges, each as for [`Local::one`].
    #[inline(always)]
    pub unsafe fn many(parts: *const iovec, count: usize) -> Result<Self> {
        // SAFETY: the contract is the same.
        unsafe {
            Ok(match array(parts, count)? {
                [] => Local::one(std::ptr::null(), 0),
                [only] => Local::one(only.iov_base, only.iov_len),
                parts => {
                    Errno::INVALID.unless(count <= IOV_LIMIT)?;
                    let len = parts.iter().map(|part| part.iov_len).sum();
                    Local {
                        parts,
                        ..Local::one(parts[0].iov_base, len)
                    }
                }
            })
        }
    }

    #[inline(always)]
    pub fn memory(self) -> Memory {
        let ranges = (self.parts.iter()).map(|part| (part.iov_base.cast(), part.iov_len));
        // SAFETY: the maker of this value has promised as much.
        unsafe {
            match self.parts {
                [] => Memory::from_raw(self.start, self.len),
                _ => Memory::from_raw_ranges(ranges),
            }
        }
    }
}

/// Runs a data transfer call under its endpoint's guard.
///
/// # Safety
/// `endpoint` must be an open endpoint of this provider.
#[inline(always)]
pub(super) unsafe fn transfer(
    endpoint: *mut fid_ep,
    post: impl FnOnce(&mut State) -> Result,
) -> isize {
    status(
        #[inline(always)]
        || {
            // SAFETY: the contract is the same.
            let mut state = unsafe { Endpoint::enabled(endpoint) }?.lock();
            let posted = post(&mut state);
            state.tend_sleepers();
            posted
        },
    ) as isize
}

/// Declares data transfer calls. Each body has `state`, the endpoint under its guard.
macro_rules! calls {
    ($state:ident; $(fn $name:ident($($argument:tt: $kind:ty),* $(,)?) $body:block)*) => {$(
        unsafe extern "C" fn $name(endpoint: *mut fid_ep, $($argument: $kind),*) -> isize {
            // SAFETY: the caller's promise, by which buffers stay valid until the completion.
            unsafe { $crate::endpoint::post::transfer(endpoint, #[inline(always)] |$state| $body) }
        }
    )*};
}
pub(super) use calls;

impl State {
    #[inline(always)]
    pub(super) fn flags(&self, side: usize, flags: Flags) -> Result<u64> {
        let options = &self.options;
        Ok(match flags {
            Flags::Default => options.defaults[side] | options.always[side],
            Flags::Given(flags) if flags & REFUSED != 0 => return Err(Errno::BAD_FLAGS),
            Flags::Given(flags) => flags | options.always[side],
            Flags::Inject => FI_INJECT | options.defaults[side] & NO_CONNECT,
        })
    }

    /// Posts a send, an access or an atomic. `kind` is the flags of its entry.
    #[inline(always)]
    pub(super) fn transmit(
        &mut self,
        kind: u64,
        call: Call,
        len: usize,
        operation: impl FnOnce(Peer) -> Operation,
    ) -> Result {
        let flags = self.flags(TX, call.flags)?;
        let peer = self.peers.get(call.address)?;
        let injects = flags & FI_INJECT != 0 && kind & FI_READ == 0;
        Errno::MESSAGE_SIZE.unless(!injects || len <= INJECT_SIZE)?;
        if flags & FI_FENCE != 0 || self.options.ordered {
            self.fence(peer, flags)?;
        }
        let unreported = matches!(call.flags, Flags::Inject) && self.counted & kind == 0;
        if !unreported {
            self.make_room();
        }
        // No call may come between here and the submission, or the operation is built in memory.
        let mut operation = operation(peer);
        // One set of flags serves all calls, so those that mean nothing to this one are no error.
        if kind & FI_READ == 0 {
            operation = operation.level(level(kind, flags));
        }
        if let Some(data) = call.data.filter(|_| kind & (FI_READ | FI_ATOMIC) == 0) {
            operation = operation.data(data);
        }
        if injects {
            operation = operation.inject();
        }
        if unreported {
            let operation = dialling(operation, flags)
                .silent()
                .context(NO_REQUEST | kind);
            return match self.engine.submit(operation) {
                Ok(_) => Ok(()),
                Err(rejected) => {
                    self.refused(rejected.error, rejected.operation.peer(), 0, kind, flags)
                }
            };
        }
        self.post(
            operation,
            call.context,
            kind | flags & FI_COMPLETION,
            flags,
            0,
        )
    }

    #[cold]
    fn fence(&mut self, peer: Peer, flags: u64) -> Result {
        // The manual's fence also waits for sends; its message orders do not.
        let level = if flags & FI_FENCE != 0 {
            Level::Applied
        } else {
            Level::Reusable
        };
        let fence = dialling(Operation::fence(peer).level(level), flags);
        // Any other error will also end the operation that follows.
        match self.engine.submit(fence.silent().context(NO_REQUEST)) {
            Err(rejected) if rejected.error == Error::QueueFull => Err(Errno::AGAIN),
            _ => Ok(()),
        }
    }

    /// The source that a receive names, if it names one.
    #[inline(always)]
    pub(super) fn wanted_source(&self, address: fi_addr_t) -> Result<Option<Peer>> {
        if address == NO_ADDRESS || !self.options.directed {
            return Ok(None);
        }
        self.peers.get(address).map(Some)
    }

    /// Submits an operation that has a request, after `make_room`. `kind` is that request's flags.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        operation: Operation,
        context: usize,
        kind: u64,
        flags: u64,
        buffer: usize,
    ) -> Result {
        let operation = dialling(operation, flags).context(self.requests.next() as u64);
        match self.engine.submit(operation) {
            Ok(op) => self.requests.add(context, kind, buffer, Some(op)),
            Err(rejected) => {
                return self.refused(
                    rejected.error,
                    rejected.operation.peer(),
                    context,
                    kind,
                    flags,
                );
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn make_room(&mut self) {
        if self.requests.is_full() {
            self.find_room();
        }
    }

    /// Reaps first, or an application that asks for no entries and reads none would leak requests.
    #[cold]
    fn find_room(&mut self) {
        self.reap();
        if self.requests.is_full() {
            self.requests.grow();
        }
    }

    /// A peer's fate is an entry. What the application can mend is a return code.
    #[cold]
    fn refused(
        &mut self,
        error: Error,
        peer: Option<Peer>,
        context: usize,
        kind: u64,
        flags: u64,
    ) -> Result {
        match error {
            Error::PeerClosed if kind & FI_RECV != 0 => self.requests.add(context, kind, 0, None),
            Error::PeerClosed | Error::PeerDown(_) => self.fail(context, kind, error, peer),
            Error::NotConnected if flags & NO_CONNECT == 0 => return Err(Errno(EFIREWALLADDR)),
            Error::QueueFull => {
                self.progress();
                return Err(Errno::AGAIN);
            }
            error => return Err(error.into()),
        }
        Ok(())
    }

    /// Reports the failure of an operation that the engine does not have.
    pub(super) fn fail(&mut self, context: usize, kind: u64, error: Error, peer: Option<Peer>) {
        let entry = Entry {
            context,
            flags: kind & (ENTRY_FLAGS | FI_MULTI_RECV),
            ..Entry::default()
        };
        self.count(kind, false);
        self.hold(
            entry,
            None,
            Some(Failure {
                error,
                peer,
                dropped: 0,
            }),
        );
        self.announce();
    }
}

#[inline(always)]
fn dialling(operation: Operation, flags: u64) -> Operation {
    if flags & NO_CONNECT != 0 {
        operation.no_connect()
    } else {
        operation
    }
}

/// fi_cq(3) lets a delivered message wait in the peer's buffers, so only a match needs a receive.
/// A write is applied unless less is asked for, so that a refusal has an operation to fail.
#[inline(always)]
fn level(kind: u64, flags: u64) -> Level {
    match (kind & FI_SEND != 0, flags & LEVELS) {
        (true, 0) | (_, FI_INJECT_COMPLETE) => Level::Reusable,
        (true, levels) if levels & FI_MATCH_COMPLETE == 0 => Level::Received,
        _ => Level::Applied,
    }
}
