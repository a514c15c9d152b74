//! What a witness does inside one attempt's transaction.

use std::sync::Arc;
use std::time::Duration;

use pgretry_core::{Effect, sqlstate};

use super::doubt::Doubt;
use super::key::Claim;
use super::key_routines::{KeyRoutines, LARGEST_INLINE_RESULT};
use super::{camo, ledger, xid};
use crate::cluster::Route;
use crate::database::{
    Chosen, Database, DatabaseInfo, KEY_TAKEN, assume_role_sql, check_quorum, choose_witness,
    leave_role_sql,
};
use crate::error::{Fault, within};
use crate::sql::{Begin, Sql, Step};
use crate::ticket::{Subject, Ticket};

/// The witness of one attempt.
pub(crate) struct AttemptWitness<'a> {
    database: &'a Database,
    info: &'a DatabaseInfo,
    evidence: Evidence<'a>,
}

/// What will show whether the attempt committed.
#[derive(Clone, Copy)]
enum Evidence<'a> {
    Chosen(Chosen<'a>),
    /// A key's row, written by statements with parameters.
    Key(&'a Claim),
    /// A key's row, written by the installed routines.
    Routines {
        routines: KeyRoutines<'a>,
        claims_with_begin: bool,
    },
}

pub(crate) enum Claimed {
    Yes,
    /// The key is another call's. With the serialization failure that showed it, if one did.
    No(Option<Fault>),
}

/// How to commit.
pub(crate) struct CommitPlan {
    /// What to send in COMMIT's message; `None` if the guard has already run. No statement of it
    /// holds a semicolon.
    pub(crate) prelude: Option<String>,
    pub(crate) doubt: Option<Doubt>,
}

impl<'a> AttemptWitness<'a> {
    /// For work without a key.
    pub(crate) async fn choose(
        database: &'a Arc<Database>,
        (route, info): (&Arc<Route>, &'a DatabaseInfo),
        effect: Effect,
        call_scope: Option<&'a str>,
    ) -> Result<Self, Fault> {
        let choices = &database.cluster.choices;
        let mut chosen = match (effect, choose_witness(choices, info, call_scope)) {
            (Effect::AtMostOnce, chosen) => chosen.map_err(|why| info.installed.refuse(&why))?,
            (Effect::ReadOnly, _) => Chosen::Nobody,
            // COMMIT must still travel alone under CAMO, and the partner must be there.
            (_, Ok(camo @ Chosen::Camo { .. })) => camo,
            _ => Chosen::Nobody,
        };
        match &mut chosen {
            Chosen::Camo { may_degrade, .. } => {
                *may_degrade |= !Box::pin(camo::check_partner(choices, route)).await?;
            }
            Chosen::Ledger(_) => database.prune_if_due(info),
            Chosen::Xid | Chosen::Nobody => {}
        }
        Ok(Self { database, info, evidence: Evidence::Chosen(chosen) })
    }

    pub(crate) fn key(
        database: &'a Arc<Database>,
        info: &'a DatabaseInfo,
        claim: &'a Claim,
        call_scope: Option<&str>,
        begins_in_one_message: bool,
    ) -> Result<Self, Fault> {
        let Database { cluster, tables, .. } = &**database;
        let installation = check_quorum(&cluster.choices, &info.node, call_scope)
            .and(info.installed.keys.as_ref().map_err(String::clone))
            .map_err(|why| info.installed.refuse(&format!("keys cannot be used: {why}")))?
            .id;
        database.prune_if_due(info);
        let evidence = match info.installed.has_routines && !cluster.choices.bind_keys {
            true => Evidence::Routines {
                routines: KeyRoutines { claim, tables, limits: &cluster.limits, installation },
                claims_with_begin: begins_in_one_message
                    && database.logged_replays.are_few(cluster.now()),
            },
            false => Evidence::Key(claim),
        };
        Ok(Self { database, info, evidence })
    }

    /// The commit scope to set, beyond what the caller named.
    pub(crate) fn pinned_scope(&self) -> Option<&str> {
        match self.evidence {
            Evidence::Chosen(Chosen::Camo { scope, .. }) => Some(scope),
            _ => None,
        }
    }

    fn role(&self) -> Option<&str> {
        self.info.installed.role.as_deref()
    }

    /// Adds to BEGIN's message, last. An earlier closure may have left the session in a tenant's
    /// role.
    pub(crate) fn prepare(&self, begin: &mut Begin) {
        let mut add = |sql: String| begin.locals.extend([&sql, ";"]);
        match self.evidence {
            Evidence::Chosen(_) => {}
            Evidence::Key(_) => self.role().map(assume_role_sql).into_iter().for_each(add),
            Evidence::Routines { routines, claims_with_begin } => {
                self.role().map(leave_role_sql).into_iter().for_each(&mut add);
                if claims_with_begin {
                    add(routines.claim_sql(self.role().is_some()));
                }
            }
        }
    }

    /// How long BEGIN's message may wait for a key, if it claims one.
    pub(crate) fn wait_in_begin(&self) -> Option<Duration> {
        matches!(self.evidence, Evidence::Routines { claims_with_begin: true, .. })
            .then_some(self.database.cluster.limits.key_wait)
    }

    /// What an error of BEGIN's message says of the claim that it held.
    pub(crate) fn read_begin_error(&self, fault: Fault) -> Result<Claimed, Fault> {
        match self.evidence {
            Evidence::Routines { .. } if fault.mentions(KEY_TAKEN) => {
                self.database.logged_replays.add_one(self.database.cluster.now());
                Ok(Claimed::No(None))
            }
            Evidence::Routines { routines, .. } => {
                read_claim(Err(routines.read_claim_error(fault)))
            }
            _ => Err(fault),
        }
    }

    /// Runs before the work. `None` if there is no key to claim.
    pub(crate) async fn claim(&self, sql: &mut dyn Sql) -> Result<Option<Claimed>, Fault> {
        let (tables, limits) = (&self.database.tables, &self.database.cluster.limits);
        let taking: Step<'_, bool> = match &self.evidence {
            Evidence::Chosen(_) => return Ok(None),
            Evidence::Routines { claims_with_begin: true, .. } => return Ok(Some(Claimed::Yes)),
            Evidence::Routines { routines, .. } => {
                Box::pin(routines.take(sql, self.role().is_some()))
            }
            Evidence::Key(claim) => Box::pin(claim.take(sql, tables, limits, self.info)),
        };
        read_claim(within(limits.key_wait.saturating_add(limits.step_timeout), taking).await)
            .map(Some)
    }

    /// Runs after the work. `result` is the JSON that a key stores.
    pub(crate) async fn plan_commit(
        &self,
        sql: &mut dyn Sql,
        result: &str,
    ) -> Result<CommitPlan, Fault> {
        let (Database { tables, cluster, .. }, info) = (self.database, self.info);
        let guard = || Some(info.node.guard().sql(false));
        let ticket = |subject| Some(Doubt::Ticket(Ticket(subject)));
        let (prelude, doubt) = match self.evidence {
            Evidence::Chosen(Chosen::Nobody) => (guard(), None),
            Evidence::Chosen(Chosen::Ledger(installation)) => {
                let (token, marker) = ledger::mark(installation, tables, &cluster.choices, info);
                (Some(ledger::with_guard(marker, &info.node)), ticket(Subject::Ledger(token)))
            }
            Evidence::Chosen(Chosen::Xid) => {
                let id = xid::identify(sql, &info.node, cluster.limits.commit_timeout).await?;
                (None, ticket(Subject::Xid(id)))
            }
            Evidence::Chosen(Chosen::Camo { scope, may_degrade }) => {
                (None, ticket(Subject::Camo(camo::identify(sql, scope, may_degrade).await?)))
            }
            Evidence::Routines { routines, .. } if result.len() <= LARGEST_INLINE_RESULT => {
                let mut store = Vec::from_iter(self.role().map(leave_role_sql));
                store.push(routines.store_sql(result, self.role().is_some()));
                let doubt = routines.claim.doubt(routines.installation);
                (Some(ledger::with_guard(store, &info.node)), Some(Doubt::Key(Box::new(doubt))))
            }
            Evidence::Key(claim)
            | Evidence::Routines { routines: KeyRoutines { claim, .. }, .. } => {
                let doubt = claim.store(sql, tables, &cluster.limits, info, result).await?;
                (guard(), Some(Doubt::Key(Box::new(doubt))))
            }
        };
        Ok(CommitPlan { prelude, doubt })
    }

    /// Tells the errors of what was sent with COMMIT from COMMIT's own.
    pub(crate) fn read_commit_error(&self, fault: Fault) -> Fault {
        match self.evidence {
            Evidence::Chosen(Chosen::Ledger(_)) => {
                ledger::read_commit_error(fault, &self.database.tables, &self.info.installed)
            }
            Evidence::Routines { routines, .. } => routines.read_commit_error(fault),
            _ => fault,
        }
    }

    /// Runs if the guard has found the transaction ended, which kept the result from being stored.
    /// Some of the work may have committed, so the key must not stay free.
    pub(crate) async fn spend_key(&self, sql: &mut dyn Sql, result: &str) {
        if let Evidence::Routines { routines: KeyRoutines { claim, tables, limits, .. }, .. } =
            self.evidence
        {
            // The call ends as unknown, whatever comes of this.
            let storing = claim.store(sql, tables, limits, self.info, result);
            drop(within(limits.step_timeout, storing).await);
        }
    }
}

fn read_claim(won: Result<bool, Fault>) -> Result<Claimed, Fault> {
    match won {
        Ok(true) => Ok(Claimed::Yes),
        Ok(false) => Ok(Claimed::No(None)),
        // Each replay rewrites the row, so in a crowd a new snapshot would conflict again.
        Err(fault) if fault.has_code(sqlstate::SERIALIZATION_FAILURE) => {
            Ok(Claimed::No(Some(fault)))
        }
        Err(fault) => Err(fault),
    }
}
