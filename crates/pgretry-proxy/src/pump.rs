//! Moving one session's bytes, and meeting its needs.

use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use pgretry_cluster::error::Fault;
use pgretry_cluster::plumbing::lock;
use pgretry_core::Answer;
use pgretry_session::{CommitPlan, Need, Session};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use crate::net::Stream;
use crate::session::{Connected, Connector, Evidence, SessionContext, Timer, evidence};
use crate::state::Cancel;
use crate::upstream::{Upstream, describe};

/// Enough to find a close behind a reply, while a long result still lets the writes have their turn.
const SERVER_READS_IN_A_ROW: usize = 4;

/// The answer to a need.
enum Met {
    Routines,
    Witness(CommitPlan, Evidence),
    Settled(Answer, Option<String>),
    Turn,
    NodeChecked(bool),
    PostmasterStarted(Option<String>),
    Connected(Box<Result<Connected, Fault>>),
}

/// Why the bytes have stopped moving.
enum Halt {
    Over,
    Cancelled(Cancel),
    /// The session wants its own request cancelled.
    Interrupt,
}

/// What a session may wait for, besides its sockets.
#[derive(Default)]
struct Waits<'a> {
    meeting: Option<BoxFuture<'a, Met>>,
    is_meeting_a_turn: bool,
    timer: Timer,
    is_stopping: bool,
}

pub(crate) struct Pump<'a> {
    pub(crate) context: &'a SessionContext,
    pub(crate) connector: &'a Connector<'a>,
    pub(crate) session: Session<'a>,
    pub(crate) upstream: Option<Upstream>,
    pub(crate) evidence: Evidence,
}

impl<'a> Pump<'a> {
    /// Returns when the session is over, or is idle while the proxy stops.
    pub(crate) async fn run(
        &mut self,
        client: &Stream,
        cancels: &mut mpsc::Receiver<Cancel>,
        stopping: &mut watch::Receiver<bool>,
    ) -> io::Result<()> {
        let mut waits = Waits::default();
        // The set polls it only once it has been woken, which spares a lock that all sessions share.
        let mut stop = FuturesUnordered::from_iter([stopping.wait_for(|is| *is).map(drop)]);
        loop {
            let moving = poll_fn(|cx| {
                if let Poll::Ready(Some(cancel)) = cancels.poll_recv(cx) {
                    return Poll::Ready(Ok(Halt::Cancelled(cancel)));
                }
                waits.is_stopping |= stop.poll_next_unpin(cx).is_ready();
                self.poll_session(cx, client, &mut waits)
            });
            match moving.await? {
                Halt::Over => return Ok(()),
                Halt::Cancelled(cancel) => Box::pin(self.cancel(cancel)).await,
                Halt::Interrupt => Box::pin(self.interrupt()).await,
            }
        }
    }

    fn poll_session(
        &mut self,
        cx: &mut Context<'_>,
        client: &Stream,
        waits: &mut Waits<'a>,
    ) -> Poll<io::Result<Halt>> {
        self.read(cx, client)?;
        loop {
            // The session waits for one need at a time, so a new one replaces the last.
            while let Some(need) = self.session.advance() {
                waits.is_meeting_a_turn = matches!(need, Need::Turn { .. });
                waits.meeting = Some(self.meet(need));
                self.hear(cx, &mut waits.meeting);
            }
            // A replay that was cancelled must not keep its place in the queue.
            waits.meeting.take_if(|_| waits.is_meeting_a_turn && !self.session.awaits_turn());
            if self.session.take_interrupt() {
                return Poll::Ready(Ok(Halt::Interrupt));
            }
            let session = &self.session;
            self.upstream.take_if(|_| !session.has_server());
            if session.is_over() || (waits.is_stopping && session.is_idle()) {
                return Poll::Ready(Ok(Halt::Over));
            }
            // An answer is never heard between a read and `advance`: the read may have outdated it.
            let has_moved = self.hear(cx, &mut waits.meeting)
                || self.write(cx, client)?
                || self.read(cx, client)?
                || self
                    .session
                    .deadline()
                    .is_some_and(|at| waits.timer.poll_expired(cx, at, self.context));
            if !has_moved {
                return Poll::Pending;
            }
        }
    }

    /// Returns whether the need has been met.
    fn hear(&mut self, cx: &mut Context<'_>, meeting: &mut Option<BoxFuture<'a, Met>>) -> bool {
        let Some(Poll::Ready(met)) = meeting.as_mut().map(|future| future.poll_unpin(cx)) else {
            return false;
        };
        *meeting = None;
        self.answer(met);
        true
    }

