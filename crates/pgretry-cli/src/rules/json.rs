//! The rules as data, from which a program in any language can make the same decisions.

use pgretry_core::Rule;
use serde_json::{Value, json};

use super::table::Table;

/// Goes up when a reader of the old format would decide wrongly. New rules do not change it.
const VERSION: u32 = 1;

const STEPS: [&str; 10] = [
    "An entry of `sqlstates` covers a code if it is `*`, the code itself, or the code's first two characters.",
    "An entry of `messages` fits if, with both in lower case, its parts between `*` occur in the primary message in that order. No other character is special. DETAIL, HINT and CONTEXT are not searched. If the rule has `from_gateway`, the first part must start the message, and the error must have no CONTEXT.",
    "A rule matches if one of its `sqlstates` covers the code, and its `messages` are empty or one of them fits. Take the first match in `rules`; the last rule matches every error.",
    "A rule in `rules` also matches if an entry of `by_context` names it and applies: its `when` holds and none of its `unless` does. Conditions are as for `doubts`, with two more fields, `has_context` and `last_context_line` (the whole last line of CONTEXT, in any letter case).",
    "If the first match has `discard_connection` and an entry of `replacements` applies, the rule that the entry names counts as the first match.",
    "The first match gives `class`, `at_commit` and `discard_connection`. After severity FATAL or PANIC, always discard the connection.",
    "If an entry of `custom_rules` matches, the first one replaces the rule's `id` and `class`, and nothing else.",
    "`rolled_back` becomes `in_doubt` if any of `doubts` applies: its `when` holds and none of its `unless` does. A condition holds if all of its fields do: `fatal` (the severity is FATAL or PANIC), `engine`, `sqlstates` (one covers the code), `message_starts_with` (in this letter case), `mentions` (one occurs in the primary message or in DETAIL, in lower case).",
    "An error without a SQLSTATE takes its entry in `client_rules`, by `id`.",
    "Before COMMIT, re-run the whole transaction if `retried_classes` has the class. At COMMIT or in an autocommit statement, do so only if `at_commit` is `rolled_back`, or it is `in_doubt` and the work is idempotent or proved not to have committed.",
];

pub(super) fn document(table: &Table<'_>) -> Value {
    let custom = |rule: &&Rule| {
        json!({
            "id": rule.id(),
            "sqlstates": rule.sqlstates().collect::<Vec<_>>(),
            "messages": rule.messages().collect::<Vec<_>>(),
            "class": rule.class().as_str(),
        })
    };
    let built_in = |rule: &&Rule| {
        let mut row = custom(rule);
        row["at_commit"] = rule.at_commit().as_str().into();
        row["discard_connection"] = rule.spends_connection().into();
        row["from_gateway"] = rule.is_from_gateway().into();
        row["cause"] = rule.cause().into();
        row["check"] = rule.check().into();
        row
    };
    json!({
        "version": VERSION,
        "pgretry": env!("CARGO_PKG_VERSION"),
        "steps": STEPS,
        "retried_classes": ["conflict", "transient"],
        "custom_rules": table.custom.iter().map(custom).collect::<Vec<_>>(),
        "rules": table.server.iter().map(built_in).collect::<Vec<_>>(),
        "client_rules": table.client.iter().map(built_in).collect::<Vec<_>>(),
        "by_context": [{
            "rule": "internal_version_mismatch",
            "why": "YugabyteDB adds this line to an error that it meets with a stale catalog.",
            "when": {
                "sqlstates": ["XX000"],
                "last_context_line": "Catalog Version Mismatch: A DDL occurred while processing this query. Try again.",
            },
            "unless": [{ "mentions": ["corrupt"] }],
        }, {
            "rule": "remote_connection",
            "why": "A function or a foreign table raised it on a living server. A pooler sends no CONTEXT.",
            "when": { "engine": "postgresql", "sqlstates": ["08"], "has_context": true },
            "unless": [{ "fatal": true }],
        }],
        "replacements": [{
            "rule": "remote_connection",
            "why": "A statement raised the code, so it says nothing of this connection.",
            "when": {
                "engine": "postgresql",
                "sqlstates": ["08", "25P03", "53300", "57P01", "57P02", "57P03", "57P05"],
                "has_context": true,
            },
            "unless": [{ "fatal": true }],
        }],
        "doubts": doubts(),
    })
}

/// What `Policy::judge` adds to the table. A test holds the two together.
pub(super) fn doubts() -> Vec<Value> {
    vec![
        json!({
            "why": "The server ended the session, perhaps after it had committed.",
            "when": { "fatal": true },
            "unless": [],
        }),
        json!({
            "why": "The commit may have gone through before time ran out.",
            "when": {
                "sqlstates": ["40001", "YB001"],
                "mentions": ["expire", "expiry", "timeout", "timed out", "deadline", "unknown transaction"],
            },
            "unless": [],
        }),
        json!({
            "why": "lock_timeout is a signal, which the server may only notice after it has committed.",
            "when": { "sqlstates": ["55P03"] },
            "unless": [{ "message_starts_with": "could not obtain lock" }],
        }),
        json!({
            "why": "Under a PGD commit scope, other nodes may have committed.",
            "when": { "mentions": ["commit scope", "commit_scope"] },
            "unless": [],
        }),
        json!({
            "why": "Citus commits on the worker before the coordinator looks for this conflict.",
            "when": { "engine": "citus", "sqlstates": ["40001", "YB001"], "mentions": ["during commit"] },
            "unless": [],
        }),
        json!({
            "why": "On PGD, any timeout may be a commit scope's.",
            "when": { "engine": "pgd", "mentions": ["timeout", "timed out"] },
            "unless": [],
        }),
        json!({
            "why": "EDB documents no code for a commit-scope timeout, so only well-known errors are believed.",
            "when": { "engine": "pgd" },
            "unless": [
                { "sqlstates": ["40001"], "message_starts_with": "could not serialize" },
                { "sqlstates": ["40P01", "0A", "21", "22", "23", "25", "2D", "3B", "42", "P0"] },
            ],
        }),
    ]
}
