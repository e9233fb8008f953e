//! Tells a host's first rank how the launcher bound the others.
//!
//! The ranks meet on a local socket. The launcher's own exchange can be joined only once, and a
//! job script may go on to start the real program.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};
use std::{env, thread};

use spinwire::Rank;

/// Launchers start a host's ranks within moments, but a script may run `check` in only some.
const PATIENCE: Duration = Duration::from_secs(3);
const MAX_MESSAGE: u64 = 1 << 16;

/// The ranks for which this process reports, with their bindings, or `None` if it has handed over.
pub fn gather(me: Rank, binding: &[usize]) -> Option<Vec<(Rank, Vec<usize>)>> {
    let mut met = BTreeMap::from([(me.local, (me, binding.to_vec()))]);
    let expected = me.on_host.unwrap_or(1);
    let deadline = Instant::now() + PATIENCE;
    let keep_trying = || {
        thread::sleep(Duration::from_millis(2));
        Instant::now() < deadline
    };
    if expected > 1 && me.local > 0 {
        while keep_trying() {
            if tell(me, binding).is_ok() {
                return None;
            }
        }
    } else if expected > 1
        && let Ok(listener) = listen()
    {
        while met.len() < expected && keep_trying() {
            if let Ok((global, local, binding)) = hear(&listener) {
                met.entry(local)
                    .or_insert((Rank::new(global, local).among(expected), binding));
            }
        }
    }
    Some(met.into_values().collect())
}

/// A name that the ranks of one job share. It is abstract, so it leaves no file behind.
fn address() -> io::Result<SocketAddr> {
    let slurm = || Some(env::var("SLURM_JOB_ID").ok()? + "." + &env::var("SLURM_STEP_ID").ok()?);
    // MPICH gives its jobs no name, but one process starts all the ranks of a host.
    let parent = || std::os::unix::process::parent_id().to_string();
    let job = env::var("PMIX_NAMESPACE")
        .ok()
        .or_else(slurm)
        .unwrap_or_else(parent);
    let user = rustix::process::getuid().as_raw();
    SocketAddr::from_abstract_name(format!("spinwire-check.{user}.{job:.64}"))
}

fn listen() -> io::Result<UnixListener> {
    let listener = UnixListener::bind_addr(&address()?)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

fn tell(me: Rank, binding: &[usize]) -> io::Result<()> {
    let message = serde_json::to_vec(&(me.global, me.local, binding))?;
    UnixStream::connect_addr(&address()?)?.write_all(&message)
}

fn hear(listener: &UnixListener) -> io::Result<(usize, usize, Vec<usize>)> {
    let (stream, _) = listener.accept()?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let mut message = Vec::new();
    stream.take(MAX_MESSAGE).read_to_end(&mut message)?;
    Ok(serde_json::from_slice(&message)?)
}
