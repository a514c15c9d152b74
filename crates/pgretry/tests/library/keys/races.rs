//! A keyed call's COMMIT is lost, and another caller takes the key before it can ask.

use pgretry::{Error, Keyed, Outcome, Witness};
use pgretry_lab::{Fault, Plan, Point};
use pgretry_testkit::{Fixture, PAY, Pool, fast, on_each_driver};

/// The result of the call that lost its COMMIT, and that has no attempt left.
async fn overtaken<D: Pool>(rivals_request: &str) -> Result<Keyed<String>, Error<D::Error>> {
    let fixture = Fixture::with_passwords().await;
    let db = fixture.db_with::<D>(Witness::Auto, fast().transient_attempts(1)).await;
    let rival = fixture.elsewhere::<D>();
    let pay = async |db: &pgretry::Db<D>, request: &str, payer: &str| {
        let call = db.with().fingerprint(request);
        call.keyed("order", async |tx| D::execute(tx, PAY).await.map(|()| payer.to_owned())).await
    };
    let lost = fixture.relay.inject(Point::Commit, Fault::CutBefore);
    let question = Point::statement("DO UPDATE SET token = k.token");
    let unheard = fixture.relay.inject_with(Plan::new(question, Fault::CutBefore).always());

    let (result, ()) = tokio::join!(pay(&db, "5 euros", "first"), async {
        unheard.wait().await;
        assert!(!pay(&rival, rivals_request, "rival").await.unwrap().replayed);
        unheard.cancel();
    });
    assert_eq!((lost.fired(), fixture.payments().await), (1, 1));
    result
}

async fn the_call_replays_the_other_callers_result<D: Pool>() {
    let paid = overtaken::<D>("5 euros").await.unwrap();
    assert_eq!((&*paid.value, paid.replayed), ("rival", true));
}

async fn another_requests_result_is_not_taken_for_its_own<D: Pool>() {
    assert_eq!(overtaken::<D>("6 euros").await.unwrap_err().outcome(), Outcome::NotCommitted);
}

on_each_driver!(
    the_call_replays_the_other_callers_result,
    another_requests_result_is_not_taken_for_its_own,
);
