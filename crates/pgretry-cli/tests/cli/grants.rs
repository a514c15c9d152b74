//! A set-up with one role that owns the tables and others that use them.

use pgretry_lab::connect;
use serde_json::Value;

use crate::support::{Database, Ran, pgretry, run, run_with_input};

/// A database whose routines are not open to all, with a role of its own for the application.
async fn hardened(suffix: &str) -> (Database, String) {
    let database = Database::new().await;
    let role = format!("{}{suffix}", database.name());
    let sql = format!(
        "CREATE USER \"{}\"; ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON ROUTINES FROM PUBLIC",
        role.replace('"', "\"\"")
    );
    database.judge.batch_execute(&sql).await.unwrap();
    (database, role)
}

async fn run_as(role: &str, database: &Database, args: &[&str]) -> Ran {
    let url = database.url.replace("//postgres@", "//");
    run(pgretry(args).env("DATABASE_URL", url).env("PGUSER", role)).await
}

async fn routines_denied(database: &Database, role: &str, schema: &str) -> Vec<String> {
    let sql = "SELECT oid::regprocedure::text FROM pg_proc WHERE pronamespace = $2::text::regnamespace \
               AND prorettype <> 'trigger'::regtype AND NOT has_function_privilege($1::name, oid, 'EXECUTE') ORDER BY 1";
    let rows = database.judge.query(sql, &[&role, &schema]).await.unwrap();
    rows.iter().map(|row| row.get(0)).collect()
}

