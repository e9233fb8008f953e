//! The matching spaces.

/// A receive meets only the messages of its own space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Tagged,
    Untagged,
    /// The engine's own, which no user's operation can name.
    Collective,
}

impl Space {
    pub const ALL: [Space; 3] = [Space::Tagged, Space::Untagged, Space::Collective];
    /// Those in which a marker stands for lost messages. A group watches its links instead.
    pub const USERS: [Space; 2] = [Space::Tagged, Space::Untagged];

    /// Reads it from two flags, of an operation or of a frame.
    #[inline(always)]
    pub fn of(is_untagged: bool, is_collective: bool) -> Space {
        match (is_untagged, is_collective) {
            (_, true) => Space::Collective,
            (true, _) => Space::Untagged,
            _ => Space::Tagged,
        }
    }
}
