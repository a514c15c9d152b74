//! The PGD stand-in, with a rig in its database.

use pgretry::{Builder, Db, NodeReport};
use pgretry_lab::Pgd;

use super::host;
use crate::common::*;
use crate::support::{Pool, Rig};

pub(super) struct Pair {
    pub(super) pgd: Pgd,
    /// Its relay is not used.
    pub(super) rig: Rig,
}

impl Pair {
    pub(super) async fn start(group_default: Option<&str>) -> Self {
        let pgd = Pgd::start(host().await).await.unwrap();
        pgd.set_default_scope(group_default).await.unwrap();
        let rig = Rig::at(&pgd.direct_url()).await;
        Self { pgd, rig }
    }

    /// The nodes' URLs, for sessions with one more setting, such as `role=x`.
    pub(super) fn urls(&self, setting: Option<&str>) -> [String; 2] {
        let more = setting.map(|s| format!("%20-c{}", s.replace('=', "%3D"))).unwrap_or_default();
        [0, 1].map(|node| {
            format!("{}?options=-csearch_path%3D{}{more}", self.pgd.url(node), self.rig.schema)
        })
    }

    pub(super) fn builder<D: Pool>(&self) -> Builder<D> {
        on_nodes(&self.rig, &self.urls(None))
    }

    pub(super) fn in_session<D: Pool>(&self, scope: &str) -> Builder<D> {
        on_nodes(&self.rig, &self.urls(Some(&format!("bdr.commit_scope={scope}"))))
    }

    /// How often the origin and the partner were asked for a status.
    pub(super) async fn questions(&self) -> [u64; 2] {
        [self.pgd.status_calls(0).await.unwrap(), self.pgd.status_calls(1).await.unwrap()]
    }
}

pub(super) async fn report<D: Pool>(db: &Db<D>) -> NodeReport {
    db.inspect().await.remove(0).unwrap()
}
