//! The little of the protocol's insides that the simulator and the fuzz targets need.

#[cfg(any(test, fuzzing))]
use {super::context::Setup, super::session::Credit, std::time::Duration};

/// Tells the model of matching of a step that no frame or completion shows in time.
macro_rules! note {
    ($cx:expr, $($note:tt)+) => {
        #[cfg(test)]
        $cx.notes.push($crate::protocol::inspect::Note::$($note)+);
    };
}
pub(super) use note;

/// Receives are named by their contexts, and messages by their tags.
#[cfg(test)]
#[derive(Clone, Copy, Debug)]
pub enum Note {
    Unposted(u64),
    /// A receive has been parted from a message.
    PutBack(u64, u64),
    /// That receive has taken another message.
    GaveWay(u64, u64),
    ReadAhead(u64),
    /// The rest of an unexpected message will never come.
    Failed(u64),
    /// Likewise, but it keeps its place.
    Lost(u64),
    /// A peer is told that no more of its messages will be taken.
    Full(crate::Peer),
    /// Messages from a peer were lost, and so many receives are about to fail.
    Gap(crate::Peer, usize),
}

#[cfg(any(test, fuzzing))]
impl Setup {
    /// The default limits, for an endpoint that `number` tells from others.
    pub fn example(number: u8) -> Setup {
        Setup {
            token: [number; 16],
            seed: [number; 32],
            key: None,
            open: false,
            address: std::net::SocketAddr::from(([192, 0, 2, number], 7000)).into(),
            host: 0,
            label: Default::default(),
            no_connect: false,
            firewalled: false,
            queue_depth: 1 << 18,
            unexpected: Credit {
                headers: 1 << 16,
                bytes: 4 << 20,
            },
            unexpected_total: 256 << 20,
            transfer_window: 4,
            connect_timeout: Duration::from_secs(4),
            peer_timeout: Duration::from_secs(15),
            replay_bytes: 64 << 20,
            cancel_grace: Duration::from_secs(1),
            policy: crate::Policy::default(),
        }
    }
}

/// What a frame means to a model of matching.
#[cfg(test)]
#[derive(Clone, Copy, Debug)]
pub enum Meaning {
    /// With `id`, the sender can withdraw it. It is `whole` if its data comes with it.
    Message {
        tag: u64,
        id: Option<u64>,
        whole: bool,
    },
    /// The header of a long message with this tag, and the end of its payload.
    LongBegins(u64),
    LongEnds(u64),
    /// The end of the first fragment of a message with this tag and id.
    FragmentEnds(u64, Option<u64>),
    Withdrawal(u64),
    Recall {
        tag: u64,
        id: u64,
    },
    Goodbye,
}

#[cfg(test)]
impl Meaning {
    pub fn of(bytes: &[u8]) -> Option<Meaning> {
        use super::frame::{Frame, Lead, WORD};
        let lead = Lead::read(*bytes.first_chunk()?).ok()?;
        let (tag, id, whole) = match Frame::read(lead, &bytes[WORD..lead.header]).ok()? {
            Frame::Eager { envelope, id, .. } => (envelope.tag, id, true),
            Frame::Rts(super::frame::Rts { envelope, id, .. }) => (envelope.tag, Some(id), false),
            Frame::EagerLong { envelope, .. } => return Some(Meaning::LongBegins(envelope.tag)),
            Frame::Fin { transfer, .. } if !transfer.to_origin => {
                return Some(Meaning::Withdrawal(transfer.id));
            }
            Frame::Recall { envelope, id, .. } => {
                let tag = envelope.tag;
                return Some(Meaning::Recall { tag, id });
            }
            Frame::Goodbye => return Some(Meaning::Goodbye),
            _ => return None,
        };
        Some(Meaning::Message { tag, id, whole })
    }
}

#[cfg(test)]
impl super::Protocol {
    pub fn notes(&self) -> &[Note] {
        &self.cx.notes
    }

    pub fn has_gathered(&self, tag: u64) -> bool {
        self.cx.gathered.contains(&tag)
    }

    /// Whether a fragment was gathered, and has not been asked about in this way before.
    pub fn take_gathered(&mut self, tag: u64) -> bool {
        self.cx.gathered.extract_if(.., |it| *it == tag).count() > 0
    }

    /// The tags and transfers of the fragments whose copies have filled.
    pub fn take_filled(&mut self) -> Vec<(u64, u64)> {
        std::mem::take(&mut self.cx.filled)
    }

    /// The tag of the message that is being gathered.
    pub fn gathering(&self, lane: crate::wire::LaneId) -> Option<u64> {
        Some(match self.cx.lanes.get(lane)?.gathering()?.0 {
            super::lane::Heading::Eager(envelope) => envelope.tag,
            super::lane::Heading::Rts(rts) => rts.envelope.tag,
        })
    }

    /// The tag of a message that a receive has taken while it was being gathered, and its transfer.
    pub fn take_met_late(&mut self) -> Option<(u64, Option<u64>)> {
        let (tag, id) = match self.cx.met_late.pop()? {
            super::lane::Heading::Eager(envelope) => (envelope.tag, None),
            super::lane::Heading::Rts(rts) => (rts.envelope.tag, Some(rts.id)),
        };
        self.take_gathered(tag);
        Some((tag, id))
    }

    pub fn take_notes(&mut self) -> Vec<Note> {
        std::mem::take(&mut self.cx.notes)
    }

    /// How far a peer's messages may pass the cap.
    pub fn debt_of(&self, peer: crate::Peer) -> Credit {
        self.cx.sessions[peer.index].receive_credit.debt()
    }

    /// Whether a lane's peer has broken the protocol.
    pub fn is_broken(&self, lane: crate::wire::LaneId) -> bool {
        self.cx.lanes[lane].is_broken()
    }

    pub fn peer_on(&self, lane: crate::wire::LaneId) -> Option<crate::Peer> {
        Some(self.cx.sessions[self.cx.lanes.get(lane)?.session()].handle())
    }
}
