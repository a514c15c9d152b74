//! The built-in rules. The first that matches wins, so narrow rules stand before wide ones.

use std::borrow::Cow;

use super::gateways;
use super::rule::AtCommit::{self, Committed, InDoubt, RolledBack};
use super::rule::Class::{self, Conflict, Permanent, Transient, Unfamiliar};
use super::rule::{Patterns, Rule};
use super::server_error::ServerError;
use crate::engine::Engine;

pub(super) const STALE_PLAN: &str = "stale_prepared_statement";
pub(super) const LOST_STATEMENT: &str = "lost_prepared_statement";
const REMOTE_CONNECTION: &str = "remote_connection";
const STALE_CATALOG: &str = "internal_version_mismatch";

pub(super) static SERVER: &[Rule] = &[
    // Conflicts
    rule(
        "transaction_expired",
        (
            "40001",
            &[
                "transaction*expired",
                "operation expired",
                "expired or aborted",
                "unknown transaction, could be recently aborted",
            ],
        ),
        (Conflict, InDoubt, USABLE),
        "YugabyteDB no longer knows the transaction: it lost a conflict, missed its heartbeats, or has already finished.",
        "Look for contention, and for pauses or overload that delay heartbeats.",
    ),
    rule(
        "schema_version_mismatch",
        ("40001", &["schema version mismatch"]),
        (Conflict, RolledBack, USABLE),
        "DDL changed a table while the statement ran.",
        "Look for migrations that ran at the same time.",
    ),
    rule(
        "catalog_version_mismatch",
        (
            "40001",
            &[
                "catalog version mismatch",
                "catalog snapshot used for this transaction has been invalidated",
            ],
        ),
        (Conflict, RolledBack, USABLE),
        "DDL changed the catalog while the transaction ran.",
        "Look for migrations that ran at the same time.",
    ),
    rule(
        "restart_read",
        ("40001", &["restart read required"]),
        (Conflict, RolledBack, USABLE),
        "A read met a write so recent that the nodes' clocks cannot order the two.",
        "Look for clock skew, and for long reads of rows that change often.",
    ),
    rule(
        "higher_priority_conflict",
        ("40001", &["conflicts with higher priority transaction"]),
        (Conflict, RolledBack, USABLE),
        "A transaction of higher priority wanted the same rows.",
        "Look for hot keys and long transactions.",
    ),
    rule(
        "try_again",
        ("40001", &["operation failed. try again"]),
        (Conflict, RolledBack, USABLE),
        "YugabyteDB's storage layer refused the operation because of a conflict.",
        "Look for hot keys and long transactions.",
    ),
    rule(
        "restart_transaction",
        ("40001", &["restart transaction"]),
        (Conflict, RolledBack, USABLE),
        "CockroachDB could not order the transaction among the others.",
        "Look for hot keys and long transactions.",
    ),
    rule(
        "recovery_conflict",
        ("40001 40P01", &["conflict with recovery"]),
        (Conflict, RolledBack, USABLE),
        "A standby had to replay changes that the query was in the way of.",
        "Look at hot_standby_feedback and max_standby_streaming_delay.",
    ),
    rule(
        "serialization_failure",
        ("40001", &[]),
        (Conflict, RolledBack, USABLE),
        "The transaction conflicted with a concurrent one.",
        "Look for hot keys and long transactions.",
    ),
    rule(
        "deadlock",
        ("40P01", &[]),
        (Conflict, RolledBack, USABLE),
        "Transactions waited for each other's locks.",
        "Take locks in the same order everywhere; the server's log names the statements.",
    ),
    rule(
        "yb_transaction_aborted",
        ("YB001", &[]),
        (Conflict, RolledBack, USABLE),
        "YugabyteDB aborted the transaction after a conflict or missed heartbeats.",
        "Look for hot keys and long transactions.",
    ),
    rule(
        "yb_restart_read",
        ("YB002", &[]),
        (Conflict, RolledBack, USABLE),
        "A read met a write so recent that the nodes' clocks cannot order the two.",
        "Look for clock skew, and for long reads of rows that change often.",
    ),
    rule(
        "yb_conflict",
        ("YB003", &[]),
        (Conflict, RolledBack, USABLE),
        "The transaction conflicted with a concurrent one.",
        "Look for hot keys and long transactions.",
    ),
    // No source confirms this code, so the words must agree.
    rule(
        "yb_deadlock",
        ("YB004", &["deadlock detected"]),
        (Conflict, RolledBack, USABLE),
        "Transactions waited for each other's locks.",
        "Take locks in the same order everywhere; the server's log names the statements.",
    ),
    rule(
        STALE_PLAN,
        ("0A000", &["cached plan must not change result type"]),
        (Conflict, RolledBack, SPENT),
        "A schema change altered the columns that a prepared statement returns.",
        "Look for migrations that ran at the same time, and name the columns in place of SELECT *.",
    ),
    rule(
        LOST_STATEMENT,
        ("26000", &[]),
        (Conflict, RolledBack, SPENT),
        "The session lacks a statement that the driver prepared: a pooler changed the server connection, or something deallocated it.",
        "Behind a transaction pooler, use PgBouncer 1.21 or later with max_prepared_statements above 0, or no named statements.",
    ),
    // Transient errors
    rule(
        "idle_in_transaction_timeout",
        ("25P03", &[]),
        (Transient, InDoubt, SPENT),
        "The transaction sat idle for longer than idle_in_transaction_session_timeout.",
        "Look for slow work between the statements of a transaction.",
    ),
    rule(
        "admin_shutdown",
        ("57P01", &[]),
        (Transient, InDoubt, SPENT),
        "The server is shutting down, or someone terminated the session.",
        "Look for restarts, failovers and calls of pg_terminate_backend.",
    ),
    rule(
        "crash_shutdown",
        ("57P02", &[]),
        (Transient, InDoubt, SPENT),
        "A server process crashed, and the server is restarting.",
        "Look in the server's log for the crash, and for the out-of-memory killer.",
    ),
    rule(
        "cannot_connect_now",
        ("57P03", &[]),
        (Transient, InDoubt, SPENT),
        "The server is starting, stopping or recovering.",
        "Look for restarts and failovers.",
    ),
    rule(
        "idle_session_timeout",
        ("57P05", &[]),
        (Transient, InDoubt, SPENT),
        "The session sat idle for longer than idle_session_timeout.",
        "Set the pool's idle limit below the server's.",
    ),
    at_capacity(rule(
        "too_many_connections",
        ("53300", &[]),
        (Transient, InDoubt, SPENT),
        "The server has no connection slot left.",
        "Compare the sum of all pool sizes with max_connections.",
    )),
    rule(
        "connection_rate_exceeded",
        ("53400", &["unable to accept connection, rate exceeded"]),
        (Transient, InDoubt, SPENT),
        "Aurora DSQL limits how fast connections are opened.",
        "Keep connections open for longer.",
    ),
    rule(
        "ambiguous_result",
        ("40003", &[]),
        (Transient, InDoubt, USABLE),
        "The server cannot tell whether the statement completed.",
        "Look for node failures and network faults inside the cluster.",
    ),
    rule(
        "range_unavailable",
        ("58C00 58C01", &[]),
        (Transient, InDoubt, USABLE),
        "CockroachDB could not reach a range or another node.",
        "Look for node failures and network faults inside the cluster.",
    ),
    rule(
        "pooler_queue_timeout",
        ("08P01", &["query_wait_timeout", "query_timeout"]),
        (Transient, InDoubt, SPENT),
        "The request waited too long in PgBouncer for a server connection.",
        "Look at PgBouncer's pool size, and for long transactions.",
    ),
    rule(
        "pooler_unavailable",
        (
            "08P01",
            &[
                "server shutting down",
                "pooler is shutting down",
                "server login has been failing",
                "pgbouncer cannot connect to server",
                "client_login_timeout",
                "the database system is",
                "database removed",
                "database \"*\" is disabled",
                "database configuration changed",
                "suspend_timeout",
            ],
        ),
        (Transient, InDoubt, SPENT),
        "PgBouncer is stopping or cannot reach the server, or an operator has taken the database out of service.",
        "Look at PgBouncer's log and at the server behind it.",
    ),
    at_capacity(rule(
        "pooler_full",
        (
            "08P01",
            &[
                "no more connections allowed",
                "client connections exceeded",
                "too many clients",
                "too many connections for",
                "remaining connection slots are reserved",
            ],
        ),
        (Transient, InDoubt, SPENT),
        "PgBouncer, or the server behind it, has no connection slot left.",
        "Compare the sum of all pool sizes with max_client_conn, and PgBouncer's pools with max_connections.",
    )),
    rule(
        "pooler_timeout",
        ("08P01", &["client_idle_timeout", "transaction timeout", "query timeout"]),
        (Transient, InDoubt, SPENT),
        "One of PgBouncer's time limits closed the connection.",
        "Look at PgBouncer's timeouts, and for slow statements.",
    ),
    rule(
        "pooler_lost_server",
        ("08P01", &["server conn crashed"]),
        (Transient, InDoubt, SPENT),
        "PgBouncer lost its connection to the server.",
        "Look at PgBouncer's log and at the server behind it.",
    ),
    gateway_rule(
        "gateway_refused",
        ("XX000 58000 08004", gateways::REFUSED),
        Permanent,
        "A pooler or gateway refused the login: it does not know the tenant, user or database, or does not admit this client.",
        "Look at the host, the user, the password and the TLS settings, and at the account's limits.",
    ),
    gateway_rule(
        "gateway_lost_server",
        ("XX000 58000", gateways::LOST_SERVER),
        Transient,
        "A pooler or gateway lost its connection to the server.",
        "Look at the pooler's log and at the server behind it.",
    ),
    gateway_rule(
        "gateway_queue_timeout",
        ("XX000 58000", gateways::QUEUE_TIMEOUT),
        Transient,
        "The request waited too long in a pooler or gateway for a server connection.",
        "Look at the pooler's pool size, at the server behind it, and for long transactions.",
    ),
    at_capacity(gateway_rule(
        "gateway_full",
        ("XX000", gateways::FULL),
        Transient,
        "A pooler or gateway takes no more clients for now.",
        "Compare the sum of all pool sizes with the pooler's limit.",
    )),
    gateway_rule(
        "gateway_unavailable",
        ("XX000 58000", gateways::UNAVAILABLE),
        Transient,
        "A pooler or gateway is stopping, or cannot reach the server.",
        "Look at the pooler's log and at the server behind it.",
    ),
    rule(
        "protocol_violation",
        ("08P01", &[]),
        (Permanent, InDoubt, SPENT),
        "The driver broke the protocol, or a pooler refused its settings.",
        "Look at the connection settings, and at prepared statements behind a pooler.",
    ),
    // The messages are those of postgres_fdw and dblink, which come without CONTEXT.
    rule(
        REMOTE_CONNECTION,
        ("08001", &["could not connect to server \"*\"", "could not establish connection"]),
        (Permanent, RolledBack, USABLE),
        "The statement could not reach another server, or a function raised a connection error. This server and the connection to it are well.",
        "Look at the foreign server, or at the function that CONTEXT names.",
    ),
    rule(
        "connection_exception",
        ("08", &[]),
        (Transient, InDoubt, SPENT),
        "The connection failed.",
        "Look for restarts, failovers and network faults.",
    ),
    // The XX000 allowlist
    rule(
        "async_write_timeout",
        ("XX000", &["WaitForAsyncWrite RPC*timed out"]),
        (Transient, InDoubt, USABLE),
        "An earlier write was not replicated in time.",
        "Look at the servers' load, queue lengths and latency.",
    ),
    rule(
        "tablet_leader_changed",
        (
            "XX000",
            &[
                "tablet leader changed*async write",
                "tablet leader moved more than once",
                "passed its deadline*not the leader",
                "passed its deadline*leader not ready to serve requests",
                "passed its deadline*rejecting because of planned step down",
                "passed its deadline*replication failed",
                "passed its deadline*leader does not have a valid lease",
            ],
        ),
        (Transient, InDoubt, USABLE),
        "A tablet's leader changed while the operation was under way.",
        "Look for leader movement, tablet splits and node restarts.",
    ),
    rule(
        "queue_past_deadline",
        ("XX000", &["call waited in the queue past", "dropped due to backpressure"]),
        (Transient, InDoubt, USABLE),
        "A tablet server was too busy to take the request in time.",
        "Look at the servers' load, queue lengths and latency.",
    ),
    rule(
        "tablet_shutting_down",
        (
            "XX000",
            &[
                "tablet peer*is shutting down",
                "service is shutting down",
                "is in TABLET_DATA_SPLIT_COMPLETED state",
            ],
        ),
        (Transient, InDoubt, USABLE),
        "A tablet was being split, moved or stopped.",
        "Look for leader movement, tablet splits and node restarts.",
    ),
    rule(
        "rpc_timeout",
        (
            "XX000",
            &[
                "RPC (request call id*timed out after",
                "timed out after deadline expired",
                "Timed out waiting kResponseSent",
            ],
        ),
        (Transient, InDoubt, USABLE),
        "A call between YugabyteDB's nodes ran out of time.",
        "Look at the servers' load, queue lengths and latency.",
    ),
    rule(
        STALE_CATALOG,
        (
            "XX000",
            &[
                "schema version mismatch",
                "catalog version mismatch",
                "catalog snapshot used for this transaction has been invalidated",
            ],
        ),
        (Transient, InDoubt, USABLE),
        "DDL changed a table or the catalog while the statement ran.",
        "Look for migrations that ran at the same time.",
    ),
    // Permanent errors
    rule(
        "read_only_transaction",
        ("25006", &[]),
        (Permanent, RolledBack, USABLE),
        "A write was sent in a read-only transaction, or to a read-only node.",
        "Fix the transaction's mode, or point the application at the primary.",
    ),
    rule(
        "aborted_transaction",
        ("25P02", &[]),
        (Permanent, RolledBack, USABLE),
        "A statement followed an error in the same transaction.",
        "Return the first error, or recover from it through a savepoint.",
    ),
    rule(
        "invalid_termination",
        ("2D000", &[]),
        (Permanent, RolledBack, USABLE),
        "COMMIT or ROLLBACK ran where it is not allowed.",
        "Fix the application's code.",
    ),
    rule(
        "invalid_savepoint",
        ("3B001", &[]),
        (Permanent, RolledBack, USABLE),
        "The savepoint does not exist.",
        "Fix the application's code.",
    ),
    rule(
        "syntax_or_access",
        ("42", &[]),
        (Permanent, RolledBack, USABLE),
        "The SQL is wrong, names something that does not exist, or needs a privilege.",
        "Fix the SQL, the schema or the grants.",
    ),
    rule(
        "data_exception",
        ("22", &[]),
        (Permanent, RolledBack, USABLE),
        "A value is invalid for its type or operation.",
        "Fix the input.",
    ),
    rule(
        "constraint_violation",
        ("23", &[]),
        (Permanent, RolledBack, USABLE),
        "The change would break a constraint.",
        "Handle it as a business error.",
    ),
    rule(
        "invalid_authorization",
        ("28", &[]),
        (Permanent, RolledBack, SPENT),
        "The server refused the login.",
        "Look at the user, the password and pg_hba.conf.",
    ),
    rule(
        "not_supported",
        ("0A", &[]),
        (Permanent, RolledBack, USABLE),
        "The server does not support the statement.",
        "Change the SQL.",
    ),
    rule(
        "lock_not_available",
        ("55P03", &[]),
        (Permanent, RolledBack, USABLE),
        "A lock was not free, under NOWAIT or within lock_timeout.",
        "Look for the holder in pg_locks. To retry it, make this rule a conflict.",
    ),
    rule(
        "query_canceled",
        ("57014", &[]),
        (Permanent, InDoubt, USABLE),
        "statement_timeout ran out, or someone cancelled the statement.",
        "Look for slow statements and lock waits.",
    ),
    rule(
        "transaction_timeout",
        ("25P04", &[]),
        (Permanent, InDoubt, SPENT),
        "The transaction ran for longer than transaction_timeout.",
        "Shorten the transaction.",
    ),
    rule(
        "raised_by_function",
        ("P0000 P0001 P0002 P0003 P0004", &[]),
        (Permanent, RolledBack, USABLE),
        "A function or trigger raised an error.",
        "Handle it as a business error.",
    ),
    rule(
        "insufficient_resources",
        ("53000 53100 53200 53400", &[]),
        (Permanent, InDoubt, USABLE),
        "The server ran out of disk, memory or a configured quota.",
        "Look at the server's disk, memory and limits.",
    ),
    rule(
        "server_fault",
        ("40000 57000 57P04 58000 58030 58P01 58P02 58P03 F0000 F0001 XX001 XX002", &[]),
        (Permanent, InDoubt, USABLE),
        "The server gave up on the transaction, lost its database, or met damaged files.",
        "Read the server's log.",
    ),
    rule(
        "statement_error",
        (
            "03000 09000 0B000 0F000 0F001 0L000 0LP01 0P000 0Z000 0Z002 10608 20000 21000 \
            24000 25000 25001 25002 25003 25004 25005 25007 25008 25P01 27000 2B000 \
            2BP01 2F000 2F002 2F003 2F004 2F005 34000 38000 38001 38002 38003 38004 39000 \
            39001 39004 39P01 39P02 39P03 3B000 3D000 3F000 40002 44000 54000 54001 54011 \
            54023 55000 55006 55P02 55P04 72000 HV",
            &[],
        ),
        (Permanent, RolledBack, USABLE),
        "The server refused the statement, and would refuse it again.",
        "Look the code up in PostgreSQL's appendix of error codes.",
    ),
    rule(
        "committed_with_failed_schema_change",
        ("XXA00", &[]),
        (Permanent, Committed, USABLE),
        "CockroachDB committed the transaction's rows, but its schema change failed.",
        "Repair the schema by hand, and do not run the transaction again.",
    ),
    // Unfamiliar errors
    rule(
        "internal_error",
        ("XX000 XXUUU", &[]),
        (Unfamiliar, InDoubt, USABLE),
        "The server met an internal error that is not known to pass.",
        "Read the server's log, and report it to the vendor if it returns.",
    ),
];

