//! Doing what the leader asks.

use anyhow::{Context, Result, bail, ensure};

use crate::link::{Link, Request};
use crate::survey::{self, footprint, links, matching};
use crate::workload::Workload;

/// Serves one leader until it has finished. Only a process's own child takes part in surveys.
pub fn serve(mut link: Link, pairs: usize, is_child: bool) -> Result<()> {
    let (mut workload, mut spare, mut crowd) = (None, None, Vec::new());
    let mut request = link.hear()?;
    loop {
        match request {
            Request::Prepare(case) => {
                case.check(pairs)?;
                drop(workload.take());
                let region = &workload.insert(Workload::for_follower(&link, case)?).region;
                link.tell(region.as_ref().map(|region| region.remote().to_bytes()))?;
            }
            Request::Rounds(rounds) => {
                link.tell(())?;
                workload
                    .as_mut()
                    .context("no case is prepared")?
                    .follow(&mut link, rounds)?;
            }
            Request::Finish => {
                link.tell(())?;
                link.end.close();
                return Ok(());
            }
            Request::Hello => bail!("the other end said hello twice"),
            _ if !is_child => bail!("the other end asked for a test that runs on one host only"),
            Request::Countdown(count) => matching::count_down(&mut link, count)?,
            Request::Crowd(count, address) => {
                crowd.extend(links::link_crowd(&link.end, count, &address.parse()?)?);
                link.tell(())?;
            }
            Request::OpenSpare => {
                ensure!(spare.is_none(), "there is a spare endpoint already");
                let end = link.end.sibling()?;
                link.tell(end.endpoint.address().to_string())?;
                spare = Some(Link::follow(end)?);
            }
            Request::Switch => {
                link.tell(())?;
                std::mem::swap(
                    &mut link,
                    spare.as_mut().context("there is no spare endpoint")?,
                );
            }
            Request::Race(size) => {
                request = footprint::race_receives(&mut link, size)?;
                continue;
            }
            Request::Resident => link.tell(survey::resident_bytes()?)?,
        }
        request = link.hear()?;
    }
}
