//! Errors, in NA's terms.

use std::fmt::Display;
use std::io::ErrorKind;

use spinwire::{Cause, Error, OpenError};

use crate::abi::Status;

pub type Result<T = ()> = std::result::Result<T, Status>;

/// Prints the cause and the remedy, since a status carries neither.
#[cold]
pub fn explain(status: Status, reason: impl Display) -> Status {
    tracing::error!("{reason}");
    status
}

impl From<Error> for Status {
    fn from(error: Error) -> Status {
        match error {
            Error::Cancelled(_) | Error::Closed => Status::Canceled,
            Error::QueueFull | Error::PeerFull => Status::Again,
            Error::Truncated => Status::MessageSize,
            Error::PeerDown(Cause::Denied) => Status::Access,
            Error::PeerDown(_)
            | Error::PeerClosed
            | Error::LinkReset
            | Error::NotConnected
            | Error::StaleHandle => Status::HostUnreachable,
            Error::AccessDenied => Status::Permission,
            Error::BadKey | Error::RegionClosed => Status::NoEntry,
            Error::OutOfBounds => Status::Overflow,
            Error::System(libc::ENOMEM) => Status::NoMemory,
            _ => Status::IoError,
        }
    }
}

impl From<OpenError> for Status {
    fn from(error: OpenError) -> Status {
        let status = match &error {
            OpenError::Config(_) => Status::InvalidArgument,
            OpenError::Unavailable { .. } => Status::ProtocolNotSupported,
            OpenError::System { error, .. } => match error.kind() {
                ErrorKind::AddrInUse => Status::AddressInUse,
                ErrorKind::AddrNotAvailable => Status::AddressNotAvailable,
                _ => Status::IoError,
            },
            _ => Status::IoError,
        };
        explain(status, error)
    }
}
