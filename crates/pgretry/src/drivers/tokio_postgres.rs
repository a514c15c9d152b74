//! tokio-postgres, pooled by deadpool.

use std::error::Error as StdError;
use std::mem;
use std::sync::{Arc, Mutex};

use deadpool_postgres::{ClientWrapper, Manager, Object, Pool, StatementCache, Transaction};
use futures_util::future::{BoxFuture, OptionFuture, join};
use pgretry_cluster::error::Fault;
use pgretry_cluster::plumbing::lock;
use pgretry_cluster::settings::Isolation;
use pgretry_cluster::sql::{
    Begin, ConnectionSource, DbConnection, Prelude, Sql, StepFuture, host_and_port,
};
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Error, IsolationLevel, Row, SimpleQueryMessage};

use super::deadpool::{self, DeadpoolSource, Managed};
use super::postgres_errors::{self, fault};
use crate::call::{Driver, Sealed};

/// A client or transaction, as pgretry's own SQL uses it.
#[derive(Debug)]
pub struct TokioPostgres<C>(C);

impl Sealed for Pool {}

impl Driver for Pool {
    type Error = Error;
    type Connection = Object;
    type Transaction<'c> = Transaction<'c>;
    type Pooled = TokioPostgres<Object>;
    type Open<'c> = TokioPostgres<Transaction<'c>>;

    const LOOKS_UP_TYPES_LATE: bool = true;

    fn source(&self) -> Box<dyn ConnectionSource> {
        Box::new(DeadpoolSource(self.clone()))
    }

    fn checkout(&self, _: bool) -> StepFuture<'_, Box<Self::Pooled>> {
        Box::pin(async move { Ok(Box::new(TokioPostgres(deadpool::checkout(self).await?))) })
    }

    fn connection(pooled: &mut Self::Pooled) -> &mut Object {
        &mut pooled.0
    }

    fn begin<'c>(pooled: &'c mut Self::Pooled, begin: Begin) -> StepFuture<'c, Self::Open<'c>> {
        Box::pin(async move {
            let mut builder = pooled.0.build_transaction();
            if let Some(isolation) = begin.isolation {
                builder = builder.isolation_level(match isolation {
                    Isolation::ReadCommitted => IsolationLevel::ReadCommitted,
                    Isolation::RepeatableRead => IsolationLevel::RepeatableRead,
                    // No level is stricter.
                    _ => IsolationLevel::Serializable,
                });
            }
            if begin.read_only {
                builder = builder.read_only(true);
            }
            let tx = builder.start().await.map_err(fault)?;
            if begin.may_be_refused {
                tx.batch_execute(&begin.locals).await.map_err(fault)?;
            } else if !begin.locals.is_empty() {
                // Not waiting saves a round trip. A failure would abort the transaction.
                drop(tx.client().simple_query_raw(&begin.locals).await.map_err(fault)?);
            }
            Ok(TokioPostgres(tx))
        })
    }

    fn handle<'a, 'c>(open: &'a Self::Open<'c>) -> &'a Self::Transaction<'c> {
        &open.0
    }

    fn handle_mut<'a, 'c>(open: &'a mut Self::Open<'c>) -> &'a mut Self::Transaction<'c> {
        &mut open.0
    }

    fn sql<'a>(open: &'a mut Self::Open<'_>) -> &'a mut dyn Sql {
        open
    }

    fn commit<'c>(mut open: Self::Open<'c>, prelude: Option<Prelude>) -> StepFuture<'c, ()> {
        Box::pin(async move {
            if prelude.is_none() {
                return open.0.commit().await.map_err(fault);
            }
            Prelude::commit(prelude, &mut open).await?;
            forget_committed(open.0);
            Ok(())
        })
    }

    fn rollback<'c>(open: Self::Open<'c>) -> StepFuture<'c, ()> {
        Box::pin(async move { open.0.rollback().await.map_err(fault) })
    }

    fn recognise(error: &(dyn StdError + 'static)) -> Option<Fault> {
        postgres_errors::recognise(error)
    }
}

/// Dropping a transaction sends ROLLBACK, about which the server would warn after our COMMIT.
///
/// Forgetting it leaks only a count on its statement cache. All those counts go to one cache, so
/// that the others are still freed with their connections.
fn forget_committed(mut tx: Transaction<'_>) {
    static NEVER_FREED: Mutex<Option<Arc<StatementCache>>> = Mutex::new(None);
    let mut never_freed = lock(&NEVER_FREED);
    match &*never_freed {
        // The count must not overflow on a 32-bit target.
        Some(cache) if Arc::strong_count(cache) < 1 << 30 => tx.statement_cache = cache.clone(),
        _ => *never_freed = Some(tx.statement_cache.clone()),
    }
    mem::forget(tx);
}

