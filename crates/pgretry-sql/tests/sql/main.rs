//! The crate through its public functions.

mod control;
mod fuzz;
mod lexer;
mod partial_commit;
mod shape;
mod templates;
