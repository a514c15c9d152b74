//! Keys, scopes and results are text, within limits.

use std::collections::BTreeMap;

use pgretry::{FailureKind, Outcome};
use pgretry_testkit::{
    Fixture, PAY, Pool, Queries, Sqlx, failed, mentions, on_each_driver, pay_once,
};

const MIB: usize = 1 << 20;

on_each_driver!(keys_scopes_and_results_stay_text);

async fn keys_scopes_and_results_stay_text<D: Pool>() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<D>().await;
    let texts = [
        "'); DROP TABLE payment; --",
        "\\'\"$1$$ %s,,\r\n",
        "ключ 鍵 🔑 \u{202e}",
        "caf\u{e9}",
        "cafe\u{301}",
        " ",
        "NULL",
    ];

    for text in texts {
        let value = format!("{text}\0");
        for replayed in [false, true] {
            let work = db.with().key_scope(text).fingerprint(text);
            let got =
                work.keyed(text, async |tx| D::execute(tx, PAY).await.map(|()| value.clone()));
            let got = got.await.unwrap();
            assert_eq!((&got.value, got.replayed), (&value, replayed));
        }
        let stored = "SELECT 1 FROM idempotency_keys WHERE key = $1 AND scope = $1";
        assert_eq!(fixture.direct.query(stored, &[&text]).await.unwrap().len(), 1, "{text:?}");
    }
    assert_eq!(fixture.payments().await, texts.len() as i64);
}

/// Text that does not compress, as an index entry otherwise would.
fn noise(bytes: usize) -> String {
    let mut random = fastrand::Rng::with_seed(7);
    std::iter::repeat_with(|| random.alphanumeric()).take(bytes).collect()
}

#[tokio::test]
async fn a_bad_key_or_scope_is_refused_before_anything_is_sent() {
    let fixture = Fixture::new().await;
    let db = fixture.builder::<Sqlx>(1).build().unwrap();

    for (key, scope, why) in [
        ("", "", "key is empty"),
        ("secret\0", "", "key holds a NUL"),
        ("secret", "\0", "scope holds a NUL"),
        (&noise(1025), "", "longer than 1,024 bytes"),
        (&"é".repeat(513), "", "longer than 1,024 bytes"),
        ("secret", &noise(257), "longer than 256 bytes"),
    ] {
        let refused = pay_once(db.with().key_scope(scope), key).await;
        let failure = failed(refused, FailureKind::InvalidKey, Outcome::NotCommitted);
        mentions(&failure, why);
        assert!(!format!("{failure:?}").contains("secret"));
    }
    assert_eq!(fixture.relay.connections(), 0);
}

#[tokio::test]
async fn the_longest_key_and_the_largest_result_fit_and_one_byte_more_commits_nothing() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<Sqlx>().await;
    let (key, scope) = (noise(1024), noise(256));
    let store = async |value: &String| {
        let call = db.with().key_scope(&scope);
        call.keyed(&key, async |tx| Sqlx::execute(tx, PAY).await.map(|()| value.clone())).await
    };

    // The JSON adds two quotes.
    let large = store(&"x".repeat(MIB - 1)).await.map(drop);
    mentions(failed(large, FailureKind::InvalidResult, Outcome::NotCommitted), "1 MiB");
    assert_eq!((fixture.payments().await, fixture.direct.count("idempotency_keys").await), (0, 0));

    let largest = "x".repeat(MIB - 2);
    assert!(!store(&largest).await.unwrap().replayed);
    assert!(store(&String::new()).await.unwrap().value == largest);
    assert_eq!(fixture.payments().await, 1);
}

#[tokio::test]
async fn a_result_that_json_cannot_carry_commits_nothing() {
    let fixture = Fixture::new().await;
    let db = fixture.db::<Sqlx>().await;

    let nan = db.keyed("k", async |tx| Sqlx::execute(tx, PAY).await.map(|()| f64::NAN)).await;
    mentions(failed(nan, FailureKind::InvalidResult, Outcome::NotCommitted), "read back");
    let pairs = || BTreeMap::from([((1, 2), 3)]);
    let map = db.keyed("k", async |tx| Sqlx::execute(tx, PAY).await.map(|()| pairs())).await;
    mentions(failed(map, FailureKind::InvalidResult, Outcome::NotCommitted), "written as JSON");

    assert_eq!(fixture.payments().await, 0);
}
