//! Runs scenarios between real processes, on every transport.
//!
//! A [`Scenario`] is one function. The test binary re-executes itself once for each [`Role`], and
//! every role runs that function. A director joins the roles by a side channel, signals them on
//! request, and is the watchdog. A role opens a [`Node`], which is an endpoint with a ledger.
//!
//! When the function has returned in every role, each node must have ended every accepted
//! operation exactly once, have everything back in its pools, and have used the [`Variant`]'s
//! transport and driver.
//!
//! ```text
//! fn greeting(role: Role) {
//!     let (mut me, peer) = role.pair(role.config());
//!     match role.id {
//!         0 => me.send_pattern(peer, Tag(1), 100),
//!         _ => me.receive_pattern(peer, Tag(1), 100),
//!     }
//! }
//! spinwire_tests::main(vec![scenario!(greeting)])
//! ```
//!
//! | Variable | Meaning |
//! |---|---|
//! | `SPINWIRE_TEST_VARIANTS` | the variants to run, such as `uring,shm`; by default all |
//! | `SPINWIRE_TEST_SHRINK` | divides large sizes and counts |
//! | `SPINWIRE_TEST_PATIENCE` | multiplies time limits |
//! | `SPINWIRE_TEST_OUTPUT` | if set, a passing test prints its roles' output too |

mod channel;
mod director;
mod ledger;
mod network;
mod node;
pub mod pattern;
mod role;
pub mod scale;
mod scenario;
mod seccomp;
mod shortcuts;
mod variant;

pub use network::{ipv4, ipv6};
pub use node::Node;
pub use role::Role;
pub use scenario::{Scenario, main};
pub use seccomp::refuse_system_calls;
pub use variant::Variant;

/// A kibibyte.
pub const KIB: usize = 1 << 10;
/// A mebibyte.
pub const MIB: usize = 1 << 20;

/// Has the endpoints that this process opens next fail one step of a direct transfer in `period`,
/// or none if that is zero.
pub fn fail_direct_transfers(period: u32) {
    if !cfg!(debug_assertions) {
        panic!("a release build injects no faults: run this test without --release");
    }
    // SAFETY: a role's other threads read the environment only through `std`, which locks it.
    unsafe { std::env::set_var("SPINWIRE_TEST_FAIL_EVERY", period.to_string()) };
}