#[tokio::test]
async fn either_way_of_granting_gives_an_oddly_named_role_all_of_ours_and_nothing_else() {
    for by_sql in [false, true] {
        let (database, role) = hardened(r#" Zoë"; DROP TABLE payment; --$1 $$ \'"#).await;
        // Before PostgreSQL 15 anyone may create there, and the install refuses such a schema.
        database.judge.batch_execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC").await.unwrap();
        let own = "CREATE FUNCTION refund() RETURNS void LANGUAGE sql AS '';
                   CREATE FUNCTION claim_key(int) RETURNS void LANGUAGE sql AS ''";
        database.judge.batch_execute(own).await.unwrap();
        for _ in 0..2 {
            let action = if by_sql { "sql" } else { "install" };
            let args = ["ledger", action, "--schema", "public", "--grant", &role];
            let ran = run(&mut database.pgretry(&args)).await.exits(0);
            if by_sql {
                run_with_input(&mut database.pgretry(&["exec"]), &ran.stdout).await.exits(0);
            }
        }

        assert_eq!(
            routines_denied(&database, &role, "public").await,
            ["claim_key(integer)", "refund()"]
        );
        let as_role = async |args: &[&str]| {
            run_as(&role, &database, &[args, &["--schema", "public"]].concat()).await
        };
        as_role(&["ledger", "status"]).await.exits(0);
        as_role(&["exec", "--witness", "ledger", "-c", "SELECT 1"]).await.exits(0);
        as_role(&["exec", "--key", "k", "-c", "SELECT 1"]).await.exits(0);
        let from_sql =
            "SELECT claim_key('j'); SELECT store_result('j', '7'); SELECT look_up_key('j')";
        as_role(&["exec", "--witness", "none", "-c", from_sql]).await.exits(0).says("(7,");
        as_role(&["exec", "-c", "TABLE payment"]).await.exits(1).says("permission denied");
        assert_eq!(database.count("commit_ledger, idempotency_keys").await, 2);
    }
}

#[tokio::test]
async fn whatever_is_missing_is_named_with_the_sql_that_mends_it() {
    let (database, role) = hardened("_app").await;
    run(&mut database.pgretry(&["ledger", "install"])).await.exits(0);
    let first = run_as(&role, &database, &["doctor"]).await;
    first.says("see the finding about grants").hides("as the owner");
    run_as(&role, &database, &["ledger", "status"]).await.says("Version       not readable");
    for (revoked, named) in [
        ("SELECT ON payment", "USAGE ON SCHEMA"),
        ("DELETE ON pgretry.idempotency_keys", "DELETE ON \"pgretry\".idempotency_keys"),
        ("EXECUTE ON ROUTINE pgretry.mark_token", "EXECUTE ON ROUTINE pgretry.mark_token("),
        ("EXECUTE ON ROUTINE pgretry.claim_key", "EXECUTE ON ROUTINE pgretry.claim_key("),
        ("EXECUTE ON ROUTINE pgretry.resolve_ticket", "EXECUTE ON ROUTINE pgretry.resolve_ticket("),
    ] {
        database.judge.batch_execute(&format!("REVOKE {revoked} FROM {role}")).await.unwrap();
        let commands = [&["doctor"][..], &["ledger", "status"], &["ledger", "install"]];
        let mut printed = String::new();
        for command in commands {
            let ran = run_as(&role, &database, command).await;
            printed = ran.exits(1).says(&format!("GRANT {named}")).hides("not installed").stdout;
        }
        let status = run_as(&role, &database, &["ledger", "status", "--json"]).await.json();
        assert!(status["usable"] == false && status["missing_grants"][0].is_string());

        database.judge.batch_execute(&printed).await.unwrap();

        for command in commands {
            run_as(&role, &database, command).await.exits(0).hides("GRANT");
        }
    }
    assert_eq!(routines_denied(&database, &role, "pgretry").await, [""; 0]);
}

#[tokio::test]
async fn routines_that_an_earlier_release_did_not_install_are_warned_about() {
    let (database, role) = hardened("_app").await;
    let install = || database.pgretry(&["ledger", "install", "--grant", &role]);
    run(&mut install()).await.exits(0);
    database.judge.batch_execute("DROP FUNCTION pgretry.claim_key").await.unwrap();
    let commands = [&["doctor"][..], &["ledger", "status"], &["ledger", "install"]];

    for command in commands {
        run_as(&role, &database, command).await.exits(0).says("tickets are not installed");
    }
    run(&mut install()).await.exits(0).hides("not installed");

    for command in commands {
        run_as(&role, &database, command).await.exits(0).hides("not installed");
    }
    assert_eq!(routines_denied(&database, &role, "pgretry").await, [""; 0]);
}

#[tokio::test]
async fn a_role_that_cannot_be_granted_stops_the_install_before_anything_is_made() {
    let (database, role) = hardened("_app").await;
    let install =
        |other| database.pgretry(&["ledger", "install", "--grant", &role, "--grant", other]);
    let (long, shouted) = ("x".repeat(64), role.to_uppercase());
    run(&mut install(&shouted)).await.exits(1).says("there is no role");
    for (name, why) in
        [("", "1 to 63"), (&long, "1 to 63"), ("a\nb", "control"), ("public", "forge")]
    {
        run(&mut install(name)).await.exits(2).says(why);
        run(&mut pgretry(&["ledger", "sql", "--grant", name])).await.exits(2).hides("CREATE");
    }
    assert_eq!(database.count("pg_namespace WHERE nspname = 'pgretry'").await, 0);
}

#[tokio::test]
async fn a_role_that_may_share_only_some_of_its_rights_shares_none() {
    let (database, role) = hardened("_app").await;
    run(&mut database.pgretry(&["ledger", "install", "--grant", &role])).await.exits(0);
    let sql =
        format!("CREATE USER {role}_2; GRANT USAGE ON SCHEMA pgretry TO {role} WITH GRANT OPTION");
    database.judge.batch_execute(&sql).await.unwrap();

    let ran =
        run_as(&role, &database, &["ledger", "install", "--grant", &format!("{role}_2")]).await;

    ran.exits(1).says("may not grant").says("GRANT SELECT ON");
    let shared = format!("pg_roles WHERE has_schema_privilege('{role}_2', 'pgretry', 'USAGE')");
    assert_eq!(database.count(&shared).await, 0);
}

#[tokio::test]
async fn installs_that_run_at_once_all_grant() {
    let (database, role) = hardened("_0").await;
    run(&mut database.pgretry(&["ledger", "install"])).await.exits(0);
    let other = format!("{role}_1");
    database.judge.batch_execute(&format!("CREATE USER {other}")).await.unwrap();
    // It holds up the first install in the middle of its grants.
    let blocker = connect(&database.url).await.unwrap();
    blocker.batch_execute("BEGIN; GRANT TRIGGER ON pgretry.commit_ledger TO PUBLIC").await.unwrap();
    let install =
        async |role| run(&mut database.pgretry(&["ledger", "install", "--grant", role])).await;

    let (first, second, ()) = tokio::join!(install(&role), install(&other), async {
        database.until_waiting("Lock", 2).await;
        blocker.batch_execute("ROLLBACK").await.unwrap();
    });

    for (ran, role) in [(first, &role), (second, &other)] {
        ran.exits(0);
        run_as(role, &database, &["ledger", "status"]).await.exits(0);
    }
}

async fn about_publications(database: &Database, code: i32) -> Vec<Value> {
    let report = run(&mut database.pgretry(&["doctor", "--json"])).await.exits(code).json();
    let findings = report["nodes"][0]["findings"].as_array().unwrap().iter();
    findings.filter(|finding| finding["topic"] == "publication").cloned().collect()
}

#[tokio::test]
async fn doctor_warns_of_each_publication_that_takes_the_tables_in() {
    let database = Database::new().await;
    let sql = async |sql: &str| database.judge.batch_execute(sql).await.unwrap();
    sql("CREATE PUBLICATION own FOR TABLE payment; CREATE PUBLICATION a FOR ALL TABLES").await;
    assert_eq!(about_publications(&database, 0).await.len(), 1, "before the install");
    let mut install = database.pgretry(&["ledger", "install", "--allow-publication"]);
    run(&mut install).await.exits(0).says("FOR ALL TABLES");
    sql(r#"CREATE PUBLICATION "c D" FOR TABLE payment, pgretry.idempotency_keys"#).await;
    let mut ways = vec!["FOR ALL TABLES", "by name"];
    // TABLES IN SCHEMA came with PostgreSQL 15.
    if database.major_version().await >= 15 {
        sql("CREATE PUBLICATION b FOR TABLES IN SCHEMA pgretry").await;
        sql("CREATE PUBLICATION others FOR TABLES IN SCHEMA public").await;
        ways.insert(1, "FOR TABLES IN SCHEMA");
    }

    let found = about_publications(&database, 0).await;

    assert_eq!(found.len(), ways.len(), "{found:?}");
    for (finding, how) in found.iter().zip(ways) {
        assert!(finding["level"] == "warning" && finding["message"].to_string().contains(how));
    }
    sql("DROP PUBLICATION a").await;
    for finding in &found[1..] {
        sql(finding["remedy"].as_str().unwrap().split(", if").next().unwrap()).await;
    }
    assert_eq!(about_publications(&database, 0).await, Vec::<Value>::new());
}

#[tokio::test]
async fn doctor_fails_where_a_published_table_can_no_longer_be_pruned() {
    let database = Database::with_ledger().await;
    let sql = async |sql: &str| database.judge.batch_execute(sql).await.unwrap();
    sql("ALTER TABLE pgretry.commit_ledger REPLICA IDENTITY NOTHING;
        CREATE PUBLICATION feed FOR ALL TABLES WITH (publish = 'insert')")
    .await;
    about_publications(&database, 0).await;
    sql("ALTER PUBLICATION feed SET (publish = 'insert, delete')").await;
    run(&mut database.pgretry(&["ledger", "prune"])).await.exits(1);

    sql(about_publications(&database, 1).await[1]["remedy"].as_str().unwrap()).await;

    run(&mut database.pgretry(&["ledger", "prune"])).await.exits(0);
    about_publications(&database, 0).await;
}
