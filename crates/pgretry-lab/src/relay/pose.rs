//! Acting out a stand-in's disguise.

use super::disguise::{Dialect, Difference, Node};
use super::fault::ServerError;
use super::inject::Answer;
use super::request::{Ending, Request};
use super::session::{IDLE, Session};
use super::sql::{self, Control, Head};
use super::wire::{self, Ended, message};

const OPEN: u8 = b'T';

/// How far a node has come with its ParameterStatus messages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Announcing {
    Greeting,
    NoQueryYet,
    Due,
    Done,
}

impl Session<'_> {
    /// Does what the product would do before the request, which may change. An error is the
    /// request's answer.
    pub(super) async fn pose(
        &mut self,
        request: &mut Request,
    ) -> Result<Option<ServerError>, Ended> {
        let disguise = &self.shared.disguise;
        let answer = match (disguise.dialect, disguise.node.as_deref()) {
            (Some(dialect), _) if !request.sql.is_empty() => self.translate(dialect, request).await,
            (_, Some(node)) if request.control.commits && request.control.statements == 1 => {
                self.announce_commit(node).await
            }
            _ => Ok(None),
        };
        disguise.rename_settings(&mut request.bytes);
        answer
    }

    /// Whether a node may have something to say before the ReadyForQuery with this `status`. It can
    /// find that out only if the server owes no later reply.
    pub(super) fn has_announcement(&mut self, status: u8) -> bool {
        if status == IDLE && self.announcing != Announcing::Greeting {
            self.announcing = Announcing::NoQueryYet;
        }
        self.shared.disguise.node.is_some()
            && match self.announcing {
                Announcing::Greeting => true,
                Announcing::Due => status == OPEN && self.owes_one_ready(),
                Announcing::NoQueryYet | Announcing::Done => false,
            }
    }

    /// Our own query would take the snapshot, so it waits until one of the client's has.
    pub(super) fn note_command(&mut self, tag: &[u8]) {
        let queries = ["SELECT", "INSERT", "UPDATE", "DELETE", "MERGE", "COPY", "CALL", "DO"];
        if tag.starts_with(b"COMMIT") {
            self.announcing = Announcing::NoQueryYet;
        } else if self.announcing == Announcing::NoQueryYet
            && queries.iter().any(|query| tag.starts_with(query.as_bytes()))
        {
            self.announcing = Announcing::Due;
        }
    }

    pub(super) async fn announce(&mut self) {
        let Some(node) = self.shared.disguise.node.as_deref() else { return };
        let (name, value, next) = if self.announcing == Announcing::Greeting {
            let (name, value) = node.greeting();
            (name, Some(value), Announcing::NoQueryYet)
        } else {
            let (name, sql) = node.announcement();
            (name, self.run_own(sql).await.value, Announcing::Done)
        };
        if let Some(value) = value {
            self.client.send(message(b'S', &[name.as_bytes(), b"\0", value.as_bytes(), b"\0"]));
            self.announcing = next;
        }
    }

    /// Answers the request's Close messages now, if that is the product's habit.
    pub(super) fn answer_closes(&mut self, request: &Request) {
        let mut rest = &request.bytes[..];
        while self.answers_close_early
            && request.ending != Ending::Startup
            && let Ok(Some((tag, body))) = wire::peek(rest)
        {
            if tag == b'C' {
                self.client.send(message(b'3', &[]));
            }
            rest = &rest[wire::HEADER + body.len()..];
        }
    }

    async fn announce_commit(&mut self, node: &dyn Node) -> Result<Option<ServerError>, Ended> {
        self.catch_up().await?;
        if self.status != OPEN {
            return Ok(None);
        }
        let answer = self.run_own(node.before_lone_commit()).await;
        if let Some(value) = answer.value {
            node.saw_lone_commit(value).await;
        }
        Ok(answer.error)
    }

    /// The server skips the rest of a request after an error, so each statement can be translated
    /// as if those before it had succeeded.
    async fn translate(
        &mut self,
        dialect: Dialect,
        request: &mut Request,
    ) -> Result<Option<ServerError>, Ended> {
        self.catch_up().await?;
        let mut earlier = (self.status != IDLE).then(|| std::mem::take(&mut self.transaction));
        let mut aborted = !matches!(self.status, IDLE | OPEN);
        let (mut translated, mut changed, mut first) = (Vec::new(), false, None);
        for statement in request.sql.iter().flat_map(|text| sql::statements(text)) {
            let (head, control) = (Head::of(statement), Control::of(statement));
            let difference = dialect(&head, earlier.as_deref()).filter(|_| !aborted);
            changed |= difference.is_some();
            let (before, statement) = match difference {
                None => (None, statement.to_owned()),
                Some(Difference::Replace(other)) => (None, other),
                Some(Difference::CommitFirst) => {
                    earlier = None;
                    (Some("COMMIT".to_owned()), statement.to_owned())
                }
                Some(Difference::Refuse(code, text)) => {
                    let raise = format!("RAISE USING ERRCODE = '{code}', MESSAGE = '{text}'");
                    (Some(format!("DO $$ BEGIN {raise}; END $$")), statement.to_owned())
                }
            };
            first.get_or_insert_with(|| before.clone());
            translated.extend(before.into_iter().chain([statement]));

            aborted &= !(control.commits || control.rolls_back || head.is("rollback"));
            if control.commits || control.rolls_back {
                earlier = None;
            } else if control.begins || earlier.is_some() {
                earlier.get_or_insert_default().push(head);
            }
        }
        self.transaction = earlier.unwrap_or_default();

        if changed && request.bytes.starts_with(b"Q") {
            request.bytes = wire::query(&translated.join(";"));
        } else if let Some(before) = first.flatten() {
            return Ok(self.run_own(&before).await.error);
        }
        Ok(None)
    }

    async fn run_own(&mut self, sql: &str) -> Answer {
        // Named, because the client's SQL may be waiting in the unnamed statement.
        const NAME: &[u8] = b"pgretry_lab_own\0";
        for part in [
            message(b'C', &[b"S", NAME]),
            message(b'P', &[NAME, sql.as_bytes(), &[0; 3]]),
            message(b'B', &[NAME, NAME, &[0; 6]]),
            message(b'E', &[NAME, &[0; 4]]),
            message(b'C', &[b"P", NAME]),
            message(b'S', &[]),
        ] {
            self.server.send(part);
        }
        self.answer(Ending::Sync, 1).await
    }
}
