//! A server with the load's tables, and a relay before it.

use anyhow::Result;
use pgretry_lab::Relay;

use super::load;
use crate::server::Server;

pub struct Stage {
    pub server: Server,
    pub relay: Relay,
}

impl Stage {
    pub async fn start(fsync: bool) -> Result<Self> {
        let server = Server::start(fsync).await?;
        server.admin.batch_execute(&[load::HISTORY, load::TABLES].join(";")).await?;
        server.install().await?;
        Ok(Self { relay: server.distant().await?, server })
    }
}
