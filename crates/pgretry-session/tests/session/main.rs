//! The crate through its public functions.

mod fuzz;
mod scripts;
mod simulation;
mod support;
