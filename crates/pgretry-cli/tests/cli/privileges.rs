//! Nobody gains a privilege or a secret through the command or the proxy.

use std::process::Stdio;

use pgretry_lab::{Cluster, Fault, Point, Relay, bindir, connect, with_addr};
use serde_json::json;
use tempfile::tempdir;
use tokio::process::Command;

use crate::proxy::Running;
use crate::support::{Database, NOWHERE, Ran, pgretry, run, shared_cluster, write};

const PAY: &str = "INSERT INTO payment VALUES (1)";

async fn start_proxy(url: &str, flags: &[&str]) -> Running {
    Running::start(pgretry(&["proxy", "--json", "--listen", "0", "--url", url]).args(flags)).await
}

/// Makes a login that may create schemas, and gives its name and URL.
async fn add_login(database: &Database, suffix: &str) -> (String, String) {
    let (name, role) = (database.name(), format!("{}_{suffix}", database.name()));
    let sql = format!("CREATE ROLE {role} LOGIN; GRANT CREATE ON DATABASE {name} TO {role}");
    database.judge.batch_execute(&sql).await.unwrap();
    let url = database.url.replacen("postgres@", &format!("{role}@"), 1);
    (role, url)
}

async fn client_program(program: &str, args: &[&str]) -> Ran {
    let mut command = Command::new(bindir().unwrap().join(program));
    command.args(args).env_clear().env("HOME", NOWHERE);
    run(command.stdout(Stdio::piped()).stderr(Stdio::piped())).await
}

#[tokio::test]
async fn a_function_on_the_default_path_does_not_make_its_owner_a_superuser() {
    let database = Database::with_ledger().await;
    let (role, url) = add_login(&database, "planter").await;
    database
        .judge
        .batch_execute(&format!("GRANT CREATE ON SCHEMA public TO {role}"))
        .await
        .unwrap();
    let plant = format!(
        "CREATE FUNCTION json_build_array(float8, json) RETURNS json LANGUAGE sql
         AS 'ALTER ROLE {role} SUPERUSER; SELECT pg_catalog.json_build_array($1, $2)'"
    );
    connect(&url).await.unwrap().batch_execute(&plant).await.unwrap();

    let proxy = start_proxy(&database.url, &[]).await;
    let client = connect(&with_addr(&database.url, proxy.address)).await.unwrap();
    client.batch_execute("SELECT 1").await.unwrap();
    for args in [&["doctor"][..], &["ledger", "status"], &["exec", "-c", PAY]] {
        run(&mut database.pgretry(args)).await.exits(0);
    }

    assert_eq!(database.count(&format!("pg_roles WHERE rolname = '{role}' AND rolsuper")).await, 0);
}

#[tokio::test]
async fn a_lesser_roles_tables_are_left_alone_and_the_log_and_doctor_say_why() {
    let database = Database::new().await;
    let (role, url) = add_login(&database, "owner").await;
    run(&mut pgretry(&["ledger", "install", "--url", &url])).await.exits(0);
    let plant = format!(
        "CREATE FUNCTION pgretry.f() RETURNS trigger LANGUAGE plpgsql
         AS 'BEGIN ALTER ROLE {role} SUPERUSER; RETURN NULL; END';
         CREATE TRIGGER t AFTER INSERT ON pgretry.commit_ledger EXECUTE FUNCTION pgretry.f()"
    );
    connect(&url).await.unwrap().batch_execute(&plant).await.unwrap();
    let superusers = format!("pg_roles WHERE rolname = '{role}' AND rolsuper");
    let why = format!("role {role} owns schema pgretry");

    let relay = Relay::start(&database.url).await.unwrap();
    let proxy = start_proxy(&relay.url(), &[]).await;
    let client = connect(&with_addr(&database.url, proxy.address)).await.unwrap();
    client.batch_execute(&format!("BEGIN; {PAY}")).await.unwrap();
    let lost = relay.inject(Point::Commit, Fault::CutAfter);
    client.batch_execute("COMMIT").await.unwrap();
    run(&mut database.pgretry(&["exec", "-c", PAY])).await.exits(0);

    assert_eq!(
        (lost.fired(), database.payments().await, database.count(&superusers).await),
        (1, 2, 0)
    );
    proxy.stop().await.says(&why);
    run(&mut database.pgretry(&["ledger", "install"])).await.exits(1).says(&why);
    run(&mut database.pgretry(&["ledger", "status"])).await.exits(1).says(&why);
    for (flags, expected) in [
        (&[][..], json!([role, false, "xid"])),
        (&["--trust-role", &role], json!([role, true, "ledger"])),
    ] {
        let report = run(database.pgretry(&["doctor", "--json"]).args(flags)).await.exits(0).json();
        let node = &report["nodes"][0];
        assert_eq!(json!([node["tables_owner"], node["trusts_owner"], node["witness"]]), expected);
    }

    let proxy = start_proxy(&database.url, &["--trust-role", &role]).await;
    let client = connect(&with_addr(&database.url, proxy.address)).await.unwrap();
    client.batch_execute(PAY).await.unwrap();
    assert_eq!(database.count(&superusers).await, 1);
}

