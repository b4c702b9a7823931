//! Prints the library's warnings, and with `NODERUN_LOG=info` or `debug` its lesser events.

use std::fmt;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

pub fn install() {
    let chosen = std::env::var("NODERUN_LOG").ok().filter(|level| !level.is_empty());
    let level = chosen.and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::WARN);
    let printer = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .event_format(OneLine)
        .with_filter(level);
    let layers = tracing_subscriber::registry().with(noderun::profile::layer()).with(printer);
    let _ = tracing::subscriber::set_global_default(layers);
}

/// `noderun: warning: ...`, like the program's other messages.
struct OneLine;

impl<S, F> FormatEvent<S, F> for OneLine
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    F: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, F>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        match *event.metadata().level() {
            Level::ERROR => write!(writer, "noderun: error: "),
            Level::WARN => write!(writer, "noderun: warning: "),
            Level::INFO => write!(writer, "noderun: "),
            _ => write!(writer, "{}: ", event.metadata().target()),
        }?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}
