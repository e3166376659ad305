//! Carries a trace from one process to the next, and through the database, as W3C Trace Context.

use std::fmt;

use opentelemetry::Context;
use opentelemetry::trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState};
use tonic::metadata::MetadataMap;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

const PARENT: &str = "traceparent";
const STATE: &str = "tracestate";
/// The length of `tracestate` that the standard requires to be propagated.
const MAX_STATE_LEN: usize = 512;

/// A span's place in a trace. As text it is the value of a `traceparent` header.
#[derive(Clone, Debug)]
pub struct TraceParent(SpanContext);

impl TraceParent {
    /// That of the current span, if it is in a trace.
    pub fn current() -> Option<Self> {
        let context = Span::current().context().span().span_context().clone();
        context.is_valid().then_some(Self(context))
    }

    /// `None` if it is malformed, in which case the standard says to begin a new trace.
    pub fn parse(text: &str) -> Option<Self> {
        Self::with_state(text, TraceState::NONE)
    }

    pub(crate) fn from_headers(headers: &http::HeaderMap) -> Option<Self> {
        let header = |name| headers.get(name)?.to_str().ok();
        let state = header(STATE).filter(|it| it.len() <= MAX_STATE_LEN);
        Self::with_state(header(PARENT)?, state.and_then(|it| it.parse().ok()).unwrap_or_default())
    }

    fn with_state(text: &str, state: TraceState) -> Option<Self> {
        let mut parts = text.trim().split('-');
        let mut next = |digits| {
            parts
                .next()
                .filter(|it| it.len() == digits && it.bytes().all(|b| b.is_ascii_hexdigit()))
        };
        next(2).filter(|version| *version != "ff")?;
        let (trace, span) = (TraceId::from_hex(next(32)?).ok()?, SpanId::from_hex(next(16)?).ok()?);
        let flags = TraceFlags::new(u8::from_str_radix(next(2)?, 16).ok()?) & TraceFlags::SAMPLED;
        Some(SpanContext::new(trace, span, flags, true, state)).filter(|it| it.is_valid()).map(Self)
    }

    /// Makes `span`, which must not have been entered yet, a child of this.
    pub fn adopt(self, span: &Span) {
        // It fails only in a process that does not trace.
        span.set_parent(Context::new().with_remote_span_context(self.0)).ok();
    }

    /// Notes in `span`, which is in a trace of its own, that it follows from this.
    pub fn link(self, span: &Span) {
        span.add_link(self.0);
    }
}

impl fmt::Display for TraceParent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(it) = self;
        write!(f, "00-{}-{}-{:02x}", it.trace_id(), it.span_id(), u8::from(it.is_sampled()))
    }
}

/// Makes an outgoing call part of the current trace, unless it already names one.
pub fn propagate(metadata: &mut MetadataMap) {
    let Some(parent) = TraceParent::current().filter(|_| !metadata.contains_key(PARENT)) else {
        return;
    };
    for (name, value) in [(PARENT, parent.to_string()), (STATE, parent.0.trace_state().header())] {
        if let (false, Ok(value)) = (value.is_empty(), value.parse()) {
            metadata.insert(name, value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_traceparent_reads_back_as_written_and_a_malformed_one_is_dropped() {
        let good = "00-0123456789abcdef0123456789abcdef-00000000000000aa-01";
        assert_eq!(TraceParent::parse(good).unwrap().to_string(), good);
        let no_span = good.replace("aa", "00");
        for bad in ["", "é", &good[..52], &good[1..], &no_span, &good.replacen("00", "ff", 1)] {
            assert!(TraceParent::parse(bad).is_none(), "{bad}");
        }
    }
}
