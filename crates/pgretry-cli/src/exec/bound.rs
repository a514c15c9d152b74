//! Running a statement whose values are bind parameters, and so stay out of the server's log.

use std::error::Error as StdError;

use bytes::BytesMut;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{Format, IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{Error, Portal, Statement, Transaction};

use super::params::Bound;

/// The driver does not tell its portals' names. They end in a rising number.
const NEWEST_PORTAL: &str = "SELECT pg_catalog.quote_ident(name) FROM pg_catalog.pg_cursors \
    WHERE statement OPERATOR(pg_catalog.=) $1 ORDER BY creation_time DESC LIMIT 1";

pub(super) enum Started {
    /// It returns no rows, and has changed this many.
    Done(u64),
    /// This FETCH runs it, while the portal is kept. The driver would read its rows in binary, and
    /// only a simple query gives every type as text.
    Fetch(String, Portal),
}

pub(super) async fn start(tx: &Transaction<'_>, bound: &Bound<'_>) -> Result<Started, Error> {
    const MISMATCHES: [SqlState; 2] =
        [SqlState::GROUPING_ERROR, SqlState::INVALID_COLUMN_REFERENCE];
    tx.batch_execute("SAVEPOINT pgretry_prepare").await?;
    let (bound, statement) = match (prepare(tx, &bound.sql).await, &bound.with_shared_numbers) {
        (Err(error), Some(shared)) if error.code().is_some_and(|c| MISMATCHES.contains(c)) => {
            tx.batch_execute("ROLLBACK TO pgretry_prepare").await?;
            (&**shared, prepare(tx, &shared.sql).await?)
        }
        (prepared, _) => (bound, prepared?),
    };
    tx.batch_execute("RELEASE pgretry_prepare").await?;
    let values = bound.values.iter().map(|value| value.map(AsText));
    if statement.columns().is_empty() || !bound.shows_rows {
        return tx.execute_raw(&statement, values).await.map(Started::Done);
    }
    let portal = tx.bind_raw(&statement, values).await?;
    let name = tx.query_typed_one(NEWEST_PORTAL, &[(&bound.sql, Type::TEXT)]).await?;
    Ok(Started::Fetch(format!("FETCH ALL FROM {}", name.try_get::<_, &str>(0)?), portal))
}

/// A parameter whose place does not tell its type, as in `$1 IS NULL`, becomes text.
async fn prepare(tx: &Transaction<'_>, sql: &str) -> Result<Statement, Error> {
    let mut types = Vec::new();
    loop {
        let error = match tx.prepare_typed(sql, &types).await {
            Ok(statement) => return Ok(statement),
            Err(error) => error,
        };
        let Some(index) = untyped_parameter(&error).filter(|i| types.get(*i) != Some(&Type::TEXT))
        else {
            return Err(error);
        };
        types.resize(types.len().max(index + 1), Type::UNKNOWN);
        types[index] = Type::TEXT;
        tx.batch_execute("ROLLBACK TO pgretry_prepare").await?;
    }
}

/// The message has `$1` in each of the server's languages.
fn untyped_parameter(error: &Error) -> Option<usize> {
    let error = error.as_db_error().filter(|e| *e.code() == SqlState::INDETERMINATE_DATATYPE)?;
    let number = error.message().split_once('$')?.1.split(|c: char| !c.is_ascii_digit()).next()?;
    usize::from(number.parse::<u16>().ok()?).checked_sub(1)
}

/// A value that the server parses, whatever its type.
#[derive(Debug)]
struct AsText<'a>(&'a str);

impl ToSql for AsText<'_> {
    fn to_sql(
        &self,
        _: &Type,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn StdError + Sync + Send>> {
        out.extend_from_slice(self.0.as_bytes());
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}
