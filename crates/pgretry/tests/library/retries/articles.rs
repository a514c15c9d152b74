//! Each error named in Yugabyte's "Which Client Errors Are Safe to Retry?" and in EDB's "Handling
//! retries and failures", sent by the relay at each place where it can strike.

use pgretry::{Db, FailureKind, Witness};
use pgretry_lab::{Fault, Point, ServerError};
use pgretry_testkit::{End, Fixture, PAY, Pool, Verb, fast, on_each_driver, run};

on_each_driver!(@and_blocking errors_before_commit, errors_at_commit, errors_in_a_read);
on_each_driver!(@autocommit errors_in_a_statement);

#[derive(Clone, Copy)]
struct Handling {
    retried: bool,
    /// At a commit point, the work may have committed in spite of it.
    doubtful: bool,
}

const CONFLICT: Handling = Handling { retried: true, doubtful: false };
const RETRIED_WHEN_SAFE: Handling = Handling { retried: true, doubtful: true };
const PERMANENT: Handling = Handling { retried: false, doubtful: false };
const NEVER_RETRIED: Handling = Handling { retried: false, doubtful: true };

#[rustfmt::skip]
const ERRORS: &[(Handling, &str, &str)] = &[
    (CONFLICT, "40001", "could not serialize access due to concurrent update"),
    (CONFLICT, "40P01", "deadlock detected"),
    (CONFLICT, "40001", "schema version mismatch for table 000033e8: expected 2, got 1"),
    (CONFLICT, "40001", "Catalog Version Mismatch: A DDL occurred while processing this query"),
    (CONFLICT, "40001", "Restart read required"),
    (CONFLICT, "40001", "Operation failed. Try again"),
    (CONFLICT, "40001", "5d1c Conflicts with higher priority transaction: 9be0"),
    (RETRIED_WHEN_SAFE, "40001", "Transaction expired"),
    (RETRIED_WHEN_SAFE, "25P03", "terminating connection due to idle-in-transaction timeout"),
    (RETRIED_WHEN_SAFE, "XX000", "WaitForAsyncWrite RPC (request call id 7) to n2:9100 timed out"),
    (RETRIED_WHEN_SAFE, "XX000", "Tablet leader changed during async write"),
    (RETRIED_WHEN_SAFE, "XX000", "Call waited in the queue past deadline (rpc error 4)"),
    (RETRIED_WHEN_SAFE, "XX000", "schema version mismatch for table 000033e8: expected 2, got 1"),
    (RETRIED_WHEN_SAFE, "XX000", "Catalog Version Mismatch"),
    (RETRIED_WHEN_SAFE, "XX000", "Tablet peer T 1f P 2e [state=QUIESCING]:  is shutting down"),
    (RETRIED_WHEN_SAFE, "08006", "connection failure"),
    (PERMANENT, "25006", "cannot execute UPDATE in a read-only transaction"),
    (PERMANENT, "25P02", "current transaction is aborted, commands ignored until end of it"),
    (PERMANENT, "2D000", "invalid transaction termination"),
    (PERMANENT, "3B001", "savepoint \"a\" does not exist"),
    (PERMANENT, "42601", "syntax error at or near \"SELEC\""),
    (PERMANENT, "42P10", "invalid reference to FROM-clause entry"),
    (PERMANENT, "42P01", "relation \"t\" does not exist"),
    (PERMANENT, "42703", "column \"c\" does not exist"),
    (PERMANENT, "42501", "permission denied for table t"),
    (PERMANENT, "23505", "duplicate key value violates unique constraint \"k\""),
    (PERMANENT, "P0001", "insufficient funds"),
    (NEVER_RETRIED, "XX000", "cache lookup failed for type 16384"),
    (NEVER_RETRIED, "ZZ123", "try again"),
    // EDB documents neither the code nor the text of a commit scope's timeout.
    (NEVER_RETRIED, "57014", "commit scope timeout"),
    (RETRIED_WHEN_SAFE, "40001", "commit scope timeout"),
];

struct Case {
    handling: Handling,
    code: &'static str,
    instead_of_running: Fault,
    after_running: Fault,
}

