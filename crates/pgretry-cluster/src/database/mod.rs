//! pgretry's tables in one database: installing them, the server's clock, and pruning.

mod expired;
mod grants;
mod info;
mod install;
mod installed;
mod key_row;
mod protection;
mod prune_schedule;
mod role;
mod routines;
mod script;
mod state;
mod tables;
mod trust;
mod witness_choice;

pub use expired::count_expired;
pub use grants::{grant, grant_sql, grants_for, missing_grants, refuse_unreadable};
pub use info::DatabaseInfo;
pub use install::Installer;
pub(crate) use installed::{Installation, Installed};
pub(crate) use key_row::{KEY_COLUMNS, fill_on_conflict_sql, key_values_sql};
use prune_schedule::PruneSchedule;
pub(crate) use role::{assume_role_sql, leave_role_sql, restore_role_sql};
pub use script::install_sql;
pub use state::Database;
pub use tables::{DEFAULT_SCHEMA, Tables, VERSION, check_role_name};
pub(crate) use tables::{LEDGER_REPLACED, TOKEN_EXPIRED, is_missing};
pub(crate) use trust::Trust;
pub use witness_choice::{
    Chosen, CommitFacts, check_quorum, choose_witness, default_scope, named_scope,
};
