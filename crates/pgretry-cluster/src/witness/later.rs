//! Handing a ticket to the settler.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use pgretry_core::Finding;
use pgretry_core::settling::HEAD_START;
use tracing::Span;

use super::doubt::Doubt;
use crate::database::Database;
use crate::nodes::{AwaitedFinding, PendingTicket};
use crate::settings::Spec;
use crate::telemetry::Observed;
use crate::ticket::Ticket;

/// Reports a commit whose outcome stays unknown, and has the settler go on with its ticket.
/// `dropped` says that nobody is left to be told.
pub fn leave_unknown(
    database: &Arc<Database>,
    observed: &Observed<'_>,
    ticket: Option<&Ticket>,
    dropped: bool,
) {
    observed.unknown(ticket, dropped);
    if let Some(ticket) = ticket {
        settle_later(database, observed, ticket);
    }
}

/// Has the settler, if it is on, go on with a ticket that its call or session has given up.
pub fn settle_later(database: &Arc<Database>, observed: &Observed<'_>, ticket: &Ticket) {
    if database.cluster.settler.is_on() {
        hand_over(database, observed.spec(), ticket, HEAD_START, observed.settler_span());
    }
}

/// Gives a ticket to the settler, which logs its end in `span`.
pub fn hand_over(
    database: &Arc<Database>,
    spec: &Spec,
    ticket: &Ticket,
    wait_first: Duration,
    span: Span,
) -> AwaitedFinding {
    // The expiry is by the server's clock, which ours only stands in for.
    let now = database.server_time().unwrap_or_else(SystemTime::now);
    let asked = Arc::new((database.clone(), Doubt::Ticket(ticket.clone())));
    database.cluster.settler.take(PendingTicket {
        ticket: ticket.clone(),
        name: spec.name(),
        request_id: spec.settings.request_id.clone(),
        span,
        wait_first,
        time_left: ticket.expires().map(|at| at.duration_since(now).unwrap_or_default()),
        ask: Box::new(move || ask(asked.clone()).boxed()),
    })
}

async fn ask(asked: Arc<(Arc<Database>, Doubt)>) -> Finding {
    let (database, doubt) = &*asked;
    doubt.ask_quietly(database).await
}
