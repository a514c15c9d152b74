//! Records the spans, events and metrics of one test. A test has a runtime and a thread to itself.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Once;

use metrics::LocalRecorderGuard;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

/// A span or an event.
#[derive(Clone, Debug)]
pub struct Entry {
    pub level: Level,
    pub fields: BTreeMap<&'static str, String>,
    /// The request id of the enclosing span.
    pub within: Option<String>,
    target: &'static str,
    is_span: bool,
}

impl Entry {
    /// The fields, as `name=value`, sorted by name.
    pub fn pairs(&self) -> Vec<String> {
        self.fields.iter().map(|(name, value)| format!("{name}={value}")).collect()
    }

    pub fn get(&self, field: &str) -> &str {
        self.fields.get(field).map_or("", String::as_str)
    }
}

impl Visit for Entry {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.fields.insert(field.name(), value.to_owned());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

thread_local! {
    static LOG: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) };
    /// How many captures this thread has. Tests without one run as if nothing subscribed.
    static CAPTURES: Cell<usize> = const { Cell::new(0) };
}

struct ToThreadLog;

/// A span's place in `LOG`.
struct Place(usize);

fn add(
    about: &'static Metadata<'_>,
    within: Option<usize>,
    fill: impl FnOnce(&mut Entry),
) -> usize {
    LOG.with_borrow_mut(|log| {
        let mut entry = Entry {
            level: *about.level(),
            fields: BTreeMap::new(),
            within: within.and_then(|place| log[place].fields.get("request_id").cloned()),
            target: about.target(),
            is_span: about.is_span(),
        };
        fill(&mut entry);
        log.push(entry);
        log.len() - 1
    })
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for ToThreadLog {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, _: &Metadata<'_>, _: Context<'_, S>) -> bool {
        CAPTURES.get() > 0
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let span = context.span(id).unwrap();
        let parent = span.parent().map(|parent| parent.extensions().get::<Place>().unwrap().0);
        let place = add(attributes.metadata(), parent, |entry| attributes.record(entry));
        span.extensions_mut().insert(Place(place));
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        let place = context.span(id).unwrap().extensions().get::<Place>().unwrap().0;
        LOG.with_borrow_mut(|log| values.record(&mut log[place]));
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let span = context.event_span(event).map(|s| s.extensions().get::<Place>().unwrap().0);
        add(event.metadata(), span, |entry| event.record(entry));
    }
}

pub struct Capture {
    metrics: PrometheusHandle,
    _recording: LocalRecorderGuard<'static>,
}

impl Drop for Capture {
    fn drop(&mut self) {
        CAPTURES.set(CAPTURES.get() - 1);
    }
}

impl Capture {
    pub fn start() -> Self {
        // Global, since tracing caches for all threads whether a call site is enabled.
        static SUBSCRIBE: Once = Once::new();
        SUBSCRIBE.call_once(|| {
            let subscriber = tracing_subscriber::registry().with(ToThreadLog);
            tracing::subscriber::set_global_default(subscriber).unwrap();
        });
        LOG.take();
        CAPTURES.set(CAPTURES.get() + 1);
        let recorder = Box::leak(Box::new(PrometheusBuilder::new().build_recorder()));
        Self {
            metrics: recorder.handle(),
            _recording: metrics::set_default_local_recorder(recorder),
        }
    }

    fn ours(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        let is_wanted = |entry: &&Entry| entry.target == "pgretry" && wanted(entry);
        LOG.with_borrow(|log| log.iter().filter(is_wanted).cloned().collect())
    }

    /// All of pgretry's spans and events, without the drivers'.
    pub fn our_log(&self) -> String {
        format!("{:?}", self.ours(|_| true))
    }

    /// The values of this field in pgretry's events.
    pub fn values(&self, field: &str) -> Vec<String> {
        let events = self.ours(|entry| !entry.is_span);
        events.iter().filter_map(|event| event.fields.get(field).cloned()).collect()
    }

    /// pgretry's events with this message.
    pub fn events(&self, message: &str) -> Vec<Entry> {
        self.ours(|entry| entry.get("message") == message)
    }

    #[track_caller]
    pub fn only_event(&self, message: &str) -> Entry {
        let mut events = self.events(message);
        assert_eq!(events.len(), 1, "{message}: {events:?}");
        events.remove(0)
    }

    /// The spans of the calls with this name.
    pub fn spans(&self, name: &str) -> Vec<Entry> {
        self.ours(|entry| entry.is_span && entry.get("db.operation.name") == name)
    }

    /// Every span and event at every level, the driver's too, and the metrics.
    pub fn everything(&self) -> String {
        LOG.with_borrow(|log| format!("{log:?}\n{}", self.scrape()))
    }

    pub fn scrape(&self) -> String {
        self.metrics.render()
    }

    /// Each line of a scrape, as its name with its labels, and its value.
    pub fn series(&self) -> BTreeMap<String, f64> {
        let scrape = self.scrape();
        let samples = scrape.lines().filter(|line| !line.starts_with('#'));
        let samples = samples.filter_map(|line| line.rsplit_once(' '));
        samples.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect()
    }

    /// The sum of a metric's series that have these labels.
    pub fn count(&self, metric: &str, labels: &[(&str, &str)]) -> u64 {
        let fits = |series: &str| {
            series.starts_with(&format!("{metric}{{"))
                && labels
                    .iter()
                    .all(|(name, value)| series.contains(&format!("{name}=\"{value}\"")))
        };
        self.series().iter().filter(|(series, _)| fits(series)).map(|(_, n)| *n as u64).sum()
    }
}