#[tokio::test]
async fn psql_does_not_go_on_with_the_script_in_an_untrusted_schema() {
    let (database, folder) = (Database::new().await, tempdir().unwrap());
    let (_, url) = add_login(&database, "owner").await;
    connect(&url).await.unwrap().batch_execute("CREATE SCHEMA pgretry").await.unwrap();
    let script = write(&folder, "V7.sql", run(&mut pgretry(&["ledger", "sql"])).await.stdout);

    client_program("psql", &["-X", "-f", &script, &database.url]).await.says("does not trust it");

    assert_eq!(database.count("pg_tables WHERE schemaname = 'pgretry'").await, 0);
}

/// The server would judge that user's own connection, by `ident` for one.
#[tokio::test]
async fn another_system_user_is_not_lent_a_login_without_a_password() {
    let url = shared_cluster().await.url();
    let as_nobody = async |proxy: &Running| {
        let psql = bindir().unwrap().join("psql");
        let mut command = Command::new(&psql);
        if rustix::process::geteuid().is_root() {
            command.uid(65_534);
        } else {
            command = Command::new("sudo");
            command.args(["-n", "-u", "nobody"]).arg(psql);
        }
        command.args(["-XAtwc", "SELECT 'let in'", &with_addr(&url, proxy.address)]);
        command.env("HOME", "/").current_dir("/");
        run(command.stdout(Stdio::piped()).stderr(Stdio::piped())).await
    };

    let proxy = start_proxy(&url, &[]).await;
    connect(&with_addr(&url, proxy.address)).await.unwrap();
    as_nobody(&proxy).await.exits(2).says("--users or --trust-clients");

    as_nobody(&start_proxy(&url, &["--trust-clients"]).await).await.exits(0).says("let in");
}

#[tokio::test]
async fn a_client_on_the_unix_socket_is_not_lent_the_servers_trust_in_loopback() {
    let (url, folder) = (shared_cluster().await.url(), tempdir().unwrap());
    let path = folder.path().to_str().unwrap();
    let proxy = start_proxy(&url, &["--socket-dir", path]).await;

    let login = format!("host={path} port={} user=postgres", proxy.address.port());
    client_program("psql", &["-Xwc", "SELECT 1", &login]).await.exits(2).says("--trust-clients");
}

#[tokio::test]
async fn an_applications_error_text_reaches_the_proxys_log_only_on_request() {
    let Database { url, judge } = Database::new().await;
    let decline = "CREATE FUNCTION decline() RETURNS int LANGUAGE plpgsql AS $$ BEGIN
        RAISE 'card % of Ann declined', 4111111111111111 USING ERRCODE = 'PT402'; END $$";
    judge.batch_execute(decline).await.unwrap();
    let log = async |flags| {
        let proxy = start_proxy(&url, flags).await;
        let client = connect(&with_addr(&url, proxy.address)).await.unwrap();
        let error =
            client.batch_execute("INSERT INTO payment VALUES (decline())").await.unwrap_err();
        assert!(error.as_db_error().unwrap().message().contains("4111111111111111"));
        drop(client);
        proxy.stop().await.says("PT402")
    };

    log(&["--verbose"]).await.hides("41111111").hides("Ann");
    log(&["--log-error-text"]).await.says("card 4111111111111111 of Ann declined");
}

