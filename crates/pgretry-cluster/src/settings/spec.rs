//! What the caller asked for.

use std::panic::Location;
use std::time::Duration;

use pgretry_core::{Effect, Plan};

use super::cluster::check_scope_name;
use super::isolation::Isolation;
use super::locals::Locals;
use crate::error::Fault;

/// The library's `Options` describes each field.
#[derive(Clone, Default)]
pub struct CallSettings {
    pub name: Option<&'static str>,
    pub request_id: Option<String>,
    pub sql: Option<String>,
    pub isolation: Option<Isolation>,
    pub read_only: bool,
    pub locals: Locals,
    pub idempotent: bool,
    pub attempt_timeout: Option<Duration>,
    pub deadline: Option<Duration>,
    pub take_turns: bool,
    pub commit_scope: Option<String>,
    pub key_scope: Option<String>,
    pub fingerprint: Option<String>,
    pub key_retention: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Transaction,
    Keyed,
    Read,
    Statement,
    /// pgretry's own work, which is safe to repeat.
    Own(&'static str),
}

impl Verb {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Transaction => "transaction",
            Self::Keyed => "keyed",
            Self::Read => "read",
            Self::Statement => "statement",
            Self::Own(name) => name,
        }
    }
}

pub struct Spec {
    pub verb: Verb,
    pub settings: CallSettings,
    pub caller: &'static Location<'static>,
}

impl Spec {
    #[track_caller]
    pub fn new(verb: Verb, settings: CallSettings) -> Self {
        Self { verb, settings, caller: Location::caller() }
    }

    #[track_caller]
    pub fn own(name: &'static str) -> Self {
        Self::new(Verb::Own(name), CallSettings::default())
    }

    pub fn name(&self) -> &'static str {
        self.settings.name.unwrap_or(self.verb.as_str())
    }

    pub fn effect(&self) -> Effect {
        match self.verb {
            Verb::Keyed => Effect::Keyed,
            Verb::Read => Effect::ReadOnly,
            Verb::Own(_) => Effect::Idempotent,
            _ if self.settings.read_only => Effect::ReadOnly,
            _ if self.settings.idempotent => Effect::Idempotent,
            _ => Effect::AtMostOnce,
        }
    }

    pub fn plan(&self) -> Plan {
        Plan::new(self.effect())
            .attempt_timeout(self.settings.attempt_timeout)
            .deadline(self.settings.deadline)
    }

    /// The options that were set and that change nothing for this verb, though they do no harm.
    pub fn idle_options(&self) -> impl Iterator<Item = &'static str> {
        let settings = &self.settings;
        let runs_no_work = matches!(self.verb, Verb::Own(_));
        let for_work = [
            ("isolation", settings.isolation.is_some()),
            ("read_only", settings.read_only),
            ("set_local or role", !settings.locals.is_empty()),
            ("attempt_timeout", settings.attempt_timeout.is_some()),
            ("take_turns", settings.take_turns),
            ("commit_scope", settings.commit_scope.is_some()),
            ("key_scope", settings.key_scope.is_some()),
            ("fingerprint", settings.fingerprint.is_some()),
            ("key_retention", settings.key_retention.is_some()),
        ];
        let idempotent = settings.idempotent && (runs_no_work || self.verb == Verb::Keyed);
        let for_work = for_work.into_iter().filter(move |(_, set)| *set && runs_no_work);
        for_work.map(|(option, _)| option).chain(idempotent.then_some("idempotent"))
    }

    /// Ignoring an option would give the caller less than it believes it has.
    pub fn check(&self) -> Result<(), Fault> {
        let settings = &self.settings;
        let autocommit = matches!(self.verb, Verb::Read | Verb::Statement);
        let unfit = [
            ("isolation", settings.isolation.is_some() && autocommit),
            ("commit_scope", settings.commit_scope.is_some() && autocommit),
            ("read_only", settings.read_only && matches!(self.verb, Verb::Statement | Verb::Keyed)),
            ("key_scope", settings.key_scope.is_some() && self.verb != Verb::Keyed),
            ("fingerprint", settings.fingerprint.is_some() && self.verb != Verb::Keyed),
            ("key_retention", settings.key_retention.is_some() && self.verb != Verb::Keyed),
        ];
        if let Some((option, _)) = unfit.iter().find(|(_, unfit)| *unfit) {
            let verb = self.verb.as_str();
            return Err(Fault::setup(format!("the option `{option}` does not apply to `{verb}`")));
        }
        settings.locals.check().map_err(Fault::setup)?;
        if settings.take_turns && settings.name.is_none() {
            return Err(Fault::setup("the option `take_turns` needs a `name`"));
        }
        settings.commit_scope.as_deref().map_or(Ok(()), check_scope_name).map_err(Fault::setup)
    }
}
