//! What a witness does inside one attempt's transaction.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pgretry_core::{Effect, Engine, sqlstate};

use super::doubt::Doubt;
use super::key::Claim;
use super::key_routines::{KeyRoutines, LARGEST_INLINE_RESULT};
use super::ledger::Marker;
use super::{camo, ledger, xid};
use crate::cluster::Route;
use crate::database::{
    Chosen, Database, DatabaseInfo, KEY_TAKEN, assume_role_sql, check_quorum, choose_witness,
    leave_role_sql,
};
use crate::error::{Fault, within};
use crate::sql::{Begin, Prelude, Sql, Step};
use crate::ticket::{Subject, Ticket};

/// The witness of one attempt.
pub(crate) struct AttemptWitness<'a> {
    database: &'a Database,
    info: &'a DatabaseInfo,
    evidence: Evidence<'a>,
    /// Its rows are first tried in whatever role the session is in.
    trusts_role: bool,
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
    /// What to send in COMMIT's message; `None` if the guard has already run.
    pub(crate) prelude: Option<Prelude>,
    pub(crate) doubt: Option<Doubt>,
}

impl<'a> AttemptWitness<'a> {
    fn new(database: &'a Database, info: &'a DatabaseInfo, evidence: Evidence<'a>) -> Self {
        let trusts_role = info.node.engine == Engine::Postgres
            && !matches!(evidence, Evidence::Key(_))
            && !info.installed.must_switch
            && !database.has_met_other_role.load(Relaxed);
        Self { database, info, evidence, trusts_role }
    }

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
        Ok(Self::new(database, info, Evidence::Chosen(chosen)))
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
        Ok(Self::new(database, info, evidence))
    }

    /// The commit scope to set, beyond what the caller named. A session's own would not survive a
    /// pooler in transaction mode.
    pub(crate) fn pinned_scope(&self) -> Option<&str> {
        match self.evidence {
            Evidence::Chosen(Chosen::Camo { scope, .. }) => Some(scope),
            _ => None,
        }
    }

    /// The role to step into, for a key's claim.
    fn role(&self) -> Option<&str> {
        self.info.installed.role.as_deref().filter(|_| !self.trusts_role)
    }

    /// Whether a claim that has failed in this way is worth making again from the tables' role,
    /// which all later attempts then step into.
    pub(crate) fn claim_needs_role(&self, fault: &Fault) -> bool {
        let could_help = self.trusts_role && self.info.installed.role.is_some();
        let needs = could_help && fault.has_code(sqlstate::INSUFFICIENT_PRIVILEGE);
        self.database.has_met_other_role.fetch_or(needs, Relaxed);
        needs
    }

    /// The guard, and then the witness's row. `write` is told whether to restore the caller's role.
    ///
    /// The guard goes first: a row that is refused has the work run again, which is only safe if
    /// the closure has not ended the transaction.
    fn prelude(&self, probe: impl FnOnce() -> String, write: impl Fn(bool) -> String) -> Prelude {
        let guarded = |sql: String| Prelude::new(self.info.node.guard().sql(true) + "; " + &sql);
        let Some(role) = &self.info.installed.role else {
            return guarded(write(false));
        };
        let step_in = match self.info.node.engine {
            Engine::Postgres => leave_role_sql(role),
            _ => assume_role_sql(role),
        };
        let in_role = step_in + "; " + &write(true);
        match self.trusts_role {
            true => Prelude::probing(
                &probe(),
                &write(false),
                &in_role,
                self.database.has_met_other_role.clone(),
            ),
            false => guarded(in_role),
        }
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
        let guard = || Some(Prelude::new(info.node.guard().sql(false)));
        let ticket = |subject| Some(Doubt::Ticket(Ticket(subject)));
        let (prelude, doubt) = match self.evidence {
            Evidence::Chosen(Chosen::Nobody) => (guard(), None),
            Evidence::Chosen(Chosen::Ledger(installation)) => {
                let marker = Marker::new(installation, tables, &cluster.choices, info);
                let prelude =
                    self.prelude(|| marker.probe_sql(), |restore| marker.inline_sql(restore));
                (Some(prelude), ticket(Subject::Ledger(marker.token)))
            }
            Evidence::Chosen(Chosen::Xid) => {
                let id = xid::identify(sql, &info.node, cluster.limits.commit_timeout).await?;
                (None, ticket(Subject::Xid(id)))
            }
            Evidence::Chosen(Chosen::Camo { scope, may_degrade }) => {
                (None, ticket(Subject::Camo(camo::identify(sql, scope, may_degrade).await?)))
            }
            Evidence::Routines { routines, .. } if result.len() <= LARGEST_INLINE_RESULT => {
                let prelude = self.prelude(
                    || routines.probe_sql(),
                    |restore| routines.store_sql(result, restore),
                );
                let doubt = routines.claim.doubt(routines.installation);
                (Some(prelude), Some(Doubt::Key(Box::new(doubt))))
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
