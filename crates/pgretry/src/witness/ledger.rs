//! The ledger: a token that commits with the work, and a fence that takes its place.

use pgretry_core::{Answer, witness};
use uuid::Uuid;

use super::check_quorum;
use crate::drivers::{GUARD, RELEASED_GUARD};
use crate::fault::{Fault, What};
use crate::nodes::{Look, Side};
use crate::shared::Shared;
use crate::tables::{Installation, is_missing};
use crate::{Engine, Outcome};

/// Casting this to a number is the cheapest way to raise an error that is surely ours.
const EXPIRED: &str = "pgretry_token_expired";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Token {
    pub(super) installation: Uuid,
    /// In whole UTC seconds of the server's clock.
    pub(super) expires: u64,
    pub(super) id: Uuid,
}

impl Token {
    pub(super) fn new(installation: &Installation, look: &Look) -> Self {
        let expires = look.server_time().saturating_add(installation.token_seconds);
        Self { installation: installation.id, expires, id: Uuid::new_v4() }
    }

    /// The guard and the insert. The expiry is checked after the insert, which may have waited
    /// while its fence was pruned.
    pub(super) fn prelude(&self, shared: &Shared, look: &Look) -> String {
        let Self { expires, id, .. } = self;
        let insert = if look.installed.can_record {
            // It does the same, and the server plans it only once.
            format!("CALL {}({expires}, '{id}')", shared.tables.record_commit)
        } else {
            format!(
                "INSERT INTO {} VALUES ({expires}, '{id}', true) RETURNING (CASE WHEN \
                 date_part('epoch', clock_timestamp()) < {expires} \
                 THEN '0' ELSE '{EXPIRED}' END)::int",
                shared.tables.ledger
            )
        };
        match look.engine {
            // One message is one transaction here, so a guard that fails takes the token with it.
            Engine::Postgres => format!("{insert}; {GUARD}"),
            _ => format!("{RELEASED_GUARD}; {insert}"),
        }
    }

    /// Takes the token's place, so that a late COMMIT fails. It writes even if the row is there,
    /// so that its own COMMIT waits until a synchronous standby has that row.
    pub(super) async fn fence(
        &self,
        side: &mut Side<'_>,
        shared: &Shared,
    ) -> Result<Answer, Fault> {
        let sql = format!(
            "INSERT INTO {} AS l (expires, token, committed) \
             SELECT $1::bigint, $2::uuid, false FROM {} WHERE id = $3::uuid AND version = 1 \
             ON CONFLICT (expires, token) DO UPDATE SET committed = l.committed \
             RETURNING committed::text || ' ' || \
             (date_part('epoch', clock_timestamp()) < expires)::text || ' ' || \
             (coalesce(current_setting('bdr.local_node_id', true), '') <> '')::text",
            shared.tables.ledger, shared.tables.installation
        );
        let params = [self.expires.to_string(), self.id.to_string(), self.installation.to_string()];
        side.begin().await?;
        let row = match side.text(&sql, &params.each_ref().map(String::as_str)).await {
            Err(fault) if is_missing(&fault) => return Ok(Answer::Final(Outcome::Unknown)),
            other => other?,
        };
        let Some(row) = row else {
            return withdraw(side).await;
        };
        let flags: Option<Vec<bool>> = row.split(' ').map(|flag| flag.parse().ok()).collect();
        let Some(&[committed, fresh, on_pgd]) = flags.as_deref() else {
            return Err(Fault::odd_reply("a ledger row"));
        };
        // A ticket can be brought to a `Db` whose fence the other nodes would not honour.
        if on_pgd
            && !committed
            && check_quorum(shared, &Look::take(side, shared).await?, None).is_err()
        {
            return withdraw(side).await;
        }
        side.commit().await?;
        Ok(witness::ledger(committed, fresh))
    }
}

async fn withdraw(side: &mut Side<'_>) -> Result<Answer, Fault> {
    side.rollback().await.map(|()| Answer::Final(Outcome::Unknown))
}

/// Tells the insert's errors from those of COMMIT, with which it shares a message.
pub(crate) fn read_commit_error(fault: Fault, shared: &Shared) -> Fault {
    if fault.sqlstate() == Some("22P02") && fault.mentions(EXPIRED) {
        fault.seen_as(What::TokenExpired)
    } else if fault.sqlstate() == Some("25006") {
        fault.in_own_sql(
            "the ledger cannot be written in a read-only transaction; use the read_only option",
        )
    } else if shared.tables.is_about_ledger(&fault) {
        fault.in_own_sql(
            &shared.tables.remedy(
                "the ledger could not be written, by the role that the closure left in force",
            ),
        )
    } else {
        fault
    }
}
