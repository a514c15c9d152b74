//! pgretry's tables: installing, migrating and pruning them, and their stored formats.

mod expiry;
pub(crate) mod formats;
mod install;
mod locked_tables;
mod migration;
mod pruning;
mod read_only_nodes;
mod replaced_tables;
