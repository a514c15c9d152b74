//! Each setting once: its name, type, default, range and meaning.

use std::time::Duration;

use super::error::PolicyError;
use super::ranges;
use crate::rules::{Class, CustomRule};

/// Builds a [`Policy`](crate::Policy). Every setting has a default.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PolicyBuilder {
    pub(super) settings: PolicySettings,
    pub(super) rules: Vec<CustomRule>,
    pub(super) classes: Vec<(String, Class)>,
}

/// Makes the field, the builder's method, the check and the policy file's entry of each setting.
macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident($value:ty): $stored:ty = $default:expr, $check:ident;)*) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct PolicySettings {
            $(pub(crate) $name: $stored,)*
        }

        impl Default for PolicySettings {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        impl PolicySettings {
            pub(super) fn check(&self) -> Result<(), PolicyError> {
                $(if let Some(value) = Option::<$value>::from(self.$name) {
                    ranges::$check(value).map_err(|why| PolicyError::new(stringify!($name), why))?;
                })*
                Ok(())
            }

            /// Every key that a policy file may have.
            #[cfg(feature = "serde")]
            pub(super) const KEYS: &[&str] = &[$(stringify!($name),)* "rule", "reclassify", "version"];

            #[cfg(feature = "serde")]
            pub(super) fn read<'de, A>(&mut self, key: &'static str, map: &mut A) -> Result<(), A::Error>
            where
                A: serde::de::MapAccess<'de>,
            {
                $(if key == stringify!($name) {
                    self.$name = super::values::read::<$value, A>(key, ranges::$check, map)?.into();
                })*
                Ok(())
            }
        }

        impl PolicyBuilder {
            $($(#[$doc])*
            pub fn $name(mut self, value: $value) -> Self {
                self.settings.$name = value.into();
                self
            })*
        }
    };
}

settings! {
    /// How many attempts of a call may end in a conflict. Default: 10.
    conflict_attempts(u32): u32 = 10, count;
    /// The sleep after the first conflict. Default: 2 ms.
    conflict_first_delay(Duration): Duration = Duration::from_millis(2), delay;
    /// The longest sleep after a conflict, before jitter. Default: 1 s.
    conflict_max_delay(Duration): Duration = Duration::from_secs(1), delay;
    /// How much each further conflict lengthens the sleep. Default: 2.
    conflict_multiplier(f64): f64 = 2.0, multiplier;
    /// The largest share that is added at random to a sleep after a conflict. Default: 0.25.
    conflict_jitter(f64): f64 = 0.25, jitter;

    /// How many attempts of a call may end in a transient error. Default: 20, which with the
    /// default delays outlasts a failover of 30 s.
    transient_attempts(u32): u32 = 20, count;
    /// The sleep after the first transient error. Questions to a witness are spaced on the same
    /// schedule. Default: 50 ms.
    transient_first_delay(Duration): Duration = Duration::from_millis(50), limit;
    /// The longest sleep after a transient error, before jitter. Default: 3 s.
    transient_max_delay(Duration): Duration = Duration::from_secs(3), limit;
    /// How much each further transient error lengthens the sleep. Default: 2.
    transient_multiplier(f64): f64 = 2.0, multiplier;
    /// The largest share that is added at random to a sleep after a transient error. Default: 0.25.
    transient_jitter(f64): f64 = 0.25, jitter;

    /// No attempt starts later than this into a call. It never interrupts work. Default: 60 s.
    retry_window(Duration): Duration = Duration::from_secs(60), limit;
    /// Interrupts an attempt that takes longer, as a transient error. Default: none.
    attempt_timeout(Duration): Option<Duration> = None, limit;
    /// Ends a call that takes longer, whatever it is doing. Default: none.
    deadline(Duration): Option<Duration> = None, limit;
    /// The longest wait for a pooled connection. Default: 10 s.
    checkout_timeout(Duration): Duration = Duration::from_secs(10), limit;
    /// The limit on each small step of pgretry's own: a direct connection, BEGIN, ROLLBACK, or a
    /// look at a node. Default: 5 s.
    step_timeout(Duration): Duration = Duration::from_secs(5), limit;
    /// The longest wait for the reply to COMMIT, after which it is in doubt. Default: none, since
    /// a commit may be slow, and the watch finds a node that has gone.
    commit_timeout(Duration): Option<Duration> = None, limit;
    /// Work leaves a node that has answered nobody for this long while another accepts writes, or
    /// for three times as long if none does. It also leaves a link that has been silent for this long
    /// while its backend was idle. Default: 10 s.
    silence_timeout(Duration): Duration = Duration::from_secs(10), limit;
    /// How long to try to settle a commit in doubt before giving out a ticket. Default: 60 s.
    resolution_timeout(Duration): Duration = Duration::from_secs(60), limit;

    /// The share of attempts with a transient error at which the breaker opens. Default: 0.5.
    breaker_threshold(f64): f64 = 0.5, threshold;
    /// The breaker stays closed while its window holds fewer attempts than this. Default: 10.
    breaker_min_attempts(u32): u32 = 10, count;
    /// The rolling window over which the breaker counts. Default: 10 s.
    breaker_window(Duration): Duration = Duration::from_secs(10), limit;
    /// How long the breaker stays open before one probe. Without the early probe, set it to at
    /// least your cluster's failover time, typically 5 to 30 s. Default: 5 s.
    breaker_open_for(Duration): Duration = Duration::from_secs(5), limit;
    /// Whether the probe goes as soon as the watch has found a writer. Without this, the breaker
    /// stays open for its full time. Default: true.
    breaker_early_probe(bool): bool = true, switch;

    /// How long a keyed call waits for another that holds its key. Default: 5 s.
    key_wait(Duration): Duration = Duration::from_secs(5), limit;
    /// The least time for which an idempotency key replays its result. Default: 24 h.
    key_retention(Duration): Duration = Duration::from_secs(24 * 60 * 60), limit;
}
