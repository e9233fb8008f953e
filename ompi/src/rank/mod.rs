//! One rank's endpoint, and MPI's calls in the engine's terms.

mod cancel;
mod failures;
mod groups;
mod meeting;
mod messages;
mod polling;
mod windows;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use spinwire::{Attended, Embedder, Peer};

use crate::front::Mpi;
use crate::host::{Communicator, Host};
use crate::neighbours::Card;
use crate::routes::Routes;
use crate::tag::Context;

/// Closing waits for every peer that lives.
const FOREVER: Duration = Duration::from_secs(1 << 30);

/// `spinwire_outcome_t`: whether a poll will report the transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Outcome {
    Ended,
    Pending,
}

pub struct Rank {
    pub engine: Attended,
    routes: Routes,
    front: Arc<Mpi>,
    card: Card,
    neighbours: Vec<(Peer, Card)>,
    crowded: bool,
    groups_made: HashMap<u64, u64>,
    /// The text of each failure. Its number is its place, from 1.
    failures: Vec<String>,
}

impl Embedder for Rank {
    fn attended(&mut self) -> &mut Attended {
        &mut self.engine
    }
}

impl Rank {
    pub fn new(mut engine: Attended, host: Host, card: Card) -> Rank {
        // Messages on a new link would follow a gap, and the error for a lost one names the rank.
        engine.as_mut().set_policy(|policy| {
            (policy.elastic, policy.redials, policy.logs_losses) = (true, false, false);
        });
        let front = Arc::new(Mpi::new(host));
        engine.as_mut().set_front(front.clone());
        Rank {
            engine,
            front,
            routes: Routes::new(host),
            card,
            neighbours: Vec::new(),
            crowded: false,
            groups_made: HashMap::new(),
            failures: Vec::new(),
        }
    }

    pub fn add_communicator(
        &mut self,
        comm: u16,
        context: Context,
        which: Communicator,
        own_rank: u32,
        size: i32,
    ) -> bool {
        let is_added = self.routes.add(comm, context, which, size);
        if is_added {
            (self.front).add(comm, which, context.id(), own_rank, size as u32);
        }
        is_added
    }

    /// Drops the messages that nobody received, which the next to get its index must not see.
    pub fn remove_communicator(&mut self, comm: u16) {
        self.front.remove(comm);
        if let Some(context) = self.routes.remove(comm) {
            self.engine.as_mut().drop_unmatched(context.everything());
        }
    }

    pub fn close(&mut self) {
        // From here on, Open MPI frees communicators without telling.
        self.front.clear();
        if let Err(error) = self.engine.as_mut().close(Instant::now() + FOREVER) {
            tracing::info!("closed without every rank's goodbye: {error}");
        }
    }
}
