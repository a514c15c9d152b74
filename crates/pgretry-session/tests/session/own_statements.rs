//! Scripts for what the proxy adds to a session's stream, or holds back from it.

use crate::scripts::{FAILED_BLOCK, OPEN, REPLAY, play};

const CHECKED: &str =
    "own SAVEPOINT pgretry_witness | own CHECK | own RELEASE pgretry_witness | own MARK";
const REFUSED: &str = "<< 1 | 2 | C SAVEPOINT | 1 | E 55P03";
const UNDO: &str = "own ROLLBACK TO pgretry_witness | own RELEASE pgretry_witness | S";

/// A connection on which BEGIN has succeeded.
const KNOWS_BEGIN: &str = "
    > Q BEGIN | Q ROLLBACK
    << C BEGIN | Z T
    << C ROLLBACK | Z I
    >> Q BEGIN | Q ROLLBACK
    < C BEGIN | Z T | C ROLLBACK | Z I";

#[test]
fn a_refused_marker_is_undone_and_the_transaction_commits_without_a_replay() {
    play(&format!(
        "{OPEN}
        > Q COMMIT
        check
        >> {CHECKED} | own COMMIT | S
        {REFUSED} | Z E
        >> {UNDO}
        << OWN | OWN | Z T
        unwitnessed
        >> Q COMMIT
        << C COMMIT | Z I
        < C COMMIT | Z I"
    ));
}

#[test]
fn autocommit_work_outlives_a_refused_marker() {
    play(&format!(
        "> P DELETE FROM t | B | E | S
        << 1 | 2 | C DELETE 1
        check
        >> P DELETE FROM t | B | E | H | own BEGIN | {CHECKED} | own COMMIT | S
        << 1 | 2 | C BEGIN
        {REFUSED} | Z E | OWN | OWN | Z T
        unwitnessed
        >> {UNDO} | Q COMMIT
        << C COMMIT | Z I
        < 1 | 2 | C DELETE 1 | Z I
        > B | E | S
        >> C | P DELETE FROM t | H"
    ));
}

#[test]
fn a_commit_stays_in_doubt_until_its_refused_marker_is_undone() {
    for then in ["cut", "<< Z I | E 25P01"] {
        play(&format!(
            "{OPEN}\n> Q COMMIT\ncheck\n{REFUSED}\n{then}\nsettle committed\n< C COMMIT | Z I"
        ));
    }
}

#[test]
fn a_marker_is_prepared_once_until_the_client_deallocates_it() {
    let first = "> Q DELETE FROM t
        << C BEGIN | Z T | C DELETE 1 | Z T
        mark
        >> Q BEGIN | Q DELETE FROM t | own MARK | own COMMIT | S
        << 1 | 2 | C CALL | 1 | 2 | C COMMIT | Z I
        < C DELETE 1 | Z I";
    let second = "> Q DELETE FROM t
        >> Q BEGIN | Q DELETE FROM t
        << C BEGIN | Z T | C DELETE 1 | Z T
        mark";
    play(&format!("{first}\n{second}\n>> again | again | S"));
    for sql in ["DEALLOCATE ALL", "DISCARD ALL"] {
        let reset = format!("> Q {sql}\n>> Q {sql}\n<< C {sql} | Z I\n< C {sql} | Z I");
        play(&format!("{first}\n{reset}\n{second}\n>> own MARK | own COMMIT | S"));
    }
}

#[test]
fn a_close_that_a_pooler_answers_early_is_accepted() {
    play(
        "> P a: SELECT 1 | C b | S
        << 3 | 1 | Z I
        < 3 | 1 | Z I",
    );
}

#[test]
fn a_begin_that_has_succeeded_travels_with_the_next_request() {
    play(&format!(
        "{KNOWS_BEGIN}
        > Q BEGIN
        < C BEGIN | Z T
        >>
        > Q DELETE FROM t
        >> P BEGIN | B | E | Q DELETE FROM t
        << 1 | 2 | C BEGIN | C DELETE 1 | Z T
        < C DELETE 1 | Z T"
    ));
    play(&format!(
        "{KNOWS_BEGIN}
        > P BEGIN | B | D | E | S
        < 1 | 2 | n | C BEGIN | Z T
        > P DELETE FROM t | B | E | S
        >> P BEGIN | B | D | E | P DELETE FROM t | B | E | S
        << 1 | 2 | n | C BEGIN | 1 | 2 | C DELETE 1 | Z T
        < 1 | 2 | C DELETE 1 | Z T"
    ));
}

#[test]
fn a_begin_that_nothing_follows_goes_alone_and_the_next_request_waits_for_it() {
    play(&format!(
        "{KNOWS_BEGIN}
        > Q BEGIN
        wait
        < C BEGIN | Z T
        > Q DELETE FROM t
        >> P BEGIN | B | E | S
        << 1 | 2 | C BEGIN | Z T
        >> Q DELETE FROM t"
    ));
}

