//! Wrong settings are named before anything connects.

use std::process::Command;

use crate::database::Database;

const PAYMENTS: &str = env!("CARGO_BIN_EXE_payments");
const RECIPES: &str = env!("CARGO_BIN_EXE_recipes");

#[tokio::test]
async fn a_missing_or_wrong_setting_is_named() {
    let database = Database::new().await;
    let (url, addr) = (database.relay.url(), database.relay.addr());
    let url = ("DATABASE_URL", &*url);
    for (program, argument, settings, complaint) in [
        (PAYMENTS, "", &[][..], "set DATABASE_URL"),
        (PAYMENTS, "", &[("DATABASE_URL", "")], "set DATABASE_URL"),
        (PAYMENTS, "", &[url, ("PORT", "eighty")], "PORT is not a port number"),
        (PAYMENTS, "", &[url, ("POLICY_FILE", "missing.toml")], "cannot read missing.toml"),
        (RECIPES, "diesel", &[], "set DATABASE_URL"),
        (RECIPES, "petrol", &[url], "usage: recipes"),
    ] {
        let mut command = Command::new(program);
        command.arg(argument).env_clear().envs(settings.iter().copied());
        // A program that fell back on libpq's variables would show up at the relay.
        command.env("PGHOST", addr.ip().to_string()).env("PGPORT", addr.port().to_string());
        let output = tokio::process::Command::from(command).output().await.unwrap();

        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(complaint), "{said}");
    }
    assert_eq!(database.relay.connections(), 0);
}
