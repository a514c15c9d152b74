//! What has lately been seen of one server.

use std::time::Duration;

/// A login that takes longer makes the server suspect.
const SLOW_LOGIN: Duration = Duration::from_secs(1);
/// A pool that served a call this recently shows that the server is up, whatever logins meet.
const SERVING: Duration = Duration::from_millis(250);

/// Tells a server that is down from one that is only slow, or that refuses new logins.
#[derive(Debug, Default)]
pub struct Health {
    down: bool,
    waiting_since: Option<Duration>,
    served: Option<Duration>,
}

impl Health {
    /// A login of pgretry's own has begun.
    pub fn login_started(&mut self, now: Duration) {
        self.waiting_since.get_or_insert(now);
    }

    /// `answered` says that the server accepted or refused it.
    pub fn login_ended(&mut self, answered: bool, now: Duration) {
        let serving = self.served.is_some_and(|served| now.saturating_sub(served) <= SERVING);
        self.down = !answered && !serving;
        self.waiting_since = None;
    }

    /// A connection has been given back in working order.
    pub fn connection_worked(&mut self, now: Duration) {
        self.down = false;
        self.waiting_since = None;
        self.served = Some(now);
    }

    /// A connection was lost.
    pub fn connection_broke(&mut self) {
        self.served = None;
    }

    /// Whether a connection has worked since `time`, and none has been lost after that.
    pub fn has_served_since(&self, time: Duration) -> bool {
        self.served > Some(time)
    }

    /// The latest login went unanswered, and no connection has worked since.
    pub fn is_down(&self) -> bool {
        self.down
    }

    /// It is down, or a login is taking long.
    pub fn is_suspect(&self, now: Duration) -> bool {
        self.down || self.waiting_since.is_some_and(|since| now.saturating_sub(since) > SLOW_LOGIN)
    }
}
