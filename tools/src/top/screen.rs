//! `top` on a terminal: jobs, the chosen job's ranks, and the chosen rank's peers.

use std::sync::mpsc;
use std::thread;

use anyhow::Context;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, Paragraph, Row, Table, TableState, Wrap};
use ratatui::{DefaultTerminal, Frame};

use super::figures::JobFigures;
use super::tables;
use crate::text::plain;
use crate::why::Verdict;

const KEYS: &str = "Tab: next table   Up, Down, PgUp, PgDn: choose   q: quit";
const PAGE: isize = 10;
/// The signals that end it. Each must leave the terminal as it was.
const ENDING: [libc::c_int; 3] = [libc::SIGTERM, libc::SIGHUP, libc::SIGINT];

enum News {
    Sample(Vec<JobFigures>),
    Input(Event),
    End,
}

#[derive(Default)]
struct Screen {
    /// `None` until the first sample.
    jobs: Option<Vec<JobFigures>>,
    /// Of jobs, ranks and peers, and which of those the keys move.
    cursors: [TableState; 3],
    focus: usize,
}

pub fn run(mut sample: impl FnMut() -> Vec<JobFigures> + Send + 'static) -> anyhow::Result<()> {
    let mut terminal = ratatui::try_init().context("cannot use this terminal: try --count 1")?;
    let (sender, news) = mpsc::channel();
    let [samples, inputs] = [sender.clone(), sender.clone()];
    let ending = crate::signals::set_of(ENDING);
    crate::signals::mask(libc::SIG_BLOCK, &ending);
    thread::spawn(move || {
        crate::signals::wait(&ending);
        sender.send(News::End)
    });
    thread::spawn(move || while samples.send(News::Sample(sample())).is_ok() {});
    thread::spawn(move || {
        while let Ok(input) = event::read() {
            let _ = inputs.send(News::Input(input));
        }
        inputs.send(News::End)
    });
    let outcome = show(&mut terminal, &news);
    ratatui::restore();
    Ok(outcome?)
}

fn show(terminal: &mut DefaultTerminal, news: &mpsc::Receiver<News>) -> std::io::Result<()> {
    let mut screen = Screen {
        focus: 1,
        ..Screen::default()
    };
    loop {
        terminal.draw(|frame| screen.draw(frame))?;
        match news.recv().unwrap_or(News::End) {
            News::End => return Ok(()),
            News::Sample(jobs) => screen.update(jobs),
            News::Input(Event::Key(key)) => match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Tab | KeyCode::Right => screen.focus = (screen.focus + 1) % 3,
                KeyCode::BackTab | KeyCode::Left => screen.focus = (screen.focus + 2) % 3,
                KeyCode::Down | KeyCode::Char('j') => screen.step(1),
                KeyCode::Up | KeyCode::Char('k') => screen.step(-1),
                KeyCode::PageDown => screen.step(PAGE),
                KeyCode::PageUp => screen.step(-PAGE),
                _ => {}
            },
            News::Input(_) => {}
        }
    }
}

impl Screen {
    /// The cursor stays on its job, as others come and go.
    fn update(&mut self, jobs: Vec<JobFigures>) {
        let old = self.jobs.as_ref().zip(self.cursors[0].selected());
        let old = old.and_then(|(jobs, at)| Some(jobs.get(at)?.job));
        if let Some(at) = jobs.iter().position(|it| Some(it.job) == old) {
            self.cursors[0].select(Some(at));
        }
        self.jobs = Some(jobs);
    }

    fn step(&mut self, by: isize) {
        let cursor = &mut self.cursors[self.focus];
        cursor.select(Some(
            cursor.selected().unwrap_or(0).saturating_add_signed(by),
        ));
    }

    fn draw(&mut self, frame: &mut Frame) {
        let [body, keys] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
        frame.render_widget(Line::from(KEYS).dim(), keys);
        let jobs = match &self.jobs {
            None => return frame.render_widget("Looking...", body),
            Some(jobs) if jobs.is_empty() => return frame.render_widget(tables::NO_JOBS, body),
            Some(jobs) => jobs,
        };
        let mut choose = |table: usize, len: usize| {
            let at = self.cursors[table]
                .selected()
                .unwrap_or(0)
                .min(len.saturating_sub(1));
            self.cursors[table].select(Some(at));
            at
        };
        let job = &jobs[choose(0, jobs.len())];
        let rank = &job.ranks[choose(1, job.ranks.len())];
        choose(2, rank.peers.len());
        let rows =
            |count: usize, most: u16| Constraint::Length((count.min(most.into()) + 2) as u16);
        let note = Constraint::Length(2);
        let parts = [
            rows(jobs.len(), 4),
            note,
            rows(job.ranks.len(), body.height * 2 / 5),
            note,
            Constraint::Fill(1),
        ];
        let [top, verdict, middle, doing, bottom] = Layout::vertical(parts).areas(body);

        let colour = match job.verdict {
            Verdict::Stuck => Color::Red,
            Verdict::Waiting => Color::Yellow,
            _ => Color::Reset,
        };
        let note = |text: String| Paragraph::new(plain(&text)).wrap(Wrap { trim: true });
        frame.render_widget(
            note(format!("{}: {}.", job.verdict.heading(), job.summary)).fg(colour),
            verdict,
        );
        frame.render_widget(
            note(format!(
                "{}, process {}, {}",
                rank.name, rank.pid, rank.text
            )),
            doing,
        );
        let tables = [
            ("Jobs".into(), tables::jobs(jobs), top),
            (
                format!("Job {}", job.job),
                tables::ranks(&job.ranks),
                middle,
            ),
            (
                format!("Peers of {}", plain(&rank.name)),
                tables::peers(&rank.peers),
                bottom,
            ),
        ];
        for (at, (title, table, area)) in tables.into_iter().enumerate() {
            draw_table(
                frame,
                area,
                &title,
                &table,
                at == self.focus,
                &mut self.cursors[at],
            );
        }
    }
}

fn draw_table(
    frame: &mut Frame,
    area: Rect,
    title: &str,
    table: &tables::Table,
    has_focus: bool,
    cursor: &mut TableState,
) {
    let row = |cells: &mut dyn Iterator<Item = &str>| {
        Row::new(
            cells
                .enumerate()
                .map(|(at, cell)| match table.numbers.contains(&at) {
                    true => Line::from(cell.to_owned()).right_aligned(),
                    false => Line::from(cell.to_owned()),
                }),
        )
    };
    // On a narrow terminal the last columns give way, and the others stay whole.
    let widths = table.widths();
    let spacing: usize = if widths.iter().map(|it| it + 2).sum::<usize>() <= usize::from(area.width)
    {
        2
    } else {
        1
    };
    let mut room = usize::from(area.width);
    let widths = widths.into_iter().enumerate().map_while(|(at, width)| {
        let is_cut_number = width > room && table.numbers.contains(&at);
        let width = if is_cut_number { 0 } else { width.min(room) };
        room = room.saturating_sub(width + spacing);
        (width > 0).then_some(Constraint::Length(width as u16))
    });
    let rows = table
        .rows
        .iter()
        .map(|cells| row(&mut cells.iter().map(|it| &it[..])));
    let widget = Table::new(rows, Vec::from_iter(widths))
        .header(row(&mut table.heads.iter().copied()).bold())
        .column_spacing(spacing as u16)
        .block(
            Block::new()
                .borders(Borders::TOP)
                .title(format!("{title} ")),
        )
        .row_highlight_style(if has_focus {
            Style::new().reversed()
        } else {
            Style::new().underlined()
        });
    frame.render_stateful_widget(widget, area, cursor);
}
