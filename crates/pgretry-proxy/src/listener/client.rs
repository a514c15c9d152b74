//! One client's connection, from its first byte to its last.

use std::sync::Arc;
use std::time::Duration;

use pgretry_cluster::plumbing::lock;
use pgretry_core::sqlstate;
use pgretry_session::{Frame, Opening, ReplyTag, Session, Startup};
use tokio::io::{AsyncWriteExt, copy, copy_bidirectional, sink};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use super::login::{Authenticated, authenticate, may_set_role};
use crate::auth::{Access, ClientHandshake, FinalError, auth_message};
use crate::net::{AcceptedSocket, Stream, auth_code};
use crate::session::{Connector, SessionDriver, ticket_of};
use crate::state::ProxyState;
use crate::stop::{Stage, Stop};
use crate::upstream::Upstream;

/// How long a client has to read its last messages and hang up.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a proxy that stops waits for a client's next message, to answer that with its error.
/// libpq takes an error that comes right behind ReadyForQuery for a notice, and reports no SQLSTATE.
const LAST_REQUEST_TIME: Duration = Duration::from_secs(1);

pub(super) async fn serve(state: Arc<ProxyState>, client: AcceptedSocket, stop: Stop) {
    let access = lock(&state.access).clone();
    let opening =
        timeout(state.login_timeout, ClientHandshake::open(client, access.identity.as_ref()));
    let too_late = async {
        stop.reached(Stage::Draining).await;
        sleep(LAST_REQUEST_TIME).await;
    };
    let opened = tokio::select! {
        opened = opening => opened,
        () = too_late => return,
    };
    let Ok(Ok((mut handshake, opening))) = opened else { return };
    let (Ok(FinalError(final_error)) | Err(FinalError(final_error))) = match opening {
        Ok(Opening::Session(startup)) => {
            start_session(&state, &access, &mut handshake, startup, &stop).await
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
    stop: &Stop,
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
        stop.before(Stage::Draining, authenticating).await.ok_or_else(shutting_down)?;
    // psql hangs up at the request for a password, and then asks its user. That is no failure.
    let authenticated = authenticated.inspect_err(|FinalError(error)| {
        if !error.is_empty() {
            state.counters.login_failed("failed");
        }
    })?;
    state.counters.logged_in();
    if startup.is_replication() {
        let passing = pass_through(&mut handshake.stream, authenticated.connected.0);
        return stop.before(Stage::Draining, passing).await.unwrap_or(Ok(FinalError::default()));
    }
    run_session(authenticated, &handshake.stream, startup, stop).await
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
    // Its messages are not followed, so no Terminate of the proxy's may come between them.
    upstream.may_terminate = false;
    copy_bidirectional(client.io(), upstream.stream.io()).await?;
    Ok(FinalError::default())
}

async fn run_session(
    Authenticated { context, connected: (upstream, server), could_write }: Authenticated,
    client: &Stream,
    startup: Startup,
    stop: &Stop,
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
    let ended = driver.run(client, &mut cancels, stop).await;
    lock(&state.sessions).remove(&key);

    let mut session = driver.into_session();
    let ticket = |evidence: &_| ticket_of(evidence).map(|ticket| ticket.to_string());
    let is_owed_error = ended.is_ok() && context.span().in_scope(|| session.shut_down(ticket));
    let last_replies = session.for_client().to_vec();
    context.span().in_scope(|| drop(session));
    ended?;
    if !is_owed_error {
        return Ok(FinalError(last_replies));
    }
    timeout(CLOSE_TIMEOUT, client.write_all(&last_replies))
        .await
        .map_err(|_| FinalError::default())??;
    drop(timeout(LAST_REQUEST_TIME, client.read(&mut [0])).await);
    Ok(shutting_down())
}
