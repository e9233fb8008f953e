//! Completion queues. One holds nothing itself: a read takes entries from its endpoints.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::boundary::{Class, Object, counted, status, table};
use crate::domain::Domain;
use crate::endpoint::Members;
use crate::error::{Errno, Result, provider_number, strerror};
use crate::settings;
use crate::sys::*;
use crate::wait::WaitObject;

/// The longest format of entry. Each of the others is a prefix of it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Entry {
    pub context: usize,
    pub flags: u64,
    pub len: usize,
    pub buffer: usize,
    pub data: u64,
    pub tag: u64,
}

const _: () = assert!(size_of::<Entry>() == size_of::<fi_cq_tagged_entry>());

/// The application's arrays during one read.
pub struct Output {
    entries: *mut u8,
    entry_size: usize,
    sources: *mut fi_addr_t,
    room: usize,
    pub filled: usize,
    /// An error entry is next, so the read must stop.
    pub blocked: bool,
}

impl Output {
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.filled < self.room
    }

    #[inline(always)]
    pub fn push(&mut self, entry: Entry, source: impl FnOnce() -> fi_addr_t) {
        assert!(self.has_room());
        // SAFETY: the reader gave room for this entry, and for its source unless that is null.
        unsafe {
            let place = self.entries.add(self.filled * self.entry_size);
            if self.entry_size == size_of::<Entry>() {
                place.cast::<Entry>().write_unaligned(entry);
            } else {
                write_prefix(entry, place, self.entry_size);
            }
            if !self.sources.is_null() {
                self.sources.add(self.filled).write(source());
            }
        }
        self.filled += 1;
    }
}

/// # Safety
/// `place` must be writable for `size` bytes, which is the size of a format of entry.
#[inline(always)]
unsafe fn write_prefix(entry: Entry, place: *mut u8, size: usize) {
    let words = place.cast::<u64>();
    // SAFETY: each write lies within `size`.
    unsafe {
        words.write_unaligned(entry.context as u64);
        if size >= size_of::<fi_cq_msg_entry>() {
            words.add(1).write_unaligned(entry.flags);
            words.add(2).write_unaligned(entry.len as u64);
        }
        if size >= size_of::<fi_cq_data_entry>() {
            words.add(3).write_unaligned(entry.buffer as u64);
            words.add(4).write_unaligned(entry.data);
        }
    }
}

pub struct CompletionQueue {
    pub endpoints: Members,
    entry_size: usize,
    signalled: AtomicBool,
    pub bell: Arc<WaitObject>,
    _domain: Arc<Object<Domain>>,
}

impl Class for CompletionQueue {
    type Handle = fid_cq;
    const CLASS: u32 = FI_CLASS_CQ;

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Result {
        // SAFETY: the contract is the same.
        unsafe { self.bell.control(command, argument) }
    }
}

impl CompletionQueue {
    /// # Safety
    /// `entries` must have room for `count` entries, and `sources` too unless it is null.
    #[inline(always)]
    unsafe fn read(
        &self,
        entries: *mut c_void,
        count: usize,
        sources: *mut fi_addr_t,
    ) -> Result<usize> {
        let mut output = Output {
            entries: entries.cast(),
            entry_size: self.entry_size,
            sources,
            room: count,
            filled: 0,
            blocked: false,
        };
        let moved = match self.endpoints.only() {
            Some((enabled, outlet)) => enabled.lock().read(outlet, &mut output),
            None => self.read_each(&mut output),
        };
        // A loop of probes that find nothing is as idle as any other.
        settings::note_poll(moved | (output.filled > 0));
        match output.filled {
            0 if output.blocked => Err(Errno::AVAIL),
            0 if count > 0 || !self.has_entries() => Err(Errno::AGAIN),
            filled => Ok(filled),
        }
    }

    #[inline(never)]
    fn read_each(&self, output: &mut Output) -> bool {
        let mut moved = false;
        self.endpoints
            .in_turn(|enabled, outlet| moved |= enabled.lock().read(outlet, output));
        moved
    }

    #[cold]
    fn has_entries(&self) -> bool {
        let mut any = false;
        self.endpoints.in_turn(|enabled, outlet| {
            let mut state = enabled.lock();
            state.progress();
            any |= state.has_entries(outlet);
        });
        any
    }

    pub fn try_wait(&self) -> Result {
        self.bell.try_wait(&self.endpoints, || self.has_entries())
    }
}

