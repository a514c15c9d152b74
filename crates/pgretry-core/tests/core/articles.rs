//! Each error named in Yugabyte's "Which Client Errors Are Safe to Retry?" and in EDB's "Handling
//! retries and failures".

use pgretry_core::{Cause, Engine, Policy};

use crate::handling::{PERMANENT_IN_DOUBT, TRANSIENT, assert_handled, handled};

mod yugabyte {
    super::handled! { Yugabyte;
        serialization_failure_is_rerun: "40001", "could not serialize access due to concurrent update" => "serialization_failure", CONFLICT;
        deadlock_is_rerun: "40P01", "deadlock detected" => "deadlock", CONFLICT;
        idle_timeout_is_rerun_when_safe: "25P03", "terminating connection due to idle-in-transaction timeout" => "idle_in_transaction_timeout", TRANSIENT;

        schema_mismatch_is_rerun: "40001", "schema version mismatch for table 000033e8: expected 2, got 1" => "schema_version_mismatch", CONFLICT;
        catalog_mismatch_is_rerun: "40001", "Catalog Version Mismatch: A DDL occurred while processing this query. Try again." => "catalog_version_mismatch", CONFLICT;
        restart_read_is_rerun: "40001", "Restart read required" => "restart_read", CONFLICT;
        try_again_is_rerun: "40001", "Operation failed. Try again" => "try_again", CONFLICT;
        lower_priority_is_rerun: "40001", "Operation failed. Try again: 5d1c Conflicts with higher priority transaction: 9be0" => "higher_priority_conflict", CONFLICT;
        expired_transaction_is_resolved_first: "40001", "Transaction expired" => "transaction_expired", CONFLICT_IN_DOUBT;

        write_in_read_only_transaction_is_returned: "25006", "cannot execute UPDATE in a read-only transaction" => "read_only_transaction", PERMANENT;
        aborted_transaction_is_returned: "25P02", "current transaction is aborted, commands ignored until end of transaction block" => "aborted_transaction", PERMANENT;
        invalid_termination_is_returned: "2D000", "invalid transaction termination" => "invalid_termination", PERMANENT;
        invalid_savepoint_is_returned: "3B001", "savepoint \"a\" does not exist" => "invalid_savepoint", PERMANENT;
        syntax_error_is_returned: "42601", "syntax error at or near \"SELEC\"" => "syntax_or_access", PERMANENT;
        invalid_reference_is_returned: "42P10", "invalid reference to FROM-clause entry" => "syntax_or_access", PERMANENT;
        undefined_table_is_returned: "42P01", "relation \"t\" does not exist" => "syntax_or_access", PERMANENT;
        undefined_column_is_returned: "42703", "column \"c\" does not exist" => "syntax_or_access", PERMANENT;
        missing_privilege_is_returned: "42501", "permission denied for table t" => "syntax_or_access", PERMANENT;

        async_write_timeout_is_rerun_when_safe: "XX000", "WaitForAsyncWrite RPC (request call id 7) to 10.0.0.2:9100 timed out after 60.000s" => "async_write_timeout", TRANSIENT;
        leader_change_is_rerun_when_safe: "XX000", "Tablet leader changed during async write" => "tablet_leader_changed", TRANSIENT;
        queue_deadline_is_rerun_when_safe: "XX000", "Call waited in the queue past deadline (rpc error 4)" => "queue_past_deadline", TRANSIENT;
        internal_schema_mismatch_is_rerun_when_safe: "XX000", "schema version mismatch for table 000033e8: expected 2, got 1" => "internal_version_mismatch", TRANSIENT;
        internal_catalog_mismatch_is_rerun_when_safe: "XX000", "Catalog Version Mismatch" => "internal_version_mismatch", TRANSIENT;
        tablet_shutdown_is_rerun_when_safe: "XX000", "Tablet peer T 1f P 2e [state=QUIESCING]:  is shutting down" => "tablet_shutting_down", TRANSIENT;

        other_internal_error_is_never_rerun: "XX000", "cache lookup failed for type 16384" => "internal_error", UNFAMILIAR;
        unfamiliar_code_is_never_rerun: "ZZ123", "try again" => "undocumented_code", UNFAMILIAR;
    }
}

handled! { Pgd;
    pgd_serialization_failure_is_rerun: "40001", "could not serialize access due to concurrent update" => "serialization_failure", CONFLICT;
    pgd_deadlock_is_rerun: "40P01", "deadlock detected" => "deadlock", CONFLICT;
    pgd_connection_error_is_rerun_when_safe: "08006", "connection failure" => "connection_exception", TRANSIENT;
    pgd_constraint_violation_is_returned: "23505", "duplicate key value violates unique constraint \"k\"" => "constraint_violation", PERMANENT;
    pgd_application_exception_is_returned: "P0001", "insufficient funds" => "raised_by_function", PERMANENT;
    // EDB documents neither the code nor the text of a commit scope's timeout.
    pgd_scope_timeout_as_a_cancel_is_resolved: "57014", "commit scope timeout" => "query_canceled", PERMANENT_IN_DOUBT;
    pgd_scope_timeout_as_a_conflict_is_resolved: "40001", "commit scope timeout" => "serialization_failure", CONFLICT_IN_DOUBT;
}

#[test]
fn pgd_dropped_or_silent_connection_is_rerun_when_safe() {
    for cause in [Cause::ConnectionLost, Cause::TimedOut] {
        assert_handled(&Policy::default().judge(cause, Engine::Pgd), TRANSIENT);
    }
}

#[test]
fn pgd_application_error_is_never_rerun() {
    assert_handled(&Policy::default().judge(Cause::Application, Engine::Pgd), PERMANENT_IN_DOUBT);
}
