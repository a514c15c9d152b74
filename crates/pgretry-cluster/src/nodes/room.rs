//! Whether the server has a connection to spare for pgretry's upkeep.

use std::time::Duration;

/// Upkeep logs in, and stays, only while a slot would be left even if two of its tasks did so at once.
const NEEDED: i64 = 3;
/// With fewer free slots, each login counts them anew.
const PLENTY: i64 = 20;
const TRUSTED_FOR: Duration = Duration::from_secs(1);

/// The free slots of one role in one database on one node, as last counted.
#[derive(Default)]
pub(super) struct Room(Option<(i64, Duration)>);

impl Room {
    /// `is_upkeep` says that the connection which counted will give its own slot back.
    pub(super) fn counted(&mut self, free: i64, is_upkeep: bool, now: Duration) {
        self.0 = Some((free.saturating_add(is_upkeep.into()), now));
    }

    /// Where the server does not say, there is taken to be room until a login is refused.
    pub(super) fn is_ample(&self) -> bool {
        self.0.is_none_or(|(free, _)| free >= NEEDED)
    }

    pub(super) fn age(&self, now: Duration) -> Duration {
        self.0.map_or(Duration::MAX, |(_, at)| now.saturating_sub(at))
    }

    pub(super) fn wants_count(&self, now: Duration) -> bool {
        self.0.is_none_or(|(free, at)| free < PLENTY || now.saturating_sub(at) >= TRUSTED_FOR)
    }
}
