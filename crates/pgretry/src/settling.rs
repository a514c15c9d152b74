//! What a `Db` does about tickets, beyond `resolve`.

use std::time::Duration;

use pgretry_cluster::settings::Spec;
use pgretry_cluster::ticket::Ticket;
use pgretry_cluster::witness::hand_over;
use tracing::Span;

use crate::call::Driver;
use crate::db::Db;
use crate::error::Settlement;

impl<D: Driver, E> Db<D, E> {
    /// Asks about a ticket as [`resolve`](Self::resolve) does, and says why if the outcome stays
    /// unknown.
    ///
    /// ```
    /// # async fn f(db: pgretry::Db<sqlx::PgPool>, ticket: pgretry::Ticket) {
    /// if let Some(why) = db.inquire(&ticket).await.why_unknown() {
    ///     println!("{why} (the ticket expires at {:?})", ticket.expires());
    /// }
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// None: where `resolve` fails, the outcome is unknown and [`Settlement::failure`] has the error.
    ///
    /// # Cancellation
    ///
    /// Safe, as is asking twice.
    #[track_caller]
    pub fn inquire(&self, ticket: &Ticket) -> impl Future<Output = Settlement> + Send {
        self.with().inquire(ticket)
    }

    /// Waits for the settler's final answer about a ticket, through an outage of any length, until the
    /// ticket [expires](Ticket::expires). One that never does is asked about for an hour.
    ///
    /// The settler takes the tickets of this `Db`'s own calls by itself, and reports each as
    /// [`Event::Settled`](crate::Event::Settled). Use this to wait for one of those, or to hand in
    /// one that an earlier process stored. A ticket that it no longer holds is asked about and
    /// reported again.
    ///
    /// ```
    /// # async fn f(db: pgretry::Db<sqlx::PgPool>, failure: pgretry::Failure) {
    /// if let Some(ticket) = failure.ticket() {
    ///     println!("in the end: {}", db.settle(ticket).await.outcome());
    /// }
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// None: [`Settlement::why_unknown`] says why there is no answer.
    ///
    /// # Cancellation
    ///
    /// Safe. Once this has been polled, the settler goes on without it.
    pub async fn settle(&self, ticket: &Ticket) -> Settlement {
        let awaited =
            hand_over(&self.database, &Spec::own("settle"), ticket, Duration::ZERO, Span::none());
        Settlement { finding: awaited.final_finding().await, failure: None }
    }

    /// Waits until the settler has reported every ticket that it holds. Call it at shutdown, with
    /// a time limit.
    ///
    /// Tickets are held in memory only. When the last clone of the `Db` is dropped, or its runtime
    /// shuts down, each that is left is logged and reported as
    /// [`Stopped`](crate::WhyUnknown::Stopped).
    ///
    /// ```
    /// # async fn f(db: pgretry::Db<sqlx::PgPool>) {
    /// let _ = tokio::time::timeout(std::time::Duration::from_secs(10), db.until_settled()).await;
    /// drop(db);
    /// # }
    /// ```
    ///
    /// # Cancellation
    ///
    /// Safe.
    pub async fn until_settled(&self) {
        self.database.cluster.settler.until_empty().await;
    }
}