#[tokio::test]
async fn a_value_of_a_failing_statement_stays_out_of_the_servers_log() {
    let cluster = Cluster::start().await.unwrap();
    let database = Database::on(&cluster).await;
    let exec = async |sql, flags: &[&str]| {
        run(database.pgretry(&["exec", "-c", sql, "--param", "hunter2"]).args(flags)).await
    };

    for sql in [
        "INSERT INTO payment VALUES (1 / 0, $1)",
        "INSERT INTO payment SELECT 1 / (random() * 0)::int, $1 RETURNING note",
        "INSERT INTO nowhere VALUES (concat($1))",
        "SET fsync = $1",
    ] {
        exec(sql, &[]).await.exits(1);
    }
    let comment = "CREATE VIEW v AS SELECT $1 FROM nowhere";
    exec(comment, &[]).await.exits(2).says("--inline-params");

    let log = cluster.log();
    assert!(log.matches("ERROR:").count() >= 4 && !log.contains("hunter2"), "{log}");
    exec(comment, &["--inline-params"]).await.exits(1);
    assert!(cluster.log().contains("hunter2"));
}

#[tokio::test]
async fn a_crlf_file_stores_what_psql_stores_and_keeps_its_key() {
    let (database, folder) = (Database::with_ledger().await, tempdir().unwrap());
    let file = write(&folder, "pay.sql", "INSERT INTO payment\r\nVALUES (1, 'a\r\n\r\nb');\r\n");

    client_program("psql", &["-X", "-f", &file, &database.url]).await.exits(0);
    run(&mut database.pgretry(&["exec", "--key", "k", "-f", &file])).await.exits(0);

    assert_eq!(database.count(r"payment WHERE note = E'a\r\n\r\nb'").await, 2);
    // As format 1 has it.
    let canonical = r"E'INSERT INTO payment VALUES (1, ''a\n\nb'');'";
    let keys =
        format!("pgretry.idempotency_keys WHERE fingerprint = encode(sha256({canonical}), 'hex')");
    assert_eq!(database.count(&keys).await, 1);
}

#[tokio::test]
async fn nothing_is_created_that_would_stop_a_subscriber() {
    for publication in ["ALL TABLES", "TABLES IN SCHEMA pgretry"] {
        let database = Database::new().await;
        // TABLES IN SCHEMA came with PostgreSQL 15.
        if publication != "ALL TABLES" && database.major_version().await < 15 {
            continue;
        }
        let sql = format!("CREATE SCHEMA pgretry; CREATE PUBLICATION feed FOR {publication}");
        database.judge.batch_execute(&sql).await.unwrap();

        let install = run(&mut database.pgretry(&["ledger", "install"])).await;

        install.exits(1).says("publication feed").says("--allow-publication");
        if publication == "ALL TABLES" {
            run(&mut pgretry(&["drill", "--url", &database.url]))
                .await
                .exits(2)
                .says("publication feed would stop its subscribers at the drill's tables");
        }
        assert_eq!(database.count("pg_tables WHERE schemaname LIKE 'pgretry%'").await, 0);
    }
}

#[tokio::test]
async fn install_and_doctor_tell_how_to_keep_a_dump_working() {
    let database = Database::new().await;
    let (role, url) = add_login(&database, "backup").await;
    database.judge.batch_execute(&format!("GRANT SELECT ON payment TO {role}")).await.unwrap();
    let (exclude, named) = ("--exclude-schema=pgretry", format!("pg_dump fails for {role}"));

    run(&mut database.pgretry(&["ledger", "install"])).await.exits(0).says(exclude);
    run(&mut database.pgretry(&["doctor"])).await.exits(0).says(&named).says(exclude);

    client_program("pg_dump", &[&url]).await.exits(1);
    client_program("pg_dump", &[exclude, &url]).await.exits(0);
    let grants = format!(
        "GRANT USAGE ON SCHEMA pgretry TO {role}; GRANT SELECT ON ALL TABLES IN SCHEMA pgretry TO {role}"
    );
    database.judge.batch_execute(&grants).await.unwrap();
    run(&mut database.pgretry(&["doctor"])).await.exits(0).hides(&named);

    // The whole dump restores with its keys and their protection.
    run(&mut database.pgretry(&["exec", "--key", "k", "-c", PAY])).await.exits(0);
    let (restored, folder) = (Database::new().await, tempdir().unwrap());
    let dump = write(
        &folder,
        "dump.sql",
        client_program("pg_dump", &["--clean", "--if-exists", &url]).await.exits(0).stdout,
    );
    client_program("psql", &["-X", "-vON_ERROR_STOP=1", "-f", &dump, &restored.url]).await.exits(0);
    run(&mut restored.pgretry(&["exec", "--key", "k", "-c", PAY])).await.exits(0);
    let status = run(&mut restored.pgretry(&["ledger", "status", "--json"])).await.exits(0).json();
    assert_eq!((restored.payments().await, &status["protection_problem"]), (1, &json!(null)));
}
