//! Making a witness's answer as durable as the commit asked to be.
//!
//! A transaction can set `synchronous_commit` for itself, so the session that asks about it may have
//! a weaker setting. Each witness therefore records the commit's [`Durability`], and the asking
//! transaction raises its own setting to match.

use super::search_path::EQ;

const SETTING: &str = "pg_catalog.current_setting('synchronous_commit')";
const STANDBYS: &str = "pg_catalog.current_setting('synchronous_standby_names')";

/// What a commit waited for. The numbers are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Durability {
    /// The synchronous standbys, if there are any. A commit that recorded nothing counts as this.
    #[default]
    Replicated = 0,
    /// No standby, although there is a synchronous one.
    Local = 1,
    /// The standbys' replay.
    Applied = 2,
}

impl Durability {
    pub(crate) fn parse(number: &str) -> Option<Self> {
        let all = [Self::Replicated, Self::Local, Self::Applied];
        all.into_iter().find(|level| level.to_sql() == number)
    }

    pub(crate) fn to_sql(self) -> String {
        (self as u8).to_string()
    }

    /// The number for the current transaction.
    pub(crate) fn current_sql() -> String {
        let [replicated, local, applied] =
            [Self::Replicated, Self::Local, Self::Applied].map(Self::to_sql);
        format!(
            "(CASE WHEN {STANDBYS} {EQ} '' THEN {replicated} \
             WHEN {SETTING} {EQ} 'local' OR {SETTING} {EQ} 'off' THEN {local} \
             WHEN {SETTING} {EQ} 'remote_apply' THEN {applied} ELSE {replicated} END)"
        )
    }

    /// A cheap condition that holds for most transactions whose number is the default, and no other.
    pub(crate) fn is_default_sql() -> String {
        format!("({STANDBYS} {EQ} '' OR {SETTING} {EQ} 'on')")
    }

    /// The `synchronous_commit` that is no weaker than the number `asked`, nor than the current one.
    /// It is never `off`, under which a crash could undo a fence. It needs a secure `search_path`.
    pub(crate) fn sufficient_sql(asked: &str) -> String {
        let [local, applied] = [Self::Local, Self::Applied].map(Self::to_sql);
        format!(
            "(CASE WHEN {STANDBYS} = '' OR {asked} = {local} \
             THEN replace({SETTING}, 'off', 'local') \
             WHEN {asked} = {applied} OR {SETTING} = 'remote_apply' THEN 'remote_apply' \
             ELSE 'on' END)"
        )
    }

    /// Gives the transaction the [sufficient](Self::sufficient_sql) setting. Its value is empty text.
    pub(crate) fn raise_sql(asked: &str) -> String {
        format!("left(set_config('synchronous_commit', {}, true), 0)", Self::sufficient_sql(asked))
    }
}
