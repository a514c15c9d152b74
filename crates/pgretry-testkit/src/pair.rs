//! A primary and its synchronous standby, each behind a relay, for a role with no special rights.

use pgretry::Engine;
use pgretry_lab::{Cluster, Relay, Replication, wait_until};

use crate::queries::{Queries, connect_to};

/// How the front end is told of the nodes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Addresses {
    List,
    /// One, which is led to the new primary.
    One,
}

/// How the primary is lost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    Frozen,
    /// Its packets are dropped.
    Silent,
    /// Its connections end, and its address then leads to a standby.
    Demoted,
}

pub const LOSSES: [Loss; 3] = [Loss::Frozen, Loss::Silent, Loss::Demoted];

/// The role `app` owns the database `app`, with the ledger and a table `t (id int)`.
pub struct Pair {
    pub old: Cluster,
    pub new: Cluster,
    /// One for each address.
    pub relays: Vec<Relay>,
}

fn app_url(cluster: &Cluster) -> String {
    format!("postgres://app@{}/app", cluster.addr())
}

impl Pair {
    pub async fn start(addresses: Addresses) -> Self {
        let old = Cluster::start().await.unwrap();
        let admin = old.connect().await.unwrap();
        admin.run("CREATE USER app").await;
        admin.run("CREATE DATABASE app OWNER app").await;
        let app = connect_to(&app_url(&old)).await;
        app.run(&pgretry::install_sql(Engine::Postgres, "pgretry").unwrap()).await;
        app.run("CREATE TABLE t (id int)").await;
        let new = old.standby(Replication::Synchronous).await.unwrap();
        let mut relays = vec![Relay::start(&app_url(&old)).await.unwrap()];
        if addresses == Addresses::List {
            relays.push(Relay::start(&app_url(&new)).await.unwrap());
        }
        Self { old, new, relays }
    }

    /// The caller keeps the server that it returns.
    pub async fn lose_primary(&self, loss: Loss) -> Option<Cluster> {
        match loss {
            Loss::Frozen => self.old.freeze().unwrap(),
            Loss::Silent => self.relays[0].set_silent(true),
            Loss::Demoted => {
                let demoted = self.old.standby(Replication::Asynchronous).await.unwrap();
                self.relays[0].lead_to(&demoted.url()).unwrap();
                self.old.stop().await.unwrap();
                return Some(demoted);
            }
        }
        None
    }

    /// Waits until somebody has logged in at the first address, as the watch does.
    pub async fn until_watched(&self) {
        let relay = &self.relays[0];
        let before = relay.connections();
        wait_until("a look", async || relay.connections() > before).await.unwrap();
    }

    pub async fn promote(&self) {
        self.new.promote().await.unwrap();
        if let [only] = &self.relays[..] {
            only.lead_to(&self.new.url()).unwrap();
        }
    }

    /// Lets the old primary commit without its standby, as one that comes back unfenced does.
    pub async fn unfence_old(&self) {
        let admin = self.old.connect().await.unwrap();
        admin.run("ALTER SYSTEM RESET synchronous_standby_names").await;
        self.old.restart().await.unwrap();
    }

    /// The rows of `t` on a server, in order.
    pub async fn ids_on(cluster: &Cluster) -> String {
        let ids = "SELECT string_agg(id::text, ' ' ORDER BY id) FROM t";
        connect_to(&app_url(cluster)).await.text(ids).await
    }
}
