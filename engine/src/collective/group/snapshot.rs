//! The collectives' part of a look.

use super::GroupState;
use crate::CollectiveKind::{Gather, Reduce};
use crate::collective::Collectives;
use crate::inspect::{self, OpenCollective};
use crate::protocol::Protocol;

impl Collectives {
    pub fn snapshot(&self, protocol: &Protocol) -> Vec<inspect::GroupState> {
        let groups = self.groups.iter().filter(|(_, it)| !it.is_freed);
        groups.map(|(_, it)| it.snapshot(protocol)).collect()
    }

    /// For each open collective, the rank that it waits for, perhaps among others.
    pub fn awaited(&self) -> impl Iterator<Item = crate::Peer> {
        let groups = self.busy.iter().map(|&slot| &self.groups[slot]);
        let open = groups.filter(|it| !it.queue.is_empty());
        open.map(|it| it.peers()[it.awaited as usize])
    }
}

impl GroupState {
    pub fn id(&self) -> u64 {
        self.members.tag()
    }

    fn snapshot(&self, protocol: &Protocol) -> inspect::GroupState {
        let open = self.queue.front().map(|open| {
            let shape = &open.call.shape;
            let collects =
                matches!(shape.kind, Reduce | Gather) && shape.root == self.members.rank();
            OpenCollective {
                number: self.oldest,
                kind: format!("{:?}", shape.kind).to_lowercase(),
                root: shape.kind.has_root().then_some(shape.root),
                needs_all: (collects || !shape.kind.has_root()) && !shape.is_private(),
                len: shape.lists.is_none().then_some(shape.len),
                ranks: Vec::new(),
                others: (self.peers().iter().filter_map(|&it| protocol.id_of(it))).collect(),
            }
        });
        inspect::GroupState {
            id: self.id(),
            size: self.peers().len(),
            started: self.started,
            open,
            ..Default::default()
        }
    }
}
