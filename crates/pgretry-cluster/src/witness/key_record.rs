//! What is stored under a key, read without claiming it.

use std::fmt;
use std::time::{Duration, SystemTime};

use super::key::{Claim, and_raise_durability, reading_fault};
use super::key_text::{decode, encode_sql};
use crate::database::{DatabaseInfo, Tables, Trust};
use crate::error::Fault;
use crate::nodes::AdminConn;
use crate::sql::Sql;

/// A key that has committed, as `Db::look_up_key` found it. Its `Debug`
/// form leaves the result out.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyRecord {
    /// The stored result, as JSON. There is none if the key's transaction was ended before its
    /// result was stored, in which case any part of the work may have committed.
    pub result: Option<String>,
    /// The SHA-256 of the request's fingerprint, in hexadecimal.
    pub fingerprint: Option<String>,
    /// From when the key may be pruned, by the server's clock. It replays until it is.
    pub expires: SystemTime,
}

impl fmt::Debug for KeyRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyRecord").field("expires", &self.expires).finish_non_exhaustive()
    }
}

/// Reads the row by rewriting it, so that our COMMIT waits until a synchronous standby has it.
pub async fn read_key_record(
    conn: &mut AdminConn,
    tables: &Tables,
    info: &DatabaseInfo,
    claim: &Claim,
) -> Result<Option<KeyRecord>, Fault> {
    let engine = info.node.engine;
    let [key, scope] = claim.name(engine);
    let sql = format!(
        "UPDATE {} SET token = token WHERE key = {key} AND scope = {scope} \
             RETURNING expires::text || ',' || coalesce(fingerprint, '') || ',' || coalesce({}, ''){}",
        tables.keys,
        encode_sql("result", engine),
        and_raise_durability(engine),
    );
    if !Trust::require(conn, tables).await? {
        return Err(Fault::setup(tables.remedy("the key could not be read")));
    }
    conn.role.clone_from(&info.installed.role);
    conn.begin().await?;
    let row = conn.text(&sql, &[&key.value, &scope.value]).await;
    let row = row.map_err(|fault| reading_fault(fault, tables))?;
    conn.commit().await?;
    let Some(row) = row else { return Ok(None) };
    let mut fields = row.splitn(3, ',').map(|field| (!field.is_empty()).then_some(field));
    let mut next = || fields.next().flatten();
    let expires = next()
        .and_then(|seconds| {
            SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds.parse().ok()?))
        })
        .ok_or_else(|| Fault::odd_reply("a key"))?;
    let fingerprint = next().map(str::to_owned);
    let result = next().map(|result| decode(result, engine)).transpose()?;
    Ok(Some(KeyRecord { result, fingerprint, expires }))
}
