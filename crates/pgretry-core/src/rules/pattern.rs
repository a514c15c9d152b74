//! Matching codes and messages, in time linear in the message.

/// Whether the parts of `pattern` between its stars occur in `lowercase_text`, in order.
pub(super) fn occurs_in(pattern: &str, lowercase_text: &str) -> bool {
    let pattern = pattern.to_lowercase();
    let mut parts = pattern.split('*');
    parts.try_fold(lowercase_text, |rest, part| Some(rest.split_once(part)?.1)).is_some()
}

/// Whether `code`, which is a SQLSTATE, a class or `*`, covers `sqlstate`.
pub(super) fn covers(code: &str, sqlstate: &str) -> bool {
    code == "*" || (sqlstate.len() == 5 && sqlstate.starts_with(code))
}
