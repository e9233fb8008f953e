//! The serialised forms of the counters that are not plain numbers.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{AlgorithmCounts, Driver, Route, RouteCounts, Transport};

fn by_name<S: Serializer>(
    counts: impl Iterator<Item = (impl Display, u64)>,
    to: S,
) -> Result<S::Ok, S::Error> {
    // Some formats need the length first.
    to.collect_map(Vec::from_iter(counts.map(|it| (it.0.to_string(), it.1))))
}

/// A map from the names of the routes that were taken.
impl Serialize for RouteCounts {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        by_name(self.taken(), to)
    }
}

impl<'de> Deserialize<'de> for RouteCounts {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<RouteCounts, D::Error> {
        let named = BTreeMap::<String, u64>::deserialize(from)?;
        let mut counts = RouteCounts::default();
        for &route in Route::ALL {
            counts.add(route, named.get(&route.to_string()).map_or(0, |it| *it));
        }
        Ok(counts)
    }
}

/// A map from the names of the algorithms that were used.
impl Serialize for AlgorithmCounts {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        by_name(self.used(), to)
    }
}

pub fn links<S: Serializer>(links: &[u64; 4], to: S) -> Result<S::Ok, S::Error> {
    let transports = [Transport::Tcp, Transport::Shm, Transport::Verbs];
    by_name(
        transports.map(|it| (it, links[it as usize])).into_iter(),
        to,
    )
}

pub fn transport<S: Serializer>(transport: &Option<Transport>, to: S) -> Result<S::Ok, S::Error> {
    transport.map(|it| it.to_string()).serialize(to)
}

pub fn driver<S: Serializer>(driver: &Driver, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(driver)
}

pub fn nanoseconds<S: Serializer>(time: &Duration, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_u64(time.as_nanos() as u64)
}
