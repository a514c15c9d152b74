//! The verbs, their options, and what a closure or its caller may do.

mod abandoned_calls;
mod autocommit;
mod dropping;
mod ended_transactions;
mod errors;
mod guard;
mod nesting;
mod options;
mod partial_commits;
mod second_db;
