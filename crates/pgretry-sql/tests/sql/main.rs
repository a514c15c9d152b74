//! The crate through its public functions.

mod lexer;
mod partial_commit;
mod shape;
