//! Drawing the figures against the message size, as SVG: a panel for each test, a line for each transport.
//!
//! It holds only numbers and this program's own words, so nothing needs escaping.

use std::fmt::Write;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use spinwire::Transport;

use crate::case::{Case, size_text};
use crate::measurement::Measurement;

const WIDTH: f64 = 720.0;
const PANEL_HEIGHT: f64 = 340.0;
/// The edges of a panel's axes.
const LEFT: f64 = 80.0;
const RIGHT: f64 = 630.0;
const TOP: f64 = 45.0;
const BOTTOM: f64 = 285.0;
/// The room that the label of one size needs.
const LABEL_WIDTH: f64 = 52.0;
/// Readers who are colour-blind can tell these apart.
const COLOURS: [&str; 2] = ["#0072b2", "#d55e00"];

struct Point {
    transport: Transport,
    size: usize,
    median: f64,
}

pub struct Plot {
    path: PathBuf,
    /// Each with the first case of its test.
    panels: Vec<(Case, Vec<Point>)>,
}

impl Plot {
    /// Fails before anything has been measured, if the file cannot be written.
    pub fn new(path: &Path) -> Result<Plot> {
        let is_new = !path.exists();
        let opened = File::options().create(true).append(true).open(path);
        // A run that fails must leave no empty file.
        let undone = opened.and_then(|_| {
            if is_new {
                fs::remove_file(path)
            } else {
                Ok(())
            }
        });
        undone.with_context(|| unwritable(path))?;
        Ok(Plot {
            path: path.into(),
            panels: Vec::new(),
        })
    }

    pub fn add(&mut self, transport: Transport, measurement: &Measurement) {
        let Measurement { case, median, .. } = *measurement;
        let point = Point {
            transport,
            size: case.size,
            median,
        };
        match self.panels.iter_mut().find(|it| it.0.test == case.test) {
            Some((_, points)) => points.push(point),
            None => self.panels.push((case, vec![point])),
        }
    }

    pub fn write(self) -> Result<()> {
        let height = PANEL_HEIGHT * self.panels.len() as f64;
        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
             font-family='sans-serif' font-size='12'>\n<rect width='100%' height='100%' fill='white'/>\n"
        );
        for (index, (case, points)) in self.panels.iter().enumerate() {
            writeln!(
                svg,
                "<g transform='translate(0 {})'>",
                index as f64 * PANEL_HEIGHT
            )?;
            draw(&mut svg, case, points)?;
            svg += "</g>\n";
        }
        fs::write(&self.path, svg + "</svg>\n").with_context(|| unwritable(&self.path))
    }
}

fn unwritable(path: &Path) -> String {
    format!("cannot write the --plot file {}", path.display())
}

/// A logarithmic axis, on which `low` lies at `from` and `high` at `to`.
fn axis([low, high]: [f64; 2], [from, to]: [f64; 2]) -> impl Fn(f64) -> f64 {
    move |value| match high > low {
        true => from + (to - from) * (value.max(low) / low).log(high / low),
        false => (from + to) / 2.0,
    }
}

fn extremes(values: impl Iterator<Item = f64> + Clone) -> [f64; 2] {
    [f64::min, f64::max].map(|pick| values.clone().reduce(pick).unwrap_or(1.0))
}

fn text(svg: &mut String, [x, y]: [f64; 2], style: &str, text: &str) -> Result<()> {
    Ok(writeln!(
        svg,
        "<text x='{x:.1}' y='{y:.1}' {style}>{text}</text>"
    )?)
}

fn draw(svg: &mut String, case: &Case, points: &[Point]) -> Result<()> {
    const CENTRED: &str = "text-anchor='middle'";
    // An empty message has its place one step before a byte.
    let place = |size: usize| (size as f64).max(0.5);
    let x = axis(
        extremes(points.iter().map(|it| place(it.size))),
        [LEFT, RIGHT],
    );
    let [low, high] = extremes(points.iter().map(|it| it.median).filter(|&it| it > 0.0));
    let decades = [low.log10().floor() as i32, high.log10().floor() as i32 + 1];
    let y = axis(decades.map(|it| 10f64.powi(it)), [BOTTOM, TOP]);

    let title = format!("{}: {}", case.test, case.meaning());
    text(svg, [LEFT, TOP - 20.0], "font-size='14'", &title)?;
    text(
        svg,
        [(LEFT + RIGHT) / 2.0, BOTTOM + 38.0],
        CENTRED,
        "message size",
    )?;
    let (unit, upright) = (
        case.test.unit(),
        format!("{CENTRED} transform='rotate(-90)'"),
    );
    text(
        svg,
        [-(TOP + BOTTOM) / 2.0, 20.0],
        &upright,
        &format!("median {unit}"),
    )?;
    for decade in decades[0]..=decades[1] {
        for step in [1.0, 2.0, 5.0]
            .iter()
            .take(if decade < decades[1] { 3 } else { 1 })
        {
            let value = step * 10f64.powi(decade);
            writeln!(
                svg,
                "<path d='M{LEFT} {:.1}H{RIGHT}' stroke='#ddd'/>",
                y(value)
            )?;
            let label = format!("{value:.0$}", (-decade).max(0) as usize);
            text(
                svg,
                [LEFT - 8.0, y(value) + 4.0],
                "text-anchor='end'",
                &label,
            )?;
        }
    }
    let (mut sizes, mut labelled) = (Vec::from_iter(points.iter().map(|it| it.size)), f64::MIN);
    sizes.sort();
    for size in sizes {
        let at = x(place(size));
        if at - labelled >= LABEL_WIDTH {
            labelled = at;
            writeln!(svg, "<path d='M{at:.1} {TOP}V{BOTTOM}' stroke='#ddd'/>")?;
            text(svg, [at, BOTTOM + 18.0], CENTRED, &size_text(size))?;
        }
    }

    let lines = points.chunk_by(|one, next| one.transport == next.transport);
    for (index, (line, colour)) in lines.zip(COLOURS).enumerate() {
        let mut spots = Vec::from_iter(line.iter().map(|it| (x(place(it.size)), y(it.median))));
        spots.sort_by(|one, other| one.0.total_cmp(&other.0));
        let mut path = String::new();
        for (x, y) in spots {
            write!(path, "{x:.1},{y:.1} ")?;
            writeln!(
                svg,
                "<circle cx='{x:.1}' cy='{y:.1}' r='3' fill='{colour}'/>"
            )?;
        }
        writeln!(
            svg,
            "<polyline points='{path}' fill='none' stroke='{colour}' stroke-width='2'/>"
        )?;
        let (legend, style) = (
            [RIGHT + 20.0, TOP + 10.0 + 18.0 * index as f64],
            format!("fill='{colour}'"),
        );
        text(svg, legend, &style, &line[0].transport.to_string())?;
    }
    Ok(())
}
