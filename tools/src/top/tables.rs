//! The cells of `top`'s tables, for the screen and for plain text.

use spinwire::inspect::Link;

use super::figures::{JobFigures, PeerFigures, RankFigures, Rates};
use crate::text::{bytes, clipped, number, plain};

pub const NO_JOBS: &str = "You have no job on this host that uses spinwire.";

/// Its cells hold no control characters.
pub struct Table {
    pub heads: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
    /// Which columns hold numbers.
    pub numbers: std::ops::Range<usize>,
}

impl Table {
    fn new(
        heads: &'static [&str],
        numbers: std::ops::Range<usize>,
        rows: impl Iterator<Item = Vec<String>>,
    ) -> Table {
        let rows = rows
            .map(|row| row.iter().map(|it| plain(it)).collect())
            .collect();
        Table {
            heads,
            rows,
            numbers,
        }
    }

    pub fn widths(&self) -> Vec<usize> {
        let widest = |at: usize| self.rows.iter().map(|row| row[at].chars().count()).max();
        (self.heads.iter().enumerate())
            .map(|(at, head)| widest(at).unwrap_or(0).max(head.len()))
            .collect()
    }

    fn text(&self, indent: &str) -> String {
        let (widths, heads) = (
            self.widths(),
            Vec::from_iter(self.heads.iter().map(|it| it.to_string())),
        );
        let lines = [&heads].into_iter().chain(&self.rows).map(|row| {
            let cells = row
                .iter()
                .zip(&widths)
                .enumerate()
                .map(|(at, (cell, &width))| match self.numbers.contains(&at) {
                    true => format!("{cell:>width$}"),
                    false => format!("{cell:width$}"),
                });
            format!("{indent}{}\n", Vec::from_iter(cells).join("  ").trim_end())
        });
        lines.collect()
    }
}

fn or_dash<T>(value: Option<T>, show: impl Fn(T) -> String) -> String {
    value.map_or("-".into(), show)
}

fn rates(rates: Option<Rates>) -> [String; 3] {
    [
        or_dash(rates, |it| number(it.messages_sent)),
        or_dash(rates, |it| bytes(it.bytes_sent)),
        or_dash(rates, |it| bytes(it.bytes_received)),
    ]
}

fn percent(share: Option<f64>) -> String {
    or_dash(share, |it| format!("{:.0}%", 100.0 * it))
}

fn depth(count: usize) -> String {
    number(count as f64)
}

pub fn jobs(jobs: &[JobFigures]) -> Table {
    let rows = jobs.iter().map(|it| {
        let id = it
            .batch_job
            .as_ref()
            .map_or(it.job.to_string(), |batch| format!("{} ({batch})", it.job));
        vec![
            id,
            it.verdict.heading().into(),
            clipped(&it.extent, 40),
            it.command.clone(),
        ]
    });
    Table::new(&["JOB", "STATE", "SIZE", "COMMAND"], 0..0, rows)
}

pub fn ranks(ranks: &[RankFigures]) -> Table {
    const HEADS: &[&str] = &[
        "WHO", "HOST", "STATE", "WAIT", "MSG/S", "OUT/S", "IN/S", "COLL/S", "OPEN", "POSTED",
        "UNEXP", "OVER",
    ];
    let rows = ranks.iter().map(|it| {
        let mut row = vec![it.name.clone(), clipped(&it.host, 16), it.state.into()];
        row.push(percent(it.waiting));
        row.extend(rates(it.rates));
        row.push(or_dash(it.collectives_per_second, number));
        row.extend([it.unfinished, it.posted, it.unexpected].map(|it| or_dash(it, depth)));
        row.push(it.transports.join(","));
        row
    });
    Table::new(HEADS, 3..11, rows)
}

pub fn peers(peers: &[PeerFigures]) -> Table {
    const HEADS: &[&str] = &[
        "PEER", "LINK", "WAIT", "MSG/S", "OUT/S", "IN/S", "QUEUED", "POSTED", "UNEXP", "ROUTES",
    ];
    let rows = peers.iter().map(|it| {
        let trouble = match it.link {
            Link::Up if it.is_out_of_credit => Some("no credit".into()),
            Link::Up => None,
            link => Some(format!("{link:?}").to_lowercase()),
        };
        let link = Vec::from_iter(it.transport.iter().cloned().chain(trouble));
        let mut row = vec![it.name.clone(), link.join(", "), percent(it.waiting)];
        row.extend(rates(it.rates));
        row.extend([it.queued, it.posted, it.unexpected].map(depth));
        let routes = it
            .routes
            .iter()
            .map(|(route, &count)| format!("{route} {}", number(count as f64)));
        row.push(Vec::from_iter(routes).join(", "));
        row
    });
    Table::new(HEADS, 2..9, rows)
}

pub fn text(job: &JobFigures) -> String {
    let heading = format!("Job {}, {}: {}", job.job, job.extent, job.command);
    let verdict = format!("{}: {}.", job.verdict.heading(), job.summary);
    let mut text = format!(
        "{}\n{}\n\n{}",
        plain(&heading),
        plain(&verdict),
        ranks(&job.ranks).text("")
    );
    for rank in job.ranks.iter().filter(|it| !it.peers.is_empty()) {
        text += &format!(
            "\nPeers of {}:\n{}",
            plain(&rank.name),
            peers(&rank.peers).text("  ")
        );
    }
    text
}
