//! The sizes that suit a lane. They are the numbers in the protocol's route table.

/// The longest frame header.
pub const MAX_HEADER: usize = 72;
/// The longest payload of a frame that its receiver acts on whole.
pub const MAX_PAYLOAD: usize = 64 << 10;
/// The longest eager message, and so the most that the header of one can make its receiver set aside.
pub const MAX_EAGER: usize = 512 << 10;

/// Each is a length of payload, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// The most that can be copied behind a header. At least
    /// [`MAX_ATOMIC_BYTES`](crate::MAX_ATOMIC_BYTES), and at most [`MAX_PAYLOAD`].
    pub frame: usize,
    /// The longest message or put that may be copied so. At most `frame`.
    pub copied: usize,
    /// The longest message for which that is the fastest way. At most `copied`.
    pub short: usize,
    /// The longest eager message that may be attached, and the longest that may be pipelined.
    pub attached: usize,
    pub pipelined: usize,
    /// Past this, bytes move by CMA or RDMA. `None` if they never do.
    pub direct: Option<usize>,
    /// The most that one data frame carries. It may pass `frame` only if the lane `attaches`.
    pub chunk: usize,
    /// How much of a streamed message travels with its RTS, to cover the round trip.
    pub first_fragment: usize,
    /// Whether payloads can be attached at all.
    pub attaches: bool,
}

impl Limits {
    /// The limits of a lane that only copies, up to `frame` bytes at a time.
    pub const fn copying(frame: usize) -> Limits {
        Limits {
            frame,
            copied: frame,
            short: frame,
            attached: 0,
            pipelined: 0,
            direct: None,
            chunk: frame,
            first_fragment: 0,
            attaches: false,
        }
    }

    /// Applies the settings `eager_limit` and `chunk`.
    pub fn configured(self, eager_limit: Option<usize>, chunk: Option<usize>) -> Limits {
        let copied = eager_limit.unwrap_or(self.copied).min(self.frame);
        let longest_eager = eager_limit.unwrap_or(usize::MAX);
        let largest_chunk = if self.attaches { 1 << 30 } else { self.frame };
        Limits {
            copied,
            short: self.short.min(copied),
            attached: self.attached.min(longest_eager),
            pipelined: self.pipelined.min(longest_eager),
            direct: self.direct.map(|direct| direct.min(longest_eager)),
            chunk: chunk.unwrap_or(self.chunk).min(largest_chunk),
            first_fragment: self.first_fragment.min(chunk.unwrap_or(usize::MAX)),
            ..self
        }
    }

    /// Whether `len` is within `limit`, which is `short` or `copied`. Put so, it shows the compiler that
    /// adding a header cannot overflow, which spares the short paths several checks.
    #[inline(always)]
    pub fn admits(limit: usize, len: usize) -> bool {
        len <= limit as u32 as usize
    }

    pub fn longest_eager(&self) -> usize {
        self.copied.max(self.attached).max(self.pipelined)
    }
}
