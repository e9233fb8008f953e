//! Hearing from the kernel when the pages behind an address are replaced.
//!
//! A userfaultfd reports every `munmap`, `mremap`, `mmap` over, `brk` and discarding `madvise` of a
//! mapping that it watches, and holds the caller until the report has been read. One thread reads
//! them into a ring. It must never free memory or take a lock, or it could wait for itself.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};

use crate::process::{Global, spawn_unsignalled};

const RING: usize = 4096;
/// How often to give way to another thread that is unmapping something.
const TRIES: usize = 1000;

// From linux/userfaultfd.h, which libc lacks.
const API: u64 = 0xaa;
const USER_MODE_ONLY: libc::c_int = 1;
const FEATURES_REMAP_REMOVE_UNMAP: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const EVENT_REMAP: u8 = 0x14;
/// No page is ever protected, so in this mode no fault is reported.
const MODE_WRITE_PROTECT: u64 = 2;
const IOCTL_API: u32 = 0x3f;
const IOCTL_REGISTER: u32 = 0;
const IOCTL_WRITE_PROTECT: u32 = 6;

pub(crate) struct Unmaps {
    descriptor: OwnedFd,
    ring: Box<[[AtomicUsize; 2]]>,
    count: AtomicUsize,
    /// Set from before a report is read, which lets its cause go on, until it is in the ring.
    is_reading: AtomicBool,
    has_failed: AtomicBool,
}

impl Unmaps {
    /// The one of this process. Its thread never ends, since a forked child may keep the descriptor
    /// open, and a report that nobody read would then hold its cause for ever.
    pub fn get() -> io::Result<Arc<Unmaps>> {
        static STARTED: Global<Option<Arc<Unmaps>>> = Global::new();
        let mut started = STARTED.lock();
        match &*started {
            Some(unmaps) => Ok(unmaps.clone()),
            None => Ok(started.insert(Unmaps::start()?).clone()),
        }
    }

    fn start() -> io::Result<Arc<Unmaps>> {
        // The last flag needs no privilege. It dates from Linux 5.11, where a fork also leaves
        // pinned pages with the parent.
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY;
        // SAFETY: the call touches no memory, and the descriptor that it returns is new.
        let descriptor = match unsafe { libc::syscall(libc::SYS_userfaultfd, flags) } {
            -1 => return Err(io::Error::last_os_error()),
            // SAFETY: as above.
            descriptor => unsafe { OwnedFd::from_raw_fd(descriptor as RawFd) },
        };
        let unmaps = Arc::new(Unmaps {
            descriptor,
            ring: (0..RING).map(|_| Default::default()).collect(),
            count: AtomicUsize::new(0),
            is_reading: AtomicBool::new(true),
            has_failed: AtomicBool::new(false),
        });
        unmaps.control(IOCTL_API, [API, FEATURES_REMAP_REMOVE_UNMAP, 0])?;
        let reader = unmaps.clone();
        spawn_unsignalled("spinwire-unmaps", move || reader.listen())?;
        // A thread frees memory as it starts, so nothing may be watched until it has.
        while unmaps.is_reading.load(SeqCst) {
            thread::yield_now();
        }
        Ok(unmaps)
    }

