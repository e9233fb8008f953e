//! The report as one HTML page, with no script and nothing to fetch.

use std::collections::{BTreeMap, BTreeSet};

use super::{Pair, Report};
use crate::text::{bytes, counted, number, plain};

/// The heat map has at most so many cells a side, each for as many ranks as that takes.
const MOST_CELLS: usize = 64;
/// Its side and its margin, in the drawing's units.
const SIDE: f64 = 384.0;
const MARGIN: f64 = 48.0;

/// Every text from a job goes through this.
fn escaped(text: &str) -> String {
    let entities = [
        ('&', "&amp;"),
        ('<', "&lt;"),
        ('>', "&gt;"),
        ('"', "&quot;"),
        ('\'', "&#39;"),
    ];
    (entities.into_iter()).fold(plain(text), |text, (letter, entity)| {
        text.replace(letter, entity)
    })
}

enum Cell {
    Text(String),
    /// From 0 to 1.
    Bar(f64),
}

fn table(heads: &[&str], rows: impl IntoIterator<Item = Vec<Cell>>) -> String {
    let cell = |cell| match cell {
        Cell::Text(text) => format!("<td>{}</td>", escaped(&text)),
        Cell::Bar(share) => format!(
            "<td class=bar><div><div style=\"width:{:.1}%\"></div></div></td>",
            100.0 * share
        ),
    };
    let rows = rows.into_iter().map(|row| {
        format!(
            "<tr>{}</tr>\n",
            String::from_iter(row.into_iter().map(cell))
        )
    });
    let (rows, heads) = (
        String::from_iter(rows),
        String::from_iter(heads.iter().map(|it| format!("<th>{it}</th>"))),
    );
    match rows.is_empty() {
        true => "<p class=note>There were none.</p>\n".into(),
        false => format!("<div class=scroll><table>\n<tr>{heads}</tr>\n{rows}</table></div>\n"),
    }
}

/// Counts, each with a bar beside it.
fn chart(heads: [&str; 2], counts: impl IntoIterator<Item = (String, u64)>) -> String {
    let counts = Vec::from_iter(counts);
    let most = counts.iter().map(|it| it.1).max().unwrap_or(1).max(1) as f64;
    let row = |(name, count): (String, u64)| {
        vec![
            Cell::Text(name),
            Cell::Text(number(count as f64)),
            Cell::Bar(count as f64 / most),
        ]
    };
    table(&[heads[0], heads[1], ""], counts.into_iter().map(row))
}

