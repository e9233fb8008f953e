//! Which NUMA node a mapping's pages come from.

use std::ffi::c_ulong;
use std::io;

use memmap2::MmapMut;

/// The most nodes that Linux can be built for.
const MAX_NODES: usize = 1024;
const WORD: usize = c_ulong::BITS as usize;

/// Has the pages that are not yet touched come from `node`, or from another once it is full.
pub(super) fn prefer(map: &MmapMut, node: usize) -> io::Result<()> {
    let mut nodes: [c_ulong; MAX_NODES / WORD] = [0; _];
    *nodes
        .get_mut(node / WORD)
        .ok_or(io::ErrorKind::InvalidInput)? = 1 << (node % WORD);
    let (start, mode, no_flags) = (map.as_ptr(), libc::MPOL_PREFERRED as c_ulong, 0usize);
    // SAFETY: a policy changes no byte of the mapping. The kernel reads one bit fewer of the mask
    // than it is told, which is all of `nodes`.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mbind,
            start,
            map.len(),
            mode,
            nodes.as_ptr(),
            MAX_NODES + 1,
            no_flags,
        )
    };
    if result == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::Pool;

    /// The policy that the kernel reports for the mapping that holds `bytes`.
    fn policy_of(bytes: &[u8]) -> String {
        let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
        let mut mappings = maps.lines().filter_map(|line| {
            let mut words = line.split(' ');
            Some((
                usize::from_str_radix(words.next()?, 16).ok()?,
                words.next()?,
            ))
        });
        mappings
            .rfind(|(start, _)| *start <= bytes.as_ptr().addr())
            .unwrap()
            .1
            .to_owned()
    }

    #[test]
    fn a_pool_for_a_node_asks_the_kernel_for_that_node() {
        let mut node = 0;
        // SAFETY: the call writes only the node's number.
        unsafe { libc::syscall(libc::SYS_getcpu, 0usize, &raw mut node, 0usize) };
        if let Err(error) = prefer(&MmapMut::map_anon(1).unwrap(), node) {
            assert!(std::env::var_os("CI").is_none(), "mbind: {error}");
            return writeln!(io::stderr(), "SKIPPED the NUMA test: mbind: {error}").unwrap();
        }
        for len in [64, 8 << 20] {
            assert_eq!(
                policy_of(&Pool::on_node(node).take(len).unwrap()),
                format!("prefer:{node}")
            );
        }
    }
}
