//! Work that crashes the server must not be sent again and again.

/// Two recoveries, each after a lost run, are taken to be the work's doing.
const MAX_CRASHES: u32 = 2;

/// Tells work that crashes its server from work on a bad link, which loses connections too.
///
/// ```
/// let mut crashes = pgretry_core::Crashes::default();
/// let stops = ["0/10", "0/20", "0/30"].map(|recovery| {
///     crashes.lost_a_run();
///     crashes.rule_out_another_run(0, Some(recovery))
/// });
/// assert_eq!(stops, [false, false, true]);
/// ```
#[derive(Clone, Debug, Default)]
pub struct Crashes {
    lost_runs: u32,
    /// The node last asked, and its answer.
    seen: Option<(usize, Option<String>)>,
    recoveries: u32,
}

impl Crashes {
    /// Reports that the connection broke while the work ran.
    pub fn lost_a_run(&mut self) {
        self.lost_runs = self.lost_runs.saturating_add(1);
    }

    /// Whether to ask the server about its latest recovery before the next run.
    pub fn are_possible(&self) -> bool {
        self.lost_runs > 0
    }

    /// Takes a text that changes each time that `node` recovers from a crash, or `None` if it was
    /// started cleanly.
    pub fn rule_out_another_run(&mut self, node: usize, recovery: Option<&str>) -> bool {
        let before = self.seen.replace((node, recovery.map(str::to_owned)));
        let recovered = before.is_some_and(|(asked, answer)| {
            asked == node && recovery.is_some() && answer.as_deref() != recovery
        });
        self.recoveries = self.recoveries.saturating_add(recovered.into());
        self.recoveries >= MAX_CRASHES && self.lost_runs > MAX_CRASHES
    }
}
