//! Each `sslmode` against real servers. psql is asked too, and must agree.

use std::process::Stdio;

use pgretry_lab::{Cluster, bindir};
use tempfile::{TempDir, tempdir};
use tokio::process::Command;

use crate::support::{NOWHERE, Ran, pgretry, run, shared_cluster};

const IS_ENCRYPTED: &str = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";

const HBA: &str = "\
hostssl   all app       127.0.0.1/32 scram-sha-256
hostssl   all certified 127.0.0.1/32 cert
hostnossl all plain     127.0.0.1/32 trust";

#[derive(Debug, PartialEq)]
enum Login {
    Encrypted,
    Plain,
    Refused,
}
use Login::{Encrypted, Plain, Refused};

/// A folder of keys and certificates.
struct Keys(TempDir);

impl Keys {
    async fn new() -> Self {
        let keys = Self(tempdir().unwrap());
        // Else the machine's openssl.cnf would choose the extensions.
        let config = "[req]\ndistinguished_name = name\n[name]\n";
        std::fs::write(keys.0.path().join("openssl.cnf"), config).unwrap();
        for root in ["ca", "stranger"] {
            keys.make(root, root, "-addext basicConstraints=critical,CA:TRUE").await;
        }
        keys
    }

    async fn make(&self, file: &str, name: &str, more: &str) {
        let arguments = format!(
            "req -config openssl.cnf -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
             -days 2 -keyout {file}.key -out {file}.crt -subj /CN={name} {more}"
        );
        let mut openssl = Command::new("openssl");
        openssl.args(arguments.split_whitespace()).current_dir(self.0.path());
        run(openssl.stderr(Stdio::piped())).await.exits(0);
    }

    async fn sign(&self, file: &str, name: &str, extension: &str) {
        self.make(file, name, &format!("-CA ca.crt -CAkey ca.key -addext {extension}")).await;
    }

    /// Starts a server with the certificate `server.crt`.
    async fn serve(&self) -> Cluster {
        let mut builder = Cluster::builder().setting("ssl", "on").setting("ssl_ca_file", "ca.crt");
        for file in ["server.crt", "server.key", "ca.crt"] {
            builder = builder.file(file, std::fs::read(self.0.path().join(file)).unwrap());
        }
        let cluster = builder.hba(HBA).start().await.unwrap();
        let users = "CREATE USER app PASSWORD 'hunter2'; CREATE USER certified; CREATE USER plain";
        cluster.connect().await.unwrap().batch_execute(users).await.unwrap();
        cluster
    }

    /// Host names are only compared with the certificate: `hostaddr` is what is dialled.
    async fn check(&self, cluster: &Cluster, settings: &str, wanted: Login) -> Ran {
        let string = format!(
            "hostaddr=127.0.0.1 port={} dbname=postgres user=app password=hunter2 host=db.test {settings}",
            cluster.addr().port()
        );
        let mut exec = pgretry(&["exec", "--json", "--url", &string, "-c", IS_ENCRYPTED]);
        let ran = run(exec.current_dir(self.0.path())).await.hides("hunter2").hides("retrying");
        let ours = login(ran.json()["results"][0]["rows"][0][0].as_str().unwrap_or_default());
        assert_eq!(ours, wanted, "{settings}: {ran:#?}");

        let mut psql = Command::new(bindir().unwrap().join("psql"));
        psql.args(["-XAtw", "-c", IS_ENCRYPTED, &string]).env_clear().env("HOME", NOWHERE);
        let theirs = psql.current_dir(self.0.path()).output().await.unwrap();
        assert_eq!(login(str::from_utf8(&theirs.stdout).unwrap()), wanted, "psql, {settings}");
        ran
    }
}

fn login(is_encrypted: &str) -> Login {
    match is_encrypted.trim() {
        "t" => Encrypted,
        "f" => Plain,
        _ => Refused,
    }
}

#[tokio::test]
async fn each_sslmode_means_what_it_means_to_libpq() {
    let keys = Keys::new().await;
    keys.sign("server", "overruled.test", "subjectAltName=DNS:db.test").await;
    keys.sign("client", "certified", "extendedKeyUsage=clientAuth").await;
    let cluster = keys.serve().await;
    for (settings, wanted) in [
        ("sslmode=verify-full sslrootcert=ca.crt channel_binding=require", Encrypted),
        ("sslmode=verify-full sslrootcert=ca.crt host=overruled.test", Refused),
        ("sslmode=verify-full sslrootcert=ca.crt host=127.0.0.1", Refused),
        ("sslmode=verify-full sslrootcert=ca.crt password=wrong", Refused),
        ("sslmode=verify-full", Refused),
        ("sslmode=verify-ca sslrootcert=ca.crt host=other.test", Encrypted),
        ("sslmode=verify-ca sslrootcert=stranger.crt", Refused),
        ("sslmode=verify-ca sslrootcert=missing.crt", Refused),
        ("sslmode=require", Encrypted),
        ("sslmode=require sslrootcert=stranger.crt", Refused),
        ("sslmode=require user=plain", Refused),
        ("sslmode=require user=certified sslcert=client.crt sslkey=client.key", Encrypted),
        ("sslmode=require user=certified", Refused),
        ("", Encrypted),
        ("user=plain", Plain),
        ("user=plain sslrootcert=stranger.crt", Plain),
        ("sslmode=allow", Encrypted),
        ("sslmode=allow user=plain", Plain),
        ("sslmode=disable", Refused),
    ] {
        keys.check(&cluster, settings, wanted).await;
    }
    let wrong_root = "sslmode=verify-full sslrootcert=stranger.crt";
    keys.check(&cluster, wrong_root, Refused).await.exits(1).says("invalid peer certificate");

    let without_tls = shared_cluster().await;
    keys.check(without_tls, "user=postgres", Plain).await;
    keys.check(without_tls, "user=postgres sslmode=require", Refused).await.says("TLS");
}

#[tokio::test]
async fn a_self_signed_certificate_can_be_its_own_root() {
    let keys = Keys::new().await;
    for file in ["server", "namesake"] {
        keys.make(file, "*.db.test", "-addext basicConstraints=critical,CA:TRUE").await;
    }
    let cluster = keys.serve().await;
    for (settings, wanted) in [
        ("sslrootcert=server.crt host=One.db.test", Encrypted),
        ("sslrootcert=server.crt host=one.two.db.test", Refused),
        ("sslrootcert=server.crt host=db.test", Refused),
        ("sslrootcert=namesake.crt host=one.db.test", Refused),
    ] {
        keys.check(&cluster, &format!("sslmode=verify-full {settings}"), wanted).await;
    }

    let url = format!(
        "postgres://app:hunter2@one.db.test:{}/postgres?hostaddr=127.0.0.1&sslrootcert=system",
        cluster.addr().port()
    );
    for (system_roots, code) in [("server.crt", 0), ("stranger.crt", 1)] {
        let mut exec = pgretry(&["exec", "--url", &url, "-c", "SELECT"]);
        run(exec.env("SSL_CERT_FILE", keys.0.path().join(system_roots))).await.exits(code);
    }
}
