//! Errors as the vendors' documents, sources and bug reports word them.

use pgretry_core::*;

use crate::handling::{CONFLICT, PERMANENT_IN_DOUBT, TRANSIENT, assert_handled, handled};
use crate::support::{Bench, failure, judge, secs};

handled! { Yugabyte;
    yb001_that_speaks_of_expiry_is_in_doubt: "YB001", "current transaction is expired or aborted" => "yb_transaction_aborted", CONFLICT_IN_DOUBT;
    other_yb001_is_a_conflict: "YB001", "Transaction aborted" => "yb_transaction_aborted", CONFLICT;
    yb002_is_a_conflict: "YB002", "Restart read required" => "yb_restart_read", CONFLICT;
    yb003_is_a_conflict: "YB003", "could not serialize access due to concurrent update" => "yb_conflict", CONFLICT;
    yb_deadlock_is_a_conflict: "YB004", "deadlock detected" => "yb_deadlock", CONFLICT;
    yb004_is_believed_only_in_those_words: "YB004", "something else" => "undocumented_code", UNFAMILIAR;
    old_snapshot_is_returned: "72000", "Snapshot too old" => "statement_error", PERMANENT;
    operation_expired_is_in_doubt: "40001", "Error during commit: Operation expired: Transaction expired" => "transaction_expired", CONFLICT_IN_DOUBT;
    expired_or_aborted_is_in_doubt: "40001", "Transaction 5d1c expired or aborted by a conflict" => "transaction_expired", CONFLICT_IN_DOUBT;
    prefixes_and_suffixes_do_not_hide_a_message: "40001", "All transparent retries exhausted. Restart read required (query layer retry isn't possible)" => "restart_read", CONFLICT;
}

handled! { Cockroach;
    cockroach_restart_is_a_conflict: "40001", "restart transaction: TransactionRetryWithProtoRefreshError" => "restart_transaction", CONFLICT;
    ambiguous_result_is_in_doubt: "40003", "result is ambiguous" => "ambiguous_result", TRANSIENT;
    unavailable_range_is_transient: "58C00", "range unavailable" => "range_unavailable", TRANSIENT;
    failed_internal_connection_is_transient: "58C01", "connection failed" => "range_unavailable", TRANSIENT;
    uncategorised_error_is_unfamiliar: "XXUUU", "Call waited in the queue past deadline" => "internal_error", UNFAMILIAR;
}

handled! { Postgres;
    dsql_conflict_is_rerun: "40001", "change conflicts with another transaction (OC000)" => "serialization_failure", CONFLICT;
    dsql_connection_rate_is_transient: "53400", "Unable to accept connection, rate exceeded." => "connection_rate_exceeded", TRANSIENT;
    other_quota_is_permanent: "53400", "temporary file size exceeds temp_file_limit" => "insufficient_resources", PERMANENT_IN_DOUBT;
    dsql_row_limit_is_permanent: "54000", "transaction row limit exceeded" => "statement_error", PERMANENT;
    not_all_of_class_40_is_retried: "40002", "integrity constraint violation" => "statement_error", PERMANENT;
    unknown_resolution_is_in_doubt: "08007", "transaction resolution unknown" => "connection_exception", TRANSIENT;
    standby_conflict_is_rerun: "40001", "canceling statement due to conflict with recovery" => "recovery_conflict", CONFLICT;
    termination_is_transient: "57P01", "terminating connection due to administrator command" => "admin_shutdown", TRANSIENT;
    crash_is_transient: "57P02", "terminating connection because of crash of another server process" => "crash_shutdown", TRANSIENT;
    startup_is_transient: "57P03", "the database system is starting up" => "cannot_connect_now", TRANSIENT;
    dropped_database_is_permanent: "57P04", "terminating connection due to conflict with recovery" => "server_fault", PERMANENT_IN_DOUBT;
    idle_session_is_transient: "57P05", "terminating connection due to idle-session timeout" => "idle_session_timeout", TRANSIENT;
    full_server_is_transient: "53300", "sorry, too many clients already" => "too_many_connections", TRANSIENT;
    lock_timeout_may_follow_a_commit: "55P03", "canceling statement due to lock timeout" => "lock_not_available", PERMANENT_IN_DOUBT;
    nowait_is_returned: "55P03", "could not obtain lock on row" => "lock_not_available", PERMANENT;
    cancel_may_follow_a_commit: "57014", "canceling statement due to user request" => "query_canceled", PERMANENT_IN_DOUBT;
    transaction_timeout_is_in_doubt: "25P04", "terminating connection due to transaction timeout" => "transaction_timeout", PERMANENT_IN_DOUBT;
    unsupported_sql_is_returned: "0A000", "cannot use subquery in check constraint" => "not_supported", PERMANENT;
    bad_value_is_returned: "22012", "division by zero" => "data_exception", PERMANENT;
    bad_password_is_returned: "28P01", "password authentication failed" => "invalid_authorization", PERMANENT;
    translated_text_keeps_its_class: "40001", "konnte Zugriff nicht serialisieren wegen gleichzeitiger Aktualisierung" => "serialization_failure", CONFLICT;
}

