//! A policy whose settings and rules have been checked.

use std::time::Duration;

use super::error::PolicyError;
use super::settings::{PolicyBuilder, PolicySettings};
use crate::backoff::Backoff;
use crate::engine::Engine;
use crate::rules::{Cause, Class, CustomRule, Rule, Rules, Verdict};

const OWN_COMMIT_TIMEOUT: Duration = Duration::from_secs(15);

/// Attempts, delays, time limits, the breaker's settings and the rule table.
///
/// [`PolicyBuilder`] lists the settings and their defaults. With the `serde` feature a policy can
/// be deserialized, under the same names.
///
/// ```
/// use std::time::Duration;
/// use pgretry_core::{Class, Policy};
///
/// let policy = Policy::builder()
///     .conflict_attempts(5)
///     .deadline(Duration::from_secs(10))
///     .reclassify("lock_not_available", Class::Conflict)
///     .build()?;
/// # Ok::<_, pgretry_core::PolicyError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub(crate) settings: PolicySettings,
    rules: Rules,
}

impl Policy {
    /// Starts from the defaults.
    pub fn builder() -> PolicyBuilder {
        PolicyBuilder::default()
    }

    /// The rule table, in the order in which the rules are tried.
    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter()
    }

    /// Finds the rule for an error, and what the error proves at a commit point on `engine`.
    ///
    /// ```
    /// use pgretry_core::{AtCommit, Cause, Class, Engine, Policy, ServerError};
    ///
    /// let policy = Policy::default();
    /// let error = ServerError::new("XX000", "Tablet leader changed during async write");
    /// let verdict = policy.judge(Cause::Server(&error), Engine::Yugabyte);
    /// assert_eq!(verdict.class(), Class::Transient);
    /// assert_eq!(verdict.at_commit(), AtCommit::InDoubt);
    /// ```
    pub fn judge(&self, cause: Cause<'_>, engine: Engine) -> Verdict<'_> {
        self.rules.judge(cause, engine)
    }

    /// The settings that whoever does the I/O must apply.
    pub fn limits(&self) -> Limits {
        let PolicySettings {
            retry_window,
            checkout_timeout,
            step_timeout,
            commit_timeout,
            silence_timeout,
            resolution_timeout,
            key_wait,
            key_retention,
            ..
        } = self.settings;
        Limits {
            retry_window,
            checkout_timeout,
            step_timeout,
            commit_timeout: commit_timeout.unwrap_or(OWN_COMMIT_TIMEOUT),
            work_commit_timeout: commit_timeout,
            silence_timeout,
            resolution_timeout,
            key_wait,
            key_retention,
        }
    }

    pub(crate) fn conflicts(&self) -> Backoff {
        let settings = &self.settings;
        Backoff {
            attempts: settings.conflict_attempts,
            first: settings.conflict_first_delay,
            longest: settings.conflict_max_delay,
            multiplier: settings.conflict_multiplier,
            jitter: settings.conflict_jitter,
        }
    }

    pub(crate) fn transients(&self) -> Backoff {
        let settings = &self.settings;
        Backoff {
            attempts: settings.transient_attempts,
            first: settings.transient_first_delay,
            longest: settings.transient_max_delay,
            multiplier: settings.transient_multiplier,
            jitter: settings.transient_jitter,
        }
    }
}

/// The settings of a [`Policy`] that concern I/O. [`PolicyBuilder`] describes each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// See [`PolicyBuilder::retry_window`].
    pub retry_window: Duration,
    /// See [`PolicyBuilder::checkout_timeout`].
    pub checkout_timeout: Duration,
    /// See [`PolicyBuilder::step_timeout`].
    pub step_timeout: Duration,
    /// The limit on pgretry's own commits: [`PolicyBuilder::commit_timeout`] if that is set, and
    /// otherwise 15 s.
    pub commit_timeout: Duration,
    /// The limit on the work's commit. See [`PolicyBuilder::commit_timeout`].
    pub work_commit_timeout: Option<Duration>,
    /// See [`PolicyBuilder::silence_timeout`].
    pub silence_timeout: Duration,
    /// See [`PolicyBuilder::resolution_timeout`].
    pub resolution_timeout: Duration,
    /// See [`PolicyBuilder::key_wait`].
    pub key_wait: Duration,
    /// See [`PolicyBuilder::key_retention`].
    pub key_retention: Duration,
}

impl PolicyBuilder {
    /// Adds a rule. Added rules are tried in order, before the built-in ones.
    pub fn rule(mut self, rule: CustomRule) -> Self {
        self.rules.push(rule);
        self
    }

    /// Changes the class of the built-in rule `id`. What its errors mean at a commit point stays.
    pub fn reclassify(mut self, id: impl Into<String>, class: Class) -> Self {
        self.classes.push((id.into(), class));
        self
    }

    /// Checks the settings and builds the policy.
    ///
    /// # Errors
    ///
    /// A setting that makes no sense, a malformed rule, or a rule that would retry every XX000.
    /// The error names the setting.
    pub fn build(self) -> Result<Policy, PolicyError> {
        self.settings.check()?;
        let mut rules = Rules::default();
        for (id, class) in &self.classes {
            rules.reclassify(id, *class).map_err(|why| PolicyError::new("reclassify", why))?;
        }
        for rule in &self.rules {
            rules.add(rule).map_err(|why| PolicyError::new("rule", why))?;
        }
        let policy = Policy { settings: self.settings, rules };
        for (class, backoff) in
            [("conflict", policy.conflicts()), ("transient", policy.transients())]
        {
            if backoff.longest < backoff.first {
                let why = format!(
                    "must be at least {class}_first_delay ({:?}), not {:?}",
                    backoff.first, backoff.longest
                );
                return Err(PolicyError::new(&format!("{class}_max_delay"), why));
            }
        }
        Ok(policy)
    }
}
