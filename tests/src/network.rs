//! A private network: a namespace for each role, joined by veth to a router, which is the director.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::process::{self, Command};
use std::sync::LazyLock;
use std::{env, thread};

use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::scenario::AS_DIRECTOR;
use crate::{Scenario, Variant};

/// A role's address, `10.0.<id>.2/24`. Its gateway ends in 1.
pub fn ipv4(id: usize) -> IpAddr {
    Ipv4Addr::new(10, 0, id as u8, 2).into()
}

/// A role's address, `fd00:<id>::2/64`. Its gateway ends in 1.
pub fn ipv6(id: usize) -> IpAddr {
    Ipv6Addr::new(0xfd00, id as u16, 0, 0, 0, 0, 0, 2).into()
}

/// Returns the standard output, or else a report of the failure.
fn output_of(command: &mut Command) -> Result<String, String> {
    let output = command
        .output()
        .map_err(|error| format!("{command:?}: {error}"))?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    match output.status.success() {
        true => Ok(text(&output.stdout)),
        false => Err(format!(
            "{command:?}: {}\n{}",
            output.status,
            text(&output.stderr)
        )),
    }
}

/// Runs a script in this thread's network namespace.
pub(crate) fn shell(script: &str) -> Result<String, String> {
    let path = env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
    output_of(Command::new("sh").args(["-ec", script]).env("PATH", path))
}

fn unshare() -> Command {
    let mut command = Command::new("unshare");
    command.arg("--net");
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    command
}

/// What this machine lacks for scenarios with namespaces.
pub(crate) fn lack() -> Option<&'static str> {
    static ALLOWED: LazyLock<bool> = LazyLock::new(|| output_of(unshare().arg("true")).is_ok());
    (!*ALLOWED)
        .then_some("the right to make network namespaces: run as root, or allow user namespaces")
}

/// Directs a scenario from a new process, in the namespace that becomes the router.
pub(crate) fn direct_inside(scenario: &Scenario, variant: Variant) -> Result<(), String> {
    let binary = env::current_exe().expect("the test binary's path");
    let words = [AS_DIRECTOR, variant.name(), scenario.name];
    output_of(unshare().arg(binary).args(words)).map(|output| print!("{output}"))
}

/// Makes this process's namespace the router, and returns a new namespace for each role.
pub(crate) fn build(roles: usize) -> Result<Vec<File>, String> {
    shell(
        "ip link set lo up
         echo 1 >/proc/sys/net/ipv4/ip_forward
         echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
         echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad",
    )?;
    let join = |id| {
        let host = thread::spawn(move || build_host(id))
            .join()
            .expect("a namespace")?;
        shell(&format!(
            "ip address add 10.0.{id}.1/24 dev to{id}
             ip address add fd00:{id:x}::1/64 dev to{id} nodad
             ip link set to{id} up"
        ))?;
        Ok(host)
    };
    (0..roles).map(join).collect()
}

/// Moves the calling thread to a new namespace, and sets it up.
fn build_host(id: usize) -> Result<File, String> {
    // SAFETY: the descriptor table stays shared, which is all that other threads rely on.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.map_err(|error| format!("unshare: {error}"))?;
    let (router, v4, v6) = (process::id(), ipv4(id), ipv6(id));
    shell(&format!(
        "echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
         ip link set lo up
         ip link add eth0 type veth peer name to{id} netns {router}
         ip address add {v4}/24 dev eth0
         ip address add {v6}/64 dev eth0 nodad
         ip link set eth0 up
         ip route add default via 10.0.{id}.1
         ip route add default via fd00:{id:x}::1"
    ))?;
    File::open("/proc/thread-self/ns/net").map_err(|error| format!("the new namespace: {error}"))
}
