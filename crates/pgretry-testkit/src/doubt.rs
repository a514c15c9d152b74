//! Leaving a commit in doubt, to get its ticket.

use pgretry::{Db, Ticket, Witness};
use pgretry_lab::{Fault, Injection, Plan, Point};

use crate::{End, Fixture, PAY, Pool, hasty, question, transact};

impl Fixture {
    /// Makes a payment whose COMMIT meets `fault`, and leaves it in doubt.
    pub async fn ticket<D: Pool>(&self, witness: Witness, fault: Fault) -> (Ticket, Injection) {
        let db = self.db_with::<D>(witness, hasty()).await;
        self.ticket_from(&db, fault).await
    }

    /// `db` must be [`hasty`].
    pub async fn ticket_from<D: Pool>(&self, db: &Db<D>, fault: Fault) -> (Ticket, Injection) {
        let injection = self.relay.inject(Point::Commit, fault);
        let ticket = self.leave_in_doubt(db, PAY).await;
        assert_eq!(injection.fired(), 1);
        (ticket, injection)
    }

    /// Runs `sql` while no question reaches a witness. The ticket comes back through its text.
    pub async fn leave_in_doubt<D: Pool>(&self, db: &Db<D>, sql: &str) -> Ticket {
        let unheard = [Witness::Ledger, Witness::Xid].map(|witness| {
            self.relay.inject_with(Plan::new(question(witness), Fault::CutBefore).always())
        });
        let ran = transact(db.with(), sql).await;
        unheard.iter().for_each(Injection::cancel);
        ran.is(End::IN_DOUBT, 1).failure().ticket().unwrap().to_string().parse().unwrap()
    }
}
