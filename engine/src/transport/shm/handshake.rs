//! Agreeing on a segment: the dialler offers one, the acceptor answers, and the dialler confirms.
//!
//! The acceptor opens the dialler's segment through /proc. Between containers it cannot, so it makes one
//! itself and leaves it in the dialler's [`Mailbox`]. That also tells each side the other's process id as its
//! own namespace counts it. Neither side ever waits for the other.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;

use super::Shm;
use super::channel::{Channel, Options, Side};
use super::guard::{Guard, Mark};
use super::layout::VERSION;
use super::process::Process;
use super::yama;
use crate::Cause;
use crate::memory::{Lending, Mailbox, Segment, SegmentName, uncached};

/// Says what is lacking, if this process cannot offer shared memory.
pub(in crate::transport) fn check() -> Result<(), String> {
    let probe = Segment::create(4096).and_then(|(_, name, _file)| name.open_own());
    probe.map(drop).map_err(|error| match error.raw_os_error() {
        Some(errno @ (libc::EMFILE | libc::ENFILE | libc::ENOMEM)) => {
            Cause::System(errno).to_string()
        }
        _ => format!(
            "an anonymous segment cannot be shared ({error}): mount /proc, and allow memfd_create"
        ),
    })
}

/// This process's user namespace and its PID namespace.
pub(super) fn namespaces() -> [u64; 2] {
    ["/proc/self/ns/user", "/proc/self/ns/pid"].map(|it| fs::metadata(it).map_or(0, |it| it.ino()))
}

/// What the dialler keeps until the answer.
pub(super) struct Offered {
    segment: Segment,
    cookie: u64,
    /// Keeps the segment open to the peer.
    _file: File,
    mailbox: Option<Mailbox>,
}

/// What each side tells the other.
#[derive(Clone, Copy)]
struct Terms {
    /// The segment that it means, but with its own process id.
    name: SegmentName,
    guard: Mark,
    namespaces: [u64; 2],
    /// The dialler's, or zero.
    mailbox: u64,
}

impl Terms {
    fn encode(self) -> Vec<u8> {
        let ([place, cookie], [user, pids]) = (self.name.to_words(), self.namespaces);
        let (guard, mailbox) = (self.guard, self.mailbox);
        let words = [
            VERSION,
            place,
            cookie,
            guard.address,
            guard.cookie,
            user,
            pids,
            mailbox,
        ];
        words.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    fn decode(bytes: &[u8]) -> Option<Terms> {
        let words = Vec::from_iter(bytes.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it)));
        let [VERSION, place, cookie, address, mark, user, pids, mailbox] = words[..] else {
            crate::log::warn!(
                "a peer has another version of the shared-memory format; use one release of spinwire"
            );
            return None;
        };
        Some(Terms {
            name: SegmentName::from_words([place, cookie]),
            guard: Mark {
                address,
                cookie: mark,
            },
            namespaces: [user, pids],
            mailbox,
        })
    }
}

/// The segment that a side will use.
struct Agreed {
    segment: Segment,
    cookie: u64,
    /// The peer's process id, if the segment went through the mailbox. It is zero if it has none here.
    met: Option<u32>,
}

/// Opens the dialler's segment.
fn open(theirs: Terms) -> io::Result<Agreed> {
    let segment = Segment::map(&theirs.name.open_in_proc()?)?;
    Ok(Agreed {
        segment: Channel::join(segment, Side::Acceptor)?,
        cookie: theirs.name.cookie,
        met: None,
    })
}

/// Sends the dialler a new one.
fn send(theirs: Terms) -> io::Result<Agreed> {
    let (segment, name, file) = Channel::create(Side::Acceptor)?;
    Ok(Agreed {
        segment,
        cookie: name.cookie,
        met: Some(Mailbox::post(theirs.mailbox, name.cookie, &file)?),
    })
}

