//! Which rank each peer is. Only a front end or a launcher knows that.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::{OpenCollective, State, locked};
use crate::Address;

/// The rank and the host, by the endpoint's id.
static NAMES: Mutex<BTreeMap<u64, (u32, Box<str>)>> = Mutex::new(BTreeMap::new());

/// Says which rank of this process's job has the endpoint at `address`, and on which host. The log
/// and the snapshots then call it that. [`Job`](crate::Job) does this for each rank.
pub fn name_peer(address: &Address, rank: u32, host: &str) {
    if let Some(id) = address.id() {
        locked(&NAMES).insert(id, (rank, host.into()));
    }
}

/// As in `rank 3 on node7`.
pub(crate) fn name_of(id: u64) -> Option<String> {
    let names = locked(&NAMES);
    let (rank, host) = names.get(&id)?;
    Some(format!("rank {rank} on {}", host.escape_debug()))
}

pub(super) fn add_ranks(state: &mut State) {
    let names = locked(&NAMES);
    let rank_of = |id: u64| Some(names.get(&id)?.0);
    for peer in &mut state.peers {
        peer.rank = peer.id.and_then(rank_of);
    }
    let open = state.groups.iter_mut().filter_map(|it| it.open.as_mut());
    for OpenCollective { ranks, others, .. } in open {
        let mut known = Vec::new();
        others.retain(|&id| rank_of(id).map(|rank| known.push(rank)).is_none());
        known.sort_unstable();
        let runs = known.chunk_by(|a, b| b - a == 1);
        ranks.extend(runs.map(|run| [run[0], run[run.len() - 1]]));
    }
}