static OPS: fi_ops_cq = fi_ops_cq {
    size: size_of::<fi_ops_cq>(),
    read: Some(read),
    readfrom: Some(readfrom),
    readerr: Some(readerr),
    sread: Some(sread),
    sreadfrom: Some(sreadfrom),
    signal: Some(signal),
    strerror: Some(strerror),
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let attributes = attributes.as_mut().ok_or(Errno::INVALID)?;
        Errno::INVALID.unless(attributes.flags & !FI_AFFINITY == 0)?;
        if attributes.format == FI_CQ_FORMAT_UNSPEC {
            attributes.format = FI_CQ_FORMAT_CONTEXT;
        }
        let queue = CompletionQueue {
            endpoints: Members::default(),
            entry_size: match attributes.format {
                FI_CQ_FORMAT_CONTEXT => size_of::<fi_cq_entry>(),
                FI_CQ_FORMAT_MSG => size_of::<fi_cq_msg_entry>(),
                FI_CQ_FORMAT_DATA => size_of::<fi_cq_data_entry>(),
                FI_CQ_FORMAT_TAGGED => size_of::<fi_cq_tagged_entry>(),
                _ => return Err(Errno::INVALID),
            },
            signalled: AtomicBool::new(false),
            bell: WaitObject::new(attributes.wait_obj)?,
            _domain: Object::share(domain)?,
        };
        let ops = table(&OPS);
        Object::publish(queue, context, out, |fid| fid_cq { fid, ops })
    })
}

unsafe extern "C" fn read(queue: *mut fid_cq, entries: *mut c_void, count: usize) -> isize {
    counted(
        #[inline(always)]
        // SAFETY: the caller's promise.
        || unsafe {
            Object::<CompletionQueue>::of(queue).read(entries, count, std::ptr::null_mut())
        },
    )
}

#[inline(never)]
unsafe extern "C" fn readfrom(
    queue: *mut fid_cq,
    entries: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
) -> isize {
    // SAFETY: the caller's promise.
    counted(|| unsafe { Object::<CompletionQueue>::of(queue).read(entries, count, sources) })
}

unsafe extern "C" fn sread(
    queue: *mut fid_cq,
    entries: *mut c_void,
    count: usize,
    threshold: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: the caller's promise.
    unsafe {
        sreadfrom(
            queue,
            entries,
            count,
            std::ptr::null_mut(),
            threshold,
            timeout,
        )
    }
}

/// The manual lets a provider return before a threshold is reached.
unsafe extern "C" fn sreadfrom(
    handle: *mut fid_cq,
    entries: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
    _threshold: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: the caller's promise.
    counted(|| unsafe {
        let queue = Object::<CompletionQueue>::of(handle);
        let outcome = queue.bell.wait(&queue.endpoints, timeout, || {
            let outcome = readfrom(handle, entries, count, sources);
            let outcome = usize::try_from(outcome).map_err(|_| Errno(-outcome as c_int));
            let waits =
                outcome == Err(Errno::AGAIN) && !queue.signalled.swap(false, Ordering::AcqRel);
            (!waits).then_some(outcome)
        });
        outcome.unwrap_or(Err(Errno::AGAIN))
    })
}

unsafe extern "C" fn signal(queue: *mut fid_cq) -> c_int {
    // SAFETY: the caller's promise.
    let queue = unsafe { Object::<CompletionQueue>::of(queue) };
    status(|| {
        queue.signalled.store(true, Ordering::Release);
        queue.bell.ring();
        Ok(())
    })
}

unsafe extern "C" fn readerr(queue: *mut fid_cq, out: *mut fi_cq_err_entry, _: u64) -> isize {
    // SAFETY: the caller's promise. Fields are written one by one, because newer headers have more.
    counted(|| unsafe {
        Errno::INVALID.unless(!out.is_null())?;
        let mut found = None;
        Object::<CompletionQueue>::of(queue)
            .endpoints
            .in_turn(|enabled, outlet| {
                found = found.or_else(|| enabled.lock().take_failure(outlet));
            });
        let (entry, failure) = found.ok_or(Errno::AGAIN)?;
        out.cast::<Entry>().write(entry);
        (*out).olen = failure.dropped;
        (*out).err = Errno::from(failure.error).0;
        (*out).prov_errno = provider_number(failure.error, failure.peer);
        if (*out).err_data_size == 0 {
            (*out).err_data = std::ptr::null_mut();
        }
        (*out).err_data_size = 0;
        Ok(1)
    })
}