impl Offered {
    fn agree(self, cookie: u64) -> io::Result<Agreed> {
        let (segment, met) = match self.mailbox.filter(|_| cookie != self.cookie) {
            None => (self.segment, None),
            Some(mailbox) => {
                drop(self._file);
                let (file, pid) = mailbox.take(cookie)?;
                (
                    Channel::join(Segment::map(&file)?, Side::Dialler)?,
                    Some(pid),
                )
            }
        };
        Ok(Agreed {
            segment,
            cookie,
            met,
        })
    }
}

fn explain(error: &io::Error) {
    crate::log::info!("cannot share memory with a peer: {error}");
}

impl Shm {
    pub fn may_bypass_cache(&mut self) -> bool {
        *self.bypass_cache.get_or_insert_with(uncached::pays)
    }

    fn terms(&mut self, fd: u32, cookie: u64, mailbox: u64) -> Vec<u8> {
        if self.single_copy && self.guard.is_none() {
            self.guard = Guard::new();
        }
        let pid = std::process::id();
        let terms = Terms {
            name: SegmentName { pid, fd, cookie },
            guard: self.guard.as_ref().map(Guard::mark).unwrap_or_default(),
            namespaces: self.namespaces,
            mailbox,
        };
        terms.encode()
    }

    pub(super) fn offer_segment(&mut self, slot: u32) -> Option<Vec<u8>> {
        let (segment, SegmentName { fd, cookie, .. }, _file) = Channel::create(Side::Dialler)
            .inspect_err(|error| crate::log::warn!("no shared memory for a link: {error}"))
            .ok()?;
        let mailbox = Mailbox::open().ok();
        let terms = self.terms(fd, cookie, mailbox.as_ref().map_or(0, Mailbox::id));
        let offered = Offered {
            segment,
            cookie,
            _file,
            mailbox,
        };
        self.offered.insert(slot, offered);
        Some(terms)
    }

    pub(super) fn open_segment(&mut self, slot: u32, offer: &[u8]) -> Option<Vec<u8>> {
        let theirs = Terms::decode(offer)?;
        let [first, second] = match theirs.namespaces == self.namespaces {
            true => [open, send],
            false => [send, open],
        };
        let agreed = first(theirs).or_else(|error| second(theirs).map_err(|_| error));
        let agreed = agreed.inspect_err(explain).ok()?;
        let terms = self.terms(0, agreed.cookie, 0);
        self.install(slot, Side::Acceptor, agreed, theirs);
        Some(terms)
    }

    pub(super) fn keep_segment(&mut self, slot: u32, answer: &[u8]) -> Option<()> {
        let (offered, theirs) = (self.offered.remove(&slot)?, Terms::decode(answer)?);
        let agreed = offered.agree(theirs.name.cookie);
        self.install(
            slot,
            Side::Dialler,
            agreed.inspect_err(explain).ok()?,
            theirs,
        );
        Some(())
    }

    fn install(&mut self, slot: u32, side: Side, agreed: Agreed, theirs: Terms) {
        let counts_alike = theirs.namespaces[1] == self.namespaces[1];
        let pid = (agreed.met).unwrap_or(u32::from(counts_alike) * theirs.name.pid);
        if self.single_copy {
            yama::admit(pid);
        }
        // Such a peer may not be able to open this process's regions and boards either.
        let is_apart = agreed.met.is_some() || theirs.namespaces != self.namespaces;
        if is_apart && self.lending.is_none() {
            self.lending = Lending::begin().inspect_err(explain).ok();
        }
        let options = Options {
            single_copy: self.single_copy,
            split_copy: self.split_copy,
            bypass_cache: self.may_bypass_cache(),
        };
        let peer = Process::new(pid, theirs.guard);
        let channel = Channel::new(agreed.segment, side, peer, options);
        self.channels
            .resize_with(self.channels.len().max(slot as usize + 1), || None);
        self.channels[slot as usize] = Some(Box::new(channel));
        self.hot.push(slot);
        self.keep_to_allowance();
    }
}
