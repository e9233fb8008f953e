//! What the supervisor and its workers tell each other, one JSON line at a time.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use spinwire::{Config, Driver, RemoteRegion, Transport, ZeroCopy};

/// How many workers run at once.
pub const SEATS: usize = 5;
/// Each worker writes its own slice of its peers' regions. A seat's workers take turns with three,
/// so that a dead one's last puts never land in its successor's.
pub const SLICES: usize = 3 * SEATS;

/// How often each thing has happened.
pub type Tally = BTreeMap<String, u64>;

/// Who a worker is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Card {
    /// Never used twice in a run.
    pub id: u64,
    pub seed: u64,
    pub slice: usize,
    pub shm: bool,
    pub split_copy: bool,
    /// Its cancels may reset a link's connection, since the kernel holds the memory of a zero-copy send.
    pub zero_copy: bool,
    /// Its share of a core.
    pub cpu: Option<f64>,
}

impl Card {
    pub fn config(&self, random: &mut fastrand::Rng) -> Config {
        let shm = self.shm.then_some(Transport::Shm);
        let mut config = Config::default()
            .bind([127, 0, 0, 1].into())
            .transports(shm.into_iter().chain([Transport::Tcp]))
            .split_copy(self.split_copy)
            .single_copy(random.u8(..4) > 0);
        spinwire_tests::fail_direct_transfers([0, 0, 7][random.usize(..3)]);
        if self.zero_copy {
            config = config.zero_copy(ZeroCopy::Always);
        } else if random.bool() {
            config = config.driver(Driver::Epoll);
        }
        if random.bool() {
            config = config
                .unexpected_headers(random.u32(8..200))
                .unexpected_bytes(random.usize(..100_000));
        }
        if random.u8(..3) == 0 {
            config = config
                .eager_limit(random.usize(..5000))
                .chunk(random.usize(4096..100_000))
                .transfer_window(random.usize(1..5));
        }
        config
    }
}

/// How to reach a worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Introduction {
    pub card: Card,
    pub address: String,
    pub regions: [[u8; RemoteRegion::LEN]; 2],
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Meet(Introduction),
    /// Every running worker has been met.
    Start,
    /// That worker is about to be killed, or to close.
    Doomed {
        id: u64,
        closes: bool,
    },
    /// Its process has ended. If it closed, it had completed so many steady sends to this worker.
    Gone {
        id: u64,
        sent: Option<u64>,
    },
    Close,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Ready(Introduction),
    /// What has happened since the last one.
    Progress(Tally),
    /// The steady sends that it completed, by peer.
    Closed(Vec<(u64, u64)>),
}

impl Report {
    pub fn send(&self) {
        println!("{}", serde_json::to_string(self).unwrap());
    }
}
