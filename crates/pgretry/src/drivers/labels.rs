//! What the text of a tokio-postgres error says of its connection.

use pgretry_cluster::error::FaultKind;

/// tokio-postgres keeps the kind of an error private, and diesel-async keeps only its text.
pub(super) fn kind_by_label(label: &str) -> FaultKind {
    const LOST: [&str; 5] = [
        "connection closed",
        "error communicating with the server",
        "error connecting to server",
        "timeout waiting for server",
        "unexpected message from server",
    ];
    if LOST.iter().any(|lost| label.starts_with(lost)) {
        FaultKind::Lost
    } else {
        FaultKind::Application
    }
}
