//! pgretry's tables in one database: installing them, the server's clock, and pruning.

mod expired;
mod grants;
mod info;
mod install;
mod installed;
mod prune_schedule;
mod replays;
mod role;
mod routines;
mod state;
mod tables;
mod witness_choice;

pub(crate) use expired::count_expired;
pub use grants::grant_sql;
pub(crate) use grants::{check_grantee, grant, grants_for, missing_grants, refuse_unreadable};
pub(crate) use info::DatabaseInfo;
pub use install::install_sql;
pub(crate) use install::install_tables;
pub(crate) use installed::{Installation, Installed};
use prune_schedule::PruneSchedule;
use replays::LoggedReplays;
pub(crate) use role::{CALLERS_ROLE, assume_role_sql, leave_role_sql, restore_role_sql};
pub(crate) use routines::{KEY_LOST, KEY_TAKEN};
pub(crate) use state::Database;
pub(crate) use tables::{LEDGER_REPLACED, TOKEN_EXPIRED, Tables, is_missing};
pub(crate) use witness_choice::{Chosen, check_quorum, choose_witness, default_scope, named_scope};
