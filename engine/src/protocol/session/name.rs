//! Whom a handle means, and how to dial it.
//!
//! An endpoint is known by its instance id, never by where it connects from. A `HOST:PORT` handle
//! learns that id only by dialling. If the endpoint turns out to have a handle already, the dialler
//! becomes an *alias* of that one, and whatever is submitted to it goes to that session.

use super::{Session, SessionId};
use crate::Address;
use crate::types::{Label, Listing};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Identity {
    #[default]
    Unknown,
    Instance(u64),
    /// It has no lane, dial, operation or alias of its own, while that session has a lane or a dial.
    Alias(SessionId),
    /// It was an alias until that ended. It is one again if this instance links before it dials.
    FormerAlias(u64),
}

#[derive(Debug, Default)]
pub struct Name {
    identity: Identity,
    /// A peer that called unasked has none.
    address: Option<Address>,
    /// The latest other address that has been given for this instance, for when the first fails.
    other_address: Option<Box<Address>>,
    no_connect: bool,
    firewalled: bool,
    /// Its dials numbered up to this were given up or already used.
    void_dials: u64,
    listing: Option<Listing>,
}

impl Name {
    #[inline(always)]
    pub(super) fn identity(&self) -> Identity {
        self.identity
    }

    pub(super) fn set_identity(&mut self, identity: Identity) {
        if self.instance().is_some() {
            self.other_address = None;
        }
        if self.instance().is_some() || matches!(identity, Identity::Instance(_)) {
            (self.void_dials, self.firewalled) = (0, false);
        }
        self.identity = identity;
    }

    pub fn instance(&self) -> Option<u64> {
        match self.identity {
            Identity::Instance(instance) => Some(instance),
            _ => None,
        }
    }

    pub fn is_alias(&self) -> bool {
        matches!(self.identity, Identity::Alias(_))
    }

    /// Whether it means whoever listens at `HOST:PORT`, rather than one instance.
    pub fn is_host_and_port(&self) -> bool {
        self.address.as_ref().is_some_and(|it| it.token.is_none())
    }

    pub fn address(&self) -> Option<&Address> {
        self.address.as_ref()
    }

    pub(super) fn add_address(&mut self, address: &Address) {
        self.firewalled |= address.firewalled;
        if self.address.get_or_insert_with(|| address.clone()) != address && address.token.is_some()
        {
            self.other_address = Some(Box::new(address.clone()));
        }
    }

    /// An address with this instance's token, to try once `failed` has failed.
    pub fn fallback(&self, failed: &Address) -> Option<&Address> {
        let other = self.other_address.as_deref().or(self.address.as_ref());
        other.filter(|it| it.token.is_some() && *it != failed)
    }

    pub fn may_be_dialled(&self) -> bool {
        self.address.is_some() && !self.forbids_dials()
    }

    pub fn forbids_dials(&self) -> bool {
        self.no_connect || self.firewalled
    }

    pub fn set_no_connect(&mut self, no_connect: bool) {
        self.no_connect = no_connect;
    }

    /// A handshake has shown how many dials the peer has made, and whether it may be dialled.
    pub fn note_terms(&mut self, dials: u64, firewalled: bool) {
        self.void_dials = self.void_dials.max(dials);
        self.firewalled |= firewalled;
    }

    /// Whether a dial from `instance` is older than the last one heard of.
    pub fn is_void(&self, instance: u64, dial: u64) -> bool {
        self.instance() == Some(instance) && dial <= self.void_dials
    }

    /// What this side's launcher calls it.
    pub fn given_label(&self) -> Option<Label> {
        crate::inspect::label_of(self.instance()?)
    }

    /// What its handle prints with.
    pub fn label(&self) -> Option<&Label> {
        self.listing.as_ref().map(Listing::label)
    }
}

impl Session {
    /// Has its handle print as the launcher names the peer, or else as the peer has `said`.
    pub fn introduce(&mut self, said: &Label) {
        let label = self.name.given_label().unwrap_or_else(|| said.clone());
        if self.name.label() != Some(&label) {
            // The old one must leave the list before the new one enters it.
            self.name.listing = None;
            self.name.listing = (!label.host.is_empty()).then(|| Listing::new(self.handle, label));
        }
    }

    /// A peer that was never reached has said nothing, so its IP address stands for its host.
    pub fn introduce_by_address(&mut self) {
        let socket = self.name.address().and_then(|it| it.sockets().first());
        if let (Some(socket), None) = (socket, self.name.label()) {
            let host = socket.ip().to_string();
            self.introduce(&Label { rank: None, host });
        }
    }
}
