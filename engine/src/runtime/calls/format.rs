//! The messages of a call. The side data of each is the call's id, which its client chose.

use bytes::Bytes;

use super::CallError;
use crate::{Filter, RemoteRegion, Tag};

/// A request's tag has its method in the low 32 bits.
const REQUEST: u64 = 1 << 32;
/// Set if the body is followed by an [`Exposed`].
const EXPOSES: u64 = 1 << 33;
/// An empty message, which says that the caller has given up.
pub const CANCEL: Tag = Tag(1 << 34);
/// A reply's tag has its status in the low two bits.
const REPLY: u64 = 1 << 35;
pub const ANSWERED: Tag = Tag(REPLY);
pub const REFUSED: Tag = Tag(REPLY | 1);
pub const UNANSWERED: Tag = Tag(REPLY | 2);
pub const TOO_LONG: Tag = Tag(REPLY | 3);

pub const ANY: Filter = from_any(Tag(0), !0);
pub const CANCELS: Filter = from_any(CANCEL, 0);

const fn from_any(tag: Tag, ignore: u64) -> Filter {
    Filter {
        from: None,
        tag,
        ignore,
    }
}

/// The caller's memory that a server may reach.
#[derive(Clone, Copy, Debug)]
pub struct Exposed {
    pub region: RemoteRegion,
    pub len: u64,
}

impl Exposed {
    pub const LEN: usize = RemoteRegion::LEN + size_of::<u64>();
}

pub fn write_request(method: u32, body: Bytes, exposed: Option<Exposed>) -> (Tag, Bytes) {
    let tag = REQUEST | u64::from(method);
    match exposed {
        None => (Tag(tag), body),
        Some(Exposed { region, len }) => {
            let parts = [&body[..], &region.to_bytes(), &len.to_le_bytes()];
            (Tag(tag | EXPOSES), parts.concat().into())
        }
    }
}

pub fn is_request(tag: Tag) -> bool {
    tag.0 & !(EXPOSES | u64::from(u32::MAX)) == REQUEST
}

/// The method and the exposed memory. It cuts `message` to the body.
pub fn read_request(tag: Tag, message: &mut Bytes) -> Option<(u32, Option<Exposed>)> {
    if tag.0 & EXPOSES == 0 {
        return Some((tag.0 as u32, None));
    }
    let (rest, len) = message.split_last_chunk()?;
    let (body, region) = rest.split_last_chunk()?;
    let exposed = Exposed {
        region: RemoteRegion::from_bytes(*region),
        len: u64::from_le_bytes(*len),
    };
    message.truncate(body.len());
    Some((tag.0 as u32, Some(exposed)))
}

pub fn read_reply(tag: Tag, message: Bytes) -> Result<Bytes, CallError> {
    match tag {
        ANSWERED => Ok(message),
        REFUSED => Err(CallError::Refused(String::from_utf8_lossy(&message).into())),
        TOO_LONG => Err(CallError::TooLong),
        _ => Err(CallError::Unanswered),
    }
}
