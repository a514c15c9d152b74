//! Looking a key up, without running any work.

use pgretry_cluster::nodes::AdminConn;
use pgretry_cluster::settings::{Spec, Verb};
use pgretry_cluster::sql::StepFuture;
use pgretry_cluster::witness::{Claim, KeyRecord, read_key_record};

use crate::call::{self, Attempt, Driver, Work};
use crate::db::Db;
use crate::error::Failure;
use crate::options::Options;

impl<D: Driver, E> Db<D, E> {
    /// Reads what is stored under `key`. For a key in a [scope](Options::key_scope), use
    /// [`Options::look_up_key`]. Like a replay, it rewrites the key's row as it is, so that it returns
    /// only once a synchronous standby has the key.
    ///
    /// `None` does not mean that the work will not commit: a call may be running with the key, or
    /// the key may have been pruned. To be sure, make the [keyed](Self::keyed) call again.
    ///
    /// ```
    /// # async fn f(db: pgretry::Db<sqlx::PgPool>) -> anyhow::Result<()> {
    /// let record = db.with().key_scope("customer 7").look_up_key("order 1042").await?;
    /// if let Some(json) = record.and_then(|record| record.result) {
    ///     let payment: i64 = serde_json::from_str(&json)?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidKey`](crate::FailureKind::InvalidKey), [`Setup`](crate::FailureKind::Setup) if this
    /// role cannot use the keys' table, and the errors of any call. Their outcome is the lookup's
    /// own, and says nothing of the key.
    ///
    /// # Cancellation
    ///
    /// Safe.
    #[track_caller]
    pub fn look_up_key(
        &self,
        key: &str,
    ) -> impl Future<Output = Result<Option<KeyRecord>, Failure>> + Send {
        self.with().look_up_key(key)
    }
}

impl<D: Driver, E> Options<'_, D, E> {
    /// [`Db::look_up_key`], with this key scope, deadline, name and request id.
    #[track_caller]
    pub fn look_up_key(
        mut self,
        key: &str,
    ) -> impl Future<Output = Result<Option<KeyRecord>, Failure>> + Send {
        let claim = Claim::new(key, &self.settings);
        self.settings.key_scope = None;
        let database = self.database;
        let spec = Spec::new(Verb::Own("look_up_key"), self.settings);
        async move {
            let claim = claim.map_err(|fault| {
                Failure::new(call::refuse(&database.cluster.telemetry, &spec, fault))
            })?;
            let mut lookup = Lookup { claim, found: None };
            let ended = Box::pin(call::run(database, &spec, &mut lookup)).await;
            ended.map(|()| lookup.found).map_err(Failure::new)
        }
    }
}

struct Lookup {
    claim: Claim,
    found: Option<KeyRecord>,
}

impl Work for Lookup {
    fn attempt<'a>(&'a mut self, mut attempt: Attempt<'a>) -> StepFuture<'a, ()> {
        Box::pin(async move {
            let (route, info) = attempt.find_route_and_info().await?;
            if let Err(why) = &info.installed.keys {
                return Err(info.installed.refuse(&format!("keys cannot be used: {why}")));
            }
            let mut conn = AdminConn::pooled(route).await?;
            let tables = &attempt.database.tables;
            self.found = read_key_record(&mut conn, tables, &info, &self.claim).await?;
            Ok(())
        })
    }
}
