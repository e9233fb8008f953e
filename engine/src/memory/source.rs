//! Memory that an operation only reads.

use bytes::Bytes;

use super::Memory;

/// What a send or a put reads: any [`Memory`], or [`Bytes`].
///
/// `Bytes` are not copied, and the operation drops them as it ends. They may be shared, so no operation
/// that writes can take them:
///
/// ```compile_fail,E0277
/// # use spinwire::{Operation, Tag};
/// Operation::receive(None, Tag(1), bytes::Bytes::from_static(b"constant"));
/// ```
#[derive(Debug)]
pub struct Source(pub(crate) Memory);

impl<M: Into<Memory>> From<M> for Source {
    #[inline(always)]
    fn from(memory: M) -> Source {
        Source(memory.into())
    }
}

impl From<Bytes> for Source {
    fn from(bytes: Bytes) -> Source {
        Source(Memory::shared(bytes))
    }
}
