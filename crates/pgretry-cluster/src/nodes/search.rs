//! Finding the node that accepts writes. All are asked at once, so that a silent one delays nobody.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use pgretry_core::watch::Sighting;
use tokio::time::{Instant, timeout};

use super::admin_conn::AdminConn;
use super::look::Look;
use super::route::Route;
use super::state::Cluster;
use super::topology::DatabaseView;
use crate::error::{Fault, FaultKind};
use crate::plumbing::first_of;

/// One look on a new connection. It goes on without its caller, so that a late answer still counts.
pub(super) fn look_at(route: &Arc<Route>) -> impl Future<Output = Result<Look, Fault>> + use<> {
    let own = route.clone();
    route.looking.join(async move {
        let asked = own.cluster.now();
        let looking = async { AdminConn::separate_unchecked(&own).await?.examine().await };
        let look = own.view.unless_changed(own.node, looking).await;
        look.inspect(|look| own.note_own_look(look, asked))
            .inspect_err(|fault| own.note_failed_look(fault, asked))
    })
}

/// `routes` are in the order of preference.
pub(super) async fn find_writer(
    cluster: &Cluster,
    view: &DatabaseView,
    routes: &[&Arc<Route>],
) -> Result<(), Fault> {
    let began = Instant::now();
    let mut changes = cluster.changes();
    let look = |place: usize| look_at(routes[place]).map(move |answer| (place, answer));
    let mut looking: FuturesUnordered<_> = (0..routes.len()).map(look).collect();
    let mut answers = vec![None; routes.len()];
    let mut has_primary_since = None;
    loop {
        let writer = *view.writer();
        if !writer.failed && writer.found > Some(began) {
            return Ok(());
        }
        let best = best_of(view, &answers);
        let wait = best.map_or(Duration::MAX, |(chosen, sighting)| {
            let survey = view.survey();
            let pending = (0..routes.len()).filter(|place| answers[*place].is_none());
            let grace = pending.map(|it| survey.grace_for(routes[it].node, it < chosen, &sighting));
            let waited = has_primary_since.get_or_insert_with(Instant::now).elapsed();
            grace.max().unwrap_or_default().saturating_sub(waited)
        });
        if wait.is_zero() || looking.is_empty() {
            let writer = best.filter(|(_, sighting)| sighting.accepts_writes);
            let (place, _) = writer.ok_or_else(|| why_none(cluster, answers))?;
            view.use_writer(routes[place].node);
            return Ok(());
        }
        match timeout(wait, first_of(looking.next(), changes.next().map(|()| None))).await {
            Ok(Some((place, answer))) => answers[place] = Some(answer.map(|look| look.sighting)),
            // A node that has said no may have become the writer while a silent one is awaited.
            Ok(None) => {
                for (place, answer) in answers.iter_mut().enumerate() {
                    let said_no =
                        matches!(answer, Some(Err(_) | Ok(Sighting { accepts_writes: false, .. })));
                    if said_no && view.survey().is_primary(routes[place].node) {
                        *answer = None;
                        looking.push(look(place));
                    }
                }
            }
            Err(_) => {}
        }
    }
}

type Answer = Option<Result<Sighting, Fault>>;

/// The first primary that accepts writes, or else the first that does not.
fn best_of(view: &DatabaseView, answers: &[Answer]) -> Option<(usize, Sighting)> {
    let survey = view.survey();
    (answers.iter().enumerate())
        .filter_map(|(place, answer)| Some((place, *answer.as_ref()?.as_ref().ok()?)))
        .filter(|(_, sighting)| !sighting.is_standby && !survey.is_outdated(sighting))
        .min_by_key(|(_, sighting)| !sighting.accepts_writes)
}

/// A node that has answered, or one that may come back, is a reason to retry whatever others say.
fn why_none(cluster: &Cluster, answers: Vec<Answer>) -> Fault {
    let faults = answers
        .into_iter()
        .flatten()
        .map(|answer| answer.err().unwrap_or_else(|| Fault::new(FaultKind::NodeReadOnly)));
    let rank = |f: &Fault| (f.kind != FaultKind::NodeReadOnly, !cluster.class_of(f).is_retried());
    faults.min_by_key(rank).unwrap_or(Fault::new(FaultKind::Lost))
}