    fn control<const N: usize>(&self, number: u32, mut words: [u64; N]) -> io::Result<()> {
        let request = libc::_IOWR::<[u64; N]>(API as u32, number);
        // SAFETY: the request carries the size of the words, and none of these changes a page.
        match unsafe { libc::ioctl(self.descriptor.as_raw_fd(), request, words.as_mut_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn listen(&self) {
        use rustix::io::Errno;
        let mut report = [0u64; 4];
        loop {
            self.is_reading.store(false, SeqCst);
            let _ = poll(&mut [PollFd::new(&self.descriptor, PollFlags::IN)], None);
            self.is_reading.store(true, SeqCst);
            let bytes: &mut [u8] = bytemuck::bytes_of_mut(&mut report);
            match rustix::io::read(&self.descriptor, bytes) {
                Ok(32) => {}
                Err(Errno::AGAIN | Errno::INTR) => continue,
                // The program has closed a descriptor that was not its own.
                _ => return self.has_failed.store(true, SeqCst),
            }
            let [kind, start, end, len] = report;
            let is_move = kind.to_ne_bytes()[0] == EVENT_REMAP;
            let end = if is_move { start + len } else { end };
            let entry = &self.ring[self.count.load(SeqCst) % RING];
            entry[0].store(start as usize, SeqCst);
            entry[1].store(end as usize, SeqCst);
            self.count.fetch_add(1, SeqCst);
        }
    }

    /// Watches the mappings that hold `range`. Each is watched whole, since splitting one would
    /// make a later `mremap` of it fail. If one cannot be, the error is its range, and the kernel's
    /// refusal if it is of a kind that should do.
    pub fn watch(&self, range: &Range<usize>) -> Result<(), (Range<usize>, Option<io::Error>)> {
        let maps = File::open("/proc/self/maps").map_err(|error| (range.clone(), Some(error)))?;
        let mut next = range.start;
        for line in BufReader::new(maps).split(b'\n').map_while(Result::ok) {
            let mapping = parse(&String::from_utf8_lossy(&line));
            let Some((whole, is_private)) = mapping.filter(|it| it.0.contains(&next)) else {
                continue;
            };
            let words = [
                whole.start as u64,
                whole.len() as u64,
                MODE_WRITE_PROTECT,
                0,
            ];
            if !is_private {
                return Err((whole, None));
            } else if let Err(error) = self.control(IOCTL_REGISTER, words) {
                return Err((whole, Some(error)));
            }
            next = whole.end;
            if next >= range.end {
                return Ok(());
            }
        }
        Err((range.clone(), None))
    }

    /// Waits until every change that has begun is in the ring, and returns whether that came. The
    /// kernel frees an address before it reports that, so another thread may have it already.
    pub fn settle(&self) -> bool {
        // While a report is unread, the kernel says so before it looks at the empty range.
        let is_changing = || {
            let refusal = self.control(IOCTL_WRITE_PROTECT, [0; 3]).err();
            refusal.and_then(|it| it.raw_os_error()) != Some(libc::EINVAL)
        };
        let is_settled = |_| {
            let is_settled = !is_changing() && !self.is_reading.load(SeqCst);
            if !is_settled {
                thread::yield_now();
            }
            is_settled
        };
        !self.has_failed.load(SeqCst) && (0..TRIES).any(is_settled)
    }

    /// How many changes there have been.
    pub fn count(&self) -> usize {
        self.count.load(SeqCst)
    }

    /// The ranges of the changes after the first `seen`, which it moves on.
    pub fn since(&self, seen: &mut usize) -> Vec<Range<usize>> {
        let count = self.count();
        let first = std::mem::replace(seen, count);
        let entries = (first..count).take(RING).map(|at| &self.ring[at % RING]);
        let mut ranges = Vec::from_iter(entries.map(|it| it[0].load(SeqCst)..it[1].load(SeqCst)));
        if self.count() - first >= RING {
            ranges.clear();
            ranges.push(0..usize::MAX);
        }
        ranges
    }
}

/// A line of `/proc/self/maps`: its range, and whether that is private, writable and of no file. The
/// pages of a file can be replaced with no report, and so can any that are copied on a later write.
fn parse(line: &str) -> Option<(Range<usize>, bool)> {
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).ok());
    let (rights, inode) = (fields.next()?, fields.nth(2)?);
    let is_anonymous = inode == "0" || fields.next() == Some("/anon_hugepage");
    let is_private = rights.starts_with("rw") && rights.ends_with('p');
    Some((start?..end?, is_anonymous && is_private))
}

#[test]
fn only_private_writable_memory_of_no_file_is_watched() {
    for (rest, expected) in [
        ("rw-p 00000000 00:00 0", true),
        ("rw-p 00000000 00:00 0      [heap]", true),
        ("rw-p 00000000 00:10 77     /anon_hugepage (deleted)", true),
        ("r--p 00000000 00:00 0", false),
        ("rw-s 00000000 00:01 9      /dev/zero (deleted)", false),
        ("rw-p 00001000 fe:00 12     /usr/bin/a b", false),
    ] {
        let parsed = parse(&format!("1000-a000 {rest}"));
        assert_eq!(parsed, Some((0x1000..0xa000, expected)), "{rest}");
    }
}
