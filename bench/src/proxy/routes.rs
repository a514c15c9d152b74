//! The ways from a client to one server.

use std::any::Any;

use anyhow::Result;
use pgretry_lab::PgBouncer;

use super::child::Child;
use super::filter::{Filter, Kind};
use super::{ours, pgpool};
use crate::meter::{Subject, child_named};

#[derive(Clone, Copy)]
pub struct Route {
    pub kind: Kind,
    pub port: u16,
    pub proxy: Option<Subject>,
}

pub struct Routes {
    pub all: Vec<Route>,
    /// The proxies, which end with this.
    running: Vec<Box<dyn Any>>,
}

pub fn url(port: u16) -> String {
    format!("postgres://postgres@127.0.0.1:{port}/postgres")
}

impl Route {
    pub fn name(self) -> &'static str {
        match self.kind {
            Kind::Again => "Baseline again",
            Kind::Direct => "Direct",
            Kind::Pgbouncer => "PgBouncer",
            Kind::Pgpool => "Pgpool-II",
            Kind::Pgretry => "pgretry",
        }
    }
}

impl Routes {
    pub async fn start(upstream: u16, baseline: Kind, filter: &Filter) -> Result<Self> {
        let wanted = |kind| kind == baseline || filter.goes_through(kind);
        let mut routes = Self { all: Vec::new(), running: Vec::new() };
        if wanted(Kind::Direct) {
            routes.all.push(Route { kind: Kind::Direct, port: upstream, proxy: None });
        }
        if wanted(Kind::Pgbouncer) {
            let pooler = PgBouncer::start_with(&url(upstream), &[("pool_mode", "session")]).await?;
            let (port, proxy) = (pooler.addr().port(), Some(child_named("pgbouncer")?));
            routes.all.push(Route { kind: Kind::Pgbouncer, port, proxy });
            routes.running.push(Box::new(pooler));
        }
        match pgpool::program() {
            _ if !wanted(Kind::Pgpool) => {}
            Some(program) => routes.add(Kind::Pgpool, pgpool::start(program, upstream).await?),
            None => eprintln!("Pgpool-II is left out, since `pgpool` is not installed."),
        }
        if wanted(Kind::Pgretry) {
            routes.add(Kind::Pgretry, ours::start(&filter.binary, upstream, &[]).await?);
        }
        Ok(routes)
    }

    fn add(&mut self, kind: Kind, (child, port): (Child, u16)) {
        self.all.push(Route { kind, port, proxy: Some(child.processes()) });
        self.running.push(Box::new(child));
    }
}