pub(super) static UNDOCUMENTED: Rule = rule(
    "undocumented_code",
    ("*", &[]),
    (Unfamiliar, InDoubt, USABLE),
    "The code is in no vendor's documentation.",
    "Find the extension, function or proxy that raises it, and add a rule for it.",
);

pub(super) static CONNECTION_LOST: Rule = rule(
    "connection_lost",
    ("", &[]),
    (Transient, InDoubt, SPENT),
    "The connection broke, or could not be made.",
    "Look for restarts, failovers and network faults.",
);

pub(super) static TIMED_OUT: Rule = rule(
    "timed_out",
    ("", &[]),
    (Transient, InDoubt, SPENT),
    "The server did not answer within one of the client's time limits.",
    "Look for lock waits, overload and network faults.",
);

pub(super) static NODE_READ_ONLY: Rule = rule(
    "node_read_only",
    ("", &[]),
    (Transient, RolledBack, SPENT),
    "The node has turned read-only, as a demoted primary does.",
    "Look for a failover, and make sure that the client knows every node.",
);

pub(super) static TOKEN_EXPIRED: Rule = rule(
    "ledger_token_expired",
    ("", &[]),
    (Transient, RolledBack, USABLE),
    "The commit reached the server after its ledger token had expired.",
    "Look for a step in the server's clock, or a client that was suspended.",
);

