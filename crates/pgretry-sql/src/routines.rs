//! What calling a routine may do.

use super::effects::Effects;
use super::token::{Kind, Token};

/// Keywords that a parenthesis may follow, and common routines that change nothing, though some
/// are volatile. No catalog is asked about them.
const HARMLESS: &str = " all and any array as avg between by case cast char character \
    clock_timestamp coalesce conflict count decimal distinct else except exists \
    extract filter from gen_random_uuid greatest group having in intersect join lateral least like \
    limit lower materialized max min not now nullif numeric offset on or over \
    pg_advisory_unlock_all pg_database_size pg_indexes_size pg_is_in_recovery pg_relation_size \
    pg_sleep pg_table_size pg_total_relation_size random returning row select set some sum then \
    timeofday timestamp union upper using uuidv4 uuidv7 values varchar when where ";

const EXTERNAL: &str = " lo_export lo_import pg_cancel_backend pg_copy_logical_replication_slot \
    pg_copy_physical_replication_slot pg_create_restore_point pg_drop_replication_slot \
    pg_file_rename pg_file_unlink pg_file_write pg_logical_emit_message \
    pg_logical_slot_get_binary_changes pg_logical_slot_get_changes pg_promote pg_reload_conf \
    pg_replication_origin_advance pg_replication_slot_advance pg_rotate_logfile pg_switch_wal \
    pg_terminate_backend setval ";

/// These also leave something that belongs to the session, or can: a slot may be temporary.
const EXTERNAL_AND_HELD: &str = " dblink_connect dblink_connect_u pg_backup_start pg_backup_stop \
    pg_create_logical_replication_slot pg_create_physical_replication_slot \
    pg_replication_origin_session_setup pg_start_backup pg_stop_backup ";

/// The server keeps this many bytes of a name.
pub(super) const MAX_NAME_LEN: usize = 63;

/// What is known of a routine without the catalog.
pub(super) fn built_in(name: &str) -> Option<Effects> {
    let listed = |list: &str| {
        let is_word =
            |at: usize| list[..at].ends_with(' ') && list[at + name.len()..].starts_with(' ');
        list.match_indices(name).any(|(at, _)| is_word(at))
    };
    let is_lock = name.starts_with("pg_advisory_") || name.starts_with("pg_try_advisory_");
    let external = Effects::WRITES | Effects::EXTERNAL | Effects::STANDS_ALONE;
    Some(match name {
        _ if listed(HARMLESS) => Effects::empty(),
        _ if listed(EXTERNAL_AND_HELD) => external | Effects::PINS_FOR_GOOD,
        _ if listed(EXTERNAL) || name.starts_with("dblink") => external,
        _ if is_lock && name.contains("_unlock") => Effects::UNLOCKS,
        _ if is_lock && name.contains("_xact_") => Effects::SHOWS_LOCK,
        _ if is_lock => Effects::SHOWS_LOCK | Effects::HOLDS_LOCK,
        "currval" | "lastval" => Effects::RECALLS_SEQUENCE,
        "current_setting" | "pg_show_all_settings" => Effects::READS_SETTINGS,
        "pg_notify" => Effects::NOTIFIES,
        "yb_servers" => Effects::LISTS_NODES,
        "setseed" => Effects::PINS_FOR_GOOD,
        _ => return None,
    })
}

/// A name as the server takes it.
pub(super) fn name_of(token: &Token<'_>) -> Option<Vec<u8>> {
    let mut name: Vec<u8> = match (token.kind, token.text) {
        (Kind::Word, text) => text.to_ascii_lowercase(),
        (Kind::QuotedName, [b'"', inner @ .., b'"']) => {
            let mut is_second_quote = false;
            let keeps = |byte: &u8| {
                is_second_quote = *byte == b'"' && !is_second_quote;
                *byte != b'"' || is_second_quote
            };
            inner.iter().copied().filter(keeps).collect()
        }
        _ => return None,
    };
    if name.len() > MAX_NAME_LEN {
        let end =
            str::from_utf8(&name).map_or(MAX_NAME_LEN, |n| n.floor_char_boundary(MAX_NAME_LEN));
        name = name[..end].to_vec();
    }
    Some(name)
}

