//! Who may log in to the proxy.

use std::net::SocketAddr;
use std::sync::Arc;

use pgretry_connect::Identity;

use super::users::Users;
use crate::net::is_loopback;
use crate::upstream::PasswordSource;

/// How clients are checked.
#[derive(Clone, Debug, Default)]
pub struct Access {
    /// With these the proxy checks passwords itself. Without, the server does.
    pub users: Option<Arc<Users>>,
    /// What the servers are told for those users, in place of their own passwords.
    pub password_source: Option<PasswordSource>,
    /// The certificate that clients are shown.
    pub identity: Option<Identity>,
    /// Whether a login for which the server wants no password is open to anyone, from anywhere.
    pub trust_clients: bool,
}

impl Access {
    /// Refuses a listener at which clients could not log in safely, or would be lent a password.
    pub(crate) fn check(&self, listen: SocketAddr) -> Result<(), String> {
        if let Some(source) = &self.password_source {
            if self.users.is_none() {
                return Err("a password from a file or a command needs --users, or anyone who \
                    reaches the proxy could log in with it"
                    .to_owned());
            }
            source.check()?;
        }
        let is_guarded = self.users.is_some() || self.identity.is_some() || self.trust_clients;
        if is_guarded || is_loopback(listen) {
            return Ok(());
        }
        Err(format!(
            "{listen} is not a loopback address, so passwords would cross the network in clear \
             text; listen on 127.0.0.1, or add --tls-cert and --tls-key, or --users"
        ))
    }
}