pub(super) static LEDGER_CHANGED: Rule = rule(
    "ledger_changed",
    ("", &[]),
    (Transient, RolledBack, USABLE),
    "The ledger that the commit's marker was meant for has been replaced, dropped, locked or denied since pgretry last looked.",
    "Look for migrations, locks and changed grants on pgretry's schema.",
);

pub(super) static UPKEEP_FAILED: Rule = rule(
    "upkeep_failed",
    ("", &[]),
    (Transient, RolledBack, USABLE),
    "One of pgretry's own look-ups failed before any work was sent.",
    "Read the error that it met, and run pgretry doctor.",
);

pub(super) static QUEUED: Rule = rule(
    "client_queue_timeout",
    ("", &[]),
    (Transient, RolledBack, USABLE),
    "The attempt's time ran out while it waited for a pooled connection or for its turn.",
    "Look at the pool's size, and for long transactions.",
);

pub(super) static APPLICATION: Rule = rule(
    "application_error",
    ("", &[]),
    (Permanent, InDoubt, USABLE),
    "The work returned an error that did not come from the server.",
    "Handle it as a business error.",
);

pub(super) static REFUSED: Rule = rule(
    "refused",
    ("", &[]),
    (Permanent, RolledBack, USABLE),
    "The client would not go on, for the reason in its message.",
    "Follow the message.",
);

