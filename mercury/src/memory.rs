//! The program's memory, and NA's handles to it.

use spinwire::{Deregistration, Domain, Memory, Region, RemoteAddress, RemoteRegion, Rights};

use crate::abi::Status;
use crate::status::Result;

/// A range that the program has lent to an operation or a handle.
#[derive(Clone, Copy)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: NA lets any thread use the memory.
unsafe impl Send for Span {}

impl Span {
    /// # Safety
    /// As for [`Memory::from_raw`], for each operation and region that is made of it.
    #[inline]
    pub unsafe fn new(start: *mut u8, len: usize) -> Span {
        Span { start, len }
    }

    #[inline]
    pub fn memory(self) -> Memory {
        // SAFETY: the promise that made the span.
        unsafe { Memory::from_raw(self.start, self.len) }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self.len {
            0 => &[],
            // SAFETY: the promise that made the span.
            len => unsafe { std::slice::from_raw_parts(self.start, len) },
        }
    }
}

/// An `na_mem_handle_t`.
pub enum Handle {
    Local {
        span: Span,
        rights: Rights,
        region: Option<Region>,
    },
    Remote(RemoteRegion),
}

impl Handle {
    pub fn register(&mut self, domain: &Domain) -> Result {
        if let Handle::Local {
            span,
            rights,
            region: region @ None,
        } = self
        {
            let made = domain.register(span.memory(), *rights);
            *region = Some(made.map_err(|refused| refused.error)?);
        }
        Ok(())
    }

    pub fn deregister(&mut self) -> Option<Deregistration> {
        match self {
            Handle::Local { region, .. } => region.take().map(Region::deregister),
            Handle::Remote(_) => None,
        }
    }

    pub fn remote(&self) -> Result<RemoteRegion> {
        match self {
            Handle::Local { region, .. } => region.as_ref().map(Region::remote),
            Handle::Remote(region) => Some(*region),
        }
        .ok_or(Status::InvalidArgument)
    }

    /// The target checks the bounds and the rights.
    pub fn at(&self, offset: u64) -> Result<RemoteAddress> {
        Ok(self.remote()?.at(offset))
    }

    pub fn part(&self, offset: u64, len: usize) -> Result<Span> {
        let Handle::Local { span, .. } = self else {
            return Err(Status::InvalidArgument);
        };
        match offset.checked_add(len as u64) {
            Some(end) if end <= span.len as u64 => Ok(Span {
                start: span.start.wrapping_add(offset as usize),
                len,
            }),
            _ => Err(Status::Overflow),
        }
    }
}
