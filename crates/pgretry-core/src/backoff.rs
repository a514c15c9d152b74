use std::time::Duration;

/// How often, and how far apart, one class of error is retried.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    pub(crate) attempts: u32,
    pub(crate) first: Duration,
    pub(crate) longest: Duration,
    pub(crate) multiplier: f64,
    pub(crate) jitter: f64,
}

impl Backoff {
    /// The sleep after the `failures`-th failure, for a `random` in `0..1`.
    ///
    /// Jitter is added after the cap, so that callers who have all reached it still spread out.
    pub(crate) fn delay(&self, failures: u32, random: f64) -> Duration {
        let growth = self.multiplier.powf(failures.saturating_sub(1).into());
        // An infinite growth would turn a first delay of zero into NaN.
        let grown = self.first.as_secs_f64() * growth.min(f64::MAX);
        let capped = grown.min(self.longest.as_secs_f64());
        Duration::try_from_secs_f64(capped * (1.0 + self.jitter * random)).unwrap_or(self.longest)
    }
}
