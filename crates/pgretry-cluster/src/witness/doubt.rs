//! One question about a commit in doubt.

use std::sync::Arc;

use pgretry_core::{Finding, WhyUnknown, sqlstate};

use super::key::KeyDoubt;
use super::{camo, ledger, xid};
use crate::database::{Database, Trust};
use crate::error::{FailureKind, Fault, FaultKind};
use crate::nodes::{AdminConn, Certainty};
use crate::ticket::{Subject, Ticket};

pub enum Doubt {
    Ticket(Ticket),
    Key(Box<KeyDoubt>),
}

impl Doubt {
    pub async fn ask(&self, database: &Arc<Database>) -> Result<Finding, Fault> {
        if let Self::Ticket(Ticket(Subject::Camo(id))) = self {
            return camo::ask_pair(&database.cluster, &database.routes, id).await;
        }
        let route = database.routes.to_writer(Certainty::Checked).await?;
        let ask_on = |conn| self.ask_on(conn, database, route.node);
        let mut result = async { ask_on(AdminConn::separate(route).await?).await }.await;
        // The pool's hooks may be what gives its connections their role.
        if result.as_ref().is_err_and(|fault| fault.has_code(sqlstate::INSUFFICIENT_PRIVILEGE)) {
            result = async {
                database.info(route.node).await?;
                ask_on(AdminConn::pooled(route).await?).await
            }
            .await;
        }
        let fault = match result {
            Ok(answer) => return Ok(answer),
            Err(fault) if fault.has_code(sqlstate::READ_ONLY_SQL_TRANSACTION) => {
                fault.seen_as(FaultKind::NodeReadOnly)
            }
            Err(fault) => fault,
        };
        database.note_fault(route.node, &fault).await;
        Err(fault)
    }

    async fn ask_on(
        &self,
        mut conn: AdminConn,
        database: &Database,
        node: usize,
    ) -> Result<Finding, Fault> {
        let (Database { tables, cluster, .. }, conn) = (database, &mut conn);
        conn.role = database.tables_role(node);
        let uses_tables = matches!(self, Self::Ticket(Ticket(Subject::Ledger(_))) | Self::Key(_));
        if uses_tables && !Trust::require(conn, tables).await? {
            return Ok(Finding::Unknown(WhyUnknown::OtherDatabase));
        }
        let answer = match self {
            Self::Ticket(Ticket(Subject::Ledger(token))) => {
                ledger::fence(conn, tables, &cluster.choices, token).await
            }
            Self::Ticket(Ticket(Subject::Xid(id))) => xid::status(conn, &cluster.choices, id).await,
            Self::Ticket(Ticket(Subject::Camo(_))) => Ok(Finding::Unknown(WhyUnknown::Unreachable)),
            Self::Key(key) => key.ask(conn, tables, &cluster.limits).await.map(Finding::of),
        };
        answer.map_err(|fault| match fault.sqlstate() {
            Some(sqlstate::INSUFFICIENT_PRIVILEGE) => fault.in_own_sql(
                "this role may not ask the witness; grant it what `pgretry doctor` lists",
            ),
            _ => fault,
        })
    }

    /// Whether a question has failed in a way that asking again cannot mend.
    pub fn ends_with(fault: &Fault) -> bool {
        // A call gives up on a busy pool, but a commit in doubt must be asked about again.
        let is_busy = matches!(fault.blame, Some((FailureKind::PoolBusy, _)));
        (fault.kind == FaultKind::Refused && !is_busy)
            || fault.sqlstate().is_some_and(sqlstate::ends_the_asking)
    }

    /// What a question that failed says of the commit.
    pub fn why_not(fault: &Fault) -> WhyUnknown {
        match fault.sqlstate() {
            _ if Self::ends_with(fault) => WhyUnknown::Refused,
            // The fence has waited for the transaction's own row.
            Some(sqlstate::LOCK_NOT_AVAILABLE) => WhyUnknown::StillRunning,
            _ => WhyUnknown::Unreachable,
        }
    }

    /// Whether the witness can find nothing of a commit that is still to come.
    pub fn may_be_missed(&self) -> bool {
        matches!(self, Self::Key(key) if key.may_be_missed())
    }

    pub fn witness(&self) -> &'static str {
        match self {
            Self::Ticket(Ticket(Subject::Ledger(_))) => "ledger",
            Self::Ticket(Ticket(Subject::Xid(_))) => "xid",
            Self::Ticket(Ticket(Subject::Camo(_))) => "camo",
            Self::Key(_) => "key",
        }
    }

    /// The ticket, if asking again could help. `answered` says that the witness has said unknown.
    pub fn ticket(&self, answered: bool) -> Option<&Ticket> {
        match self {
            Self::Ticket(Ticket(Subject::Xid(_))) if answered => None,
            Self::Ticket(ticket) => Some(ticket),
            Self::Key(_) => None,
        }
    }
}
