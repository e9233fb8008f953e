//! Meeting the other ranks of this host as the job starts.

use super::Rank;
use crate::host::Name;

/// Up to this many ranks of a host are linked from the start. Each takes a descriptor.
const MOST_LINKED_AHEAD: usize = 256;

impl Rank {
    /// Links to the other ranks of this host, so that no message waits for that. Of each pair only one
    /// dials. Returns whether the ranks are more than their CPUs.
    pub fn meet_neighbours(&mut self, own: Name, names: &[Name]) -> bool {
        self.routes.job = Some(own.job);
        // Jobs that were spawned may have ended.
        (self.neighbours).retain(|&(peer, _)| self.engine.transport_to(peer).is_some());
        let mut dialled = Vec::new();
        for &name in names.iter().filter(|&&name| name != own) {
            let Some(card) = self.routes.host().card(name) else {
                continue;
            };
            let Ok(peer) = self.routes.meet(&mut self.engine, name, &card) else {
                continue;
            };
            self.neighbours.retain(|known| known.0 != peer);
            self.neighbours.push((peer, card));
            if name.job == own.job && own < name && names.len() <= MOST_LINKED_AHEAD {
                dialled.push(peer);
            }
        }
        let cards = Vec::from_iter(self.neighbours.iter().map(|known| known.1));
        self.crowded = self.card.is_crowded_by(&cards);
        self.engine.set_crowded(self.crowded);
        // Only now, since no hello would leave while the launcher is asked for a card.
        dialled.retain(|&peer| self.engine.as_mut().connect(peer).is_ok());
        while let Some(&peer) = dialled.last() {
            // It is refused once the dial has failed.
            if self.engine.transport_to(peer).is_some()
                || self.engine.as_mut().connect(peer).is_err()
            {
                dialled.pop();
            } else if !self.engine.poll() {
                self.engine.as_mut().sleep(None);
            }
        }
        self.crowded
    }
}