fn heat_map(
    report: &Report,
    title: &str,
    value: fn(&Pair) -> u64,
    show: fn(f64) -> String,
) -> String {
    let ranks = &report.ranks;
    let per_cell = ranks.len().div_ceil(MOST_CELLS).max(1);
    let count = ranks.len().div_ceil(per_cell).max(1);
    let mut cells = BTreeMap::<(usize, usize), u64>::new();
    for (pair, to) in report.pairs.iter().filter_map(|it| Some((it, it.to?))) {
        *cells
            .entry((pair.from / per_cell, to / per_cell))
            .or_default() += value(pair);
    }
    cells.retain(|_, it| *it > 0);
    let (Some(&least), Some(&most)) = (cells.values().min(), cells.values().max()) else {
        return format!("<div><h3>{title}</h3><p class=note>There were none.</p></div>\n");
    };
    let shade = |value: u64| match least == most {
        true => 1.0,
        false => {
            0.15 + 0.85 * (value as f64 / least as f64).ln() / (most as f64 / least as f64).ln()
        }
    };
    let name = |cell: usize| {
        let [first, last] = [
            cell * per_cell,
            ((cell + 1) * per_cell).min(ranks.len()) - 1,
        ]
        .map(|at| &ranks[at].name);
        escaped(&if first == last {
            first.clone()
        } else {
            format!("{first} to {last}")
        })
    };
    let (step, middle, end) = (SIDE / count as f64, MARGIN + SIDE / 2.0, MARGIN + SIDE);
    let mut svg = format!(
        "<rect class=well x={MARGIN} y={MARGIN} width={SIDE} height={SIDE} />\n\
         <text x={middle} y=14 text-anchor=middle>to</text>\n\
         <text transform=\"translate(11 {middle}) rotate(-90)\" text-anchor=middle>from</text>\n"
    );
    for cell in (0..count).step_by(count.div_ceil(8)) {
        let (rank, at) = (&ranks[cell * per_cell], MARGIN + (cell as f64 + 0.5) * step);
        let (label, edge) = (rank.rank.unwrap_or(rank.pid), MARGIN - 6.0);
        svg += &format!("<text x={at:.1} y={edge} text-anchor=middle>{label}</text>");
        svg += &format!("<text x={edge} y={at:.1} dy=4 text-anchor=end>{label}</text>\n");
    }
    for (&(from, to), &value) in &cells {
        let ([x, y], side) = (
            [to, from].map(|it| MARGIN + it as f64 * step),
            step - step.min(20.0) / 20.0,
        );
        let (opacity, from, to, value) = (shade(value), name(from), name(to), show(value as f64));
        svg += &format!(
            "<rect class=cell x={x:.1} y={y:.1} width={side:.1} height={side:.1} opacity={opacity:.2}>\
             <title>From {from} to {to}: {value}</title></rect>\n"
        );
    }
    let (key, [least_text, most_text]) = (end + 14.0, [least, most].map(|it| show(it as f64)));
    for at in 0..8 {
        let (x, opacity) = (
            middle - 80.0 + 20.0 * at as f64,
            if least == most {
                1.0
            } else {
                0.15 + 0.85 * at as f64 / 7.0
            },
        );
        svg +=
            &format!("<rect class=cell x={x} y={key} width=20 height=12 opacity={opacity:.2} />");
    }
    let (left, right, base) = (middle - 86.0, middle + 86.0, key + 11.0);
    svg += &format!(
        "<text x={left} y={base} text-anchor=end>{least_text}</text><text x={right} y={base}>{most_text}</text>"
    );
    let (width, height) = (end + 8.0, end + 32.0);
    format!(
        "<div><h3>{title}</h3><svg viewBox=\"0 0 {width} {height}\" role=img aria-label=\"{title} between ranks\">\n{svg}</svg></div>\n"
    )
}

fn advice(report: &Report) -> String {
    let items = report.advice.iter().map(|it| {
        format!(
            "<li><b>{}</b> {}</li>\n",
            escaped(&it.sign),
            escaped(it.remedy)
        )
    });
    match report.advice.is_empty() {
        true => "<p>Nothing stands out.</p>\n".into(),
        false => format!("<ul>\n{}</ul>\n", String::from_iter(items)),
    }
}

fn waiting(report: &Report) -> String {
    let rows = report.ranks.iter().map(|it| {
        let share = it
            .waiting()
            .map_or("-".into(), |it| format!("{:.0}%", 100.0 * it));
        let (messages, data) = (
            it.messages_sent + it.accesses,
            it.bytes_sent + it.bytes_accessed,
        );
        let time = format!("{:.2} of {:.2} s", it.seconds_waiting, it.seconds);
        vec![
            Cell::Text(it.name.clone()),
            Cell::Text(share),
            Cell::Bar(it.waiting().unwrap_or(0.0)),
            Cell::Text(time),
            Cell::Text(number(messages as f64)),
            Cell::Text(bytes(data as f64)),
            Cell::Text(it.host.clone()),
        ]
    });
    table(
        &["Who", "Share", "", "Waited", "Messages", "Sent", "Host"],
        rows,
    )
}

fn sizes(report: &Report) -> String {
    let rows = report.sizes.iter().map(|it| match it.most {
        ..=1 => (bytes(it.most as f64), it.messages),
        _ => (
            format!(
                "{} to under {}",
                bytes(it.least as f64),
                bytes(it.most as f64 + 1.0)
            ),
            it.messages,
        ),
    });
    chart(["Size", "Messages"], rows)
}

fn transports(report: &Report) -> String {
    let mut sums = BTreeMap::<&str, [u64; 3]>::new();
    for pair in &report.pairs {
        let sum = sums.entry(&pair.transport).or_default();
        *sum = [sum[0] + 1, sum[1] + pair.messages, sum[2] + pair.bytes];
    }
    let rows = sums
        .into_iter()
        .map(|(transport, [pairs, messages, data])| {
            [
                transport.into(),
                pairs.to_string(),
                number(messages as f64),
                bytes(data as f64),
            ]
            .map(Cell::Text)
            .into()
        });
    table(&["Transport", "Pairs", "Messages", "Sent"], rows)
}