#[test]
fn other_wordings_of_yugabytes_passing_faults_are_transient() {
    let policy = Policy::default();
    for message in [
        "Write request on yb.tserver.TabletServerService from 10.0.0.1:4 dropped due to backpressure. The service queue is full, it has 5000 items.",
        "The server is overloaded. Call waited in the queue past max_time_in_queue.",
        "Service is shutting down",
        "Perform RPC (request call id 12) to 10.0.0.1:9100 timed out after 602.000s",
        "UpdateTransaction RPC (request call id 3) to 10.0.0.1:9100 timed out after 5s, status: COMMITTED",
        "Tablet 1f: tablet leader changed before async write 2.7 was replicated",
        "Tablet 1f: tablet leader moved more than once before async writes completed",
        "tablet leader moved more than once since async write 2.7 was issued",
        "The tablet 1f is in TABLET_DATA_SPLIT_COMPLETED state",
        "Write(tablet: 1f) passed its deadline 9s: Not the leader",
        "Write(tablet: 1f) passed its deadline 9s: Leader not ready to serve requests",
        "Write(tablet: 1f) passed its deadline 9s: Rejecting because of planned step down",
        "Write(tablet: 1f) passed its deadline 9s: Replication failed",
        "Write(tablet: 1f) passed its deadline 9s: Leader does not have a valid lease",
        "GetTableSchema timed out after deadline expired",
    ] {
        assert_handled(&judge(&policy, &ServerError::new("XX000", message)), TRANSIENT);
    }
}

fn assert_pgbouncer(class: Class, messages: &[&str]) {
    let policy = Policy::default();
    // PgBouncer sent these as ERROR before 2021, and closes the connection either way.
    for (message, fatal) in messages.iter().flat_map(|m| [(m, true), (m, false)]) {
        let verdict = judge(&policy, &ServerError::new("08P01", *message).with_fatal(fatal));
        assert!(verdict.spends_connection(), "{message}");
        assert_handled(&verdict, (class, AtCommit::InDoubt));
    }
}

#[test]
fn pgbouncers_passing_faults_are_transient_and_in_doubt() {
    assert_pgbouncer(
        Class::Transient,
        &[
            "query_wait_timeout",
            "query_timeout",
            "server shutting down",
            "server login has been failing, cached error: connect failed (server_login_retry)",
            "server login has been failing, try again later (server_login_retry)",
            "pgbouncer cannot connect to server",
            "no more connections allowed (max_client_conn)",
            "client connections exceeded (max_db_client_connections)",
            "client connections exceeded (max_user_client_connections)",
            "pooler is shutting down",
            "client_login_timeout",
            "client_login_timeout (server down)",
            "client_idle_timeout",
            "idle transaction timeout",
            "query timeout",
            "transaction timeout",
            "server conn crashed?",
            "database removed",
            "database \"shop\" is disabled",
            "database configuration changed",
            "suspend_timeout",
            "the database system is shutting down",
            "the database system is starting up",
            "sorry, too many clients already",
            "remaining connection slots are reserved for roles with the SUPERUSER attribute",
            "too many connections for role \"app\"",
        ],
    );
}

