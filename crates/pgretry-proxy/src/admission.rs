//! From a client's startup message to its first connection to a server.

use std::sync::Arc;

use pgretry_cluster::error::Fault;
use pgretry_core::sqlstate;
use pgretry_session::{Startup, write_error};
use tokio::time::timeout;

use super::config::Access;
use super::connector::{Connected, Connector, describe};
use super::credential::{Passwords, Proof, Trust, is_about_missing_password};
use super::door::{Door, LastWords};
use super::observer::{Notes, Observer};
use super::shared::Shared;

/// The proxy's own logins repeat both names, and a server hangs up on a long startup message, which
/// would pass for an outage.
const LONGEST_NAME: usize = 1024;

pub(super) struct Admitted {
    pub(super) observer: Observer,
    pub(super) connected: Connected,
    pub(super) could_write: bool,
}

/// Without a users file, the client is asked for a password only if the server asks for one.
pub(super) async fn admit(
    shared: &Arc<Shared>,
    access: &Access,
    door: &mut Door,
    startup: &Startup,
) -> Result<Admitted, LastWords> {
    let Some(user) = startup.get("user") else {
        let why = "the startup message names no user";
        return Err(LastWords::fatal(sqlstate::INVALID_AUTHORIZATION, why));
    };
    let names = (user.to_vec(), startup.database().unwrap_or(user).to_vec());
    if names.0.len().max(names.1.len()) > LONGEST_NAME {
        let why = "the name of the user or the database is longer than 1,024 bytes";
        return Err(LastWords::fatal(sqlstate::INVALID_AUTHORIZATION, why));
    }
    let trust = match access.trust_clients || access.users.is_some() {
        true => Trust::Always,
        false if shared.listens_on_loopback && door.is_own_user => Trust::OnLoopback,
        false => Trust::Never,
    };
    let log_in = async |passwords| {
        let tenant = shared.tenant(&names, Proof { passwords, trust });
        let observer = Observer { shared: shared.clone(), tenant, notes: Notes::default().into() };
        let connector = Connector::new(&observer, startup.clone(), false);
        let (connected, could_write) = (connector.log_in().await?, connector.could_write());
        shared.note_login(&names, &observer.tenant);
        Ok(Admitted { observer, connected, could_write })
    };
    let too_slow = |_| LastWords::default();
    let passwords = if let Some(users) = &access.users {
        timeout(shared.login_timeout, door.check(users, user)).await.map_err(too_slow)??
    } else {
        if !shared.wants_password(&names) {
            match unless_gone(shared, door, log_in(Passwords::None)).await? {
                Err(fault) if is_about_missing_password(&fault) => {}
                result => return result.map_err(explain),
            }
        }
        let asked = timeout(shared.login_timeout, door.ask_password()).await.map_err(too_slow)?;
        // A client that has none may be right: the server's rules can have changed.
        asked.inspect_err(|_| shared.doubt_password(&names))?
    };
    unless_gone(shared, door, log_in(passwords)).await?.map_err(explain)
}

/// A login can wait out an outage, and a client that has given up must not keep its seat so long.
async fn unless_gone<T>(
    shared: &Shared,
    door: &mut Door,
    login: impl Future<Output = T>,
) -> Result<T, LastWords> {
    tokio::select! {
        ended = login => Ok(ended),
        () = door.stream.hung_up() => {
            shared.counts.turned_away("failed");
            Err(LastWords::default())
        }
    }
}

fn explain(fault: Fault) -> LastWords {
    match &fault.server {
        Some(error) => LastWords(write_error(&(**error).clone().with_fatal(true)).bytes().to_vec()),
        None => {
            let why = format!("no node could be reached ({})", describe(&fault));
            LastWords::fatal(sqlstate::CONNECTION_FAILURE, &why)
        }
    }
}