#[test]
fn a_cancel_reaches_a_request_that_waits_behind_a_deferred_begin() {
    play(&format!(
        "{KNOWS_BEGIN}
        > Q BEGIN
        wait
        < C BEGIN | Z T
        > Q DELETE FROM t
        cancel
        << 1 | 2 | C BEGIN | Z T
        >> P BEGIN | B | E | S | Q SELECT 'pgretry: this work was cancelled or not replayed'::int"
    ));
}

#[test]
fn a_deferred_begin_that_fails_fails_the_block_and_nothing_runs_outside_it() {
    play(&format!(
        "{KNOWS_BEGIN}
        > Q BEGIN | Q DELETE FROM t
        >> P BEGIN | B | E | Q DELETE FROM t
        << 1 | 2 | E 57014
        < C BEGIN | Z T | E 57014 | Z E
        >> S
        << Z I {FAILED_BLOCK}"
    ));
    play(&format!(
        "{KNOWS_BEGIN}
        > Q BEGIN
        wait
        << 1 | 2 | E 57014
        > Q UPDATE t RETURNING n
        connect {REPLAY}
        < C BEGIN | Z T"
    ));
}

#[test]
fn nothing_is_deferred_in_another_form_or_behind_a_pooler() {
    for request in ["Q BEGIN READ WRITE", "Q BEGIN; TABLE t", "P b: BEGIN | B b | E | S"] {
        play(&format!("{KNOWS_BEGIN}\n> {request}\n>> {request}"));
    }
    let pooled = "cut\n> Q SHOW a\nconnect pooler\n>> Q SHOW a\n<< C SHOW | Z I\n< C SHOW | Z I";
    play(&format!("{pooled}{KNOWS_BEGIN}\n> Q BEGIN\n>> Q BEGIN"));
}

#[test]
fn a_savepoint_and_its_release_are_deferred_once_their_form_has_succeeded() {
    play(&format!(
        "{OPEN}
        > Q SAVEPOINT s1 | Q RELEASE s1
        << C SAVEPOINT | Z T
        << C RELEASE | Z T
        >> Q SAVEPOINT s1 | Q RELEASE s1
        < C SAVEPOINT | Z T | C RELEASE | Z T
        > Q SAVEPOINT s20 | Q RELEASE s20
        < C SAVEPOINT | Z T | C RELEASE | Z T
        > Q RELEASE s20
        >> P SAVEPOINT s20 | B | E | P RELEASE s20 | B | E | Q RELEASE s20"
    ));
}

#[test]
fn a_session_is_unpinned_when_its_backend_says_so() {
    let locked = "> Q SELECT pg_advisory_lock(1)\n<< C SELECT 1 | Z I\nholds a\n< C SELECT 1 | Z I";
    let unlock = "> Q SELECT pg_advisory_unlock(1)\n<< C SELECT 1 | Z I\n< C SELECT 1 | Z I";
    play(&format!("{locked}\n{unlock}\nholds\ncut\n> Q SHOW a\nconnect\n>> Q SHOW a"));
    let failed = "<< 3 | E 42501 | Z I";
    for answer in ["holds a", failed, ""] {
        play(&format!("{locked}\n{unlock}\n{answer}\ncut\n< E 08006 FATAL"));
    }
}

#[test]
fn the_backend_is_asked_at_a_bounded_rate() {
    let sql = "SELECT pg_advisory_lock(1)";
    let lock = format!("> Q {sql}\n>> Q {sql}\n<< C SELECT 1 | Z I\n< C SELECT 1 | Z I\n");
    let burst = format!("{lock}holds a\n").repeat(8);
    play(&format!("{burst}{lock}{lock}>>\nwait\nholds a"));
}

#[test]
fn a_custom_parameter_stays_defined_on_a_new_connection() {
    play(
        "> Q BEGIN; SET LOCAL app.tenant = 1 | Q ROLLBACK
        << C BEGIN | C SET | Z T
        << C ROLLBACK | Z I
        < C BEGIN | C SET | Z T | C ROLLBACK | Z I
        cut
        > Q SHOW app.tenant
        connect
        >> Q SELECT pg_catalog.set_config('app.tenant', NULL, true)",
    );
}

#[test]
fn a_begin_that_follows_other_work_is_left_to_the_server() {
    play(&format!(
        "{KNOWS_BEGIN}
        > P DELETE FROM t | B | E | H | Q BEGIN
        << 1 | 2 | C DELETE 1
        < 1 | 2 | C DELETE 1
        >> P DELETE FROM t | B | E | H | Q BEGIN"
    ));
}

#[test]
fn the_rest_of_an_ended_copy_is_dropped_behind_a_deferred_begin() {
    play(&format!(
        "{KNOWS_BEGIN}
        > Q BEGIN | c | Q TABLE t
        < C BEGIN | Z T
        >> P BEGIN | B | E | Q TABLE t"
    ));
}
