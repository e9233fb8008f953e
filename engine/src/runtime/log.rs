//! Prints the library's `tracing` events for programs that have no subscriber of their own.

use std::fmt;

use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// Prints log events on standard error, at the level that `SPINWIRE_LOG` names or else `warn`.
///
/// Does nothing if the program has already installed a `tracing` subscriber.
pub fn init() {
    init_if_asked();
    install(LevelFilter::WARN);
}

/// Like [`init`], but only when `SPINWIRE_LOG` is set: a library stays quiet unless asked.
pub(crate) fn init_if_asked() {
    let asked = std::env::var("SPINWIRE_LOG").unwrap_or_default();
    if asked.trim().is_empty() {
        return;
    }
    let level = asked.trim().parse();
    if install(*level.as_ref().unwrap_or(&LevelFilter::WARN)) && level.is_err() {
        tracing::warn!(
            "SPINWIRE_LOG: {asked:?} is not a level; use off, error, warn, info, debug or trace"
        );
    }
}

/// Returns whether this call installed the subscriber.
fn install(level: LevelFilter) -> bool {
    if tracing::dispatcher::has_been_set() {
        return false;
    }
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .event_format(Line)
        .finish();
    tracing::subscriber::set_global_default(subscriber).is_ok()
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
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let level = event.metadata().level().as_str().to_ascii_lowercase();
        write!(line, "spinwire[{}] {level}: ", std::process::id())?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
