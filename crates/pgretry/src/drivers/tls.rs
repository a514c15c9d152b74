//! Telling a TLS error that will pass from one that will not.

use std::error::Error as StdError;

use pgretry_cluster::error::{Fault, FaultKind};

/// Some TLS libraries report a cut in the handshake as they do a bad certificate.
pub(super) fn tls_fault(error: &(dyn StdError + 'static)) -> Fault {
    let chain = std::iter::successors(Some(error), |&error| error.source()).take(8);
    let text: String = chain.map(|error| error.to_string().to_lowercase()).collect();
    let lasting = ["certificate", "not support", "without tls", "no tls", "alert", "name"];
    Fault::new(if lasting.iter().any(|word| text.contains(word)) {
        FaultKind::Refused
    } else {
        FaultKind::Lost
    })
}
