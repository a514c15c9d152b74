//! Who may log in to the proxy.

use std::net::SocketAddr;
use std::sync::Arc;

use pgretry_connect::Identity;

use super::users::Users;
use crate::net::is_loopback;

/// How clients are checked.
#[derive(Clone, Debug, Default)]
pub struct Access {
    /// With these the proxy checks passwords itself. Without, the server does.
    pub users: Option<Arc<Users>>,
    /// The certificate that clients are shown.
    pub identity: Option<Identity>,
    /// Whether a login for which the server wants no password is open to anyone, from anywhere.
    pub trust_clients: bool,
}

impl Access {
    /// Refuses a listener beyond loopback at which clients could not log in safely.
    pub(crate) fn check(&self, listen: SocketAddr) -> Result<(), String> {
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
