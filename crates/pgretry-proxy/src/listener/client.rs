//! One client's connection, from its first byte to its last.

use std::sync::Arc;
use std::time::Duration;

use pgretry_cluster::plumbing::lock;
use pgretry_core::sqlstate;
use pgretry_session::{Frame, Opening, ReplyTag, Session, Startup};
use tokio::io::{AsyncWriteExt, copy, copy_bidirectional, sink};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;
use uuid::Uuid;

use super::login::{Authenticated, authenticate, may_set_role};
use crate::auth::{Access, ClientHandshake, FinalError, auth_message};
use crate::net::{AcceptedSocket, Stream, auth_code};
use crate::session::{Connector, SessionDriver};
use crate::state::ProxyState;
use crate::upstream::Upstream;

/// How long a client has to read its last messages and hang up.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn serve(
    state: Arc<ProxyState>,
    client: AcceptedSocket,
    mut stop: watch::Receiver<bool>,
) {
    let access = lock(&state.access).clone();
    let opening =
        timeout(state.login_timeout, ClientHandshake::open(client, access.identity.as_ref()));
    let Some(Ok(Ok((mut handshake, opening)))) = unless_stopped(&mut stop, opening).await else {
        return;
    };
    let (Ok(FinalError(final_error)) | Err(FinalError(final_error))) = match opening {
        Ok(Opening::Session(startup)) => {
            start_session(&state, &access, &mut handshake, startup, stop).await
        }
        Ok(Opening::Cancel(key)) => {
            cancel(&state, &key).await;
            Ok(FinalError::default())
        }
        Ok(Opening::Tls | Opening::Gss) => {
            Err(FinalError::violation("a second request for encryption"))
        }
        Err(final_error) => Err(final_error),
    };
    let closing = async {
        handshake.stream.write_all(&final_error).await?;
        handshake.stream.io().shutdown().await?;
        // Closing with bytes unread would reset the connection, and could take the error with it.
        if final_error.is_empty() { Ok(0) } else { copy(handshake.stream.io(), &mut sink()).await }
    };
    drop(timeout(CLOSE_TIMEOUT, closing).await);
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

fn shutting_down() -> FinalError {
    FinalError::fatal(sqlstate::ADMIN_SHUTDOWN, "the proxy is shutting down")
}

async fn cancel(state: &ProxyState, key: &[u8]) {
    let session = lock(&state.sessions).get(key).cloned();
    let (cancel, done) = oneshot::channel();
    if session.is_some_and(|session| session.try_send(cancel).is_ok()) {
        drop(done.await);
    }
}

async fn start_session(
    state: &Arc<ProxyState>,
    access: &Access,
    handshake: &mut ClientHandshake,
    startup: Startup,
    mut stopping: watch::Receiver<bool>,
) -> Result<FinalError, FinalError> {
    let Ok(_permit) = state.client_permits.try_acquire() else {
        state.counters.login_failed("too_many");
        let why = format!("too many clients: --max-clients is {}", state.max_clients);
        return Err(FinalError::fatal(sqlstate::TOO_MANY_CONNECTIONS, &why));
    };
    if let Some(negotiation) = startup.negotiation() {
        handshake.stream.write_all(negotiation.bytes()).await?;
    }
    let authenticating = Box::pin(authenticate(state, access, handshake, &startup));
    let authenticated =
        unless_stopped(&mut stopping, authenticating).await.ok_or_else(shutting_down)?;
    // psql hangs up at the request for a password, and then asks its user. That is no failure.
    let authenticated = authenticated.inspect_err(|FinalError(error)| {
        if !error.is_empty() {
            state.counters.login_failed("failed");
        }
    })?;
    state.counters.logged_in();
    if startup.is_replication() {
        let passing = pass_through(&mut handshake.stream, authenticated.connected.0);
        return unless_stopped(&mut stopping, passing).await.unwrap_or(Ok(FinalError::default()));
    }
    run_session(authenticated, &handshake.stream, startup, stopping).await
}

/// A replication connection gets no protection, and ends with its server's.
async fn pass_through(
    client: &mut Stream,
    mut upstream: Upstream,
) -> Result<FinalError, FinalError> {
    let ready = [
        Frame::new(ReplyTag::BackendKeyData, &[&upstream.key.data]),
        Frame::new(ReplyTag::ReadyForQuery, &[b"I"]),
    ];
    for frame in
        [auth_message(auth_code::OK, b"")].iter().chain(&upstream.startup_messages).chain(&ready)
    {
        client.write_all(frame.bytes()).await?;
    }
    client.write_all(upstream.unread()).await?;
    copy_bidirectional(client.io(), upstream.stream.io()).await?;
    Ok(FinalError::default())
}

async fn run_session(
    Authenticated { context, connected: (upstream, server), could_write }: Authenticated,
    client: &Stream,
    startup: Startup,
    mut stopping: watch::Receiver<bool>,
) -> Result<FinalError, FinalError> {
    if may_set_role(&startup) {
        context.login.database.note_other_role();
    }
    let state = &context.state;
    let connector = Connector::new(&context, startup, could_write);
    context.set_node(server.node);

    let mut accepted = auth_message(auth_code::OK, b"").bytes().to_vec();
    for notice in
        upstream.startup_messages.iter().filter(|frame| frame.is(ReplyTag::NoticeResponse))
    {
        accepted.extend(notice.bytes());
    }
    client.write_all(&accepted).await?;

    // The process id is the first backend's, which some clients look for in pg_stat_activity.
    let process = upstream.key.data.first_chunk().copied().unwrap_or([0; 4]);
    let key = [&process[..], &Uuid::new_v4().as_bytes()[..4]].concat();
    let (cancel, mut cancels) = mpsc::channel(4);
    let secret = Uuid::new_v4().as_u128();
    let session =
        Session::new(&context, &state.cluster.policy, state.options, server, &key, secret);
    let mut driver = SessionDriver::new(&context, &connector, session, upstream);
    lock(&state.sessions).insert(key.clone(), cancel);
    let ended = driver.run(client, &mut cancels, &mut stopping).await;
    lock(&state.sessions).remove(&key);

    let session = driver.into_session();
    let mut final_error = ended.map(|()| session.for_client().to_vec())?;
    if !session.is_over() {
        final_error.extend(shutting_down().0);
    }
    context.span().in_scope(|| drop(session));
    Ok(FinalError(final_error))
}
