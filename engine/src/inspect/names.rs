//! Which rank each peer is. Only a front end or a launcher knows that.

use std::collections::BTreeMap;

use super::{OpenCollective, State};
use crate::Address;
use crate::process::Global;
use crate::types::Label;

/// By the endpoint's id.
static NAMES: Global<BTreeMap<u64, Label>> = Global::new();

/// Says which rank of this process's job has the endpoint at `address`, and on which host. The log
/// and the snapshots then call it that. [`Job`](crate::Job) does this for each rank.
pub fn name_peer(address: &Address, rank: u32, host: &str) {
    if let Some(id) = address.id() {
        let (rank, host) = (Some(rank), host.into());
        NAMES.lock().insert(id, Label { rank, host });
    }
}

pub(crate) fn label_of(id: u64) -> Option<Label> {
    NAMES.lock().get(&id).cloned()
}

pub(super) fn add_ranks(state: &mut State) {
    let names = NAMES.lock();
    let rank_of = |id: u64| names.get(&id)?.rank;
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
