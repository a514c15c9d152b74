//! pgretry's tables in one database: installing them, the server's clock, and pruning.

mod expired;
mod grants;
mod info;
mod install;
mod installed;
mod protection;
mod prune_schedule;
mod role;
mod routines;
mod script;
mod state;
mod tables;
mod trust;
mod witness_choice;

pub(crate) use expired::count_expired;
pub use grants::grant_sql;
pub(crate) use grants::{grant, grants_for, missing_grants, refuse_unreadable};
pub(crate) use info::DatabaseInfo;
pub(crate) use install::Installer;
pub(crate) use installed::{Installation, Installed};
pub(crate) use protection::CLAIM_SECRET;
use prune_schedule::PruneSchedule;
pub(crate) use role::{assume_role_sql, leave_role_sql, restore_role_sql};
pub use script::install_sql;
pub(crate) use state::Database;
pub(crate) use tables::{
    LEDGER_REPLACED, TOKEN_EXPIRED, Tables, VERSION, check_role_name, is_missing,
};
pub(crate) use trust::Trust;
pub(crate) use witness_choice::{Chosen, check_quorum, choose_witness, default_scope, named_scope};
