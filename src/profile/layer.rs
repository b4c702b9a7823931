//! Records a program's own `tracing` spans.

use std::cell::RefCell;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};

use noderun_actors::profiling::{OpenPhase, OpenSpan, OpenStep, Recorder, clip};
use parking_lot::Mutex;
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Level, Metadata, Subscriber};
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

const MAX_FIELDS: usize = 16;

/// The recorders of this process that have been started. Threads as ranks make it several.
static RECORDERS: Mutex<Vec<Weak<Recorder>>> = Mutex::new(Vec::new());
static EVER_STARTED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static THREAD_RECORDER: RefCell<Weak<Recorder>> = const { RefCell::new(Weak::new()) };
}

/// A layer that puts the program's `tracing` spans, from level INFO up, into the profile.
///
/// A span named `step` or `round`, with a whole number in a field of the same name, is a step. A
/// span with a text field `phase` is that phase. Any other is an operator of the phase it runs in.
/// Until a node starts to record, the layer enables no span.
///
/// ```
/// use tracing_subscriber::prelude::*;
///
/// tracing_subscriber::registry().with(noderun::profile::layer()).init();
/// for step in 1..=3 {
///     let _step = tracing::info_span!("step", step).entered();
///     let _phase = tracing::info_span!("forward", phase = "forward").entered();
///     let _operator = tracing::info_span!("matmul", shape = "64x784").entered();
/// }
/// ```
pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>() -> impl Layer<S> + Send + Sync {
    let interest = |site: &'static Metadata<'static>| {
        let is_wanted = site.is_span() && *site.level() <= Level::INFO;
        if is_wanted { Interest::sometimes() } else { Interest::never() }
    };
    let is_enabled = |site: &Metadata<'_>, _: &Context<'_, S>| {
        EVER_STARTED.load(Relaxed) && site.is_span() && *site.level() <= Level::INFO
    };
    let filter = dynamic_filter_fn(is_enabled).with_callsite_filter(interest);
    Spans.with_filter(filter.with_max_level_hint(LevelFilter::INFO))
}

/// Sends this thread's spans to `recorder`, and every thread's if the process has no other.
pub(super) fn attach(recorder: &Arc<Recorder>) {
    let recorder = Arc::downgrade(recorder);
    let mut all = RECORDERS.lock();
    all.retain(|other| !other.ptr_eq(&recorder) && other.upgrade().is_some_and(|r| r.is_started()));
    all.push(recorder.clone());
    THREAD_RECORDER.set(recorder);
    EVER_STARTED.store(true, Relaxed);
}

fn current_recorder() -> Option<Arc<Recorder>> {
    let started = |recorder: &Weak<Recorder>| recorder.upgrade().filter(|r| r.is_started());
    let own = THREAD_RECORDER.try_with(|recorder| started(&recorder.borrow())).ok().flatten();
    own.or_else(|| {
        let all = RECORDERS.lock();
        let mut live = all.iter().filter_map(started);
        live.next().filter(|_| live.next().is_none())
    })
}

struct Spans;

/// What the layer keeps with each span.
struct Tracked {
    recorder: Arc<Recorder>,
    fields: Fields,
    /// One entry for each thread that is in the span now, or more if it entered again.
    entries: Vec<(ThreadId, Option<Open>)>,
}

enum Open {
    Step(OpenStep),
    Phase(OpenPhase),
    Span(OpenSpan),
}

impl Tracked {
    fn open(&self, site: &Metadata<'_>) -> Option<Open> {
        let name = (site.target() != super::ROUNDS_TARGET).then_some(site.name())?;
        let field = |name: &str| self.fields.0.get(name);
        let step = field(name).and_then(Value::as_u64).filter(|_| matches!(name, "step" | "round"));
        match (step, field("phase").and_then(Value::as_str)) {
            (Some(number), _) => self.recorder.begin_step(number).map(Open::Step),
            (None, Some(phase)) => self.recorder.begin_phase(phase).map(Open::Phase),
            (None, None) => self.recorder.begin_span().map(Open::Span),
        }
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Spans {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let Some(span) = context.span(id) else { return };
        let inherited =
            span.parent().and_then(|p| Some(p.extensions().get::<Tracked>()?.recorder.clone()));
        let Some(recorder) = inherited.or_else(current_recorder) else { return };
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        span.extensions_mut().replace(Tracked { recorder, fields, entries: Vec::new() });
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        with_tracked(id, &context, |tracked, _| values.record(&mut tracked.fields));
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        with_tracked(id, &context, |tracked, site| {
            tracked.entries.push((thread::current().id(), tracked.open(site)));
        });
    }

    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        with_tracked(id, &context, |Tracked { recorder, fields, entries }, site| {
            let this_thread = thread::current().id();
            let latest = entries.iter().rposition(|(thread, _)| *thread == this_thread);
            match latest.and_then(|index| entries.remove(index).1) {
                Some(Open::Step(step)) => recorder.end_step(step),
                Some(Open::Phase(phase)) => recorder.end_phase(phase, None),
                Some(Open::Span(span)) => {
                    let fields = serde_json::to_string(&fields.0).unwrap_or_else(|_| "{}".into());
                    recorder.end_span(span, site.name(), site.target(), &fields);
                }
                None => {}
            }
        });
    }
}

fn with_tracked<S: Subscriber + for<'a> LookupSpan<'a>>(
    id: &Id,
    context: &Context<'_, S>,
    action: impl FnOnce(&mut Tracked, &'static Metadata<'static>),
) {
    if let Some(span) = context.span(id)
        && let Some(tracked) = span.extensions_mut().get_mut()
    {
        action(tracked, span.metadata());
    }
}

#[derive(Default)]
struct Fields(Map<String, Value>);

impl Fields {
    fn set(&mut self, field: &Field, value: impl Into<Value>) {
        if self.0.len() < MAX_FIELDS {
            self.0.insert(field.name().into(), value.into());
        }
    }
}

impl Visit for Fields {
    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.set(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, value);
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field, clip(value));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
