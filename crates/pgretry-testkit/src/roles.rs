//! Logins and tenants, on a fixture [with passwords](Fixture::with_passwords).

use crate::Fixture;

impl Fixture {
    /// Makes the role `{schema}_app`, which may use the tables that exist, and gives its URL.
    pub async fn login(&self) -> String {
        let schema = &self.schema;
        self.sql(&format!(
            "CREATE ROLE {schema}_app LOGIN PASSWORD 'first';
             GRANT USAGE ON SCHEMA {schema} TO {schema}_app;
             GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {schema}_app"
        ))
        .await;
        self.relay.url().replace("postgres@", &format!("{schema}_app:first@"))
    }

    /// Makes a role that the [login](Self::login) may take and that may only pay, and names it.
    pub async fn tenant(&self) -> String {
        let schema = &self.schema;
        self.sql(&format!(
            "CREATE ROLE {schema}_tenant ROLE {schema}_app;
             GRANT USAGE ON SCHEMA {schema} TO {schema}_tenant;
             GRANT INSERT ON payment TO {schema}_tenant"
        ))
        .await;
        format!("{schema}_tenant")
    }

    /// Installs the tables, and gives the URL of a login whose sessions start in a tenant's role.
    pub async fn login_as_tenant(&self) -> String {
        self.install().await;
        let (url, tenant) = (self.login().await, self.tenant().await);
        self.sql(&format!("ALTER ROLE {}_app SET role = {tenant}", self.schema)).await;
        url
    }
}
