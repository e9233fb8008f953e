//! The library's log: to the program's `tracing` subscriber, or while it has none to standard error.
//!
//! A process has one global subscriber, and that place is the program's. So the library logs through
//! the macros here, which print by themselves.

use std::fmt;
use std::io::Write;
use std::sync::OnceLock;

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use crate::process::{Launch, host};

macro_rules! emit {
    ($level:ident, $($text:tt)+) => {
        if $crate::log::prints(tracing::Level::$level) {
            $crate::log::print(tracing::Level::$level, format_args!($($text)+))
        } else {
            tracing::event!(
                tracing::Level::$level,
                host = $crate::process::host(),
                rank = $crate::process::Launch::get().rank,
                $($text)+
            )
        }
    };
}
macro_rules! error {
    ($($text:tt)+) => { $crate::log::emit!(ERROR, $($text)+) };
}
macro_rules! warning {
    ($($text:tt)+) => { $crate::log::emit!(WARN, $($text)+) };
}
macro_rules! info {
    ($($text:tt)+) => { $crate::log::emit!(INFO, $($text)+) };
}
pub(crate) use {emit, error, info, warning as warn};

/// The level that `SPINWIRE_LOG` names, if it is set.
fn asked() -> Option<LevelFilter> {
    static ASKED: OnceLock<Option<LevelFilter>> = OnceLock::new();
    *ASKED.get_or_init(|| {
        let asked = std::env::var("SPINWIRE_LOG").ok();
        let asked = asked.filter(|asked| !asked.trim().is_empty())?;
        Some(asked.trim().parse().unwrap_or_else(|_| {
            let levels = "off, error, warn, info, debug or trace";
            print(
                Level::WARN,
                format_args!("SPINWIRE_LOG: {asked:?} is not a level; use {levels}"),
            );
            LevelFilter::WARN
        }))
    })
}

/// Reads `SPINWIRE_LOG` now, so that a mistake in it is told at the start.
pub(crate) fn init_if_asked() {
    asked();
    Launch::get();
}

/// Whether an event goes to standard error. Unless asked, a library tells only of errors.
pub(crate) fn prints(level: Level) -> bool {
    // The simulator loses links by the thousand.
    let unasked = if cfg!(test) {
        LevelFilter::OFF
    } else {
        LevelFilter::ERROR
    };
    level <= asked().unwrap_or(unasked)
        && tracing::dispatcher::get_default(|current| current.is::<NoSubscriber>())
}

/// In one write, so that the lines of several ranks do not mix.
#[cold]
pub(crate) fn print(level: Level, text: fmt::Arguments<'_>) {
    let line = format!("{}{text}\n", heading(level));
    let _ = std::io::stderr().write_all(line.as_bytes());
}

fn heading(level: Level) -> String {
    let level = level.as_str().to_ascii_lowercase();
    format!("spinwire[{}] {level}: ", origin())
}

/// How the log names this process: `HOST:PID`, and then `rank N` if a launcher has started it.
pub fn origin() -> String {
    let rank = Launch::get().rank.map(|rank| format!(" rank {rank}"));
    let (host, pid) = (host(), std::process::id());
    format!("{}:{pid}{}", host.escape_debug(), rank.unwrap_or_default())
}

/// Installs a global `tracing` subscriber that prints every crate's events on standard error, at the
/// level that `SPINWIRE_LOG` names or else `warn`. It does nothing if there is a subscriber already.
pub fn init() {
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(asked().unwrap_or(LevelFilter::WARN))
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .event_format(Line)
        .finish();
    let _ = tracing::subscriber::set_global_default(subscriber);
}

/// One line for each event. It names the process, because the ranks of a job share a terminal.
struct Line;

impl<S, N> FormatEvent<S, N> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        line.write_str(&heading(*event.metadata().level()))?;
        let is_ours = event.metadata().target().starts_with("spinwire::");
        let mut written = Ok(());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            written = written.and(match field.name() {
                "message" => write!(line, "{value:?}"),
                // The heading has these.
                "host" | "rank" if is_ours => Ok(()),
                name => write!(line, " {name}={value:?}"),
            });
        });
        written?;
        writeln!(line)
    }
}
