//! The side channel between a role and the director: one JSON value a line, on a socket pair.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Where a role waits for the others. The earliest at which anyone waits is released first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Stage {
    Script,
    ScriptOver,
    Checked,
}

/// From a role. All but `Tell` and `Linked` are answered with [`Notice::Done`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    Tell(usize, Value),
    /// It has seen a link with the expected transport.
    Linked,
    Barrier(Stage),
    Stop(usize),
    Resume(usize),
    Kill(usize),
    Restart(usize),
    OnRouter(String),
}

/// From the director.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Notice {
    Told(usize, Value),
    Done,
    /// The test has failed: say what you are waiting for, and exit.
    Abort,
}

pub(crate) fn write(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    socket.write_all(&line)
}
