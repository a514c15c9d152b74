//! Handing a ticket to the settler.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use pgretry_core::Finding;
use pgretry_core::settling::HEAD_START;
use tracing::Span;

use super::doubt::Doubt;
use crate::database::Database;
use crate::nodes::{Awaited, Case};
use crate::settings::Spec;
use crate::ticket::Ticket;

/// For the ticket of a call that has just ended, or been dropped. Its answer is logged in `span`.
pub fn settle_later(database: &Arc<Database>, spec: &Spec, ticket: &Ticket, span: Span) {
    if database.cluster.settler.is_on() {
        hand_over(database, spec, ticket, HEAD_START, span);
    }
}

pub fn hand_over(
    database: &Arc<Database>,
    spec: &Spec,
    ticket: &Ticket,
    wait_first: Duration,
    span: Span,
) -> Awaited {
    // The expiry is by the server's clock, which ours only stands in for.
    let now = database.server_time().unwrap_or_else(SystemTime::now);
    let asked = Arc::new((database.clone(), Doubt::Ticket(ticket.clone())));
    database.cluster.settler.take(Case {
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
    doubt.ask(database).await.unwrap_or_else(|fault| Finding::Unknown(Doubt::why_not(&fault)))
}
