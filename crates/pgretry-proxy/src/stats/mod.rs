//! What the proxy has done, for metrics, the log and the summary.

mod counters;
mod key_report;
mod tickets;

pub use counters::Stats;
pub(crate) use counters::{Counters, FailureCategory};
pub(crate) use key_report::KeyReport;
pub(crate) use tickets::Tickets;
pub use tickets::{Settled, TicketStatus};
