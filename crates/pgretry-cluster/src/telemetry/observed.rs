//! What one call reports.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use metrics::counter;
use pgretry_core::{Engine, Outcome, Phase, ServerError, sqlstate};
use tokio::time::Instant;
use tracing::field::Empty;
use tracing::span::Entered;
use tracing::{Span, debug, error, info, info_span, warn};

use super::event::Event;
use super::fingerprint::sql_fingerprint;
use super::meters::{self, TARGET};
use super::redact::loggable_message;
use super::reporter::Telemetry;
use crate::error::{Details, FailureKind, Fault};
use crate::settings::{Isolation, Spec, Verb};
use crate::ticket::Ticket;

/// Of a server's texts, only an unfamiliar error's message can be logged. DETAIL never is: it is
/// where values go, and not always in quotes.
pub struct Observed<'a> {
    telemetry: &'a Telemetry,
    spec: &'a Spec,
    span: Span,
    is_session: bool,
    started: Instant,
    ended: AtomicBool,
    /// A nested call has one attempt and leaves retries to the outer one, so it is not exhausted.
    pub nested: bool,
}

impl<'a> Observed<'a> {
    pub fn new(telemetry: &'a Telemetry, spec: &'a Spec) -> Self {
        let span = info_span!(
            target: TARGET,
            "pgretry",
            db = telemetry.db,
            db.operation.name = spec.name(),
            verb = spec.verb.as_str(),
            request_id = spec.settings.request_id,
            db.system.name = Empty,
            attempts = Empty,
            outcome = Empty,
            "error.type" = Empty,
        );
        // A disabled span still does work at each poll, for the `log` crate.
        let span = if span.is_disabled() { Span::none() } else { span };
        let ended = AtomicBool::new(false);
        Self {
            telemetry,
            spec,
            span,
            is_session: false,
            started: Instant::now(),
            ended,
            nested: false,
        }
    }

    /// For the events of a proxied session, which is no call that could be timed.
    pub fn of_session(telemetry: &'a Telemetry, spec: &'a Spec, span: Span) -> Self {
        let started = Instant::now();
        Self { telemetry, spec, span, is_session: true, started, ended: true.into(), nested: false }
    }

