//! One question about a commit in doubt.

use std::sync::Arc;
use std::time::Duration;

use pgretry_core::{Answer, Finding, Outcome, WhyUnknown, sqlstate};

use super::key::KeyDoubt;
use super::{camo, ledger, xid};
use crate::database::{Database, Trust};
use crate::error::{FailureKind, Fault, FaultKind, within};
use crate::nodes::{AdminConn, Certainty};
use crate::telemetry::Observed;
use crate::ticket::{Subject, Ticket};

pub enum Doubt {
    Ticket(Ticket),
    Key(Box<KeyDoubt>),
}

/// What came of one question.
pub struct WitnessReply {
    /// Its [`answer`](Finding::answer) says whether to ask again.
    pub finding: Finding,
    /// Why the witness gave no answer. The finding is then unknown.
    pub fault: Option<Fault>,
}

impl WitnessReply {
    fn new(asked: Result<Finding, Fault>) -> Self {
        match asked {
            Ok(finding) => Self { finding, fault: None },
            Err(fault) => {
                Self { finding: Finding::Unknown(why_unanswered(&fault)), fault: Some(fault) }
            }
        }
    }

    /// The witness's own final answer. A question that failed has none, even if it ends the asking.
    pub fn final_outcome(&self) -> Option<Outcome> {
        match self.finding.answer() {
            Answer::Final(outcome) if self.fault.is_none() => Some(outcome),
            _ => None,
        }
    }
}

/// What a question that failed says of the commit.
fn why_unanswered(fault: &Fault) -> WhyUnknown {
    // A call gives up on a busy pool, but a commit in doubt must be asked about again.
    let is_busy = matches!(fault.blame, Some((FailureKind::PoolBusy, _)));
    match fault.sqlstate() {
        _ if fault.kind == FaultKind::Refused && !is_busy => WhyUnknown::Refused,
        Some(code) if sqlstate::ends_the_asking(code) => WhyUnknown::Refused,
        // The fence has waited for the transaction's own row.
        Some(sqlstate::LOCK_NOT_AVAILABLE) => WhyUnknown::StillRunning,
        _ => WhyUnknown::Unreachable,
    }
}

impl Doubt {
    /// Asks the witness once, within `limit`, and logs what came of it.
    pub async fn ask(
        &self,
        database: &Arc<Database>,
        limit: Duration,
        observed: &Observed<'_>,
    ) -> WitnessReply {
        let reply = WitnessReply::new(within(limit, self.query(database)).await);
        if let Some(fault) = &reply.fault {
            let is_final = reply.finding.answer() != Answer::Pending;
            observed.unanswered(database.cluster.judge(fault).rule().id(), fault, is_final);
        } else if let Some(outcome) = reply.final_outcome() {
            observed.resolved(self.witness(), outcome);
        }
        reply
    }

    /// Asks once for the settler, which logs only a ticket's end.
    pub(super) async fn ask_quietly(&self, database: &Arc<Database>) -> Finding {
        WitnessReply::new(self.query(database).await).finding
    }

    async fn query(&self, database: &Arc<Database>) -> Result<Finding, Fault> {
        if let Self::Ticket(Ticket(Subject::Camo(id))) = self {
            return camo::ask_pair(&database.cluster, &database.routes, id).await;
        }
        let route = database.routes.to_writer(Certainty::Checked).await?;
        let ask_on =
            |conn| database.routes.watched(route.node, self.ask_on(conn, database, route.node));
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
        let Database { tables, cluster, .. } = database;
        let conn = &mut conn;
        conn.role = database.tables_role(node);
        let uses_tables = matches!(self, Self::Ticket(Ticket(Subject::Ledger(_))) | Self::Key(_));
        if uses_tables && !Trust::require(conn, tables).await? {
            return Ok(Finding::Unknown(WhyUnknown::OtherDatabase));
        }
        let answer = match self {
            Self::Ticket(Ticket(Subject::Ledger(token))) => {
                ledger::fence(conn, tables, &cluster.config, token).await
            }
            Self::Ticket(Ticket(Subject::Xid(id))) => xid::status(conn, &cluster.config, id).await,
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

    /// Whether the witness can find nothing of a commit that is still to come.
    pub fn may_be_missed(&self) -> bool {
        matches!(self, Self::Key(key) if key.may_be_missed())
    }

    fn witness(&self) -> &'static str {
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
