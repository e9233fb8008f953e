//! Windows in the engine's terms: regions, and accesses to them.

use std::sync::atomic::Ordering::Relaxed;

use spinwire::{Error, Level, Memory, Operation, Region, Rights};

use super::{Outcome, Rank};
use crate::access::{Access, AccessKind, OUT_OF_RANGE, Tally};
use crate::transfer::Token;

impl Rank {
    /// Opens memory to the other ranks, or with none makes a dynamic region.
    pub fn expose(&mut self, memory: Option<Memory>) -> Result<Region, Error> {
        let domain = self.engine.domain();
        let region = match memory {
            Some(memory) => domain.register(memory, Rights::READ_WRITE)?,
            None => domain.register_dynamic(Rights::READ_WRITE)?,
        };
        // SAFETY: a rank has one endpoint, through which even its own accumulates go. MPI forbids any
        // other access that conflicts with one.
        unsafe { region.serialize_atomics() };
        Ok(region)
    }

    /// Returns once nothing will touch the memory again.
    pub fn withdraw(&mut self, region: Region) {
        let closing = region.deregister();
        while !closing.is_done() {
            self.engine.poll();
        }
    }

    #[inline(always)]
    pub fn try_write(&mut self, tally: &Tally, access: &Access, bytes: &[u8]) -> bool {
        let Some((peer, _)) = self.routes.known(tally.comm, tally.rank) else {
            return false;
        };
        match access.kind {
            AccessKind::Put => self.engine.try_write(peer, bytes, access.place(), None),
            _ => (self.engine).try_write(peer, bytes, access.place(), Some(access.arithmetic())),
        }
    }

    /// # Safety
    /// The tally and the access's memory stay valid until it has ended.
    pub unsafe fn access(&mut self, tally: &Tally, access: &Access) -> Outcome {
        // SAFETY: the caller's promise.
        let memory = unsafe { Memory::from_raw(access.start, access.len) };
        let (at, (op, element)) = (access.place(), access.arithmetic());
        let route = self.routes.to(&mut self.engine, tally.comm, tally.rank);
        let submitted = route.and_then(|(peer, _)| {
            let operation = match access.kind {
                AccessKind::Put => Operation::put(peer, memory, at).level(Level::Reusable),
                AccessKind::Get => Operation::get(peer, memory, at),
                AccessKind::Atomic => {
                    Operation::atomic(peer, op, element, memory, at).level(Level::Reusable)
                }
                AccessKind::Fetch => Operation::fetch_atomic(peer, op, element, memory, at),
                AccessKind::Flush => Operation::flush(peer),
            };
            let operation = operation.context(Token::of_tally(tally).0);
            self.engine.submit(operation).map_err(|it| it.error)
        });
        match submitted {
            Ok(_) => Outcome::Pending,
            Err(error) => {
                self.fail_access(tally, error);
                Outcome::Ended
            }
        }
    }

    #[cold]
    pub(super) fn fail_access(&mut self, tally: &Tally, error: Error) {
        let failure = match error {
            Error::OutOfBounds => OUT_OF_RANGE,
            _ => self.number_failure(tally.comm, tally.rank, error),
        };
        tally.failure.store(failure, Relaxed);
    }
}
