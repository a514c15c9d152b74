//! A key's claim and result through the installed routines, in BEGIN's and COMMIT's messages.
//!
//! Those messages take no parameters. Users' texts go into them as hexadecimal digits, which cannot
//! end a string or a statement, whatever the session's encoding and quoting.

use pgretry_core::{Limits, sqlstate};
use uuid::Uuid;

use super::key::{Claim, key_fault, lost_claim};
use crate::database::{KEY_LOST, LEDGER_REPLACED, Tables};
use crate::error::Fault;
use crate::sql::{Begin, Sql};

/// A larger result is bound as a parameter, and so stays out of the server's log.
pub(super) const LARGEST_INLINE_RESULT: usize = 8 * 1024;

/// The routines, as one attempt calls them.
#[derive(Clone, Copy)]
pub(super) struct KeyRoutines<'a> {
    pub(super) claim: &'a Claim,
    pub(super) tables: &'a Tables,
    pub(super) limits: &'a Limits,
    pub(super) installation: Uuid,
}

impl KeyRoutines<'_> {
    /// The five arguments that both routines start with.
    fn inline_row(&self) -> String {
        let Claim { key, scope, fingerprint, token, .. } = self.claim;
        let (key, scope, seconds) = (bytes(key), bytes(scope), self.claim.seconds(self.limits));
        match fingerprint.as_str() {
            "" => format!("{key}, {scope}, NULL, '{token}', '{seconds}'"),
            _ => format!("{key}, {scope}, '{fingerprint}', '{token}', '{seconds}'"),
        }
    }

    fn take_sql(&self, row: &str, must_win: bool, restore_role: bool) -> String {
        let Self { tables: Tables { take_key, .. }, installation, .. } = self;
        let wait = Begin::millis(self.limits.key_wait);
        format!("SELECT {take_key}({row}, '{wait}', '{installation}', {must_win}, {restore_role})")
    }

    /// Fails with [`KEY_TAKEN`](crate::database::KEY_TAKEN) unless it wins the key.
    pub(super) fn claim_sql(&self, restore_role: bool) -> String {
        self.take_sql(&self.inline_row(), true, restore_role)
    }

    /// Claims the key in a round trip of its own, where losing is no error.
    pub(super) async fn take(&self, sql: &mut dyn Sql, restore_role: bool) -> Result<bool, Fault> {
        let query = |row: &str| self.take_sql(row, false, restore_role) + "::text";
        let won = if sql.binds_in_one_round_trip() {
            let Claim { key, scope, fingerprint, token, .. } = self.claim;
            let row = "decode($1, 'hex'), decode($2, 'hex'), nullif($3, ''), $4::uuid, $5::bigint";
            let (key, scope) = (hex::encode(key), hex::encode(scope));
            let seconds = self.claim.seconds(self.limits).to_string();
            sql.text(&query(row), &[&key, &scope, fingerprint, token, &seconds]).await
        } else {
            sql.text(&query(&self.inline_row()), &[]).await
        };
        Ok(won.map_err(|fault| self.read_claim_error(fault))?.as_deref() == Some("true"))
    }

    pub(super) fn store_sql(&self, json: &str, restore_role: bool) -> String {
        let (fill_key, row) = (&self.tables.fill_key, self.inline_row());
        format!("SELECT {fill_key}({row}, {}, {restore_role})", bytes(json))
    }

    /// Fails, without writing, in a role that may not write keys.
    pub(super) fn probe_sql(&self) -> String {
        format!("LOCK {} IN ROW EXCLUSIVE MODE", self.tables.keys)
    }

    /// BEGIN's message also holds the application's settings, whose errors are left as they are.
    pub(super) fn read_claim_error(&self, fault: Fault) -> Fault {
        match fault.sqlstate() {
            Some(sqlstate::LOCK_NOT_AVAILABLE) => key_fault(fault, self.tables),
            _ if fault.mentions(LEDGER_REPLACED) => {
                fault.in_own_sql(&self.tables.remedy("the key's table was made anew"))
            }
            _ => self.read_denial(fault),
        }
    }

    /// Tells the errors of storing the result from those of COMMIT.
    pub(super) fn read_commit_error(&self, fault: Fault) -> Fault {
        match fault.has_code(sqlstate::INVALID_TEXT_REPRESENTATION) && fault.mentions(KEY_LOST) {
            true => lost_claim(),
            false => self.read_denial(fault),
        }
    }

    fn read_denial(&self, fault: Fault) -> Fault {
        let is_denial = fault.sqlstate().is_some_and(sqlstate::is_about_access);
        match is_denial && self.tables.is_about_keys(&fault) {
            true => key_fault(fault, self.tables),
            false => fault,
        }
    }
}

/// A `bytea` constant.
fn bytes(text: &str) -> String {
    format!("E'\\\\x{}'", hex::encode(text))
}
