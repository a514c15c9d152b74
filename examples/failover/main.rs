//! One `Db` over a pool for each node of a cluster, with verified TLS. `./dev failover` drives it.
//!
//! The arguments are a file of root certificates and a URL for each node, and `PGPASSWORD` has the
//! password. Each line of input is a kind of request and a payment's number. Each line of output is
//! that number, what became of the request, and any error. Requests run side by side.

use std::io::stdin;
use std::time::Duration;

use anyhow::{Context, bail};
use deadpool_postgres::{Manager, Pool};
use pgretry::{Db, Error, Outcome};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio_postgres::Config;
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

#[derive(Clone, Copy)]
enum Kind {
    Autocommit,
    Transaction,
    Read,
}

fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let runtime = tokio::runtime::Runtime::new()?;
    let _entered = runtime.enter();
    let db = open()?;
    for line in stdin().lines() {
        let (kind, payment) = parse(&line?)?;
        let db = db.clone();
        runtime.spawn(async move { report(payment, request(&db, kind, payment).await) });
    }
    Ok(())
}

fn open() -> anyhow::Result<Db<Pool>> {
    let usage = "usage: failover-client ROOT_CERTIFICATES URL...";
    let mut arguments = std::env::args().skip(1);
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_file_iter(arguments.next().context(usage)?)? {
        roots.add(certificate?)?;
    }
    // Deprecated for its lack of post-quantum key exchange; the other provider needs a long C build.
    #[allow(deprecated)]
    let provider = rustls::crypto::ring::default_provider();
    let tls = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let password = std::env::var("PGPASSWORD").context("PGPASSWORD")?;

    let mut pools = arguments.map(|url| {
        let mut config: Config = url.parse()?;
        config.password(&password).ssl_mode(SslMode::Require);
        let manager = Manager::new(config, MakeRustlsConnect::new(tls.clone()));
        anyhow::Ok(Pool::builder(manager).max_size(10).build()?)
    });
    let mut builder = Db::builder(pools.next().context(usage)??);
    for pool in pools {
        builder = builder.node(pool?);
    }
    Ok(builder.build()?)
}

fn parse(line: &str) -> anyhow::Result<(Kind, i64)> {
    let (kind, payment) = match line.split_once(' ') {
        Some(("autocommit", payment)) => (Kind::Autocommit, payment),
        Some(("transaction", payment)) => (Kind::Transaction, payment),
        Some(("read", payment)) => (Kind::Read, payment),
        _ => bail!("not a request: {line}"),
    };
    Ok((kind, payment.parse()?))
}

/// The number of rows written or read.
type Answer = Result<u64, Error<tokio_postgres::Error>>;

async fn request(db: &Db<Pool>, kind: Kind, payment: i64) -> Answer {
    match kind {
        Kind::Autocommit => {
            // `statement` has no witness, so a write that must survive a failover is a transaction.
            let sql = "INSERT INTO payment VALUES ($1, 1), ($1, 2)";
            db.transaction(async |tx| tx.execute(sql, &[&payment]).await).await
        }
        Kind::Transaction => {
            db.transaction(async |tx| {
                tx.execute("INSERT INTO payment VALUES ($1, 1)", &[&payment]).await?;
                tokio::time::sleep(Duration::from_millis(50)).await;
                tx.execute("INSERT INTO payment VALUES ($1, 2)", &[&payment]).await
            })
            .await
        }
        Kind::Read => {
            let sql = "SELECT count(*) FROM payment WHERE id = $1";
            db.read(async |conn| conn.execute(sql, &[&payment]).await).await
        }
    }
}

fn report(payment: i64, answer: Answer) {
    let Err(error) = answer else { return println!("{payment} success ") };
    let told = match error.outcome() {
        Outcome::Committed => "success",
        Outcome::NotCommitted => "failure",
        Outcome::Unknown => "unknown",
    };
    match error {
        Error::Failure(failure) => println!("{payment} {told} {:?}", failure.kind()),
        own => println!("{payment} {told} {}", own.to_string().replace('\n', " ")),
    }
}
