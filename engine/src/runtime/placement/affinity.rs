//! Affinity masks of any width. The C library's type ends at 1,024 CPUs, and a kernel with more refuses it.

use std::ffi::c_ulong;
use std::io;

const WORD: usize = c_ulong::BITS as usize;
/// Far more than Linux can be built for.
const MOST_CPUS: usize = 1 << 20;

/// The CPUs on which a process may run, in order. Zero means the calling thread.
pub(crate) fn get(process: libc::pid_t) -> io::Result<Vec<usize>> {
    let mut mask: Vec<c_ulong> = vec![0; 1024 / WORD];
    // SAFETY: the kernel writes no more than it is told that the mask holds.
    while unsafe { libc::sched_getaffinity(process, size_of_val(&*mask), mask.as_mut_ptr().cast()) }
        != 0
    {
        let error = io::Error::last_os_error();
        if error.raw_os_error() != Some(libc::EINVAL) || mask.len() * WORD >= MOST_CPUS {
            return Err(error);
        }
        mask.resize(2 * mask.len(), 0);
    }
    let is_set = |cpu: &usize| mask[cpu / WORD] >> (cpu % WORD) & 1 == 1;
    Ok((0..mask.len() * WORD).filter(is_set).collect())
}

/// Keeps the calling thread to those of `cpus` that its cpuset has.
pub(crate) fn set(cpus: impl IntoIterator<Item = usize>) -> io::Result<()> {
    let mut mask: Vec<c_ulong> = vec![0];
    for cpu in cpus.into_iter().filter(|&cpu| cpu < MOST_CPUS) {
        mask.resize(mask.len().max(cpu / WORD + 1), 0);
        mask[cpu / WORD] |= 1 << (cpu % WORD);
    }
    // SAFETY: the kernel reads no more than it is told that the mask holds.
    match unsafe { libc::sched_setaffinity(0, size_of_val(&*mask), mask.as_ptr().cast()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
