//! Turning a frame into bytes.

use super::{Access, Envelope, Frame, Rts, WORD, flag, kind};
use crate::memory::SegmentName;
use crate::types::Space;

impl Envelope {
    #[inline(always)]
    fn flags(&self) -> u8 {
        when(self.space == Space::Untagged, flag::UNTAGGED)
            | when(self.space == Space::Collective, flag::COLLECTIVE)
    }
}

#[inline(always)]
fn when(condition: bool, flag: u8) -> u8 {
    if condition { flag } else { 0 }
}

/// Passes on each word of a header, and collects the flags of the optional ones.
struct Words<F> {
    emit: F,
    flags: u8,
}

impl<F: FnMut(u64)> Words<F> {
    #[inline(always)]
    fn fixed<const N: usize>(&mut self, words: [u64; N], flags: u8) -> &mut Self {
        for word in &words {
            (self.emit)(*word);
        }
        self.flags |= flags;
        self
    }

    #[inline(always)]
    fn optional<const N: usize>(&mut self, words: Option<[u64; N]>, flag: u8) -> &mut Self {
        match words {
            Some(words) => self.fixed(words, flag),
            None => self,
        }
    }

    fn access(
        &mut self,
        Access {
            place,
            id,
            len,
            direct,
        }: Access,
    ) -> &mut Self {
        self.fixed([place.key, place.offset, id, len], when(direct, flag::RKEY))
    }

    #[inline(always)]
    fn one(&mut self, word: Option<u64>, flag: u8) -> &mut Self {
        self.optional(word.map(|word| [word]), flag)
    }
}

impl Frame {
    /// Gives `emit` each word after the lead, and returns the kind, flags and code.
    #[inline(always)]
    fn visit(&self, emit: impl FnMut(u64)) -> [u8; 3] {
        use flag::{ACK, ID, RKEY, SIDE_DATA, TO_ORIGIN};
        let mut words = Words { emit, flags: 0 };
        let (w, mut code) = (&mut words, 0);
        let (kind, w) = match *self {
            Frame::Eager {
                envelope: e,
                id,
                ack,
            } => (
                kind::EAGER,
                w.fixed([e.tag], e.flags() | when(ack, ACK))
                    .one(e.data, SIDE_DATA)
                    .one(id, ID),
            ),
            Frame::EagerLong { envelope: e, ack } => (
                kind::EAGER_LONG,
                w.fixed([e.tag], e.flags() | when(ack, ACK))
                    .one(e.data, SIDE_DATA),
            ),
            Frame::Rts(Rts {
                envelope: e,
                id,
                len,
                rkey,
                confirm,
            }) => {
                w.fixed([e.tag, id, len], e.flags() | when(confirm, ACK))
                    .one(e.data, SIDE_DATA);
                (kind::RTS, w.optional(rkey.map(|rkey| rkey.0), RKEY))
            }
            Frame::Put { place, data, ack } => (
                kind::PUT,
                w.fixed([place.key, place.offset], when(ack, ACK))
                    .one(data, SIDE_DATA),
            ),
            Frame::PutRts { access, data } => {
                (kind::PUT_RTS, w.access(access).one(data, SIDE_DATA))
            }
            Frame::Get(access) => (kind::GET, w.access(access)),
            Frame::Atomic {
                place,
                arithmetic: (op, element),
                fetch,
                ack,
            } => {
                code = (op as u8) << 4 | element as u8;
                (
                    kind::ATOMIC,
                    w.fixed([place.key, place.offset], when(ack, ACK))
                        .one(fetch, ID),
                )
            }
            Frame::Cts {
                transfer: t,
                from,
                len,
                any_order,
            } => (
                kind::CTS,
                w.fixed(
                    [t.id, from, len],
                    when(t.to_origin, TO_ORIGIN) | when(any_order, ACK),
                ),
            ),
            Frame::Rkey { id, rkey } => (kind::RKEY, w.fixed([id], 0).fixed(rkey.0, 0)),
            Frame::Data {
                transfer: t,
                offset,
                is_stripe,
            } => (
                kind::DATA,
                w.fixed(
                    [t.id, offset],
                    when(t.to_origin, TO_ORIGIN) | when(is_stripe, ACK),
                ),
            ),
            Frame::Dropped { id } => (kind::DROPPED, w.fixed([id], 0)),
            Frame::Fin {
                transfer: t,
                outcome,
            } => {
                code = outcome as u8;
                (kind::FIN, w.fixed([t.id], when(t.to_origin, TO_ORIGIN)))
            }
            Frame::Nack { number, outcome } => {
                code = outcome as u8;
                (kind::NACK, w.fixed([number], 0))
            }
            Frame::AckRequest => (kind::ACK_REQUEST, w),
            Frame::Ack {
                applied,
                headers,
                bytes,
                elastic,
                receipt,
            } => (
                kind::ACK,
                w.fixed([applied, headers, bytes], when(elastic, ACK))
                    .one(receipt, ID),
            ),
            Frame::NewLane { mark } => (kind::NEW_LANE, w.fixed([mark], 0)),
            Frame::Pause => (kind::PAUSE, w),
            Frame::Proceed => (kind::PROCEED, w),
            Frame::Resume { sent } => (kind::RESUME, w.fixed([sent], 0)),
            Frame::NoCredit => (kind::NO_CREDIT, w),
            Frame::CreditRequest => (kind::CREDIT_REQUEST, w),
            Frame::Recall {
                envelope: e,
                id,
                place,
            } => (
                kind::RECALL,
                w.fixed([e.tag, id, place], e.flags())
                    .one(e.data, SIDE_DATA),
            ),
            Frame::MapRequest { key } => (kind::MAP_REQUEST, w.fixed([key], 0)),
            Frame::MapReply { key, name } => (
                kind::MAP_REPLY,
                w.fixed([key], 0)
                    .optional(name.map(SegmentName::to_words), RKEY),
            ),
            Frame::Goodbye => (kind::GOODBYE, w),
        };
        [kind, w.flags, code]
    }

    #[inline(always)]
    pub fn header_len(&self) -> usize {
        let mut len = WORD;
        self.visit(
            #[inline(always)]
            |_| len += WORD,
        );
        len
    }

    /// Writes the header for a payload of `payload` bytes, and returns what is left of `out`.
    #[inline(always)]
    pub fn write<'a>(&self, payload: usize, out: &'a mut [u8]) -> &'a mut [u8] {
        let mut at = WORD;
        let [kind, flags, code] = self.visit(
            #[inline(always)]
            |word| {
                out[at..at + WORD].copy_from_slice(&word.to_le_bytes());
                at += WORD;
            },
        );
        let head = u32::from_le_bytes([kind, flags, code, (at / WORD - 1) as u8]);
        out[..WORD].copy_from_slice(&(u64::from(head) | (payload as u64) << 32).to_le_bytes());
        &mut out[at..]
    }

    /// The header for a payload that the kernel will copy, padded to a cache line. Zen 3 copies
    /// twenty times slower to a place that lies 1 to 31 bytes further into its page.
    pub fn padded(&self, payload: usize) -> [u8; 64] {
        let mut header = [0; 64];
        self.write(payload, &mut header);
        (header[1], header[3]) = (header[1] | flag::PADDED, (header.len() / WORD - 1) as u8);
        header
    }
}
