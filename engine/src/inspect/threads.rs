//! What this process's threads are doing, as `/proc` shows it.

use std::fs;
use std::path::Path;
use std::time::Duration;

use super::Thread;

const MOST: usize = 256;
/// The threads that the library runs behind a program's.
const OURS: [&str; 3] = ["spinwire-look", "spinwire-helper", "spinwire-poller"];
/// `/proc` counts CPU time in these.
const TICK: Duration = Duration::from_millis(10);

pub fn list() -> Vec<Thread> {
    let folders = fs::read_dir("/proc/self/task").into_iter().flatten();
    let threads = folders.filter_map(|it| read(&it.ok()?.path()));
    let theirs = threads.filter(|it| !OURS.contains(&&*it.name));
    theirs.take(MOST).collect()
}

fn read(folder: &Path) -> Option<Thread> {
    let stat = fs::read(folder.join("stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let (id, rest) = stat.split_once(" (")?;
    let (name, rest) = rest.rsplit_once(") ")?;
    let fields = Vec::from_iter(rest.split(' '));
    let ticks = |at: usize| fields.get(at)?.parse::<u32>().ok();
    let blocked_in = (fields[0] != "R").then(|| {
        // Only the number is kept: the arguments are the program's own.
        let call = fs::read_to_string(folder.join("syscall")).unwrap_or_default();
        let number = call.split(' ').next().and_then(|it| it.parse().ok());
        number.map_or("the kernel", name_of).into()
    });
    Some(Thread {
        id: id.parse().ok()?,
        name: name.into(),
        cpu: TICK * ticks(11)?.saturating_add(ticks(12)?),
        blocked_in,
    })
}

fn name_of(call: libc::c_long) -> &'static str {
    match call {
        libc::SYS_futex => "futex",
        libc::SYS_nanosleep | libc::SYS_clock_nanosleep => "sleep",
        libc::SYS_read | libc::SYS_readv | libc::SYS_pread64 => "read",
        libc::SYS_write | libc::SYS_writev | libc::SYS_pwrite64 => "write",
        libc::SYS_recvfrom | libc::SYS_recvmsg => "recv",
        libc::SYS_sendto | libc::SYS_sendmsg => "send",
        libc::SYS_accept | libc::SYS_accept4 => "accept",
        libc::SYS_connect => "connect",
        libc::SYS_openat => "open",
        libc::SYS_flock | libc::SYS_fcntl => "a file lock",
        libc::SYS_fsync | libc::SYS_fdatasync => "fsync",
        libc::SYS_wait4 | libc::SYS_waitid => "wait",
        libc::SYS_rt_sigsuspend | libc::SYS_rt_sigtimedwait => "pause",
        libc::SYS_ppoll | libc::SYS_pselect6 | libc::SYS_epoll_pwait => "poll",
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll | libc::SYS_select | libc::SYS_epoll_wait => "poll",
        #[cfg(target_arch = "x86_64")]
        libc::SYS_pause => "pause",
        _ => "the kernel",
    }
}
