//! The four messages that open a lane, and the proofs in them.
//!
//! The dialler proves itself first, so a stranger who calls learns nothing to guess a key from.

use crate::types::{Label, Token};
use crate::wire::VERSION;
use crate::{Address, Cause};

const MAGIC: [u8; 8] = *b"SPINWIRE";
/// Magic, version and length. These keep their places in every version.
const PREFIX: usize = 12;
const MAX_BODY: usize = 1024;
const PROOF: usize = blake3::OUT_LEN;

pub type Secret = [u8; 32];
pub type Nonce = [u8; 16];

/// An endpoint's public identity, from which its token cannot be recovered.
pub(crate) use crate::types::instance_of;

pub fn secret_of(token: &Token) -> Secret {
    blake3::derive_key("spinwire 1 token secret", token)
}

/// Puts the prefix before a body.
pub fn wrap(body: &[u8]) -> Vec<u8> {
    [
        &MAGIC[..],
        &VERSION.to_le_bytes(),
        &(body.len() as u16).to_le_bytes(),
        body,
    ]
    .concat()
}

/// Takes the first message's body out of `inbox`, if all of it has come.
pub fn unwrap(inbox: &mut Vec<u8>) -> Result<Option<Vec<u8>>, Cause> {
    if !MAGIC.starts_with(&inbox[..inbox.len().min(MAGIC.len())]) {
        return Err(Cause::NotSpinwire);
    }
    let Some(&[.., v0, v1, l0, l1]) = inbox.first_chunk::<PREFIX>() else {
        return Ok(None);
    };
    match (
        u16::from_le_bytes([v0, v1]),
        usize::from(u16::from_le_bytes([l0, l1])),
    ) {
        (VERSION, len) if len > MAX_BODY => Err(Cause::Malformed),
        (VERSION, len) => Ok((inbox.len() >= PREFIX + len)
            .then(|| inbox.drain(..PREFIX + len).skip(PREFIX).collect())),
        (other, _) => Err(Cause::Version(other)),
    }
}

fn take<const N: usize>(body: &mut &[u8]) -> Result<[u8; N], Cause> {
    let (head, rest) = body.split_first_chunk().ok_or(Cause::Malformed)?;
    *body = rest;
    Ok(*head)
}

/// The dialler's hello, and the acceptor's challenge.
#[derive(Debug)]
pub struct Greeting<'a> {
    pub instance: u64,
    pub nonce: Nonce,
    /// The acceptor's transports, in the wire's own words.
    pub abilities: &'a [u8],
}

impl<'a> Greeting<'a> {
    pub fn encode(&self) -> Vec<u8> {
        [
            &self.instance.to_le_bytes()[..],
            &self.nonce,
            self.abilities,
        ]
        .concat()
    }

    pub fn decode(mut body: &'a [u8]) -> Result<Greeting<'a>, Cause> {
        Ok(Greeting {
            instance: u64::from_le_bytes(take(&mut body)?),
            nonce: take(&mut body)?,
            abilities: body,
        })
    }
}

/// The codes of [`Terms`] from the dialler: what it proves.
pub mod credential {
    pub const TOKEN: u8 = 1;
    pub const KEY: u8 = 2;
    pub const NONE: u8 = 3;
    /// The secret that made the link which it wants to carry on.
    pub const LINK: u8 = 8;
    /// Likewise, though nothing has broken: it wants another path, or a new rail.
    pub const MOVE: u8 = 11;
}

/// The codes of [`Terms`] from the acceptor.
pub mod verdict {
    pub const ACCEPTED: u8 = 4;
    /// The acceptor's own dial makes the link.
    pub const CROSSED: u8 = 5;
    pub const DENIED: u8 = 6;
    pub const NO_TRANSPORT: u8 = 7;
    /// The link has ended, and not with the dialler's goodbye.
    pub const NO_LINK: u8 = 9;
    /// It has ended with that.
    pub const PARTED: u8 = 10;
    /// A path is on trial, and the dialler must offer again.
    pub const TRIAL: u8 = 16;
}

/// The dialler's proof, and the acceptor's verdict.
#[derive(Debug)]
pub struct Terms<'a> {
    pub code: u8,
    /// Where the sender listens, and whether it may be called.
    pub address: Address,
    /// The number of the sender's latest dial. From the acceptor, it voids those up to it.
    pub dials: u64,
    /// The link's id, which its first dialler chooses, and how many of its bytes the sender has taken.
    pub link: u64,
    pub received: u64,
    /// After how many bytes the sender wants a receipt.
    pub receipt_interval: u64,
    pub label: Label,
    /// The offer of transports, or the answer, in the wire's own words.
    pub transports: &'a [u8],
}

impl<'a> Terms<'a> {
    /// Ends with a keyed hash of itself and of both greetings, whose nonces make it good only once.
    pub fn encode(&self, secret: &Secret, greetings: &[u8]) -> Vec<u8> {
        let words = [self.dials, self.link, self.received, self.receipt_interval];
        let mut body = [
            &[self.code][..],
            &self.address.to_bytes(),
            words.map(u64::to_le_bytes).as_flattened(),
            &self.label.to_bytes(),
            self.transports,
        ]
        .concat();
        body.extend(proof(secret, greetings, &body).as_bytes());
        body
    }

    /// Nothing in the result is to be believed unless [`is_proven`].
    pub fn decode(body: &'a [u8]) -> Result<Terms<'a>, Cause> {
        let (mut body, _) = body.split_last_chunk::<PROOF>().ok_or(Cause::Malformed)?;
        let [code] = take(&mut body)?;
        let address = Address::from_bytes(&take::<{ Address::LEN }>(&mut body)?);
        let mut word = || take(&mut body).map(u64::from_le_bytes);
        Ok(Terms {
            code,
            address: address.map_err(|_| Cause::Malformed)?,
            dials: word()?,
            link: word()?,
            received: word()?,
            receipt_interval: word()?,
            label: Label::take(&mut body).ok_or(Cause::Malformed)?,
            transports: body,
        })
    }
}

/// What tells one lane of a link from its others.
pub fn mark_of(greetings: &[u8]) -> u64 {
    let hash = blake3::hash(greetings);
    u64::from_le_bytes(std::array::from_fn(|at| hash.as_bytes()[at]))
}

pub fn is_proven(secret: &Secret, greetings: &[u8], terms: &[u8]) -> bool {
    // A `Hash` compares in constant time.
    terms
        .split_last_chunk::<PROOF>()
        .is_some_and(|(terms, claimed)| proof(secret, greetings, terms) == *claimed)
}

fn proof(secret: &Secret, greetings: &[u8], terms: &[u8]) -> blake3::Hash {
    let len = (greetings.len() as u64).to_le_bytes();
    blake3::Hasher::new_keyed(secret)
        .update(&len)
        .update(greetings)
        .update(terms)
        .finalize()
}
