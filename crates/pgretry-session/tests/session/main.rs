//! The crate through its public functions.

mod fuzz;
mod rig;
mod scripts;
mod simulation;
