//! Messages whose bytes do not lie in one piece.

/// Moves a message's bytes between wherever they lie and the transport's buffers, a part at a
/// time, so that one part is packed while the last is on its way. An MPI datatype is one.
///
/// Give it to [`Operation::packed`](crate::Operation::packed). Whichever thread polls the endpoint
/// calls it. Parts come in order and are cut anywhere. A send may start again from any earlier
/// offset, since a peer with no receive for the first part drops it. A receive that is stopped
/// midway has what it has unpacked packed again, to leave the message for the next, and
/// one that gives way to another sender starts again from the beginning.
///
/// If it panics, a message may be half written. Let the panic drop the endpoint, or call
/// [`abort`](crate::Endpoint::abort), and that message is never delivered.
///
/// # Safety
/// `pack` must set every byte of its part, which holds what earlier messages left there.
pub unsafe trait Packer: Send + Sync {
    /// Writes the message's bytes from `offset` on into `part`.
    fn pack(&self, offset: usize, part: &mut [u8]);

    /// Puts `part`, which holds the message's bytes from `offset` on, in its place.
    fn unpack(&self, offset: usize, part: &[u8]);
}
