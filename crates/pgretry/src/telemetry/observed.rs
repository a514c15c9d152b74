//! What one call reports.

use metrics::{counter, histogram};
use pgretry_core::Phase;
use tokio::time::Instant;
use tracing::field::Empty;
use tracing::{Span, debug, error, info, info_span, warn};

use super::redact::mask;
use super::{Event, TARGET, Telemetry};
use crate::call::Spec;
use crate::error::Details;
use crate::fault::Fault;
use crate::{Engine, FailureKind, Isolation, Outcome, Ticket};

/// Only an unfamiliar error's message is logged, since others' messages can echo values.
pub(crate) struct Observed<'a> {
    telemetry: &'a Telemetry,
    spec: &'a Spec,
    span: Span,
    started: Instant,
}

impl<'a> Observed<'a> {
    pub(crate) fn new(telemetry: &'a Telemetry, spec: &'a Spec) -> Self {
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
        Self { telemetry, spec, span, started: Instant::now() }
    }

    pub(crate) fn span(&self) -> Span {
        self.span.clone()
    }

    /// The call's name and request id. Events repeat them, since the span may be filtered out.
    fn call(&self) -> (&'static str, Option<&'a str>) {
        (self.spec.name(), self.spec.settings.request_id.as_deref())
    }

    fn count(&self, metric: &'static str, more: &[(&'static str, &str)]) {
        let call = [("db", self.telemetry.db), ("name", self.spec.name())];
        let labels: Vec<_> = call.iter().chain(more).map(|(k, v)| (*k, (*v).to_owned())).collect();
        counter!(metric, &labels).increment(1);
    }

    pub(crate) fn retrying(&self, attempt: u32, rule: &str, fault: &Fault) {
        let ((name, request_id), sqlstate) = (self.call(), fault.sqlstate());
        info!(
            target: TARGET,
            { db.operation.name = name, request_id, attempt, rule, db.response.status_code = sqlstate },
            "retrying"
        );
        self.count("pgretry_retries_total", &[("rule", rule)]);
        self.telemetry.tell(Event::Retry { name, request_id, attempt, rule, sqlstate });
    }

    pub(crate) fn unfamiliar(
        &self,
        fault: &Fault,
        rule: &str,
        phase: Phase,
        attempt: u32,
        node: Option<usize>,
    ) {
        let (name, request_id) = self.call();
        let settings = &self.spec.settings;
        let fingerprint = settings.sql_fingerprint.clone();
        let fingerprint = fingerprint.unwrap_or_else(|| self.spec.caller.to_string());
        let server = fault.server.as_deref();
        error!(
            target: TARGET,
            {
                // As `Debug`, which escapes control characters.
                error = server.map(|error| debug(error.to_string())),
                db.response.status_code = fault.sqlstate(),
                error.message = server.map(|error| debug(error.message())),
                error.detail = server.and_then(|error| error.detail()).map(|d| debug(mask(d))),
                rule,
                fingerprint,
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
        self.count("pgretry_unfamiliar_errors_total", &[("rule", rule)]);
    }

    pub(crate) fn resolved(&self, witness: &'static str, outcome: Outcome) {
        let ((name, request_id), answer) = (self.call(), outcome.as_str());
        info!(
            target: TARGET,
            { db.operation.name = name, request_id, witness, answer },
            "the witness answered"
        );
        self.count("pgretry_resolutions_total", &[("witness", witness), ("answer", answer)]);
    }

    pub(crate) fn unanswered(&self, rule: &str, fault: &Fault, for_good: bool) {
        let sqlstate = fault.sqlstate();
        let remedy = fault.blame.as_ref().map(|(_, remedy)| &**remedy);
        if for_good {
            warn!(
                target: TARGET,
                { rule, db.response.status_code = sqlstate, remedy },
                "the witness cannot be asked"
            );
        } else {
            debug!(
                target: TARGET,
                { rule, db.response.status_code = sqlstate },
                "the witness has not answered yet"
            );
        }
    }

    pub(crate) fn unknown(&self, ticket: Option<&Ticket>, dropped: bool) {
        let (name, request_id) = self.call();
        error!(
            target: TARGET,
            parent: &self.span,
            { db.operation.name = name, request_id, ticket = ticket.map(display), dropped },
            "the outcome is unknown"
        );
        self.count("pgretry_unknown_outcomes_total", &[]);
        self.telemetry.tell(Event::UnknownOutcome { name, request_id, ticket });
    }

    pub(crate) fn ended(&self, attempts: u32, engine: Option<Engine>, failure: Option<&Details>) {
        let (name, request_id) = self.call();
        let system = engine.unwrap_or_default().as_str();
        let outcome = failure.map_or(Outcome::Committed, |details| details.outcome).as_str();
        let error_type =
            failure.map(|d| if d.is_the_works_own() { "work" } else { d.kind.as_str() });
        if !self.span.is_disabled() {
            self.span.record("db.system.name", system).record("attempts", attempts);
            self.span.record("outcome", outcome).record("error.type", error_type);
        }
        if let Some(details) = failure.filter(|details| details.kind == FailureKind::Exhausted) {
            let rule = details.rule.as_deref().unwrap_or_default();
            warn!(
                target: TARGET,
                parent: &self.span,
                { db.operation.name = name, request_id, attempts, rule, outcome },
                "the attempts ran out"
            );
            self.count("pgretry_exhausted_total", &[("rule", rule)]);
        }
        let db = self.telemetry.db;
        histogram!("pgretry_call_attempts", "db" => db, "name" => name).record(attempts);
        let labels = [
            ("db", db),
            ("db.system.name", system),
            ("db.operation.name", name),
            ("error.type", error_type.unwrap_or_default()),
        ];
        let labels = &labels[..if error_type.is_some() { 4 } else { 3 }];
        histogram!("db.client.operation.duration", labels).record(self.started.elapsed());
    }
}
