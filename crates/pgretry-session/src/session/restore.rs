//! Bringing a connection to where the client believes its session to be.
//!
//! A statement may not prepare on a new connection: its table is gone, say, or it needs another
//! `search_path`. It is then *missing*, and is tried again whenever the client uses it.

use std::sync::Arc;

use super::link::{FAIL, Link, Owner, Standing};
use super::prepared::Prepared;
use super::restorable::Restorable;
use crate::protocol::frame::Frame;
use crate::protocol::reply::Block;
use crate::protocol::request::{self, Target};

pub(super) fn restore(link: &mut Link, wanted: &Restorable, block: Block) {
    (link.standing, link.is_reviving) = (Standing::Restoring, false);
    let has = std::mem::take(&mut link.has);
    if has.settings != wanted.settings {
        for sql in wanted.settings.statements() {
            link.send_for(Owner::Setting, &request::query(sql));
        }
    }
    let lacks = |state: &Restorable, one: &Arc<Prepared>| state.statement(&one.name) != Some(one);
    has.named.values().filter(|old| lacks(wanted, old)).for_each(|old| link.close(old));
    link.sync();
    // The unnamed statement is last, since any Query destroys it.
    for prepared in wanted.named.values().filter(|new| lacks(&has, new)).chain(&wanted.unnamed) {
        link.prepare_alone(prepared);
    }
    link.missing.retain(|missing| !lacks(wanted, missing));
    if block != Block::Idle {
        link.run_own(&Owner::Cleanup, b"BEGIN");
        link.run_own(&Owner::Cleanup, FAIL);
        link.sync();
    }
}

impl Link {
    fn close(&mut self, prepared: &Prepared) {
        self.send_for(Owner::Cleanup, &request::close(Target::Statement(&prepared.name)));
    }

    fn sync(&mut self) {
        if self.is_unsynced {
            self.send_for(Owner::Cleanup, &request::sync());
        }
    }

    /// It has a Sync of its own, so that its failure takes nothing else with it.
    fn prepare_alone(&mut self, prepared: &Arc<Prepared>) {
        let owner = Owner::Statement(prepared.clone());
        prepared.source.iter().for_each(|source| self.send_for(owner.clone(), source));
        self.check_types(owner, prepared);
        self.sync();
    }

    fn check_types(&mut self, owner: Owner, prepared: &Arc<Prepared>) {
        self.missing.retain(|missing| missing != prepared);
        if prepared.was_described() {
            self.send_for(owner, &request::describe_statement(&prepared.name));
        }
    }

    /// Prepares a missing statement inside the client's batch, whose failure it then is.
    pub(super) fn revive(&mut self, prepared: &Arc<Prepared>) {
        let owner = Owner::Revival(prepared.clone());
        self.is_reviving = true;
        self.close(prepared);
        match &prepared.source {
            Some(source) if source.tag() == b'Q' => {
                self.run_own(&owner, source.body().strip_suffix(b"\0").unwrap_or_default());
            }
            source => source.iter().for_each(|source| self.send_for(owner.clone(), source)),
        }
        self.check_types(owner, prepared);
    }

    /// The same for a Query that comes next, and that does not wait for the outcome.
    pub(super) fn revive_for_query(&mut self, prepared: &Arc<Prepared>) {
        let is_between_batches = !self.is_unsynced;
        self.close(prepared);
        if is_between_batches && !prepared.was_described() {
            self.prepare_alone(prepared);
        }
    }

    /// Gives a DEALLOCATE that comes next something to remove. The statement stays missing.
    pub(super) fn stand_in_for(&mut self, prepared: &Prepared) {
        self.close(prepared);
        self.send_for(Owner::Cleanup, &request::parse(&prepared.name, b""));
    }

    /// Notes that a request of this owner's has failed.
    pub(super) fn miss(&mut self, owner: &Owner) {
        if let Owner::Statement(prepared) | Owner::Revival(prepared) = owner
            && !self.missing.contains(prepared)
        {
            self.missing.push(prepared.clone());
        }
    }

    /// The client would write its values, and read its rows, by types that no longer hold. Without
    /// the statement it gets 26000 and prepares anew.
    pub(super) fn refuse_other_types(&mut self, owner: &Owner, description: &Frame) {
        if let Owner::Statement(prepared) | Owner::Revival(prepared) = owner
            && !prepared.is_described_by(description)
        {
            self.miss(owner);
            self.close(prepared);
            match owner {
                Owner::Statement(_) => self.sync(),
                _ => self.flush(),
            }
        }
    }
}
