//! Which rank a peer is, and on which host.
//!
//! A [`Peer`] is a plain value that is printed far from its endpoint, as beside a port. So the labels
//! of all endpoints' peers are in one list, in which its brand tells whose a handle is.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Peer;
use crate::process::{Global, Launch, host};

/// Linux allows no longer name.
const LONGEST_HOST: usize = 64;
const NO_RANK: u32 = u32::MAX;

static LABELS: Global<BTreeMap<Peer, Arc<Label>>> = Global::new();

/// By default it says nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Label {
    pub rank: Option<u32>,
    pub host: String,
}

impl Label {
    pub fn own() -> Label {
        Label {
            rank: Launch::get().rank,
            host: host(),
        }
    }

    pub fn of(peer: Peer) -> Option<Arc<Label>> {
        LABELS.lock().get(&peer).cloned()
    }

    /// As in `rank 3 on node7`. The host is a peer's own word, so it is escaped.
    pub fn name_for(&self, peer: Peer) -> String {
        let host = self.host.escape_debug();
        match self.rank {
            Some(rank) => format!("rank {rank} on {host}"),
            None => format!("peer {} on {host}", peer.index),
        }
    }

    /// The rank, the length of the host's name, and that name.
    pub fn to_bytes(&self) -> Vec<u8> {
        let host = &self.host[..self.host.floor_char_boundary(LONGEST_HOST)];
        let rank = self.rank.unwrap_or(NO_RANK).to_le_bytes();
        [&rank[..], &[host.len() as u8], host.as_bytes()].concat()
    }

    /// Takes one from the start of `bytes`.
    pub fn take(bytes: &mut &[u8]) -> Option<Label> {
        let rank = u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?);
        let len = usize::from(*bytes.split_off_first()?);
        Some(Label {
            rank: Some(rank).filter(|&it| it != NO_RANK),
            host: String::from_utf8_lossy(bytes.split_off(..len)?).into(),
        })
    }
}

/// A handle prints with its label for as long as this lives. It has one at a time.
#[derive(Debug)]
pub struct Listing {
    peer: Peer,
    label: Arc<Label>,
}

impl Listing {
    pub fn new(peer: Peer, label: Label) -> Listing {
        let label = Arc::new(label);
        LABELS.lock().insert(peer, label.clone());
        Listing { peer, label }
    }

    pub fn label(&self) -> &Label {
        &self.label
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        LABELS.lock().remove(&self.peer);
    }
}

#[test]
fn a_label_is_short_and_stays_text_and_goes_with_its_listing() {
    let host = format!("\x1b[2J\n{}", "é".repeat(100));
    let bytes = Label { rank: None, host }.to_bytes();
    assert!((0..bytes.len()).all(|cut| Label::take(&mut &bytes[..cut]).is_none()));
    let peer = Peer {
        index: u32::MAX,
        ..Peer::EXAMPLE
    };
    let listing = Listing::new(peer, Label::take(&mut &bytes[..]).unwrap());
    let name = format!(r"peer 4294967295 on \u{{1b}}[2J\n{}", "é".repeat(29));
    assert_eq!(peer.to_string(), name);
    drop(listing);
    assert_eq!(peer.to_string(), "peer 4294967295");
}