#[test]
fn pgbouncers_refusals_and_real_protocol_violations_are_permanent() {
    assert_pgbouncer(
        Class::Permanent,
        &[
            "no such database: shop",
            "unsupported startup parameter: options",
            "password authentication failed",
            "SASL authentication failed",
            "transaction blocks not allowed in statement pooling mode",
            "invalid message format",
        ],
    );
}

#[test]
fn a_stale_or_lost_statement_is_rerun_on_another_connection() {
    let mine = Policy::builder().rule(CustomRule::new("mine", "26", Class::Conflict));
    let (policy, mine) = (Policy::default(), mine.build().unwrap());
    for (code, message, id) in [
        ("0A000", "cached plan must not change result type", "stale_prepared_statement"),
        ("26000", "prepared statement \"s1\" does not exist", "lost_prepared_statement"),
    ] {
        let error = ServerError::new(code, message);
        let verdict = judge(&policy, &error);
        assert_eq!((verdict.rule().id(), verdict.spends_connection()), (id, true));
        assert_eq!((verdict.class(), verdict.at_commit()), CONFLICT);
        assert!(verdict.is_stale_statement() && judge(&mine, &error).is_stale_statement());
    }
    for code in ["0A000", "40001"] {
        assert!(!judge(&policy, &ServerError::new(code, "other")).is_stale_statement());
    }
}

const STALE_CATALOG: &str =
    "Catalog Version Mismatch: A DDL occurred while processing this query. Try again.";

#[test]
fn an_internal_error_that_context_puts_down_to_a_stale_catalog_is_transient() {
    let policy = Policy::default();
    for context in [STALE_CATALOG, &format!("SQL function \"total\"\n{STALE_CATALOG}")] {
        let error =
            ServerError::new("XX000", "Invalid column number 4").with_context(Some(context));
        let verdict = judge(&policy, &error);
        assert_eq!(verdict.rule().id(), "internal_version_mismatch");
        assert_handled(&verdict, TRANSIENT);
    }
}

#[test]
fn context_makes_nothing_else_retryable() {
    let policy = Policy::default();
    for (code, message, context) in [
        ("XX000", "failed", format!("COPY t, line 1: \"{STALE_CATALOG}\"")),
        ("XX000", "failed", format!("SQL statement \"SELECT '\n{STALE_CATALOG}\n'\"")),
        ("XX000", "failed", format!("JSON data, line 1: {STALE_CATALOG}")),
        ("XX000", "Corruption: bad block", STALE_CATALOG.to_owned()),
        ("XXUUU", "failed", STALE_CATALOG.to_owned()),
        ("23505", "duplicate key", STALE_CATALOG.to_owned()),
    ] {
        let error = ServerError::new(code, message).with_context(Some(&context));
        assert!(!judge(&policy, &error).class().is_retried(), "{error:?}");
    }
}

