//! The watch's decisions: when work leaves a node or a link. Slow is not dead, so each takes evidence.
//!
//! A [`Survey`] holds what has been seen of a cluster's nodes. A [`Wait`] is one piece of work that
//! has had no answer, and judges it by the survey and by what its server shows of its backends.

mod evidence;
mod rival;
mod survey;
mod wait;

pub use evidence::{Activity, Backend, BackendState, Departure, Identity, Link, Sighting};
pub use survey::{Findings, Survey};
pub use wait::{Awaiting, PATIENCE, Wait};
