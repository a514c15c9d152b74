//! Sending the request that ends a transaction, with its witness.

use super::host::{CommitPlan, Event, Need, Terms};
use super::link::{Expected, Owner, Standing};
use super::reason::Reason;
use super::stand::Trouble;
use super::state::{Break, Session};
use super::verdict::Why;
use super::work::{Cover, End, Form, Stage};
use crate::protocol::frame::Piece;
use crate::protocol::reply::{self, Block};
use crate::protocol::request;

impl Session<'_> {
    /// Every earlier reply is in hand or can be foreseen, so the proxy could answer in the server's
    /// place.
    pub(super) fn reach_end(&mut self, mut end: End) -> Result<(), Break> {
        if self.outbox.is_comparing() {
            return Err(Break::Differs);
        }
        end.stage = Stage::Due;
        let is_failed = self.work.block == Block::Failed;
        let refusal = self.transaction.own_error.clone().filter(|_| end.commits && is_failed);
        end.commits &= !is_failed;
        let (commits, in_block) = (end.commits, self.work.block != Block::Idle);
        let is_autocommit = matches!(end.form, Form::Implicit);
        self.work.end = Some(end);
        if let Some(error) = refusal {
            // The server would roll back with no error, which a driver takes for success.
            self.take_stand(Trouble::server(reply::read_error(&error), &error));
            self.give_up(Why::Stopped);
        } else if self.link.standing == Standing::Lost {
            self.wake(None);
        } else if !commits || self.work.exposed.is_some() {
            self.send_end(&[], Cover::Nothing);
        } else if !self.work.sum.wrote {
            self.send_end(&[], Cover::ReadOnly);
        } else if is_autocommit && !self.options.protect_autocommit {
            self.send_end(&[], self.uncovered(Reason::Autocommit));
        } else {
            let (read_only, refusals) = (self.is_read_only(), self.transaction.refusals);
            let is_another_user = self.outbox.parameters.meaning.is_another_user;
            let may_be_in_role = self.may_be_in_role;
            let terms = Terms { read_only, is_another_user, may_be_in_role, in_block, refusals };
            self.need = Some(Need::Witness(terms));
        }
        Ok(())
    }

    pub(super) fn uncovered(&self, reason: Reason) -> Cover {
        self.host.note(Event::Unprotected(reason));
        Cover::Nothing
    }

    /// Answers [`Need::Witness`].
    pub fn witness(&mut self, plan: CommitPlan) {
        let Some(end) = self.work.end.as_mut().filter(|end| end.stage == Stage::Due) else {
            return;
        };
        // If this commit has yet to ask, the plan was made for an earlier one.
        if self.need.is_some() || self.is_over || self.link.standing != Standing::InStep {
            return;
        }
        self.transaction.probed = None;
        match plan {
            CommitPlan::None => self.send_end(&[], self.uncovered(Reason::NoWitness)),
            CommitPlan::Marker(statements) => self.send_end(&statements, Cover::Witness),
            CommitPlan::Probe(sql) => {
                end.stage = Stage::Probing;
                match end.form {
                    Form::Query(_) | Form::Wrapped => {
                        self.link.send_for(Owner::Probe, &request::query(sql.as_bytes()));
                    }
                    Form::Execute(..) | Form::Implicit => {
                        self.link.run_own(&Owner::Probe, sql.as_bytes());
                        self.link.flush();
                    }
                }
                self.limit_time(self.policy.limits().step_timeout);
            }
        }
    }

    /// A marker that fails keeps the server from running the commit behind it.
    pub(super) fn send_end(&mut self, marker: &[String], cover: Cover) {
        let Self { work, link, log, .. } = self;
        let Some(end) = &mut work.end else { return };
        end.stage = Stage::Sent(cover);
        let tail: Option<&[u8]> = match &end.form {
            Form::Query(sql) => Some(sql),
            Form::Wrapped => Some(b"COMMIT"),
            Form::Execute(..) | Form::Implicit => None,
        };
        if let Some(tail) = tail {
            let parts: Vec<&[u8]> = marker.iter().map(String::as_bytes).chain([tail]).collect();
            let frame = request::query(&parts.join(&b"; "[..]));
            let mut expected = Expected::new(&frame, Owner::Client);
            expected.marker_length = marker.len();
            link.send(&frame, expected);
        } else {
            marker.iter().for_each(|sql| link.run_own(&Owner::Marker, sql.as_bytes()));
            let mut syncs = true;
            if let Form::Execute(frame, took_sync) = &mut end.form {
                link.send_for(Owner::Client, frame);
                syncs = log.peek() == Ok(Some(Piece::Start(request::sync())));
                *took_sync = syncs;
                if syncs { log.take() } else { link.flush() }
            }
            if syncs {
                link.send_for(Owner::Client, &request::sync());
            }
        }
        if cover == Cover::Witness {
            self.limit_time(self.policy.limits().commit_timeout);
        }
    }
}