/// What the calls among `tokens` may do. `other` is asked about each routine that is not built in.
pub(super) fn of_calls<'a>(
    tokens: impl Iterator<Item = Token<'a>> + Clone,
    other: &mut dyn FnMut(&str) -> Effects,
) -> Effects {
    let mut names_process = false;
    let effects = of_each_call(tokens.clone(), other, &mut names_process);
    if names_process && may_show_process_id(tokens) {
        effects | Effects::PINS_AT_ONCE
    } else {
        effects
    }
}

pub(super) fn of_each_call<'a>(
    mut tokens: impl Iterator<Item = Token<'a>> + Clone,
    other: &mut dyn FnMut(&str) -> Effects,
    names_process: &mut bool,
) -> Effects {
    let mut effects = Effects::empty();
    let (mut previous, mut names_table, mut updates) = (None::<Token<'a>>, false, false);
    while let Some(token) = tokens.next() {
        if token.is("(") && !names_table {
            let name = previous.as_ref().and_then(name_of).unwrap_or_default();
            effects |= match &*String::from_utf8_lossy(&name) {
                "" => Effects::empty(),
                "set_config" if is_local(tokens.clone()) => Effects::SWITCHES_ROLE,
                "set_config" => Effects::PINS,
                "pg_backend_pid" => {
                    *names_process = true;
                    Effects::empty()
                }
                name => built_in(name).unwrap_or_else(|| other(name)),
            };
        }
        // Updating this view is another way to call `set_config`.
        updates |= token.is("UPDATE");
        if token.is_any(&["pg_settings", "\"pg_settings\""]) {
            effects |= if updates { Effects::PINS } else { Effects::READS_SETTINGS };
        }
        // In `INSERT INTO schema.name (columns)`, nothing is called.
        names_table = previous.is_some_and(|previous| {
            previous.is_any(&["INTO", "COPY"])
                || (names_table && (previous.is(".") || token.is(".")))
        }) && !token.is("(");
        previous = Some(token);
    }
    effects
}

/// Whether `pg_backend_pid()` is used for more than to pick or leave out the session's own row of a
/// view. Whoever has the id would be left with that of a dead process after a reconnect.
fn may_show_process_id<'a>(tokens: impl Iterator<Item = Token<'a>>) -> bool {
    let mut is_in_list = false;
    let mut lists_id = false;
    let mut previous = None::<Token<'a>>;
    for token in tokens.filter(|token| !token.is_any(&["pg_catalog", "."])) {
        let follows = |words| previous.is_some_and(|previous| previous.is_any(words));
        if token.is("pg_backend_pid")
            && !follows(&["<>", "!="])
            && (lists_id || is_in_list || !follows(&["="]))
        {
            return true;
        }
        is_in_list = token.is("SELECT") || (is_in_list && !token.is("FROM"));
        lists_id |= is_in_list && (token.is("pid") || (token.is("*") && !follows(&["("])));
        previous = Some(token);
    }
    false
}

/// Whether these two words end FOR UPDATE, FOR NO KEY UPDATE, FOR SHARE or FOR KEY SHARE.
pub(super) fn is_locking(first: &Token<'_>, second: &Token<'_>) -> bool {
    second.is_any(&["UPDATE", "SHARE"]) && first.is_any(&["FOR", "KEY"])
}

/// Whether the arguments of a `set_config` plainly end in `true`.
fn is_local<'a>(arguments: impl Iterator<Item = Token<'a>>) -> bool {
    // The limit keeps nested calls from taking quadratic time.
    const MAX_TOKENS: usize = 64;
    let (mut depth, mut after_comma, mut ends_in_true) = (0, false, false);
    for token in arguments.take(MAX_TOKENS) {
        match token.text {
            b")" if depth == 0 => return ends_in_true,
            b")" => depth -= 1,
            b"(" => depth += 1,
            _ => {}
        }
        ends_in_true = after_comma && token.is("true");
        after_comma = token.is(",");
    }
    false
}

/// What stands between a string's quotes, with its escapes as they are.
pub(super) fn unquoted<'a>(token: &Token<'a>) -> Option<&'a [u8]> {
    let text = token.text;
    let after =
        |quote, from: usize| Some(from + text.get(from..)?.iter().position(|b| *b == quote)? + 1);
    let (start, closing) = match token.kind {
        Kind::String | Kind::Continuation => (after(b'\'', 0)?, 1),
        Kind::DollarString => after(b'$', 1).map(|tag| (tag, tag))?,
        _ => return None,
    };
    text.get(start..text.len().checked_sub(closing)?)
}