impl Managed for Manager {
    // The manager shows its settings only through `Debug`, which leaves the password out.
    fn address(&self) -> Option<String> {
        let shown = format!("{self:?}");
        let (hosts, rest) = shown.rsplit_once(", host: [")?.1.split_once("], hostaddr: [")?;
        let (numeric, rest) = rest.split_once("], port: [")?;
        let ports: Vec<_> = rest.split_once(']')?.0.split_terminator(", ").collect();
        let hosts: Vec<_> = match hosts {
            "" => numeric.split_terminator(", ").collect(),
            _ => hosts.split('"').skip(1).step_by(2).collect(),
        };
        let port = |index| ports.get(index).or(ports.first()).copied().unwrap_or("5432");
        let each = hosts.iter().enumerate().map(|(index, host)| host_and_port(host, port(index)));
        each.reduce(|all, next| format!("{all},{next}"))
    }

    fn connect_fault(error: Error) -> Fault {
        postgres_errors::connect_fault(error)
    }

    fn pooled(connection: Object) -> Box<dyn DbConnection> {
        Box::new(TokioPostgres(connection))
    }

    fn direct(connection: ClientWrapper) -> Box<dyn DbConnection> {
        Box::new(TokioPostgres(connection))
    }
}

impl DbConnection for TokioPostgres<Object> {
    fn sql(&mut self) -> &mut dyn Sql {
        self
    }

    fn discard(self: Box<Self>) {
        drop(Object::take(self.0));
    }
}

impl DbConnection for TokioPostgres<ClientWrapper> {
    fn sql(&mut self) -> &mut dyn Sql {
        self
    }
}

trait HasClient: Send {
    fn as_client(&self) -> &Client;
    fn cache(&self) -> &StatementCache;
}

impl HasClient for ClientWrapper {
    fn as_client(&self) -> &Client {
        self
    }

    fn cache(&self) -> &StatementCache {
        &self.statement_cache
    }
}

impl HasClient for Object {
    fn as_client(&self) -> &Client {
        self
    }

    fn cache(&self) -> &StatementCache {
        &self.statement_cache
    }
}

impl HasClient for Transaction<'_> {
    fn as_client(&self) -> &Client {
        self.client()
    }

    fn cache(&self) -> &StatementCache {
        &self.statement_cache
    }
}

impl<C: HasClient> Sql for TokioPostgres<C> {
    fn batch<'a>(&'a mut self, sql: &'a str) -> StepFuture<'a, ()> {
        let client = self.0.as_client();
        Box::pin(async move { client.batch_execute(sql).await.map_err(fault) })
    }

    fn text<'a>(
        &'a mut self,
        sql: &'a str,
        params: &'a [&'a str],
    ) -> StepFuture<'a, Option<String>> {
        let client = self.0.as_client();
        Box::pin(async move {
            if params.is_empty() {
                return simple_text(client, sql).await;
            }
            first_text(query_unnamed(client, sql, params).await)
        })
    }

    // Each query is sent when it is first polled, so `join` keeps their order.
    fn cached_text<'a>(
        &'a mut self,
        first: Option<&'a str>,
        sql: &'a str,
        params: &'a [&'a str],
    ) -> StepFuture<'a, Option<String>> {
        let (client, cache) = (self.0.as_client(), self.0.cache());
        Box::pin(async move {
            if cache.size() == 0 {
                let first = OptionFuture::from(first.map(|first| client.batch_execute(first)));
                let (ran, rows) = join(first, query_unnamed(client, sql, params)).await;
                return first_text(ran.transpose().and(rows));
            }
            let first = OptionFuture::from(first.map(|first| cache.prepare(client, first)));
            let first = first.await.transpose().map_err(fault)?;
            let first = OptionFuture::from(first.as_ref().map(|first| client.execute(first, &[])));
            // Even to be prepared, it may need the role that `first` sets.
            let query = async {
                let types = vec![Type::TEXT; params.len()];
                let statement = cache.prepare_typed(client, sql, &types).await?;
                let values = params.iter().map(|param| param as &(dyn ToSql + Sync));
                client.query(&statement, &Vec::from_iter(values)).await
            };
            let (ran, rows) = join(first, query).await;
            first_text(ran.transpose().and(rows))
        })
    }

    fn cancel(&mut self) -> Option<BoxFuture<'static, ()>> {
        deadpool::cancel(self.0.as_client().cancel_token())
    }

    fn forget_statements(&mut self) -> StepFuture<'_, ()> {
        self.0.cache().clear();
        Box::pin(async { Ok(()) })
    }

    fn reads_batches(&self) -> bool {
        true
    }
}

async fn query_unnamed(client: &Client, sql: &str, params: &[&str]) -> Result<Vec<Row>, Error> {
    let typed: Vec<_> =
        params.iter().map(|param| (param as &(dyn ToSql + Sync), Type::TEXT)).collect();
    client.query_typed(sql, &typed).await
}

fn first_text(rows: Result<Vec<Row>, Error>) -> Result<Option<String>, Fault> {
    rows.and_then(|rows| rows.first().map_or(Ok(None), |row| row.try_get(0))).map_err(fault)
}

/// The first value that several statements return.
async fn simple_text(client: &Client, sql: &str) -> Result<Option<String>, Fault> {
    let replies = client.simple_query(sql).await.map_err(fault)?;
    Ok(replies.iter().find_map(|reply| match reply {
        SimpleQueryMessage::Row(row) => row.try_get(0).ok()?.map(str::to_owned),
        _ => None,
    }))
}
