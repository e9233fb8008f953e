//! A page that tells this process from any other, within the very call that copies to or from it.
//!
//! A process id can be reused, and can mean another process in another namespace. But the kernel finds a
//! copy's target once, takes the parts in order, and stops at the first that is not mapped. So a peer begins
//! each read with this page's cookie, and each write with a byte for this page. Its address is random, in a
//! range that the kernel hands to nobody unasked, and a forked child does not inherit it. A process that has
//! taken over this one's id therefore fails the call before a byte is written.

use std::ptr;

use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE};

/// Pages of any size start on a multiple of this.
const ALIGNMENT: usize = 64 << 10;
const TRIES: usize = 8;
/// Where writes begin, away from the cookie's cache line.
pub(super) const SCRATCH: u64 = 128;

/// What a peer knows of a guard. The default fails every copy.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Mark {
    pub address: u64,
    pub cookie: u64,
}

#[derive(Debug)]
pub(super) struct Guard {
    address: usize,
    cookie: u64,
}

impl Guard {
    pub fn new() -> Option<Guard> {
        // SAFETY: it only reads. The value points into the first stack, which ends the address space.
        let top = (unsafe { libc::getauxval(libc::AT_RANDOM) } as usize).next_power_of_two();
        // Programs and their mappings lie above five eighths of the space, or below three.
        let choose = |random| (top / 8 * 3 + random as usize % (top / 4).max(1)) & !(ALIGNMENT - 1);
        let cookie = getrandom::u64().ok()?;
        (0..TRIES).find_map(|_| Guard::at(choose(getrandom::u64().ok()?), cookie))
    }

    fn at(wanted: usize, cookie: u64) -> Option<Guard> {
        let (hint, access) = (ptr::without_provenance_mut(wanted), PROT_READ | PROT_WRITE);
        // SAFETY: with only a hint, it replaces no mapping.
        let page = unsafe { libc::mmap(hint, 1, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) };
        let guard = (page != MAP_FAILED).then(|| Guard {
            address: page.addr(),
            cookie,
        })?;
        // SAFETY: the page is this value's own.
        let is_private = unsafe {
            page.cast::<u64>().write(cookie);
            libc::madvise(page, 1, libc::MADV_DONTFORK) == 0
        };
        (is_private && guard.address == wanted).then_some(guard)
    }

    pub fn mark(&self) -> Mark {
        Mark {
            address: self.address as u64,
            cookie: self.cookie,
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        // SAFETY: nothing in this process points into the page.
        unsafe { libc::munmap(ptr::without_provenance_mut(self.address), 1) };
    }
}
