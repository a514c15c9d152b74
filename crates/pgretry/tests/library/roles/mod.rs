//! Roles, tenants and privileges, and whose code a login runs.

mod changing_roles;
mod hardened_catalogs;
mod hidden_activity;
mod live_rows;
mod look_alikes;
mod tenants;
mod trust;
mod without_grants;
