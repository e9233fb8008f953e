//! The engine's settings as the provider wants them. The user's variables and file override them.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use spinwire::{Backoff, Config, OpenError, Placement};

use crate::error::Errno;

/// Where the key is kept that stands in for a job key, under the home folder.
const USER_KEY: &str = ".spinwire-key";
/// MPI has no answer to a full queue but to hang, so its limit is out of reach.
const UNLIMITED: usize = 1 << 30;

/// `source` is where the application asked to listen. `by_name` says that it uses `HOST:PORT`
/// addresses, which hold no token.
pub fn config(source: Option<SocketAddr>, by_name: bool) -> Result<Config, OpenError> {
    let mut defaults = Config::default().queue_depth(UNLIMITED);
    // Only an MPI's launcher sets these.
    if ["PMI_RANK", "PMIX_RANK"]
        .iter()
        .any(|name| std::env::var_os(name).is_some())
    {
        defaults = defaults.patient();
    }
    if !Config::default().admits_by_port()?
        && let Some(path) = user_key(by_name)
    {
        defaults = defaults.key_file(path);
    }
    let mut config = Config::default();
    if let Some(ip) = source.map(|at| at.ip()).filter(|ip| !ip.is_unspecified()) {
        config = config.bind(ip);
    }
    if let Some(port) = source.map(|at| at.port()).filter(|&port| port != 0) {
        config = config.ports(port..=port);
    }
    Ok(config.or(defaults))
}

/// It is set once an endpoint is enabled, and nothing is polled before that.
static BACKOFF: OnceLock<Backoff> = OnceLock::new();
/// The fewest that have been left over when an endpoint was enabled.
static UNUSED_POLLERS: AtomicUsize = AtomicUsize::new(usize::MAX);

/// The poller for an endpoint that is enabled beside so many `others`, if the user has named that many.
pub fn poller(others: usize) -> Result<Option<Placement>, Errno> {
    let config = Config::default();
    let _ = BACKOFF.set(Backoff::new(&config).map_err(OpenError::from)?);
    let pollers = config.rank_pollers().map_err(OpenError::from)?;
    if let Some(endpoints) = endpoints_of_mpich().filter(|&it| it < pollers.len()) {
        tracing::error!(
            "the settings give this rank {} pollers, and each of MPICH's endpoints can use only one: \
             give the entry `count = {endpoints}`, or a `local_rank`",
            pollers.len()
        );
        return Err(Errno::INVALID);
    }
    UNUSED_POLLERS.fetch_min(pollers.len().saturating_sub(others + 1), Relaxed);
    Ok(pollers.get(others).copied())
}

/// If the process is a rank of MPICH, how many endpoints that opens: one for each of its VCIs.
fn endpoints_of_mpich() -> Option<usize> {
    // SAFETY: the name is a C string, and the address is only compared.
    let is_loaded = !unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"MPIR_Dup_fn".as_ptr()) }.is_null();
    let count = |name| std::env::var(name).ok()?.trim().parse::<usize>().ok();
    let reserved = count("MPIR_CVAR_CH4_RESERVE_VCIS").unwrap_or(0);
    is_loaded.then(|| reserved.saturating_add(count("MPIR_CVAR_CH4_NUM_VCIS").unwrap_or(1)))
}

/// In other programs, only when the last endpoint has closed is it known that no other will take them.
pub fn report_unused_pollers() {
    if let unused @ 1.. = UNUSED_POLLERS.swap(0, Relaxed) {
        tracing::error!(
            "{unused} of this rank's pollers never ran, since each endpoint can use only one: \
             give the entry a lower `count`, or a `local_rank`"
        );
    }
}

/// Call it after each poll, with no guard held.
#[inline(always)]
pub fn note_poll(moved: bool) {
    BACKOFF.get().inspect(|backoff| backoff.note(moved));
}

/// libfabric programs know nothing of job keys, and an endpoint must not admit strangers. A key
/// that only this user can read admits the user's own programs wherever the home folder is shared.
fn user_key(needed: bool) -> Option<PathBuf> {
    let home = std::env::home_dir()?;
    let path = home.join(USER_KEY);
    if needed
        && !path.exists()
        && let Err(error) = create_key(&home, &path)
        && error.kind() != io::ErrorKind::AlreadyExists
    {
        let path = path.display();
        tracing::error!(
            "cannot create {path} ({error}): set SPINWIRE_KEY to use HOST:PORT addresses"
        );
    }
    path.exists().then_some(path)
}

/// The file appears whole or not at all, and only its owner can read it.
fn create_key(folder: &Path, path: &Path) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(file, "{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?)?;
    file.persist_noclobber(path)?;
    Ok(())
}
