//! Tenants under row-level security, behind a wrapper that no call can forget.

use pgretry::{ConnFn, Db, Driver, Error, Keyed, Options, TxFn};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::{Executor, PgPool};

/// Row-level security does not hold for a table's owner or a superuser, hence the role. Between
/// transactions the setting can read as an empty string, which must not count as a tenant.
const SCHEMA: &str = "
    DO $$ BEGIN CREATE ROLE recipes_example_tenant ROLE CURRENT_USER;
        EXCEPTION WHEN duplicate_object THEN END $$;
    CREATE TABLE IF NOT EXISTS recipes_example.invoice
        (tenant text NOT NULL DEFAULT current_setting('app.tenant'), amount bigint NOT NULL);
    ALTER TABLE recipes_example.invoice ENABLE ROW LEVEL SECURITY;
    DROP POLICY IF EXISTS own ON recipes_example.invoice;
    CREATE POLICY own ON recipes_example.invoice
        USING (tenant = nullif(current_setting('app.tenant'), ''));
    GRANT USAGE ON SCHEMA recipes_example TO recipes_example_tenant;
    GRANT SELECT, INSERT ON recipes_example.invoice TO recipes_example_tenant";

/// What a request's handler gets instead of the `Db`.
///
/// It is generic because the compiler accepts `ConnFn` as a bound only then. `TxFn` has no such need.
struct Tenant<'a, D: Driver> {
    db: &'a Db<D>,
    id: &'a str,
}

impl<D: Driver> Tenant<'_, D> {
    fn call(&self) -> Options<'_, D> {
        self.db.with().set_local("app.tenant", self.id)
    }

    async fn transaction<T: Send>(
        &self,
        work: impl TxFn<D, T, D::Error>,
    ) -> Result<T, Error<D::Error>> {
        self.call().transaction(work).await
    }

    async fn read<T: Send>(&self, work: impl ConnFn<D, T, D::Error>) -> Result<T, Error<D::Error>> {
        self.call().read(work).await
    }

    /// Without the scope, a tenant that sent another's key would get the other's result.
    async fn keyed<T: Serialize + DeserializeOwned + Send>(
        &self,
        key: &str,
        work: impl TxFn<D, T, D::Error>,
    ) -> Result<Keyed<T>, Error<D::Error>> {
        self.call().key_scope(self.id).keyed(key, work).await
    }
}

pub(crate) async fn run(url: &str) -> anyhow::Result<()> {
    let db = Db::builder(PgPool::connect_lazy(url)?).role("recipes_example_tenant").build()?;
    db.pool().execute(SCHEMA).await?;
    db.install().await?;

    for (id, amount) in [("acme", 25_i64), ("globex", 40)] {
        let tenant = Tenant { db: &db, id };
        let bill =
            || sqlx::query("INSERT INTO recipes_example.invoice (amount) VALUES ($1)").bind(amount);
        tenant.keyed("joining fee", async |tx| bill().execute(&mut **tx).await.map(drop)).await?;
        tenant.transaction(async |tx| bill().execute(&mut **tx).await).await?;

        let sum = "SELECT sum(amount)::bigint FROM recipes_example.invoice";
        let owed: i64 =
            tenant.read(async |conn| sqlx::query_scalar(sum).fetch_one(conn).await).await?;
        println!("{id} owes {owed}");
    }
    Ok(())
}
