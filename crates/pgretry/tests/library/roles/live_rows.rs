//! What a role that was granted the tables can do to their rows.

use pgretry::{Engine, Witness};
use pgretry_lab::{Fault, Plan, Point, connect};
use pgretry_testkit::{End, Fixture, PAY, Sqlx, on_nodes, pay_once, question, transact};
use tokio_postgres::Client;

const CONTENTS: &str = "SELECT hashtext(concat((SELECT array_agg(k ORDER BY key) FROM idempotency_keys k), \
    (SELECT array_agg(l ORDER BY token) FROM commit_ledger l)))::bigint";

/// Installs the tables for a new role, and gives that role's session and its URL through the relay.
async fn grant(fixture: &Fixture, engine: Engine) -> (Client, String) {
    let role = &fixture.schema;
    fixture.sql(&format!("CREATE ROLE {role} LOGIN; GRANT ALL ON payment TO {role}")).await;
    // As many set-ups do, for the application's own tables.
    fixture
        .sql(&format!("ALTER DEFAULT PRIVILEGES IN SCHEMA {role} GRANT ALL ON TABLES TO {role}"))
        .await;
    let owner = fixture.builder::<Sqlx>(1).engine(engine).build().unwrap();
    owner.install_for(&[role]).await.unwrap();
    let as_role = |url: &str| url.replacen("postgres@", &format!("{role}@"), 1);
    (connect(&as_role(&fixture.url)).await.unwrap(), as_role(&fixture.relay.url()))
}

#[tokio::test]
async fn it_can_remove_only_expired_rows_and_change_none() {
    for engine in [Engine::Postgres, Engine::Yugabyte] {
        let fixture = Fixture::new().await;
        let (granted, url) = grant(&fixture, engine).await;
        let db = on_nodes::<Sqlx>(&fixture, &[url]).engine(engine).build().unwrap();
        transact(db.with(), PAY).await.is(End::Ok, 1);
        pay_once(db.with(), "paid").await.unwrap();
        fixture.sql(
            "INSERT INTO commit_ledger VALUES (4102444800, gen_random_uuid(), false);
             INSERT INTO idempotency_keys VALUES ('incomplete', '', NULL, gen_random_uuid(), 0, 4102444800)",
        )
        .await;
        let before = fixture.number(CONTENTS).await;

        let with_its_token = "SELECT set_config('pgretry.claim', token::text, true) \
                              FROM idempotency_keys WHERE result IS NULL";
        for sql in [
            "DELETE FROM commit_ledger WHERE committed",
            "DELETE FROM commit_ledger WHERE NOT committed",
            "UPDATE commit_ledger SET committed = false",
            "UPDATE commit_ledger SET expires = 1",
            "UPDATE commit_ledger SET token = gen_random_uuid()",
            "INSERT INTO commit_ledger TABLE commit_ledger ON CONFLICT (expires, token) DO UPDATE SET committed = true",
            "TRUNCATE commit_ledger",
            "DELETE FROM idempotency_keys WHERE key = 'paid'",
            "DELETE FROM idempotency_keys WHERE key = 'incomplete'",
            "UPDATE idempotency_keys SET result = '9' WHERE key = 'paid'",
            "UPDATE idempotency_keys SET result = '9' WHERE key = 'incomplete'",
            &format!(
                "{with_its_token}; UPDATE idempotency_keys SET result = '9' WHERE result IS NULL"
            ),
            "UPDATE idempotency_keys SET expires = 1",
            "UPDATE idempotency_keys SET key = key || 'x'",
            "UPDATE idempotency_keys SET fingerprint = 'x'",
            "TRUNCATE idempotency_keys",
            "UPDATE installation SET id = gen_random_uuid()",
            "DELETE FROM installation",
            "CREATE TRIGGER t BEFORE UPDATE ON commit_ledger EXECUTE FUNCTION suppress_redundant_updates_trigger()",
        ] {
            let refusal = granted.batch_execute(sql).await.expect_err(sql);
            assert_eq!(refusal.code().unwrap().code(), "42501", "{sql}: {refusal:?}");
        }
        assert_eq!(fixture.number(CONTENTS).await, before);
        assert_eq!(pay_once(db.with(), "paid").await.unwrap(), (2, true));

        fixture
            .sql("UPDATE commit_ledger SET expires = 1; UPDATE idempotency_keys SET expires = 1")
            .await;
        assert_eq!(db.prune().await.unwrap(), 4);
    }
}

#[tokio::test]
async fn it_cannot_have_a_payment_made_twice_while_a_reply_is_lost() {
    let fixture = Fixture::new().await;
    let (granted, url) = grant(&fixture, Engine::Postgres).await;
    let db = on_nodes::<Sqlx>(&fixture, &[url]).build().unwrap();
    let lost = fixture.relay.inject(Point::Commit, Fault::CutAfter);
    let mute =
        fixture.relay.inject_with(Plan::new(question(Witness::Ledger), Fault::CutBefore).always());

    let (paid, ()) = tokio::join!(transact(db.with(), PAY), async {
        mute.wait().await;
        drop(granted.batch_execute("DELETE FROM commit_ledger").await);
        mute.cancel();
    });

    assert_eq!((paid.end, lost.fired(), fixture.payments().await), (End::Ok, 1, 1));
}

#[tokio::test]
async fn a_protection_that_was_undone_is_reported_and_put_back() {
    let fixture = Fixture::new().await;
    grant(&fixture, Engine::Postgres).await;
    let db = fixture.builder::<Sqlx>(1).build().unwrap();
    let is_sound = async || {
        let report = db.inspect().await.remove(0).unwrap();
        report.protection_problem.or(report.trust_problem).is_none()
    };
    for change in [
        "ALTER TABLE commit_ledger DISABLE TRIGGER protect_delete".to_owned(),
        "DROP TRIGGER protect_update ON idempotency_keys".to_owned(),
        format!("GRANT ALL ON commit_ledger TO {}", fixture.schema),
        format!("GRANT UPDATE ON installation TO {}", fixture.schema),
    ] {
        assert!(is_sound().await);
        fixture.sql(&change).await;
        assert!(!is_sound().await, "{change}");
        db.install().await.unwrap();
    }
    assert!(is_sound().await);
}
