//! Looking a key up.

use std::time::{Duration, SystemTime};

use pgretry::{Engine, FailureKind};
use pgretry_lab::{Fault, Point, ServerError};
use pgretry_testkit::{
    Fixture, Pool, Sqlx, installed, mentions, on_each_driver, patient, pay_once, pooled_db,
};

/// Of the text `request`.
pub(super) const SHA256: &str = "1f58b9145b24d108d7ac38887338b3ea3229833b9c1e418250343f907bfd1047";

on_each_driver!(a_key_is_found_in_its_scope_once_it_has_committed);

async fn a_key_is_found_in_its_scope_once_it_has_committed<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = pooled_db::<D>(&fixture, patient()).await;
    let in_scope = || db.with().key_scope("café");
    let stored = in_scope().fingerprint("request").keyed("clé", async |_| {
        assert_eq!(in_scope().look_up_key("clé").await.unwrap(), None);
        Ok("reçu, n° 1".to_owned())
    });
    stored.await.unwrap();
    fixture.sql("UPDATE idempotency_keys SET expires = 4102444800").await;

    let lost = fixture.relay.inject(Point::statement("RETURNING expires"), Fault::CutAfter);
    let found = in_scope().look_up_key("clé").await.unwrap().unwrap();

    assert_eq!(found.result.as_deref(), Some("\"reçu, n° 1\""));
    assert_eq!(found.fingerprint.as_deref(), Some(SHA256));
    assert_eq!(found.expires, SystemTime::UNIX_EPOCH + Duration::from_secs(4_102_444_800));
    assert!(!format!("{found:?}").contains("reçu"));
    assert_eq!(db.look_up_key("clé").await.unwrap(), None);
    assert_eq!(lost.fired(), 1);
}

#[tokio::test]
async fn a_key_without_a_result_is_found_on_any_engine() {
    for engine in [Engine::Postgres, Engine::Yugabyte] {
        let fixture = Fixture::new().await;
        let db = installed(fixture.builder::<Sqlx>(1).engine(engine)).await;
        pay_once(db.with(), "k").await.unwrap();
        assert_eq!(db.look_up_key("k").await.unwrap().unwrap().result.as_deref(), Some("1"));

        fixture.sql("UPDATE idempotency_keys SET result = NULL").await;
        let found = db.look_up_key("k").await.unwrap().unwrap();
        assert_eq!((found.result, found.fingerprint), (None, None));
    }
}

#[tokio::test]
async fn a_bad_key_or_a_missing_table_is_an_error_and_not_an_absent_key() {
    let db = |fixture: &Fixture| fixture.builder::<Sqlx>(1).build().unwrap();
    let fixture = Fixture::new().await;
    assert_eq!(db(&fixture).look_up_key("").await.unwrap_err().kind(), FailureKind::InvalidKey);
    mentions(db(&fixture).look_up_key("k").await.unwrap_err(), "Db::install");
}

#[tokio::test]
async fn a_key_is_looked_up_from_a_pool_that_is_in_a_role_without_grants() {
    let fixture = Fixture::new().await;
    let db = installed(fixture.builder::<Sqlx>(1)).await;
    pay_once(db.with(), "k").await.unwrap();
    let enter = format!("CREATE ROLE {0}; SET ROLE {0}", fixture.schema);
    db.read(async |conn| Sqlx::execute_on(conn, &enter).await).await.unwrap();

    assert!(db.look_up_key("k").await.unwrap().is_some());
}

#[tokio::test]
async fn a_lookup_tries_again_after_a_node_has_turned_read_only() {
    let fixture = Fixture::new().await;
    let db = pooled_db::<Sqlx>(&fixture, patient()).await;
    pay_once(db.with(), "k").await.unwrap();
    let demoted = Fault::Error(ServerError::new("25006", "cannot execute UPDATE"));
    let refusal = fixture.relay.inject(Point::statement("RETURNING expires"), demoted);

    assert_eq!((db.look_up_key("k").await.unwrap().is_some(), refusal.fired()), (true, 1));
}
