//! libpq's multi-host URLs, which sqlx cannot read.

use pgretry_cluster::error::ConfigError;
use pgretry_connect::one_per_host;
use sqlx::PgPool;
use sqlx::postgres::PgPoolOptions;

use crate::builder::Builder;
use crate::db::Db;

impl Db<PgPool> {
    /// A builder with one lazy pool for each host in `url`, each made with `options`.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), pgretry::ConfigError> {
    /// let url = "postgres://app@db1:5432,db2:5432/shop?target_session_attrs=read-write";
    /// let options = sqlx::postgres::PgPoolOptions::new().max_connections(20);
    /// let db = pgretry::Db::builder_from_url(url, options)?.build()?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// A URL that sqlx refuses, hosts listed in a `host=` parameter, or a `target_session_attrs`
    /// that asks for a standby. The error does not repeat the URL, which may hold a password.
    ///
    /// # Panics
    ///
    /// Outside a Tokio runtime, as sqlx does when it makes a pool.
    pub fn builder_from_url(
        url: &str,
        options: PgPoolOptions,
    ) -> Result<Builder<PgPool>, ConfigError> {
        let mut builder: Option<Builder<PgPool>> = None;
        let urls = one_per_host(url.trim_start_matches('\u{feff}').trim()).map_err(refuse)?;
        for (index, url) in urls.iter().enumerate() {
            let pool = options.clone().connect_lazy(url).map_err(|_| {
                refuse(&format!("host {} or the parameters are not valid", index + 1))
            })?;
            builder = Some(match builder {
                Some(builder) => builder.node(pool),
                None => Db::builder(pool),
            });
        }
        builder.ok_or_else(|| refuse("there is no host"))
    }
}

fn refuse(why: &str) -> ConfigError {
    ConfigError::new(format!("url: {why}"))
}
