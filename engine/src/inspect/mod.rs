//! Looking into running processes, as `spinwire why` and `spinwire top` do.
//!
//! A process with an open endpoint has one more thread, its *lookout*, which sleeps until the same
//! user asks for a [`Snapshot`]. Each endpoint writes its [`State`] in its next poll, whoever makes
//! that. The lookout adds what the process's threads are doing, so it has an answer even if nobody
//! polls. No snapshot has a payload, side data, a token or a key.
//!
//! ```
//! use std::time::Duration;
//! use spinwire::inspect::{self, Ask, Process};
//! use spinwire::{Config, Endpoint, Guarded};
//!
//! let endpoint = Endpoint::open(Config::default().listen("127.0.0.1:0".parse()?))?;
//! let _polled = Guarded::new(endpoint, |attended| attended)?;
//! let mut processes = Process::here();
//! processes.retain(|it| it.local_pid() == Some(std::process::id()));
//! let answers = inspect::look(&processes, Ask::default(), Duration::from_secs(60));
//! assert_eq!(answers[0].as_ref().unwrap().endpoints.len(), 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// | File | Job |
// |---|---|
// | `snapshot`, `card`, `names` | what a look returns, who a process is, and which rank a peer is |
// | `watch`, `meter`, `shares`, `call` | an endpoint's part: its mailbox, its waiting time, for whom, and its MPI call |
// | `lookout`, `threads` | a process's part |
// | `muster` | a launcher's part: the list of a job's processes |
// | `door`, `channel` | being found and asked, and the bytes of a question |
// | `finding` | the part of whoever looks |

mod call;
mod card;
mod channel;
mod door;
mod finding;
mod lookout;
mod meter;
mod muster;
mod names;
mod shares;
mod snapshot;
mod threads;
mod watch;

pub use card::{Card, command_line};
pub use channel::Silence;
pub use finding::{Process, look};
pub(crate) use lookout::{Lookout, Reach};
pub(crate) use meter::stand_in;
pub use muster::{Farewell, Muster};
pub(crate) use names::label_of;
pub use names::name_peer;
pub use snapshot::*;
pub use watch::Front;
pub(crate) use watch::{Sizes, Watch};

/// No lock here guards anything that a panic could leave half changed.
fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
