//! Stands in for the verbs transport in a build without the feature. None can ever be opened, so
//! the compiler removes every branch that would use one.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use crate::protocol::Core;
use crate::protocol::wire::{Direction, Hold, Loan, Parting, Progress, Release};
use crate::runtime::config::Settings;
use crate::{Memory, OpId, Stats};

pub(super) enum Verbs {}

macro_rules! never_called {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {$(
        pub fn $name(&self, $(_: $argument),*) $(-> $result)? {
            match *self {}
        }
    )*};
}

impl Verbs {
    pub fn open(_: &Settings) -> Result<Verbs, String> {
        Err("this build has no verbs; build with `--features verbs`".into())
    }

    never_called! {
        cannot_reach(u64) -> bool;
        offer(u32, u64) -> Option<Vec<u8>>;
        answer(u32, &[u8]) -> Option<Vec<u8>>;
        confirm(u32, &[u8]) -> Option<()>;
        descriptor() -> BorrowedFd<'_>;
        port() -> String;
        add_stats(&mut Stats);
        has_links() -> bool;
        has_staged() -> bool;
        reserve(u32, usize) -> Option<&mut [u8]>;
        flush() -> bool;
        turn(&mut Core, bool) -> bool;
        drain(&mut Core);
        arm() -> bool;
        lend(u32, OpId, &Memory, Direction) -> Option<Loan>;
        borrow(u32, OpId, Loan, &Memory, usize, Direction) -> bool;
        advance(u32, OpId) -> Progress;
        release(u32, OpId, Release) -> Hold;
        close(u32, Parting) -> bool;
        socket_ended(u32) -> bool;
        next_parted() -> Option<u32>;
        due() -> Option<Instant>;
        shut_down();
    }
}
