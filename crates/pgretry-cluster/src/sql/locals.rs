//! The application's settings and role, in BEGIN's message.

use super::begin::Begin;
use super::text::literal;
use crate::error::{FailureKind, Fault, FaultKind};
use crate::settings::{LocalValue, Locals};

/// Both have passed `Locals::check`. `set_config` would take the transaction's snapshot, which
/// `SET` does not. Call it before [`Begin::limit`].
pub fn add_locals(begin: &mut Begin, of_db: &Locals, of_call: &Locals) {
    let inherited = of_db.settings().flatten().filter(|(name, _)| !of_call.has(name));
    for (name, value) in inherited.chain(of_call.settings().flatten()) {
        let value = match value {
            LocalValue::Text(text) => literal(text),
            LocalValue::Names(names) => Vec::from_iter(names.iter().map(|n| literal(n))).join(", "),
            LocalValue::Timeout(timeout) => {
                begin.own_timeouts.push((name.to_owned(), timeout));
                if timeout.is_zero() { 0 } else { Begin::millis(timeout) }.to_string()
            }
        };
        // In quotes, since a word of it may be a keyword, as in `app.user`.
        begin.locals += &format!("SET LOCAL \"{}\" = {value};", name.replace('.', "\".\""));
    }
    if let Some(role) = of_call.role.as_ref().or(of_db.role.as_ref()) {
        begin.set("role", role);
    }
    begin.may_be_refused |= !(of_db.is_empty() && of_call.is_empty());
}

/// Explains an error of BEGIN's message. It is not `Setup`, which would have the node read again
/// for each call of one tenant whose role is missing.
pub fn blame_locals(fault: Fault, has_locals: bool) -> Fault {
    let why = "the server refused a setting of `set_local`, or the `role`, so the work did not run";
    let is_refusal =
        |code: &str| ["22", "42", "55", "0A"].iter().any(|class| code.starts_with(class));
    if has_locals && fault.kind == FaultKind::Server && fault.sqlstate().is_some_and(is_refusal) {
        fault.blaming(FailureKind::Rejected, why)
    } else {
        fault
    }
}
