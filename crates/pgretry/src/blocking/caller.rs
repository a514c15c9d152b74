//! The caller's thread: it polls the retry loop, and between two polls runs the closure.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use pgretry_cluster::error::Details;
use pgretry_core::Outcome;
use tokio::sync::oneshot;
use tracing::Span;

use super::link::{Link, Loan};
use super::manager::Manager;
use super::threads::runtime;
use crate::call::Nest;
use crate::error::{Error, Failure};

/// Stands in for the closure in the retry loop, which needs one that is async and `Send`.
pub(super) struct StandIn<M: Manager, R>(mpsc::Sender<Request<M, R>>);

pub(super) struct Requests<M: Manager, R>(mpsc::Receiver<Request<M, R>>);

struct Request<M: Manager, R> {
    loan: Loan<M>,
    attempt: u32,
    nest: Nest,
    span: Span,
    reply: oneshot::Sender<R>,
}

pub(super) fn stand_in<M: Manager, R>() -> (StandIn<M, R>, Requests<M, R>) {
    let (sender, receiver) = mpsc::channel();
    (StandIn(sender), Requests(receiver))
}

impl<M: Manager, R> StandIn<M, R> {
    pub(super) async fn run(&self, link: &Link<M>, attempt: u32) -> R {
        let loan = link.lend().await;
        let (reply, replied) = oneshot::channel();
        let request = Request { loan, attempt, nest: Nest::here(), span: Span::current(), reply };
        drop(self.0.send(request));
        replied.await.expect("the thread that polls this call answers before it polls again")
    }
}

impl<M: Manager, R> Requests<M, R> {
    /// Runs `call` to its end, and `work` for each of its attempts.
    pub(super) fn serve<T, E>(
        self,
        call: impl Future<Output = Result<T, Error<E>>>,
        mut work: impl FnMut(&mut M::Connection, u32) -> R,
    ) -> Result<T, Error<E>> {
        let between_polls = || match self.0.try_recv() {
            // Its time ran out in the poll that sent it, and the loop has moved on.
            Ok(request) if request.reply.is_closed() => {}
            Ok(Request { mut loan, attempt, nest, span, reply }) => {
                let result = span.in_scope(|| nest.enter(|| work(loan.connection(), attempt)));
                drop(loan);
                drop(reply.send(result));
            }
            Err(_) => thread::park(),
        };
        M::on_this_thread(|| poll_to_end(call, between_polls))
            .map_err(|fault| Failure::new(Details::of(fault, Outcome::NotCommitted)))?
    }
}

/// For a call that has no closure.
pub(super) fn wait<T>(call: impl Future<Output = T>) -> T {
    poll_to_end(call, thread::park)
}

/// Tokio's own `block_on` would panic inside a runtime, and so would `postgres` inside it.
fn poll_to_end<T>(call: impl Future<Output = T>, mut between_polls: impl FnMut()) -> T {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    // Inside a task, Tokio would count our polls against that task, and stop waking us.
    let mut call = pin!(tokio::task::unconstrained(call));
    loop {
        let entered = runtime().enter();
        if let Poll::Ready(result) = call.as_mut().poll(&mut Context::from_waker(&waker)) {
            return result;
        }
        drop(entered);
        between_polls();
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
