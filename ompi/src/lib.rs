//! Open MPI's point-to-point messages on spinwire: the `pml` component.
//!
//! Open MPI loads this library, which knows none of its layouts. It loads in turn the build of `../c`
//! that fits that Open MPI, and that calls back through `c/spinwire.h`. A panic here ends the
//! process at the boundary, since every entry is `extern "C"`.

mod access;
mod component;
mod exports;
mod front;
mod host;
mod neighbours;
mod rank;
mod routes;
mod tag;
mod transfer;

use std::io::Write;

/// Says what holds for the whole job.
fn say_for_all(message: &str) {
    // In one write, since the ranks of a job share a terminal.
    let _ = std::io::stderr().write_all(format!("spinwire: {message}\n").as_bytes());
}
