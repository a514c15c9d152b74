//! A later timeline that need not mean a failover: a promoted copy shows one too.

use std::time::Duration;

use super::evidence::Identity;

/// A primary on a later timeline that was met while the incumbent was in good standing. It gets no
/// work, and is asked about no commit.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rival {
    pub(super) identity: Identity,
    /// The incumbent's node.
    pub(super) against: usize,
    pub(super) met: Duration,
    pub(super) accepts_writes: bool,
    /// Its address has led to a server of the cluster before.
    pub(super) is_familiar: bool,
    /// The incumbent has answered since, as the same run, so there were two primaries at once.
    pub(super) is_confirmed: bool,
}

/// What has become of the incumbent.
#[derive(Clone, Copy, Debug)]
pub(super) struct Incumbent {
    pub(super) accepted_writes: bool,
    pub(super) has_stopped: bool,
    /// It is a standby now, and no third node could be its successor.
    pub(super) has_yielded: bool,
}

impl Rival {
    pub(super) fn succeeds(&self, incumbent: Incumbent) -> bool {
        let is_as_good = self.accepts_writes || !incumbent.accepted_writes;
        if self.is_familiar {
            is_as_good || incumbent.has_stopped
        } else {
            incumbent.has_yielded || (is_as_good && incumbent.has_stopped && !self.is_confirmed)
        }
    }
}
