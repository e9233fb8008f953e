//! The naive model of matching: two lists, searched from the front.

use crate::{Claim, Peer};

#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// The number of the send.
    pub send: usize,
    pub source: Peer,
    pub tag: u64,
    pub untagged: bool,
    pub len: usize,
    pub connection: usize,
    /// While its sender waits to hear about it.
    pub id: Option<u64>,
    /// Whether its data has come with it.
    pub whole: bool,
    pub claim: Option<Claim>,
    /// It rises with each arrival.
    pub place: usize,
    /// How many of its bytes the endpoint keeps on room that it has borrowed.
    pub kept: Option<usize>,
    pub put_back: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Receive {
    pub op: usize,
    pub source: Option<Peer>,
    pub tag: u64,
    pub ignore: u64,
    pub untagged: bool,
    pub len: usize,
    /// For a buffer of many messages: how much is used, and the least room that it goes on with.
    pub many: Option<(usize, usize)>,
}

impl Receive {
    fn accepts(&self, message: &Message) -> bool {
        message.claim.is_none()
            && self.untagged == message.untagged
            && (self.tag ^ message.tag) & !self.ignore == 0
            && self.source.is_none_or(|source| source == message.source)
    }
}

/// A completion that is owed.
#[derive(Clone, Copy, Debug)]
pub struct Match {
    pub op: usize,
    pub message: Message,
    pub offset: usize,
    pub len: usize,
}

#[derive(Debug, Default)]
pub struct Matcher {
    pub posted: Vec<Receive>,
    /// Claimed ones too.
    pub unexpected: Vec<Message>,
    pub matches: Vec<Match>,
    pub arrivals: usize,
    /// Whether messages have been put back since the last pairing. They are offered in their order of arrival.
    pub has_put_back: bool,
    /// How many messages the read that is being judged has taken back.
    pub just_withdrawn: usize,
}

impl Matcher {
    pub fn peek(&mut self, receive: &Receive) -> Option<&mut Message> {
        self.unexpected
            .iter_mut()
            .find(|message| receive.accepts(message))
    }

    /// Pairs the oldest receive that accepts anything with the oldest message that it accepts,
    /// until none does.
    pub fn pair_up(&mut self) {
        let by_arrival = std::mem::take(&mut self.has_put_back);
        while let Some((receive, message)) =
            self.posted.iter().zip(0..).find_map(|(receive, at)| {
                let queue = self.unexpected.iter().enumerate();
                let mut accepted = queue.filter(|it| receive.accepts(it.1));
                let oldest = match by_arrival {
                    true => accepted.min_by_key(|it| it.1.place),
                    false => accepted.next(),
                };
                Some((at, oldest?.0))
            })
        {
            let Receive { op, len, many, .. } = self.posted[receive];
            let (used, least) = many.unwrap_or((0, usize::MAX));
            let wanted = self.unexpected[message].len;
            if used > 0 && wanted > len - used {
                self.posted.remove(receive);
                continue;
            }
            let taken = self.take(op, message, used, len - used);
            let used = (used + taken.max(1)).next_multiple_of(8).min(len);
            self.posted[receive].many = Some((used, least));
            if len - used < least.max(1) {
                self.posted.remove(receive);
            }
        }
    }

    /// Returns how many bytes of the message fit.
    pub fn take(&mut self, op: usize, message: usize, offset: usize, room: usize) -> usize {
        let message = self.unexpected.remove(message);
        let len = message.len.min(room);
        self.matches.push(Match {
            op,
            message,
            offset,
            len,
        });
        len
    }

    /// Undoes a match. The message follows the earlier ones from its source.
    pub fn put_back(&mut self, op: usize, send: usize) {
        let ours = |it: &mut Match| (it.op, it.message.send) == (op, send);
        let found = self.matches.extract_if(.., ours).next();
        let Match { message, len, .. } = found.expect("cancel: it had no such message");
        let earlier = |it: &Message| {
            (it.source, it.untagged, it.claim) == (message.source, message.untagged, None)
                && it.place < message.place
        };
        let at = self.unexpected.iter().rposition(earlier);
        let message = Message {
            id: None,
            claim: None,
            kept: message.kept.or(Some(len)),
            put_back: true,
            ..message
        };
        self.has_put_back = true;
        self.unexpected.insert(at.map_or(0, |at| at + 1), message);
    }

    /// The senders of the chosen messages have stopped waiting. A claim outlasts its message, and
    /// a whole message outlasts its sender unless it is `withdrawn`.
    pub fn abandon(&mut self, withdrawn: bool, chosen: impl Fn(&Message) -> bool) -> bool {
        let before = self.unexpected.len();
        self.unexpected.retain_mut(|message| {
            let abandoned = chosen(message) && message.id.take().is_some();
            !abandoned || message.claim.is_some() || message.whole && !withdrawn
        });
        self.unexpected.len() < before
    }
}