    /// A call runs inside its span. A session enters its own only to log.
    fn enter(&self) -> Option<Entered<'_>> {
        self.is_session.then(|| self.span.enter())
    }

    pub(crate) fn spec(&self) -> &Spec {
        self.spec
    }

    /// The span of a ticket that is left behind. A call's own must close when the call ends.
    pub(crate) fn settler_span(&self) -> Span {
        if self.is_session { self.span.clone() } else { Span::none() }
    }

    pub fn span(&self) -> Span {
        self.span.clone()
    }

    /// The `Db`, the call's name and its request id. Events repeat them, as a filter may hide the span.
    fn call(&self) -> (&'static str, &'static str, Option<&'a str>) {
        (self.telemetry.db, self.spec.name(), self.spec.settings.request_id.as_deref())
    }

    fn count(&self, metric: &'static str, more: &[(&'static str, &str)]) {
        let call = [("db", self.telemetry.db), ("name", self.spec.name())];
        let labels: Vec<_> = call.iter().chain(more).map(|(k, v)| (*k, (*v).to_owned())).collect();
        counter!(metric, &labels).increment(1);
    }

    pub fn retrying(&self, attempt: u32, rule: &str, fault: &Fault) {
        let _entered = self.enter();
        let (db, name, request_id) = self.call();
        let sqlstate = fault.sqlstate();
        info!(
            target: TARGET,
            {
                db, db.operation.name = name, request_id,
                attempt, rule, db.response.status_code = sqlstate
            },
            "retrying"
        );
        self.count(meters::RETRIES, &[("rule", rule)]);
        self.telemetry.tell(Event::Retry { name, request_id, attempt, rule, sqlstate });
    }

    pub fn unfamiliar(
        &self,
        fault: &Fault,
        rule: &str,
        phase: Phase,
        attempt: u32,
        node: Option<usize>,
    ) {
        let _entered = self.enter();
        let (db, name, request_id) = self.call();
        let settings = &self.spec.settings;
        let fingerprint = settings.sql.as_deref().map(sql_fingerprint);
        let fingerprint = fingerprint.unwrap_or_else(|| self.spec.caller.to_string());
        let server = fault.server.as_deref().map(|error| {
            let message = if self.telemetry.log_error_text {
                error.message().to_owned()
            } else {
                loggable_message(error, error.sqlstate() == sqlstate::INTERNAL_ERROR)
            };
            ServerError::new(error.sqlstate(), message).with_fatal(error.is_fatal())
        });
        let server = server.as_ref();
        error!(
            target: TARGET,
            {
                // As `Debug`, which escapes control characters.
                error = server.map(|error| debug(error.to_string())),
                db.response.status_code = fault.sqlstate(),
                error.message = server.map(|error| debug(error.message())),
                rule,
                fingerprint,
                db,
                db.operation.name = name,
                verb = self.spec.verb.as_str(),
                isolation = settings.isolation.map_or("default", Isolation::as_sql),
                phase = phase.as_str(),
                attempt,
                node,
                request_id,
            },
            "unfamiliar error, which is not retried"
        );
        self.count(meters::UNFAMILIAR, &[("rule", rule)]);
    }

    pub(crate) fn resolved(&self, witness: &'static str, outcome: Outcome) {
        let _entered = self.enter();
        let (db, name, request_id) = self.call();
        let answer = outcome.as_str();
        info!(
            target: TARGET,
            { db, db.operation.name = name, request_id, witness, answer },
            "the witness answered"
        );
        if self.settles_a_ticket() {
            self.span.record("outcome", answer);
        }
        self.count(meters::RESOLUTIONS, &[("witness", witness), ("answer", answer)]);
    }

    pub(crate) fn unanswered(&self, rule: &str, fault: &Fault, for_good: bool) {
        let _entered = self.enter();
        let (db, name, request_id) = self.call();
        let sqlstate = fault.sqlstate();
        let remedy = fault.blame.as_ref().map(|(_, remedy)| &**remedy);
        if for_good {
            warn!(
                target: TARGET,
                {
                    db, db.operation.name = name, request_id,
                    rule, db.response.status_code = sqlstate, remedy
                },
                "the witness cannot be asked"
            );
        } else {
            debug!(
                target: TARGET,
                {
                    db, db.operation.name = name, request_id,
                    rule, db.response.status_code = sqlstate
                },
                "the witness has not answered yet"
            );
        }
    }

    pub fn unknown(&self, ticket: Option<&Ticket>, dropped: bool) {
        let (db, name, request_id) = self.call();
        error!(
            target: TARGET,
            parent: &self.span,
            { db, db.operation.name = name, request_id, ticket = ticket.map(display), dropped },
            "the outcome is unknown"
        );
        if dropped {
            self.span.record("outcome", Outcome::Unknown.as_str());
        }
        self.count(meters::UNKNOWN, &[]);
        self.telemetry.tell(Event::UnknownOutcome { name, request_id, ticket });
    }

    pub fn ended(&self, attempts: u32, engine: Option<Engine>, failure: Option<&Details>) {
        let (db, name, request_id) = self.call();
        let outcome = match failure {
            // The retry loop does not know that the key's work committed.
            Some(details) if details.kind != FailureKind::UnreadableResult => details.outcome,
            _ => Outcome::Committed,
        };
        let outcome = outcome.as_str();
        if failure.is_some() || !self.settles_a_ticket() {
            self.span.record("outcome", outcome);
        }
        self.span.record("attempts", attempts);
        if let Some(details) = failure.filter(|d| d.kind == FailureKind::Exhausted && !self.nested)
        {
            let rule = details.rule.as_deref().unwrap_or_default();
            warn!(
                target: TARGET,
                parent: &self.span,
                { db, db.operation.name = name, request_id, attempts, rule, outcome },
                "the attempts ran out"
            );
            self.count(meters::EXHAUSTED, &[("rule", rule)]);
        }
        self.telemetry.histograms.attempts(db, name).record(attempts);
        let error_type =
            failure.map(|d| if d.is_the_works_own() { "work" } else { d.kind.as_str() });
        self.close(engine, error_type);
    }

    /// Such a call's outcome is the witness's answer.
    fn settles_a_ticket(&self) -> bool {
        self.spec.verb == Verb::Own("resolve")
    }

    fn close(&self, engine: Option<Engine>, error_type: Option<&'static str>) {
        if self.ended.swap(true, Relaxed) {
            return;
        }
        let (db, name, _) = self.call();
        let system = engine.unwrap_or_default().as_str();
        self.span.record("db.system.name", system).record("error.type", error_type);
        let durations = self.telemetry.histograms.duration(db, name, system, error_type);
        durations.record(self.started.elapsed());
    }
}

impl Drop for Observed<'_> {
    /// The calls that their callers give up on are the slowest, so the durations must have them.
    fn drop(&mut self) {
        self.close(None, Some("dropped"));
    }
}