fn fallbacks(report: &Report) -> String {
    let sum = |count: fn(&super::Rank) -> u64| report.ranks.iter().map(count).sum::<u64>();
    let rows = [
        (
            "Transfers by a single copy or RDMA",
            sum(|it| it.direct_transfers),
        ),
        (
            "Those that fell back to streaming",
            sum(|it| it.direct_fallbacks),
        ),
        ("Sends that found no credit", sum(|it| it.credit_stalls)),
        ("Reconnections, at either end", sum(|it| it.reconnects)),
        (
            "Ranks with TCP on epoll",
            sum(|it| u64::from(it.driver == "epoll")),
        ),
    ];
    table(
        &["Event", "Count"],
        rows.map(|(name, count)| [name.into(), number(count as f64)].map(Cell::Text).into()),
    )
}

pub fn of(report: &Report) -> String {
    let hosts = BTreeSet::from_iter(report.ranks.iter().map(|it| &it.host));
    let (ranks, hosts) = (
        counted(report.ranks.len(), "process"),
        counted(hosts.len(), "host"),
    );
    let data = bytes(report.pairs.iter().map(|it| it.bytes as f64).sum());
    let (command, seconds) = (escaped(&report.command), report.seconds);
    let ending = match report.ending.as_str() {
        super::UNFINISHED => "The job was still running when this page was written".into(),
        status => escaped(&format!(
            "The launcher ended with {}",
            status.replacen(": ", " ", 1)
        )),
    };
    let by_bytes = heat_map(report, "Bytes", |it| it.bytes, bytes);
    let by_messages = heat_map(report, "Messages", |it| it.messages, number);
    let routes = chart(["Route", "Operations"], report.routes.clone());
    let collectives = chart(["Algorithm", "Calls"], report.collectives.clone());
    let [advice, waiting, sizes, transports, fallbacks] =
        [advice, waiting, sizes, transports, fallbacks].map(|it| it(report));
    let style = include_str!("page.css");
    format!(
        r#"<!doctype html>
<html lang=en>
<meta charset=utf-8>
<meta http-equiv=Content-Security-Policy content="default-src 'none'; style-src 'unsafe-inline'">
<meta name=viewport content="width=device-width, initial-scale=1">
<title>spinwire report: {command}</title>
<style>
{style}</style>
<h1>spinwire report</h1>
<code>{command}</code>
<p>{ranks} on {hosts} sent {data} in {seconds:.1} s. {ending}.</p>
<h2>What to change</h2>
{advice}<h2>Who talked to whom</h2>
<p class=note>The shades are on a logarithmic scale, and a cell shows its figure when you point at it.
Puts and gets count as messages. Collectives within a host use shared memory, and send only a few to set that up.</p>
<div class=beside>{by_bytes}{by_messages}</div>
<h2>Waiting time</h2>
<p class=note>This is the time in which a rank polled in vain or slept on its endpoint, from opening that to closing it.</p>
{waiting}<h2>Message sizes</h2>
{sizes}<h2>Transports and fallbacks</h2>
<div class=beside><div>{transports}</div><div>{fallbacks}</div></div>
<div class=beside><div><h3>Routes</h3>{routes}</div><div><h3>Collectives</h3>{collectives}</div></div>
</html>
"#
    )
}

#[test]
fn a_thousand_ranks_fit_and_their_words_stay_text() {
    let evil = "<script>\"&\x1b</title>";
    let rank = |rank: u32| super::Rank {
        name: format!("rank {rank}{evil}"),
        rank: Some(rank),
        host: evil.into(),
        ..Default::default()
    };
    let pair = |from: usize| Pair {
        from,
        to: Some((from + 1) % 1000),
        transport: evil.into(),
        messages: 1,
        bytes: 8,
        ..Default::default()
    };
    let mut report = Report {
        command: evil.into(),
        ranks: (0..1000).map(rank).collect(),
        pairs: (0..1000).map(pair).collect(),
        ..Default::default()
    };
    report.advice = super::advice::of(&report);
    let page = of(&report);
    assert!(!page.contains("<script") && !page.contains('\x1b'));
    assert!(page.contains(r"<code>&lt;script&gt;&quot;&amp;\u{1b}&lt;/title&gt;</code>"));
    // Each map has the diagonal, and one cell beside each of its 63.
    assert_eq!(page.matches("<title>From").count(), 2 * 2 * 63);
}