/// The rules about errors that carry no SQLSTATE.
pub(super) static CLIENT: [&Rule; 9] = [
    &CONNECTION_LOST,
    &TIMED_OUT,
    &NODE_READ_ONLY,
    &TOKEN_EXPIRED,
    &LEDGER_CHANGED,
    &UPKEEP_FAILED,
    &QUEUED,
    &APPLICATION,
    &REFUSED,
];

/// The rule for `error` in `rules`, which is [`SERVER`] or a policy's copy of it.
pub(super) fn first_match<'r>(rules: &'r [Rule], error: &ServerError, engine: Engine) -> &'r Rule {
    let by_context = |rule: &Rule| rule.id() == STALE_CATALOG && error.blames_stale_catalog();
    let rule = rules.iter().find(|rule| rule.matches(error) || by_context(rule));
    // The code of a lost connection says nothing of this one, if a statement has raised it.
    let is_raised = rule.is_some_and(|rule| rule.spent) && error.is_raised_by_statement(engine);
    let raised = is_raised.then(|| rules.iter().find(|rule| rule.id() == REMOTE_CONNECTION));
    raised.flatten().or(rule).unwrap_or(&UNDOCUMENTED)
}

/// The state that an error leaves its connection in.
const SPENT: bool = true;
const USABLE: bool = false;

const fn rule(
    id: &'static str,
    (codes, messages): (&'static str, &'static [&'static str]),
    (class, at_commit, spent): (Class, AtCommit, bool),
    cause: &'static str,
    check: &'static str,
) -> Rule {
    Rule {
        id: Cow::Borrowed(id),
        codes: Cow::Borrowed(codes),
        patterns: Patterns::BuiltIn(messages),
        class,
        at_commit,
        spent,
        from_gateway: false,
        at_capacity: false,
        cause,
        check,
    }
}

/// Marks a rule about a server that is up, but has no connection slot left.
const fn at_capacity(mut rule: Rule) -> Rule {
    rule.at_capacity = true;
    rule
}

/// A gateway cannot know what became of a commit that it had passed on.
const fn gateway_rule(
    id: &'static str,
    matches: (&'static str, &'static [&'static str]),
    class: Class,
    cause: &'static str,
    check: &'static str,
) -> Rule {
    let mut rule = rule(id, matches, (class, InDoubt, SPENT), cause, check);
    rule.from_gateway = true;
    rule
}
