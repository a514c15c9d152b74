//! What these tests need beyond the suite's support.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, join_all, select};
use pgretry::{Builder, Db};
use pgretry_lab::Cluster;
use tokio::sync::OnceCell;
use tokio_postgres::Client;

use crate::support::{PAY, Pool, Rig, Verb, brisk};

pub(crate) const VERBS: [Verb; 4] = [Verb::Transaction, Verb::Keyed, Verb::Statement, Verb::Read];

/// The most connections that pgretry opens beside a pool while no commit is in doubt.
pub(crate) const EXTRA_CONNECTIONS: i64 = 5;

/// Ends a call that is stuck, and no other.
pub(crate) const STUCK: Duration = Duration::from_secs(20);

pub(crate) const BLOCKED: &str = "wait_event_type = 'Lock'";

/// Markers go through the function, or do without it.
pub(crate) const WITHOUT_ROUTINES: [&str; 2] = ["", "DROP FUNCTION mark_token"];
pub(crate) const TABLES: [&str; 3] = ["installation", "commit_ledger", "idempotency_keys"];

/// On a server that asks every role but `postgres` for its password.
pub(crate) async fn rig() -> Rig {
    static SHARED: OnceCell<Cluster> = OnceCell::const_new();
    let start = async || {
        let builder = Cluster::builder()
            .hba("host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 md5")
            .setting("password_encryption", "md5")
            .setting("deadlock_timeout", "50ms")
            .setting("max_connections", "900");
        builder.start().await.unwrap()
    };
    Rig::at(&SHARED.get_or_init(start).await.url()).await
}

/// Runs the cases side by side, each on a rig of its own.
pub(crate) async fn for_each<C>(cases: impl IntoIterator<Item = C>, test: impl AsyncFn(Rig, C)) {
    join_all(cases.into_iter().map(async |case| test(rig().await, case).await)).await;
}

/// The usual work of a verb, and how many payments it makes.
pub(crate) fn work(verb: Verb) -> (&'static str, i64) {
    if verb == Verb::Read { ("SELECT 1", 0) } else { (PAY, 1) }
}

/// Fails with this SQLSTATE, from a function and so without any commit of its own.
pub(crate) const FAIL_FUNCTION: &str = "CREATE FUNCTION fail(code text) RETURNS bigint \
    LANGUAGE plpgsql AS $$ BEGIN RAISE 'as asked' USING ERRCODE = code; END $$";

/// A deferred constraint fails after the procedure has returned, so its error has no CONTEXT.
pub(crate) const PAY_TWICE: &str = "ALTER TABLE payment ADD UNIQUE (n) DEFERRABLE INITIALLY DEFERRED; \
    CREATE PROCEDURE pay_twice() LANGUAGE plpgsql AS $$ BEGIN \
    INSERT INTO payment DEFAULT VALUES; COMMIT; INSERT INTO payment DEFAULT VALUES; END $$";

impl Rig {
    /// With the brisk policy.
    pub(crate) fn on<D: Pool>(&self, pool: D) -> Builder<D> {
        Db::builder(pool).schema(&self.schema).policy(brisk().build().unwrap())
    }

    /// Through the relay, and yet to look at its node.
    pub(crate) fn cold<D: Pool>(&self, size: u32) -> Db<D> {
        self.on(D::open(&self.relay.url(), size)).build().unwrap()
    }

    /// Past the relay, as another process would be.
    pub(crate) fn elsewhere<D: Pool>(&self) -> Db<D> {
        self.on(D::open(&self.url, 1)).build().unwrap()
    }

    pub(crate) async fn install(&self) {
        self.elsewhere::<crate::support::TokioPostgres>().install().await.unwrap();
    }

    /// Makes the role `{schema}_app`, which may use the tables that exist, and gives its URL.
    pub(crate) async fn login(&self) -> String {
        let schema = &self.schema;
        self.sql(&format!(
            "CREATE ROLE {schema}_app LOGIN PASSWORD 'first';
             GRANT USAGE ON SCHEMA {schema} TO {schema}_app;
             GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {schema}_app"
        ))
        .await;
        self.relay.url().replace("postgres@", &format!("{schema}_app:first@"))
    }

    /// Makes a role that the [login](Self::login) may take and that may only pay, and names it.
    pub(crate) async fn tenant(&self) -> String {
        let schema = &self.schema;
        self.sql(&format!(
            "CREATE ROLE {schema}_tenant ROLE {schema}_app;
             GRANT USAGE ON SCHEMA {schema} TO {schema}_tenant;
             GRANT INSERT ON payment TO {schema}_tenant"
        ))
        .await;
        format!("{schema}_tenant")
    }

    /// Installs the tables, and gives the URL of a login whose sessions start in a tenant's role.
    pub(crate) async fn login_as_tenant(&self) -> String {
        self.install().await;
        let (url, tenant) = (self.login().await, self.tenant().await);
        self.sql(&format!("ALTER ROLE {}_app SET role = {tenant}", self.schema)).await;
        url
    }

    /// A session that has run `sql` in a transaction, which stays open.
    pub(crate) async fn holding(&self, sql: &str) -> Client {
        let holder = self.connect().await;
        holder.batch_execute(&format!("BEGIN; {sql}")).await.unwrap();
        holder
    }

    /// How many of the sessions that came through the relay meet a condition.
    pub(crate) async fn sessions(&self, condition: &str) -> i64 {
        let ours = format!("application_name = '{}'", self.schema);
        self.number(&format!("SELECT count(*) FROM pg_stat_activity WHERE {ours} AND {condition}"))
            .await
    }

    /// The result of `work`, and the most sessions that the server had for us meanwhile.
    pub(crate) async fn most_sessions<T>(&self, work: impl Future<Output = T>) -> (T, i64) {
        let mut most = 0;
        let counting = async {
            loop {
                most = most.max(self.sessions("true").await);
                tokio::time::sleep(Duration::from_millis(40)).await;
            }
        };
        let result = match select(pin!(work), pin!(counting)).await {
            Either::Left((result, _)) | Either::Right((result, _)) => result,
        };
        (result, most)
    }
}

/// Drops `call` once `moment` has come.
pub(crate) async fn abandon(call: impl Future, moment: impl Future) {
    tokio::select! {
        _ = call => panic!("the call ended before it could be dropped"),
        _ = moment => {}
    }
}
