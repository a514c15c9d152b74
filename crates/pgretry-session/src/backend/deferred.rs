//! Statements that the client has had its answer to, and that travel with its next request.
//!
//! They are sent with no Sync behind them. So if one fails, the server skips that request, which can
//! therefore never run outside the transaction that the client believes in.

use std::time::Duration;

use super::{Backend, Owner};
use crate::protocol::request;

/// How many forms of statement a connection remembers.
const MAX_FORMS: usize = 16;

#[derive(Default)]
pub(super) struct Deferred {
    /// The forms that have succeeded on this connection, oldest first.
    forms: Vec<Vec<u8>>,
    /// Until when the output is held back, unless more is added to it.
    pub(super) until: Option<Duration>,
}

impl Backend {
    pub(crate) fn has_run_form(&self, form: impl Iterator<Item = u8> + Clone) -> bool {
        self.conn.deferred.forms.iter().any(|known| known.iter().copied().eq(form.clone()))
    }

    pub(crate) fn note_form(&mut self, form: Vec<u8>) {
        let forms = &mut self.conn.deferred.forms;
        if forms.len() == MAX_FORMS {
            forms.remove(0);
        }
        forms.push(form);
    }

    /// Holds back what has been sent, whose replies are now for nobody.
    pub(crate) fn defer(&mut self, until: Duration) {
        self.conn.queue.give_to(&Owner::Deferred);
        self.conn.deferred.until = Some(until);
    }

    pub(crate) fn deferred_until(&self) -> Option<Duration> {
        self.conn.deferred.until
    }

    /// No request has followed in time. One that comes now waits for the Sync's reply.
    pub(crate) fn send_deferred(&mut self) {
        self.send_for(Owner::Deferred, &request::sync());
    }
}
