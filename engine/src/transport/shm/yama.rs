//! Letting peers copy from and to this process where Yama's `ptrace_scope` is 1.
//!
//! There a process may reach only its own descendants, and those that have named it or one of its ancestors.
//! A process can name just one. So this one names the nearest ancestor that it has in common with all its
//! peers, which in a job is the launcher. That also serves any other library that copies between the ranks.

use std::fs;

use rustix::process::{PTracer, Pid, set_ptracer};

use crate::process::Global;

/// Whether Yama applies, once that is known, and the ancestor that has been named.
static STATE: Global<(Option<bool>, Option<u32>)> = Global::new();

/// Ancestors are found in /proc, whose ids must therefore be those of this process's namespace.
fn applies() -> bool {
    let own = std::process::id().to_string();
    fs::read("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| scope == b"1\n")
        && fs::read_link("/proc/self").is_ok_and(|id| id.as_os_str() == own.as_str())
}

pub(super) fn admit(peer: u32) {
    let (known, named) = &mut *STATE.lock();
    if !*known.get_or_insert_with(applies) {
        return;
    }
    let Some(ancestor) = ancestor_to_name(std::process::id(), peer, *named, parent) else {
        return;
    };
    match Pid::from_raw(ancestor as i32).map(|pid| set_ptracer(PTracer::ProcessID(pid))) {
        Some(Ok(())) => {
            crate::log::info!(
                "under Yama, the descendants of process {ancestor} may trace this one"
            );
            *named = Some(ancestor);
        }
        refusal => crate::log::info!("Yama cannot be told to allow a single copy: {refusal:?}"),
    }
}

/// `None` if the peer needs nothing more than `current`, or if nothing would help.
fn ancestor_to_name(
    own: u32,
    peer: u32,
    current: Option<u32>,
    parent: impl Fn(u32) -> Option<u32>,
) -> Option<u32> {
    // Ids that are reused during the walk could make a loop.
    let line = |from| std::iter::successors(Some(from), |&pid| parent(pid)).take(256);
    let mut theirs = Vec::new();
    for pid in line(peer) {
        if Some(pid) == current {
            return None;
        }
        theirs.push(pid);
    }
    let mine = Vec::from_iter(line(own));
    let common = mine.iter().find(|pid| theirs.contains(pid));
    common.copied().filter(|&common| common != peer)
}

fn parent(pid: u32) -> Option<u32> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name before it may hold any byte.
    let fields = stat.rsplit(|&byte| byte == b')').next()?;
    let parent = str::from_utf8(fields).ok()?.split_whitespace().nth(1)?;
    parent.parse().ok().filter(|&parent| parent != 0)
}

#[test]
fn the_nearest_ancestor_of_all_peers_is_named() {
    // Each id is its parent's with one more digit.
    let name =
        |peer, current| ancestor_to_name(1234, peer, current, |it| (it > 9).then_some(it / 10));
    assert_eq!(name(1235, None), Some(123));
    assert_eq!(name(12345, None), Some(1234));
    assert_eq!(name(1245, Some(123)), Some(12));
    assert_eq!(name(1235, Some(12)), None);
    // Itself, an ancestor, and a process of another tree.
    assert_eq!([1234, 12, 2234].map(|peer| name(peer, None)), [None; 3]);
    let launcher = rustix::process::getppid().map(|it| it.as_raw_pid() as u32);
    assert_eq!(parent(std::process::id()), launcher);
}
