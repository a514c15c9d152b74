//! What tests know of pgretry's own tables and SQL.

use pgretry::Witness;
use pgretry_lab::{Point, Relay, wait_until};

/// All of pgretry's tables.
pub const TABLES: [&str; 3] = ["installation", "commit_ledger", "idempotency_keys"];

/// Markers go through the function, or do without it.
pub const WITHOUT_ROUTINES: [&str; 2] = ["", "DROP FUNCTION mark_token"];

/// Only the claim of a key sends this.
pub const CLAIM: &str = "AS pgretry_claim";

/// Where a witness is asked.
pub fn question(witness: Witness) -> Point {
    Point::statement(if witness == Witness::Xid {
        "pg_xact_status("
    } else {
        "ON CONFLICT (expires"
    })
}

/// Waits until a recording relay has passed on this many claims of a key.
pub async fn wait_for_claims(relay: &Relay, count: usize) {
    let claims = || relay.statements().iter().filter(|sql| sql.contains(CLAIM)).count();
    wait_until("the key is claimed", async || claims() >= count).await.unwrap();
}
