//! Direct transfers. A shared-memory export can be revoked; an RDMA export lasts until it is returned
//! or its lane closes.

use super::bytes::{POISON, read, write};
use super::network::{EndId, Network};
use crate::memory::Piece;
use crate::wire::{Direction, Hold, Progress, Release, Rkey};
use crate::{OpId, Transport};

#[derive(Clone, Copy)]
pub struct Party {
    pub host: usize,
    pub op: OpId,
    pub memory: Piece,
}

pub struct Export {
    pub connection: usize,
    revocable: bool,
    direction: Direction,
    /// Each is `None` once it has its memory back.
    exporter: Option<Party>,
    importer: Option<Party>,
    moved: usize,
    /// Whether the importer is in the middle of a chunk, which lasts until its next turn.
    claimed: bool,
    revoked: bool,
    /// Whether the importer's first release finds a chunk still in flight.
    lags: bool,
}

impl Export {
    pub fn parties(&self) -> impl Iterator<Item = Party> {
        self.exporter.into_iter().chain(self.importer)
    }
}

fn is(party: Option<Party>, host: usize, op: OpId) -> bool {
    party.is_some_and(|party| (party.host, party.op) == (host, op))
}

impl Network {
    fn export_fails(&mut self) -> bool {
        self.random.percent(self.scenario.failed_exports)
    }

    pub fn export(&mut self, end: EndId, op: OpId, memory: Piece, way: Direction) -> Option<Rkey> {
        let (host, transport) = (self.end(end).host, self.end(end).link.transport);
        if !matches!(transport, Transport::Shm | Transport::Verbs) || self.export_fails() {
            return None;
        }
        assert!(
            !self
                .exports
                .iter()
                .any(|export| is(export.exporter, host, op)),
            "whole: exported twice"
        );
        self.exports.push(Export {
            connection: end.connection,
            revocable: transport == Transport::Shm,
            direction: way,
            exporter: Some(Party { host, op, memory }),
            importer: None,
            moved: 0,
            claimed: false,
            revoked: false,
            lags: self.random.percent(20),
        });
        Some(Rkey([
            self.exports.len() as u64 - 1,
            memory.len as u64,
            0,
            0,
        ]))
    }

    pub fn import(
        &mut self,
        host: usize,
        op: OpId,
        export: Rkey,
        memory: Piece,
        way: Direction,
    ) -> bool {
        let (Rkey([number, len, ..]), works) = (export, !self.export_fails());
        let export = &mut self.exports[number as usize];
        assert!(
            memory.len as u64 <= len && way == export.direction,
            "whole: an export was misused"
        );
        assert!(
            export.importer.is_none() && export.moved == 0,
            "whole: imported twice"
        );
        export.importer = works.then_some(Party { host, op, memory });
        works
    }

    /// Ends the importer's claim. A read of memory that has been taken back gets poison.
    fn finish_chunk(&mut self, at: usize) {
        let export = &mut self.exports[at];
        let Some(importer) = export
            .importer
            .filter(|_| std::mem::take(&mut export.claimed))
        else {
            return;
        };
        let mine = importer
            .memory
            .skip(export.moved)
            .first(self.scenario.chunk);
        let exporter = export
            .exporter
            .filter(|exporter| !self.hosts[exporter.host].dead);
        let theirs = exporter.map(|exporter| exporter.memory.skip(export.moved).first(mine.len));
        match (export.direction, theirs) {
            (Direction::Read, Some(theirs)) => write(mine, &read(theirs)),
            (Direction::Read, None) => write(mine, &vec![POISON; mine.len]),
            (Direction::Write, Some(theirs)) => write(theirs, &read(mine)),
            (Direction::Write, None) => {}
        }
        export.moved += mine.len;
    }

    pub fn advance_import(&mut self, host: usize, op: OpId) -> Progress {
        let found = self
            .exports
            .iter()
            .position(|export| is(export.importer, host, op));
        let at = found.expect("a transfer that was never started");
        self.finish_chunk(at);
        self.hosts[host].woken = true;
        let (fails, export) = (self.export_fails(), &mut self.exports[at]);
        let orphaned = export
            .exporter
            .is_some_and(|exporter| self.hosts[exporter.host].dead);
        let (progress, what) = if export.revoked && export.revocable {
            (Progress::Revoked, "revoked exports")
        } else if fails || orphaned || export.revoked {
            (Progress::Failed, "failed transfers")
        } else if export
            .importer
            .is_some_and(|importer| export.moved < importer.memory.len)
        {
            export.claimed = true;
            return Progress::Pending;
        } else if export.direction == Direction::Read {
            (Progress::Done, "direct reads")
        } else {
            (Progress::Done, "direct writes")
        };
        self.count(what);
        progress
    }

    pub fn revoke_exports(&mut self, connection: usize) {
        for export in self
            .exports
            .iter_mut()
            .filter(|export| export.connection == connection)
        {
            export.revoked = true;
            export.claimed &= export.revocable;
        }
    }

    pub fn release_export(&mut self, host: usize, op: OpId, why: Release) -> Hold {
        if let Some(at) = self
            .exports
            .iter()
            .position(|export| is(export.importer, host, op))
        {
            self.finish_chunk(at);
            let export = &mut self.exports[at];
            if std::mem::take(&mut export.lags) {
                self.hosts[host].woken = true;
                return if export.revocable {
                    Hold::Peer
                } else {
                    Hold::Device
                };
            }
            export.importer = None;
        } else if let Some(export) = self
            .exports
            .iter_mut()
            .find(|export| is(export.exporter, host, op))
        {
            let copying =
                export.claimed && export.importer.is_some_and(|it| !self.hosts[it.host].dead);
            assert!(
                !(why.returned && copying),
                "released: an export was returned in mid-copy"
            );
            if !(export.revocable || export.revoked || why.returned) {
                return Hold::Device;
            }
            export.revoked = true;
            if copying && export.direction == Direction::Write {
                return Hold::Peer;
            }
            export.exporter = None;
        }
        Hold::Nobody
    }
}