/// By rule: the code and message of a pooler's or gateway's own error.
const GATEWAYS: &[(&str, &[(&str, &str)])] = &[
    (
        "gateway_lost_server",
        &[
            ("XX000", "(EDBHANDLEREXITED) DbHandler exited. Check logs for more information"),
            ("XX000", "(EDBHANDLEREXITED) connection to database closed"),
            ("XX000", "DbHandler exited. Check logs for more information."),
            ("XX000", "Connection to database closed. Check logs for more information"),
            ("XX000", "Internal error (authenticated): :closed"),
            ("XX000", "unable to read data from DB node 0"),
            ("58000", "error receiving data from server: SocketError(\"reset\")"),
            ("58000", "server not connected"),
        ],
    ),
    (
        "gateway_queue_timeout",
        &[
            ("XX000", "(ECHECKOUTRETRIES) failed to check out a connection after multiple retries"),
            ("XX000", "(ECHECKOUTTIMEOUT) unable to check out connection from the pool after 9ms"),
            ("XX000", "Unable to check out connection from the pool due to timeout"),
            ("58000", "could not get connection from the pool"),
            ("58000", "could not get connection from the pool - AllServersDown"),
            ("58000", "checkout timeout"),
            ("58000", "replica checkout timeout"),
        ],
    ),
    (
        "gateway_full",
        &[
            ("XX000", "(EMAXCONN) max client connections reached, limit: 200"),
            ("XX000", "(EMAXCONNSESSION) max clients reached in session mode"),
            ("XX000", "Max client connections reached"),
            ("XX000", "MaxClientsInSessionMode: max clients reached"),
            ("XX000", "Too many connections to this endpoint. Please try again later."),
            ("XX000", "Failed to acquire permit to connect to the database."),
        ],
    ),
    (
        "gateway_unavailable",
        &[
            ("XX000", "(ECIRCUITBREAKER) too many failed attempts to connect to the database"),
            ("XX000", "Circuit breaker open: Unable to establish connection to upstream database"),
            ("XX000", "Couldn't connect to compute node"),
            ("XX000", "failed to create a backend connection"),
            ("58000", "connection pool for user \"app\" and database \"shop\" is down"),
            ("58000", "all replicas down"),
            ("58000", "terminating connection due to administrator command"),
        ],
    ),
    (
        "gateway_refused",
        &[
            ("XX000", "Tenant or user not found"),
            ("XX000", "(ENOTFOUND) tenant/user app.shop not found"),
            ("XX000", "(ENOTFOUND) tenant/user (EMAXCONN).DbHandler exited not found"),
            ("XX000", "(ECIRCUITBREAKER) too many authentication failures"),
            ("XX000", "(EAUTHQUERY) user not found in the database"),
            ("XX000", "SSL connection is required"),
            ("XX000", "password authentication failed for user 'app'"),
            ("XX000", "Endpoint ID is not specified. Either please upgrade"),
            ("XX000", "Your project has exceeded the compute time quota."),
            ("58000", "No pool configured for database: \"shop\", user: \"app\""),
            ("08004", "Clients must connect with TLS"),
            ("08004", "codeParamsRoutingFailed: missing cluster identifier"),
            ("XX000", "(ENOIDENTIFIER) no tenant identifier provided"),
            ("XX000", "Circuit breaker open: Too many authentication errors"),
            ("XX000", "This IP address 192.0.2.1 is not allowed to connect to this endpoint."),
            ("XX000", "client authentication failed"),
        ],
    ),
];

#[test]
fn a_gateways_own_trouble_is_known_by_its_text() {
    let policy = Policy::default();
    for (id, errors) in GATEWAYS {
        for (code, message) in *errors {
            let verdict = judge(&policy, &ServerError::new(*code, *message));
            assert_eq!(
                (verdict.rule().id(), verdict.spends_connection()),
                (*id, true),
                "{message}"
            );
            let handling = if *id == "gateway_refused" { PERMANENT_IN_DOUBT } else { TRANSIENT };
            assert_handled(&verdict, handling);
        }
    }
}

#[test]
fn neither_data_nor_a_function_passes_for_a_gateway() {
    let policy = Policy::default();
    for (code, message) in GATEWAYS.iter().flat_map(|(_, errors)| *errors) {
        let raised = Some("PL/pgSQL function pay() line 3 at RAISE");
        for error in [
            ServerError::new(*code, format!("could not parse \"{message}\"")),
            ServerError::new(*code, *message).with_context(raised),
            ServerError::new("P0001", *message),
        ] {
            assert!(!judge(&policy, &error).rule().id().starts_with("gateway"), "{error:?}");
        }
    }
}

