//! The CPUs, the kernel and the limits. Features are tried, never inferred from a version.

use std::collections::BTreeSet;
use std::{fs, io};

use io_uring::IoUring;
use rustix::process::{Resource, getrlimit};
use spinwire::{Config, Cpu, Endpoint, Machine, OpenError, Rank};

use super::Finding;

pub(super) fn name() -> Finding {
    Finding::good(rustix::system::uname().nodename().to_string_lossy())
}

pub(super) fn topology() -> Finding {
    let machine = match Machine::detect() {
        Ok(machine) => machine,
        Err(error) => return Finding::lacking(error.to_string(), "mount /sys and /proc"),
    };
    let count =
        |part: fn(&Cpu) -> usize| BTreeSet::from_iter(machine.cpus().iter().map(part)).len();
    let source = if cfg!(feature = "hwloc") {
        "hwloc"
    } else {
        "sysfs"
    };
    let detail = format!(
        "packages {}, NUMA nodes {}, cores {}, CPUs {}, allowed CPUs {} (from {source})",
        count(|cpu| cpu.package),
        count(|cpu| cpu.numa_node),
        count(|cpu| cpu.core),
        count(|cpu| cpu.id),
        machine.allowed_list(),
    );
    // A launcher rightly binds a rank to one core, and that rank's pollers go elsewhere.
    let usable = match Rank::from_env().is_launched() {
        true => machine.cpuset().len(),
        false => machine.cpus().iter().filter(|cpu| cpu.allowed).count(),
    };
    if usable < 2 {
        let remedy = "a poller and an application thread would share one CPU: widen the cpuset \
                      or the binding, or poll an Endpoint from the application";
        return Finding::lacking(detail, remedy);
    }
    Finding::good(detail)
}

pub(super) fn io_uring() -> Finding {
    let mut builder = IoUring::builder();
    let ring: std::io::Result<IoUring> =
        builder.setup_single_issuer().setup_defer_taskrun().build(2);
    match ring {
        Ok(_) => Finding::good("allowed".to_owned()),
        Err(error) => {
            let remedy = match (error.raw_os_error(), sysctl("kernel/io_uring_disabled")) {
                (_, Some(1..)) => "sysctl kernel.io_uring_disabled=0",
                (Some(libc::ENOMEM), _) => "raise the memlock limit",
                (Some(libc::ENOSYS | libc::EINVAL), None) => {
                    "use Linux 6.1 or later, built with io_uring"
                }
                _ => "allow the io_uring calls in the seccomp profile or SELinux policy",
            };
            Finding::lacking(format!("{error}; TCP uses epoll"), remedy)
        }
    }
}

pub(super) fn single_copy() -> Finding {
    let otherwise = "large messages on one host take two copies";
    if let Err(error) = read_own_memory() {
        return Finding::lacking(
            format!("process_vm_readv: {error}; {otherwise}"),
            "allow process_vm_readv and process_vm_writev in the seccomp profile \
             (for Docker: --cap-add SYS_PTRACE)",
        );
    }
    // Yama lets a process read itself, so the call above cannot show this.
    match sysctl("kernel/yama/ptrace_scope") {
        Some(1) => Finding::good("Yama is on, so each process lets in its launcher's descendants"),
        Some(scope @ 2..) => Finding::lacking(
            format!("kernel.yama.ptrace_scope is {scope}; without CAP_SYS_PTRACE, {otherwise}"),
            "sysctl kernel.yama.ptrace_scope=1",
        ),
        _ => Finding::good("process_vm_readv is allowed between processes of one user"),
    }
}

fn read_own_memory() -> io::Result<()> {
    let (mut from, mut into) = (1u8, 0u8);
    let [from, into] = [&raw mut from, &raw mut into].map(|byte| libc::iovec {
        iov_base: byte.cast(),
        iov_len: 1,
    });
    // SAFETY: each vector covers one live byte of this process.
    match unsafe { libc::process_vm_readv(libc::getpid(), &into, 1, &from, 1, 0) } {
        1 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub(super) fn memlock() -> Finding {
    /// Enough for the transfers that a few ranks have in flight.
    const AMPLE: u64 = 256 << 20;
    match getrlimit(Resource::Memlock).current {
        None => Finding::good("unlimited"),
        Some(bytes @ AMPLE..) => Finding::good(format!("{} MiB", bytes >> 20)),
        Some(bytes) => Finding::lacking(
            format!(
                "{} KiB; past that, RDMA and zero-copy sends fall back to copying",
                bytes >> 10
            ),
            "ulimit -l unlimited; to allow that, add `* - memlock unlimited` to \
             /etc/security/limits.conf",
        ),
    }
}

pub(super) fn descriptors() -> Finding {
    const AMPLE: u64 = 4096;
    let detail = |count| format!("{count}; each linked peer takes one");
    // An endpoint raises the soft limit to this one.
    match getrlimit(Resource::Nofile).maximum {
        None => Finding::good("unlimited"),
        Some(count @ AMPLE..) => Finding::good(detail(count)),
        Some(count) => Finding::lacking(
            detail(count),
            "for a large job, raise nofile in /etc/security/limits.conf",
        ),
    }
}

pub(super) fn configuration() -> Finding {
    // Only opening shows whether `interfaces` and `bind` fit this host. A running job may hold the `ports`.
    let open = |_| Endpoint::open(Config::default().ports(0..=0));
    match Config::default()
        .placements()
        .map_err(OpenError::from)
        .and_then(open)
    {
        Ok(_) => Finding::good(match std::env::var("SPINWIRE_CONFIG") {
            Ok(path) if !path.trim().is_empty() => format!("{path} and the SPINWIRE_* variables"),
            _ => "the defaults and the SPINWIRE_* variables; no file".into(),
        }),
        Err(error) => Finding::lacking(error.to_string(), "correct that setting, or remove it"),
    }
}

fn sysctl(name: &str) -> Option<u32> {
    fs::read_to_string(format!("/proc/sys/{name}"))
        .ok()?
        .trim()
        .parse()
        .ok()
}
