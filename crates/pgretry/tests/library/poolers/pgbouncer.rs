//! Real PgBouncer in transaction mode, set so that no session state outlives a transaction.

use futures_util::future::join_all;
use pgretry::{Db, Outcome, Witness};
use pgretry_lab::{Fault, PgBouncer, Plan, Point, Relay, connect};
use pgretry_testkit::{
    DieselBb8, DieselDeadpool, Fixture, PAY, Pool, Queries, SeaOrm, Sqlx, TokioPostgres, patient,
    shared_cluster,
};
use tokio_postgres::Client;

/// The client, a relay, PgBouncer, another relay, and a database of its own.
struct Chain {
    front: Relay,
    pooler: PgBouncer,
    back: Relay,
    direct: Client,
}

impl Chain {
    async fn start() -> Self {
        let name = format!("pooled_{:x}", fastrand::u64(..));
        let url = shared_cluster().await.create_database(&name).await.unwrap();
        let direct = connect(&url).await.unwrap();
        direct.run("CREATE TABLE payment (n bigint)").await;
        let back = Relay::start(&url).await.unwrap();
        let strict = [("server_reset_query_always", "1"), ("server_round_robin", "1")];
        let pooler = PgBouncer::start_with(&back.url(), &strict).await.unwrap();
        Self { front: Relay::start(&pooler.url()).await.unwrap(), pooler, back, direct }
    }

    fn db<D: Pool>(&self, witness: Witness) -> Db<D> {
        let builder = Db::builder(D::open(&self.front.url(), 4)).witness(witness);
        builder.policy(patient().build().unwrap()).build().unwrap()
    }
}

/// The witness, and whether the call has a key.
const WAYS: [(Witness, bool); 3] =
    [(Witness::Ledger, false), (Witness::Xid, false), (Witness::None, true)];

async fn commits_in_doubt_are_settled<D: Pool>(chain: Chain, ways: &[(Witness, bool)]) {
    chain.db::<D>(Witness::Auto).install().await.unwrap();
    let mut payments = 0;
    for &(witness, keyed) in ways {
        let db = chain.db::<D>(witness);
        let pay = async |key: String| match keyed {
            true => db.keyed(&key, async |tx| D::execute(tx, PAY).await).await.map(drop).unwrap(),
            false => Fixture::pay(&db).await.map(drop).unwrap(),
        };

        // Behind the pooler, a cut reaches the client as "server conn crashed?".
        for relay in [&chain.front, &chain.back] {
            let faults = [Fault::CutBefore, Fault::CutAfter];
            let cuts = relay.inject_with(Plan::mix(Point::Commit, faults, 1).times(4));
            join_all((payments..payments + 8).map(|n| pay(n.to_string()))).await;
            payments += 8;
            assert_eq!((cuts.fired(), chain.direct.count("payment").await), (4, payments));
        }

        let unheard = chain.back.inject(Point::Commit, Fault::SilenceAfter);
        tokio::join!(pay("restart".to_owned()), async {
            unheard.wait().await;
            chain.pooler.restart().await.unwrap();
        });
        pay(if keyed { "restart" } else { "" }.to_owned()).await;
        payments += if keyed { 1 } else { 2 };
        assert_eq!(chain.direct.count("payment").await, payments, "{witness}");
    }
    assert_eq!(chain.db::<D>(Witness::Auto).prune().await.unwrap(), 0);
}

#[tokio::test]
async fn sqlx_settles_commits_in_doubt() {
    commits_in_doubt_are_settled::<Sqlx>(Chain::start().await, &WAYS).await;
}

#[tokio::test]
async fn tokio_postgres_settles_commits_in_doubt() {
    commits_in_doubt_are_settled::<TokioPostgres>(Chain::start().await, &WAYS).await;
}

#[tokio::test]
async fn sea_orm_settles_commits_in_doubt() {
    let chain = Chain::start().await;
    // SeaORM names a prepared statement for each query that gives rows. The ledger needs none.
    let ways = if chain.pooler.keeps_prepared_statements() { &WAYS[..] } else { &WAYS[..1] };
    commits_in_doubt_are_settled::<SeaOrm>(chain, ways).await;
}

async fn diesel_works_or_commits_nothing<D: Pool>() {
    let chain = Chain::start().await;
    if chain.pooler.keeps_prepared_statements() {
        return commits_in_doubt_are_settled::<D>(chain, &WAYS).await;
    }
    let error = Fixture::pay(&chain.db::<D>(Witness::Auto)).await.unwrap_err();
    assert_eq!(error.outcome(), Outcome::NotCommitted);
    assert_eq!(error.failure().unwrap().sqlstate(), Some("26000"));
    assert_eq!(chain.direct.count("payment").await, 0);
}

#[tokio::test]
async fn diesel_needs_a_pooler_that_keeps_prepared_statements() {
    diesel_works_or_commits_nothing::<DieselDeadpool>().await;
    diesel_works_or_commits_nothing::<DieselBb8>().await;
}