fn after_xxa00(policy: &Policy, effect: Effect, phase: Phase) -> Step {
    let error = ServerError::new("XXA00", "transaction committed but schema change aborted");
    let verdict = policy.judge(Cause::Server(&error), Engine::Cockroach);
    let mut bench = Bench::new(policy);
    let mut call = bench.call(effect);
    bench.fail(&mut call, AttemptFailure::new(&verdict, phase).witnessed(true))
}

fn with_and_without_a_rule_for_xxa00() -> [Policy; 2] {
    let retried = Policy::builder().rule(CustomRule::new("again", "XXA00", Class::Conflict));
    [Policy::default(), retried.build().unwrap()]
}

#[test]
fn xxa00_at_a_commit_point_is_an_error_that_committed() {
    for policy in with_and_without_a_rule_for_xxa00() {
        for effect in [Effect::AtMostOnce, Effect::Idempotent, Effect::Keyed] {
            let step = after_xxa00(&policy, effect, Phase::Commit);
            assert_eq!(step, failure(Stop::NotRetryable, Outcome::Committed));
        }
    }
}

#[test]
fn xxa00_proves_a_commit_only_from_cockroachdb_or_in_its_words() {
    let policy = Policy::default();
    let committed = failure(Stop::NotRetryable, Outcome::Committed);
    for (engine, message, step) in [
        (Engine::Cockroach, "worded anew", committed),
        (Engine::Postgres, "transaction committed but schema change aborted", committed),
        (Engine::Postgres, "raised by a trigger", Step::Resolve { limit: secs(60) }),
    ] {
        let verdict = policy.judge(Cause::Server(&ServerError::new("XXA00", message)), engine);
        let mut bench = Bench::new(&policy);
        let mut call = bench.call(Effect::AtMostOnce);
        let failed_attempt = AttemptFailure::new(&verdict, Phase::Commit).witnessed(true);
        assert_eq!(bench.fail(&mut call, failed_attempt), step, "{engine}: {message}");
    }
}

#[test]
fn xxa00_before_commit_is_unknown_and_never_rerun() {
    for policy in with_and_without_a_rule_for_xxa00() {
        let step = after_xxa00(&policy, Effect::AtMostOnce, Phase::Work);
        assert_eq!(step, failure(Stop::Unresolved, Outcome::Unknown));
    }
}

#[test]
fn xxa00_cannot_speak_of_work_that_was_not_sent_or_writes_nothing() {
    for (effect, phase) in [
        (Effect::AtMostOnce, Phase::Connect),
        (Effect::ReadOnly, Phase::Work),
        (Effect::ReadOnly, Phase::Commit),
    ] {
        let step = after_xxa00(&Policy::default(), effect, phase);
        assert_eq!(step, failure(Stop::NotRetryable, Outcome::NotCommitted));
    }
}

#[test]
fn only_a_living_server_raises_a_connection_error_of_the_statements_own() {
    let policy = Policy::default();
    let bare = ServerError::new("08006", "connection failure");
    let raised = bare.clone().with_context(Some("remote SQL command: FETCH 100 FROM c1"));
    for (error, engine, rule) in [
        (raised.clone(), Engine::Postgres, "remote_connection"),
        (raised.clone().with_fatal(true), Engine::Postgres, "connection_exception"),
        (raised, Engine::Pgd, "remote_connection"),
        (
            bare.clone().with_context(Some("SQL function \"f\"")),
            Engine::Pgd,
            "connection_exception",
        ),
        (
            ServerError::new("57P01", "").with_context(Some("f")),
            Engine::Postgres,
            "remote_connection",
        ),
        (bare, Engine::Postgres, "connection_exception"),
    ] {
        assert_eq!(policy.judge(Cause::Server(&error), engine).rule().id(), rule, "{error:?}");
    }
}
