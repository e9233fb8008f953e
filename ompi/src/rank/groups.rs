//! A communicator's groups for collectives, and their errors.

use std::ffi::c_int;

use spinwire::{CollectiveError, Group};

use super::Rank;

impl Rank {
    /// It looks up all ranks now, since the progress thread may not ask Open MPI for one later.
    pub fn new_group(&mut self, comm: u16, lane: u32) -> Result<Group, c_int> {
        // A later communicator with this index and other ranks must not hear of this one's failure.
        let mix =
            |id: u64, word: u64| (id.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let context = self.routes.context(comm).map_or(0, |it| it.id());
        let (mut id, mut peers) = (mix(mix(1, context), lane.into()), Vec::new());
        while let Some(name) = self.routes.name_of(comm, peers.len() as i32) {
            id = mix(id, u64::from(name.job) << 32 | u64::from(name.rank));
            let rank = peers.len() as i32;
            match self.routes.to(&mut self.engine, comm, rank) {
                Ok((peer, _)) => peers.push(peer),
                Err(error) => return Err(self.number_failure(comm, rank, error)),
            }
        }
        // Nor may one with the same ranks. Each of those has made as many groups with this id.
        let made = self.groups_made.entry(id).or_default();
        *made += 1;
        let id = mix(id, *made);
        let group = Group::new(self.engine.as_mut(), id, &peers);
        let group = group.map_err(|error| self.number_error(error))?;
        self.front.add_group(comm, lane, group.id(&self.engine));
        Ok(group)
    }

    #[cold]
    pub fn number_error(&mut self, error: CollectiveError) -> c_int {
        self.number_text(match error {
            CollectiveError::Left { rank, .. } => format!("rank {rank} has finalized MPI"),
            CollectiveError::Mismatch { .. } => {
                format!("{error}; if it must run as it is, set OMPI_MCA_coll=^spinwire")
            }
            error => error.to_string(),
        })
    }
}
