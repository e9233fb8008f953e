//! Anonymous memory that another process of the same user can map. It never has a name in a file
//! system, so nothing is left behind when its holders are killed.

mod lender;
mod passing;

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

pub(crate) use lender::Lending;
use memmap2::{Advice, MmapRaw, UncheckedAdvice};
pub(crate) use passing::Mailbox;
use rustix::fs::{MemfdFlags, Mode, SealFlags, fchmod, fcntl_add_seals, memfd_create};

/// What a peer needs in order to open a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SegmentName {
    pub pid: u32,
    pub fd: u32,
    /// Random. It proves that `pid` means the same process to the peer as to the maker. Its high half
    /// is the same for all of a process's segments, and leads to that process's lender.
    pub cookie: u64,
}

impl SegmentName {
    pub fn to_words(self) -> [u64; 2] {
        [u64::from(self.pid) << 32 | u64::from(self.fd), self.cookie]
    }

    pub fn from_words([place, cookie]: [u64; 2]) -> SegmentName {
        SegmentName {
            pid: (place >> 32) as u32,
            fd: place as u32,
            cookie,
        }
    }

    /// It fails where the two are in different containers.
    pub fn open_in_proc(self) -> io::Result<File> {
        self.open_in(self.pid)
    }

    /// For the maker, whose id may mean another process in /proc.
    pub fn open_own(self) -> io::Result<File> {
        self.open_in("self")
    }

    fn open_in(self, process: impl Display) -> io::Result<File> {
        let expected = format!("/memfd:{} (deleted)", label(self.cookie));
        let check = |path: &str| match fs::read_link(path)?.as_os_str() == expected.as_str() {
            true => Ok(()),
            false => Err(io::Error::other(
                "that process id means another process here",
            )),
        };
        let path = format!("/proc/{process}/fd/{}", self.fd);
        // Checked before, so as never to open a stranger's device; and after, since numbers are reused.
        check(&path)?;
        let file = File::options().read(true).write(true).open(path)?;
        check(&format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        Ok(file)
    }
}

/// The high half of this process's cookies.
fn maker() -> io::Result<u32> {
    static MAKER: OnceLock<u32> = OnceLock::new();
    match MAKER.get() {
        Some(&maker) => Ok(maker),
        None => Ok(getrandom::u32().map(|new| *MAKER.get_or_init(|| new))?),
    }
}

fn label(cookie: u64) -> String {
    format!("spinwire-{cookie:016x}")
}

#[derive(Debug)]
pub(crate) struct Segment {
    map: MmapRaw,
}

impl Segment {
    /// A zeroed segment. Peers can open it by the name for as long as the file is kept.
    pub fn create(len: usize) -> io::Result<(Segment, SegmentName, File)> {
        let cookie = u64::from(maker()?) << 32 | u64::from(getrandom::u32()?);
        let file = File::from(memfd_create(
            label(cookie),
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?);
        fchmod(&file, Mode::RUSR | Mode::WUSR)?;
        file.set_len(len as u64)?;
        // A segment that shrank would make the other side's loads fault.
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let name = SegmentName {
            pid: std::process::id(),
            fd: file.as_raw_fd() as u32,
            cookie,
        };
        Ok((Segment::map(&file)?, name, file))
    }

    /// Maps a peer's segment. Where /proc does not give it, this waits for the peer's lender.
    pub fn open(name: SegmentName) -> io::Result<Segment> {
        let borrow = |error| lender::borrow(name).map_err(|_| error);
        Segment::map(&name.open_in_proc().or_else(borrow)?)
    }

    pub fn map(file: &File) -> io::Result<Segment> {
        MmapRaw::map_raw(file).map(|map| Segment { map })
    }

    /// Keeps a range that may never be needed from taking memory, even after `MCL_FUTURE`, with huge
    /// pages or in a core dump. It must start on a page.
    ///
    /// # Safety
    /// Nobody has begun to use the range, since it is zeroed.
    pub unsafe fn set_aside(&self, range: Range<usize>) {
        // A refusal costs only memory. Advice for a part would split the mapping, which takes longer.
        let _ = self.map.advise(Advice::NoHugePage);
        let _ = self.map.advise(Advice::DontDump);
        // SAFETY: the caller's promise.
        unsafe { self.free(range) };
    }

    /// Zeroes a range of whole pages, and frees them if the kernel will.
    ///
    /// # Safety
    /// Nobody is using the range.
    pub unsafe fn discard(&self, range: Range<usize>) {
        // SAFETY: the caller's promise.
        unsafe {
            if !self.free(range.clone()) {
                self.zero(range);
            }
        }
    }

    /// # Safety
    /// Likewise.
    pub unsafe fn zero(&self, range: Range<usize>) {
        assert!(range.start <= range.end && range.end <= self.len());
        // SAFETY: the range is in the mapping.
        unsafe { self.start().add(range.start).write_bytes(0, range.len()) };
    }

    /// # Safety
    /// Likewise.
    unsafe fn free(&self, range: Range<usize>) -> bool {
        assert!(range.start <= range.end && range.end <= self.len());
        let (offset, len) = (range.start, range.len());
        // SAFETY: the range is in the mapping, and holds nothing that is needed.
        let remove =
            || unsafe { (self.map).unchecked_advise_range(UncheckedAdvice::Remove, offset, len) };
        remove().is_ok() || {
            // SAFETY: it changes no byte. Locked pages cannot be removed.
            unsafe { libc::munlock(self.start().add(offset).cast(), len) };
            remove().is_ok()
        }
    }

    /// Gives a range its pages. False if there is no memory for them, which a store would die of.
    pub fn populate(&self, range: Range<usize>) -> bool {
        let outcome = (self.map).advise_range(Advice::PopulateWrite, range.start, range.len());
        outcome.is_ok()
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.map.len()
    }

    /// Starts fetching the line at `offset`, which will soon be read.
    #[inline(always)]
    pub fn prefetch_for_read(&self, offset: usize) {
        let _line = self.start().wrapping_add(offset);
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        // SAFETY: a prefetch never faults.
        unsafe {
            std::arch::x86_64::_mm_prefetch(_line.cast(), std::arch::x86_64::_MM_HINT_T0)
        };
    }

    /// The same for a line that will soon be written.
    #[inline(always)]
    pub fn prefetch_for_write(&self, offset: usize) {
        let _line = self.start().wrapping_add(offset);
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        // SAFETY: a prefetch never faults, and processors that lack this one ignore it.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, preserves_flags, readonly))
        };
    }

    /// The word at byte `offset`, which the two sides use only atomically.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset + 8 <= self.len());
        // SAFETY: the word is aligned and inside the mapping, which lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.start().add(offset).cast()) }
    }
}
