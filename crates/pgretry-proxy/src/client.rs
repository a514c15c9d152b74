//! One client's connection, from its first byte to its last.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pgretry_cluster::plumbing::lock;
use pgretry_core::sqlstate;
use pgretry_session::{Frame, Opening, Session, Startup};
use tokio::io::{AsyncWriteExt, copy, copy_bidirectional, sink};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;
use uuid::Uuid;

use super::admission::{Admitted, admit};
use super::config::Access;
use super::connector::Connector;
use super::door::{Door, LastWords, request};
use super::evidence::Evidence;
use super::pump::Pump;
use super::shared::Shared;
use super::sockets::Arrival;
use super::stream::Stream;
use super::upstream::Upstream;

/// How long a client has to read its last messages and hang up.
const PARTING_TIME: Duration = Duration::from_secs(5);

pub(super) async fn serve(shared: Arc<Shared>, client: Arrival, mut stop: watch::Receiver<bool>) {
    let access = lock(&shared.access).clone();
    let opening = timeout(shared.login_timeout, Door::open(client, access.identity.as_ref()));
    let Some(Ok(Ok((mut door, opening)))) = unless_stopped(&mut stop, opening).await else {
        return;
    };
    let (Ok(LastWords(last_words)) | Err(LastWords(last_words))) = match opening {
        Ok(Opening::Session(startup)) => enter(&shared, &access, &mut door, startup, stop).await,
        Ok(Opening::Cancel(key)) => {
            cancel(&shared, &key).await;
            Ok(LastWords::default())
        }
        Ok(Opening::Tls | Opening::Gss) => {
            Err(LastWords::violation("a second request for encryption"))
        }
        Err(last_words) => Err(last_words),
    };
    let parting = async {
        door.stream.write_all(&last_words).await?;
        door.stream.io().shutdown().await?;
        // Closing with bytes unread would reset the connection, and could take the error with it.
        if last_words.is_empty() { Ok(0) } else { copy(door.stream.io(), &mut sink()).await }
    };
    drop(timeout(PARTING_TIME, parting).await);
}

async fn unless_stopped<T>(
    stop: &mut watch::Receiver<bool>,
    work: impl Future<Output = T>,
) -> Option<T> {
    tokio::select! {
        done = work => Some(done),
        _ = stop.wait_for(|is_stopping| *is_stopping) => None,
    }
}

fn shutting_down() -> LastWords {
    LastWords::fatal(sqlstate::ADMIN_SHUTDOWN, "the proxy is shutting down")
}

async fn cancel(shared: &Shared, key: &[u8]) {
    let session = lock(&shared.sessions).get(key).cloned();
    let (cancel, done) = oneshot::channel();
    if session.is_some_and(|session| session.try_send(cancel).is_ok()) {
        drop(done.await);
    }
}

async fn enter(
    shared: &Arc<Shared>,
    access: &Access,
    door: &mut Door,
    startup: Startup,
    mut stopping: watch::Receiver<bool>,
) -> Result<LastWords, LastWords> {
    let Ok(_seat) = shared.seats.try_acquire() else {
        shared.counts.turned_away("too_many");
        let why = format!("too many clients: --max-clients is {}", shared.max_clients);
        return Err(LastWords::fatal(sqlstate::TOO_MANY_CONNECTIONS, &why));
    };
    if let Some(negotiation) = startup.negotiation() {
        door.stream.write_all(negotiation.bytes()).await?;
    }
    let admitting = Box::pin(admit(shared, access, door, &startup));
    let admitted = unless_stopped(&mut stopping, admitting).await.ok_or_else(shutting_down)?;
    // psql hangs up at the request for a password, and then asks its user. That is no failure.
    let admitted = admitted.inspect_err(|LastWords(error)| {
        if !error.is_empty() {
            shared.counts.turned_away("failed");
        }
    })?;
    shared.counts.logged_in();
    if startup.is_replication() {
        let passing = pass_through(&mut door.stream, admitted.connected.0);
        return unless_stopped(&mut stopping, passing).await.unwrap_or(Ok(LastWords::default()));
    }
    run_session(admitted, &door.stream, startup, stopping).await
}

/// A replication connection gets no protection, and ends with its server's.
async fn pass_through(client: &mut Stream, mut upstream: Upstream) -> Result<LastWords, LastWords> {
    let ready = [Frame::new(b'K', &[&upstream.key.data]), Frame::new(b'Z', &[b"I"])];
    for frame in [request(0, b"")].iter().chain(&upstream.greetings).chain(&ready) {
        client.write_all(frame.bytes()).await?;
    }
    client.write_all(upstream.unread()).await?;
    copy_bidirectional(client.io(), upstream.stream.io()).await?;
    Ok(LastWords::default())
}

async fn run_session(
    Admitted { observer, connected: (upstream, server), could_write }: Admitted,
    client: &Stream,
    startup: Startup,
    mut stopping: watch::Receiver<bool>,
) -> Result<LastWords, LastWords> {
    // A role can stand in a parameter of its own, or among the options.
    if startup.message().windows(4).any(|word| word.eq_ignore_ascii_case(b"role")) {
        observer.tenant.database.has_met_other_role.store(true, Relaxed);
    }
    let (shared, connector) = (&observer.shared, Connector::new(&observer, startup, could_write));
    lock(&observer.notes).node = server.node;

    let mut greeting = request(0, b"").bytes().to_vec();
    let notices = upstream.greetings.iter().filter(|frame| frame.tag() == b'N');
    notices.for_each(|notice| greeting.extend(notice.bytes()));
    client.write_all(&greeting).await?;

    // The process id is the first backend's, which some clients look for in pg_stat_activity.
    let process = upstream.key.data.first_chunk().copied().unwrap_or([0; 4]);
    let key = [&process[..], &Uuid::new_v4().as_bytes()[..4]].concat();
    let (cancel, mut cancels) = mpsc::channel(4);
    let host = (&observer as _, &shared.cluster.policy);
    let mut session = Session::new(host, shared.options, server, &key, Uuid::new_v4().as_u128());
    session.server_sent(upstream.unread());
    let (observer, connector, upstream) = (&observer, &connector, Some(upstream));
    let mut pump = Pump { observer, connector, session, upstream, evidence: Evidence::None };
    lock(&shared.sessions).insert(key.clone(), cancel);
    let ended = pump.run(client, &mut cancels, &mut stopping).await;
    lock(&shared.sessions).remove(&key);

    let Pump { session, upstream, .. } = pump;
    if let Some(upstream) = upstream {
        drop(upstream.stream.try_write(session.for_server()));
    }
    let mut last_words = ended.map(|()| session.for_client().to_vec())?;
    if !session.is_over() {
        last_words.extend(shutting_down().0);
    }
    Ok(LastWords(last_words))
}
