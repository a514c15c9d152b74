//! What a client tells the server when it logs in.

use anyhow::Context;

use crate::settings::Settings;
use crate::variable::variable;

/// The settings of a login, with libpq's defaults.
#[derive(Clone)]
#[expect(missing_debug_implementations, reason = "it holds the password")]
pub struct Login {
    /// By default, the name of the system's user.
    pub user: String,
    /// By default, the user's name.
    pub dbname: String,
    /// If there is none, the password file applies.
    pub password: Option<String>,
    /// `application_name`, or else `fallback_application_name`.
    pub application_name: Option<String>,
    /// Command-line options for the backend.
    pub options: Option<String>,
    /// Whether SCRAM binds the login to the TLS session.
    pub channel_binding: ChannelBinding,
}

/// The setting `channel_binding`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ChannelBinding {
    /// Never.
    Disable,
    /// If the server offers it.
    #[default]
    Prefer,
    /// Or else the login fails.
    Require,
}

impl Login {
    /// Also refuses the settings that ask for a kind of login that pgretry cannot make.
    pub fn new(settings: &Settings) -> anyhow::Result<Self> {
        let text = |key| settings.get(key).map(str::to_owned);
        let user = match text("user") {
            Some(user) => user,
            None => whoami::username().context("no user is named; set PGUSER")?,
        };
        let channel_binding = Self::channel_binding(settings)?;
        Ok(Self {
            dbname: text("dbname").unwrap_or_else(|| user.clone()),
            user,
            password: text("password"),
            application_name: text("application_name").or(text("fallback_application_name")),
            options: text("options"),
            channel_binding,
        })
    }

    /// The part that does not depend on the user, with the same refusals.
    pub fn channel_binding(settings: &Settings) -> anyhow::Result<ChannelBinding> {
        let bindings = [
            ("disable", ChannelBinding::Disable),
            ("prefer", ChannelBinding::Prefer),
            ("require", ChannelBinding::Require),
        ];
        let channel_binding = settings.choice("channel_binding", &bindings)?.unwrap_or_default();
        settings.choice("gssencmode", &[("disable", ()), ("prefer", ())])?;
        settings.choice("min_protocol_version", &[("3.0", ())])?;
        Self::needs_primary(settings)?;
        Ok(channel_binding)
    }

    /// Whether even a lone standby is refused. Among several nodes, pgretry always takes the primary.
    pub fn needs_primary(settings: &Settings) -> anyhow::Result<bool> {
        let choices = [("any", false), ("read-write", true), ("primary", true)];
        Ok(settings.choice("target_session_attrs", &choices)?.unwrap_or_default())
    }
}

/// A setting of the server's to which an environment variable gives a value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SessionDefault {
    /// Such as `PGTZ`.
    pub variable: &'static str,
    /// Such as `timezone`.
    pub setting: &'static str,
    /// As the variable has it.
    pub value: String,
}

/// What `PGTZ`, `PGDATESTYLE` and `PGGEQO` ask for. They are no part of a [`Login`], since PgBouncer
/// refuses some of them there.
pub fn session_defaults() -> anyhow::Result<Vec<SessionDefault>> {
    let mut defaults = Vec::new();
    for (setting, name) in [("timezone", "PGTZ"), ("datestyle", "PGDATESTYLE"), ("geqo", "PGGEQO")]
    {
        let value = variable(name)?.filter(|value| !value.eq_ignore_ascii_case("default"));
        defaults.extend(value.map(|value| SessionDefault { variable: name, setting, value }));
    }
    Ok(defaults)
}