    /// Makes the first write that can be made, and returns whether there was one.
    fn write(&mut self, cx: &mut Context<'_>, client: &Stream) -> io::Result<bool> {
        let session = &mut self.session;
        let server = self.upstream.as_ref().map(|upstream| &upstream.stream);
        if let Poll::Ready(written) = client.poll_write(cx, session.for_client())? {
            session.wrote_to_client(written);
            return Ok(true);
        }
        if let Some(Poll::Ready(written)) = server.map(|to| to.poll_write(cx, session.for_server()))
        {
            // What the server said before it closed is still to be read.
            session.wrote_to_server(written.unwrap_or(usize::MAX));
            return Ok(true);
        }
        Ok(false)
    }

    /// The session hears both sides before it acts. Otherwise, after a busy spell, it could send a
    /// request into a connection that has closed, or give up on a reply that has come.
    fn read(&mut self, cx: &mut Context<'_>, client: &Stream) -> io::Result<bool> {
        let from_client = self.read_client(cx, client)?;
        let from_server = (0..SERVER_READS_IN_A_ROW).take_while(|_| self.read_server(cx)).count();
        Ok(from_client || from_server > 0)
    }

    fn read_client(&mut self, cx: &mut Context<'_>, client: &Stream) -> io::Result<bool> {
        if !self.session.wants_client_bytes() {
            return Ok(false);
        }
        let read = client.poll_lend(cx, |bytes| match bytes {
            [] => self.session.client_closed(),
            _ => self.session.client_sent(bytes),
        });
        Ok(read?.is_ready())
    }

    fn read_server(&mut self, cx: &mut Context<'_>) -> bool {
        let session = &mut self.session;
        let Some(upstream) = self.upstream.as_ref().filter(|_| session.wants_server_bytes()) else {
            return false;
        };
        let read = upstream.stream.poll_lend(cx, |bytes| match bytes {
            [] => session.server_closed(),
            _ => session.server_sent(bytes),
        });
        if let Poll::Ready(Err(_)) = read {
            session.server_closed();
        }
        read.is_ready()
    }

    async fn cancel(&mut self, _acknowledged_on_drop: Cancel) {
        if self.session.cancel() {
            self.interrupt().await;
        }
    }

    /// Nothing else moves meanwhile, so that the cancel cannot hit a later request.
    async fn interrupt(&mut self) {
        let limit = self.context.state.cluster.limits.step_timeout;
        if let Some(Upstream { key, stream, .. }) = &mut self.upstream {
            // A request that the server has yet to get could not be cancelled.
            let written = stream.try_write(self.session.for_server()).unwrap_or(0);
            self.session.wrote_to_server(written);
            drop(timeout(limit, key.cancel()).await);
        }
    }

    fn meet(&self, need: Need) -> BoxFuture<'a, Met> {
        let (context, connector) = (self.context, self.connector);
        match need {
            Need::Routines(names) => Box::pin(async move {
                context.login.look_up(context.report_faults().await, names).await;
                Met::Routines
            }),
            Need::Witness(terms) => {
                Box::pin(evidence::choose(context, terms).map(|(plan, by)| Met::Witness(plan, by)))
            }
            Need::Settle { probed, limit } => {
                let settling = evidence::settle(context, self.evidence.clone(), probed, limit);
                Box::pin(settling.map(|(answer, ticket)| Met::Settled(answer, ticket)))
            }
            Need::Turn { conflicts, patience } => {
                Box::pin(context.take_turn(conflicts, patience).map(|()| Met::Turn))
            }
            Need::CheckNode => Box::pin(connector.still_accepts_writes().map(Met::NodeChecked)),
            Need::CheckPostmaster => {
                Box::pin(connector.postmaster_started().map(Met::PostmasterStarted))
            }
            Need::Connect { probe } => {
                Box::pin(connector.reconnect(probe).map(|result| Met::Connected(result.into())))
            }
        }
    }

    fn answer(&mut self, met: Met) {
        let session = &mut self.session;
        match met {
            Met::Routines => session.routines_known(),
            Met::Witness(plan, evidence) => {
                self.evidence = evidence;
                session.witness(plan);
            }
            Met::Settled(answer, ticket) => session.settled(answer, ticket),
            Met::Turn => session.turn_taken(),
            Met::NodeChecked(accepts_writes) => session.node_checked(accepts_writes),
            Met::PostmasterStarted(started) => session.postmaster_started(started.as_deref()),
            Met::Connected(result) => match *result {
                Ok((upstream, server)) if !session.has_server() => {
                    lock(&self.context.notes).node = server.node;
                    session.connected(server);
                    session.server_sent(upstream.unread());
                    self.upstream = Some(upstream);
                }
                Ok(_) => {}
                Err(fault) => session.not_connected(fault.cause(), describe(&fault)),
            },
        }
    }
}
