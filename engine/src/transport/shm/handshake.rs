//! Agreeing on a segment: the dialler offers one, the acceptor answers, and the dialler confirms.

use super::Shm;
use super::channel::{Channel, Options, Side};
use crate::Cause;
use crate::memory::{Segment, SegmentName, uncached};

/// Says what is lacking, if this process cannot offer shared memory.
pub(in crate::transport) fn check() -> Result<(), String> {
    let probe = Segment::create(4096).and_then(|(_, name, _file)| Segment::open(name));
    probe.map(drop).map_err(|error| match error.raw_os_error() {
        Some(errno @ (libc::EMFILE | libc::ENFILE | libc::ENOMEM)) => {
            Cause::System(errno).to_string()
        }
        _ => format!(
            "an anonymous segment cannot be shared ({error}): mount /proc, and allow memfd_create"
        ),
    })
}

fn to_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn to_words<const N: usize>(bytes: &[u8]) -> Option<[u64; N]> {
    let words: [[u8; 8]; N] = bytes.as_chunks().0.try_into().ok()?;
    Some(words.map(u64::from_le_bytes))
}

impl Shm {
    pub fn may_bypass_cache(&mut self) -> bool {
        *self.bypass_cache.get_or_insert_with(uncached::pays)
    }

    pub(super) fn offer_segment(&mut self, slot: u32) -> Option<Vec<u8>> {
        let (segment, name, file) = Channel::create()
            .inspect_err(|error| crate::log::warn!("no shared memory for a link: {error}"))
            .ok()?;
        let [place, cookie] = name.to_words();
        let terms = to_bytes(&[place, cookie, segment.start().addr() as u64]);
        self.offered.insert(slot, (segment, name, file));
        Some(terms)
    }

    pub(super) fn open_segment(&mut self, slot: u32, offer: &[u8]) -> Option<Vec<u8>> {
        let [place, cookie, their_mapping] = to_words(offer)?;
        let name = SegmentName::from_words([place, cookie]);
        let segment = Segment::open(name)
            .inspect_err(|error| crate::log::info!("cannot share memory with a peer: {error}"))
            .ok()?;
        let terms = to_bytes(&[std::process::id().into(), segment.start().addr() as u64]);
        self.install(
            slot,
            segment,
            Side::Acceptor,
            (name.pid, their_mapping, cookie),
        )?;
        Some(terms)
    }

    pub(super) fn keep_segment(&mut self, slot: u32, answer: &[u8]) -> Option<()> {
        let (segment, name, _) = self.offered.remove(&slot)?;
        let [pid, their_mapping] = to_words(answer)?;
        self.install(
            slot,
            segment,
            Side::Dialler,
            (pid as u32, their_mapping, name.cookie),
        )
    }

    fn install(
        &mut self,
        slot: u32,
        segment: Segment,
        side: Side,
        peer: (u32, u64, u64),
    ) -> Option<()> {
        let options = Options {
            single_copy: self.single_copy,
            split_copy: self.split_copy,
            bypass_cache: self.may_bypass_cache(),
        };
        let channel = Channel::new(segment, side, peer, options)?;
        self.channels
            .resize_with(self.channels.len().max(slot as usize + 1), || None);
        self.channels[slot as usize] = Some(Box::new(channel));
        self.hot.push(slot);
        Some(())
    }
}
