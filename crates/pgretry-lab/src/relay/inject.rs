//! Carrying out a fault.

use bytes::BytesMut;

use super::fault::{Fault, ServerError};
use super::link::pause;
use super::plan::Firing;
use super::request::{Ending, Request};
use super::session::{IDLE, Session};
use super::wire::{self, Ended, HEADER};

/// What the server said to a request whose answer the client does not get.
#[derive(Default)]
pub(super) struct Answer {
    /// What a client must hear even before an error: that its statement is prepared and bound.
    preamble: BytesMut,
    pub(super) error: Option<ServerError>,
    /// The last row's only column, unless it is NULL.
    pub(super) value: Option<String>,
}

impl Session<'_> {
    pub(super) async fn inject(&mut self, request: Request, firing: Firing) -> Result<(), Ended> {
        self.catch_up().await?;
        let (ending, commits) = (request.ending, request.control.commits);
        match &firing.fault {
            Fault::CutBefore => {}
            Fault::CutAfter => drop(self.run_unseen(request).await),
            Fault::Strand | Fault::DeliverLate => {
                self.client.close().await;
                firing.took_effect();
                tokio::select! { () = self.stay_mute() => {}, () = firing.released() => {} }
                if firing.fault == Fault::DeliverLate {
                    firing.late_error(self.run_unseen(request).await.error);
                }
                self.server.close_and_wait().await;
            }
            Fault::Silence | Fault::SilenceAfter => {
                let silence = async {
                    if firing.fault == Fault::SilenceAfter {
                        self.run_unseen(request).await;
                    }
                    firing.took_effect();
                    self.stay_mute().await;
                };
                tokio::select! { biased; () = silence => {}, () = firing.released() => {} }
                self.client.close().await;
                self.server.close_and_wait().await;
            }
            Fault::Delay(time) => {
                firing.took_effect();
                pause(*time).await;
                self.forward(request);
                return Ok(());
            }
            Fault::Error(error) => return self.fail(ending, commits, error).await,
            Fault::ErrorAfter(error) => {
                let answer = self.run_unseen(request).await;
                self.client.send(answer.preamble);
                return self.fail(ending, commits, error).await;
            }
        }
        Err(Ended)
    }

    /// Returns once both sides have closed by themselves.
    async fn stay_mute(&mut self) {
        while !(self.client.closed && self.server.closed) {
            self.client.input.clear();
            tokio::select! { () = self.client.step(true) => {}, () = self.server.step(true) => {} }
        }
    }

    /// Gives the client `error`, and puts the server in the state that a real one would leave.
    pub(super) async fn fail(
        &mut self,
        ending: Ending,
        commits: bool,
        error: &ServerError,
    ) -> Result<(), Ended> {
        if error.fatal || ending == Ending::Startup {
            self.client.send(error.clone().fatal().encode());
            return Err(Ended);
        }
        // A syntax error aborts the transaction, and has the server skip to the next Sync.
        let spoiler = wire::message(b'P', &[b"pgretry_lab\0error injected by pgretry_lab\0\0\0"]);
        if ending == Ending::Flush {
            self.server.send(spoiler);
            self.server.send(wire::message(b'H', &[]));
            self.answer(Ending::Flush, 1).await;
        } else if self.status != IDLE && commits {
            self.server.send(wire::query("ROLLBACK"));
            self.answer(Ending::Query, 1).await;
        } else if self.status != IDLE || self.in_implicit_transaction() {
            self.server.send(spoiler);
            self.server.send(wire::message(b'S', &[]));
            self.answer(Ending::Sync, 1).await;
        }
        self.client.send(error.encode());
        if ending != Ending::Flush {
            self.client.send(wire::message(b'Z', &[&[self.status]]));
        }
        self.answered = true;
        Ok(())
    }

    async fn run_unseen(&mut self, request: Request) -> Answer {
        self.shared.record(&request);
        self.server.send(request.bytes);
        self.answer(request.ending, request.sql.len()).await
    }

    /// Takes the answer to one request off the server's side, or as much as comes before it closes.
    pub(super) async fn answer(&mut self, ending: Ending, mut executions: usize) -> Answer {
        let mut answer = Answer::default();
        let mut in_preamble = matches!(ending, Ending::Sync | Ending::Flush);
        while let Some((tag, message)) = self.next_reply().await {
            let body = &message[HEADER..];
            in_preamble &= matches!(tag, b'1' | b'2' | b'3' | b't' | b'T' | b'n' | b'N' | b'S');
            if in_preamble {
                answer.preamble.extend_from_slice(&message);
            }
            match (tag, body) {
                (b'Z', &[status]) => {
                    self.status = status;
                    break;
                }
                (b'E', _) => {
                    answer.error.get_or_insert_with(|| ServerError::decode(body));
                    executions = 0;
                }
                (b'D', [0, 1, 0, _, _, _, text @ ..]) => {
                    answer.value = Some(String::from_utf8_lossy(text).into_owned());
                }
                (b'C' | b'I' | b's', _) => executions = executions.saturating_sub(1),
                // The server wants a password or COPY data, and the client will never know.
                (b'R', [_, _, _, 1..=255, ..]) => break,
                (b'G', _) => {
                    self.server.send(wire::message(b'f', &[b"fault injected by pgretry_lab\0"]));
                    if ending == Ending::Sync {
                        self.server.send(wire::message(b'S', &[]));
                    }
                }
                _ => {}
            }
            if ending == Ending::Flush && executions == 0 {
                break;
            }
        }
        answer
    }

    async fn next_reply(&mut self) -> Option<(u8, BytesMut)> {
        loop {
            if let Some((tag, body)) = wire::peek(&self.server.input).ok()? {
                let length = HEADER + body.len();
                return Some((tag, self.server.input.split_to(length)));
            }
            if self.server.closed {
                return None;
            }
            self.server.step(true).await;
        }
    }
}
