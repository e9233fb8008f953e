//! A user's vector, whatever its type, while buffers stand for its bytes.

use std::any::Any;

use bytemuck::Pod;

use super::Piece;

#[derive(Debug)]
pub(super) struct Adopted {
    /// It is not touched until it is taken or dropped.
    vector: Box<dyn Any + Send>,
    bytes: Piece,
}

// SAFETY: a shared reference gives only an address.
unsafe impl Sync for Adopted {}

impl Adopted {
    /// Values of a `Pod` type have no padding, and any bytes are such values.
    pub fn new<T: Pod + Send>(mut vector: Vec<T>) -> Adopted {
        let len = size_of_val(&vector[..]);
        let start = vector.as_mut_ptr().cast();
        Adopted {
            vector: Box::new(vector),
            bytes: Piece { start, len },
        }
    }

    pub fn bytes(&self) -> Piece {
        self.bytes
    }

    /// The vector, if it has this type. The caller must not follow its address again.
    pub fn take<T: 'static>(&mut self) -> Option<Vec<T>> {
        self.vector.downcast_mut().map(std::mem::take)
    }
}
