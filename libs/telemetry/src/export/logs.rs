//! The log: one line for each event, with the fields of its spans and the ids of its trace.

use std::fmt;
use std::io::IsTerminal;

use opentelemetry::trace::TraceContextExt;
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{FilterExt, filter_fn};
use tracing_subscriber::fmt::format::{JsonFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormattedFields};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{EnvFilter, Layer};

const DEFAULT_FILTER: &str = "info,sqlx=warn,opentelemetry=warn";

/// How the log is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum LogFormat {
    /// For people
    #[default]
    Text,
    /// One flat JSON object a line
    Json,
}

pub(super) fn check_filter(text: &str) -> Result<String, String> {
    let hint = |error| format!("{error}; write it like `debug` or `info,leasehold_core=debug`");
    EnvFilter::builder().parse(text).map(|_| text.to_owned()).map_err(hint)
}

pub(super) fn layer<S>(filter: Option<&str>, format: LogFormat) -> impl Layer<S> + use<S>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
{
    // Keep spans even at level `warn`, so that each line says which call or sandbox it is about.
    let spans = filter_fn(|it| it.is_span() && *it.level() <= Level::INFO);
    let filter = EnvFilter::new(filter.filter(|it| !it.is_empty()).unwrap_or(DEFAULT_FILTER));
    // tungstenite would log whole WebSocket messages, and so commands' secrets and output.
    let filter = filter.add_directive("tungstenite=off".parse().expect("it is well-formed"));
    tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        .log_internal_errors(false)
        .fmt_fields(JsonFields::new())
        .event_format(format)
        .with_filter(filter.or(spans.with_max_level_hint(Level::INFO)))
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, JsonFields> for LogFormat {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, JsonFields>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut time = String::new();
        SystemTime.format_time(&mut Writer::new(&mut time))?;
        let (level, mut fields) = (*event.metadata().level(), fields(context, event));
        if *self == Self::Json {
            let head = [
                ("time", &*time),
                ("level", level.as_str()),
                ("target", event.metadata().target()),
            ];
            fields.extend(head.map(|(name, value)| (name.into(), value.into())));
            return writeln!(line, "{}", Value::Object(fields));
        }

        match level {
            Level::ERROR if line.has_ansi_escapes() => write!(line, "{time} \x1b[31mERROR\x1b[0m "),
            Level::WARN if line.has_ansi_escapes() => write!(line, "{time} \x1b[33m WARN\x1b[0m "),
            _ => write!(line, "{time} {level:>5} "),
        }?;
        let message = fields.remove("message").unwrap_or_default();
        for c in message.as_str().unwrap_or_default().chars() {
            if c.is_control() {
                write!(line, "{}", c.escape_default())
            } else {
                line.write_char(c)
            }?;
        }
        for (name, value) in &fields {
            match value.as_str() {
                Some(word) if word.bytes().all(|it| it.is_ascii_graphic()) => {
                    write!(line, " {name}={word}")
                }
                Some(text) => write!(line, " {name}={text:?}"),
                None => write!(line, " {name}={value}"),
            }?;
        }
        writeln!(line)
    }
}

fn fields<S>(context: &FmtContext<'_, S, JsonFields>, event: &Event<'_>) -> Map<String, Value>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
{
    let mut fields = Fields::default();
    for span in context.event_scope().into_iter().flat_map(|scope| scope.from_root()) {
        if let Some(json) = span.extensions().get::<FormattedFields<JsonFields>>() {
            fields.0.extend(serde_json::from_str::<Map<_, _>>(json).unwrap_or_default());
        }
    }
    event.record(&mut fields);
    let Fields(mut fields) = fields;
    fields.retain(|name, _| !name.starts_with("otel.") && !name.starts_with("log."));

    let span = opentelemetry::Context::map_current(|it| it.span().span_context().clone());
    if span.is_valid() {
        fields.insert("trace_id".into(), span.trace_id().to_string().into());
        fields.insert("span_id".into(), span.span_id().to_string().into());
    }
    fields
}

#[derive(Default)]
struct Fields(Map<String, Value>);

macro_rules! record_as_is {
    ($($method:ident: $type:ty),*) => {$(
        fn $method(&mut self, field: &Field, value: $type) {
            self.0.insert(field.name().into(), value.into());
        }
    )*};
}

impl Visit for Fields {
    record_as_is!(record_f64: f64, record_i64: i64, record_u64: u64, record_bool: bool, record_str: &str);

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