fn cases() -> impl Iterator<Item = Case> {
    let errors = ERRORS.iter().map(|&(handling, code, message)| {
        let error = ServerError::new(code, message);
        let error = if code == "25P03" { error.fatal() } else { error };
        let instead_of_running = Fault::Error(error.clone());
        Case { handling, code, instead_of_running, after_running: Fault::ErrorAfter(error) }
    });
    errors.chain([Case {
        handling: RETRIED_WHEN_SAFE,
        code: "",
        instead_of_running: Fault::CutBefore,
        after_running: Fault::CutAfter,
    }])
}

/// How the call ended, how often its closure ran, and how many payments it left.
type Seen = (End, u32, i64);

const RERUN: Seen = (End::Ok, 2, 1);
const RETURNED: Seen = (End::Own, 1, 0);

struct Trial<D: Pool> {
    fixture: Fixture,
    db: Db<D>,
}

impl<D: Pool> Trial<D> {
    async fn new(witness: Witness) -> Self {
        let fixture = Fixture::new().await;
        Self { db: fixture.db_with(witness, fast()).await, fixture }
    }

    async fn expect(&self, (verb, idempotent): (Verb, bool), at: Point, fault: &Fault, seen: Seen) {
        let Self { fixture, db } = self;
        let before = fixture.payments().await;
        let injection = fixture.relay.inject(at, fault.clone());
        let options = if idempotent { db.with().idempotent() } else { db.with() };
        let sql = if verb == Verb::Read { "TABLE payment" } else { PAY };
        let ran = run(options, verb, sql).await;
        let paid = fixture.payments().await - before;
        assert_eq!((ran.end, ran.runs, paid), seen, "{verb:?} met {fault:?}: {}", ran.error);
        assert_eq!(injection.fired(), 1);
    }
}

const TRANSACTION: (Verb, bool) = (Verb::Transaction, false);

fn the_work() -> Point {
    Point::statement("payment")
}

async fn errors_before_commit<D: Pool>() {
    let trial = Trial::<D>::new(Witness::Ledger).await;
    for case in cases() {
        let seen = if case.handling.retried { RERUN } else { RETURNED };
        trial.expect(TRANSACTION, the_work(), &case.after_running, seen).await;
    }
}

async fn errors_at_commit<D: Pool>() {
    let witnessed = Trial::<D>::new(Witness::Ledger).await;
    let blind = Trial::<D>::new(Witness::None).await;
    for Case { handling, code, instead_of_running, after_running } in cases() {
        let seen = |with_marker: bool| {
            let kind = match code {
                "25P02" => FailureKind::AbortedTransaction,
                "25006" if with_marker => FailureKind::Setup,
                _ => FailureKind::Rejected,
            };
            if handling.retried { RERUN } else { (End::not_committed(kind), 1, 0) }
        };
        witnessed.expect(TRANSACTION, Point::Commit, &instead_of_running, seen(true)).await;
        if handling.doubtful {
            witnessed.expect(TRANSACTION, Point::Commit, &after_running, (End::Ok, 1, 1)).await;
            blind.expect(TRANSACTION, Point::Commit, &after_running, (End::IN_DOUBT, 1, 1)).await;
        } else {
            blind.expect(TRANSACTION, Point::Commit, &instead_of_running, seen(false)).await;
        }
    }
}

async fn errors_in_a_read<D: Pool>() {
    let trial = Trial::<D>::new(Witness::Ledger).await;
    for case in cases() {
        let seen = if case.handling.retried { (End::Ok, 2, 0) } else { RETURNED };
        trial.expect((Verb::Read, false), the_work(), &case.instead_of_running, seen).await;
    }
}

async fn errors_in_a_statement<D: Pool>() {
    let trial = Trial::<D>::new(Witness::Ledger).await;
    for Case { handling, instead_of_running, after_running, .. } in cases() {
        let idempotent = match handling {
            Handling { retried: true, .. } => RERUN,
            Handling { doubtful: true, .. } => (End::IN_DOUBT, 1, 0),
            Handling { .. } => RETURNED,
        };
        trial.expect((Verb::Statement, true), the_work(), &instead_of_running, idempotent).await;
        let (fault, seen) = match handling.doubtful {
            true => (after_running, (End::IN_DOUBT, 1, 1)),
            false => (instead_of_running, idempotent),
        };
        trial.expect((Verb::Statement, false), the_work(), &fault, seen).await;
    }
}
