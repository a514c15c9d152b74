//! What is known of the open transaction.

use std::sync::Arc;

use pgretry_sql::{Control, Effects, StatementInfo};

use super::by_name::ByName;
use super::link::KeyHandling;
use super::prepared::Prepared;
use super::reason::Reason;
use super::settings::Pending;
use super::shown::Keeping;
use crate::protocol::frame::Frame;
use crate::protocol::reply::Block;

/// What the statements of a transaction add up to.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sum {
    pub(super) effects: Effects,
    /// Whether it is read-only, if a statement has said.
    read_only: Option<bool>,
    /// Its commit needs a witness.
    pub(super) wrote: bool,
}

impl Sum {
    pub(super) fn add(&mut self, effects: Effects, read_only_by_default: bool) {
        self.effects |= effects;
        if effects.intersects(Effects::READ_ONLY | Effects::READ_WRITE) {
            self.read_only = Some(!effects.contains(Effects::READ_WRITE));
        }
        self.wrote |= effects.contains(Effects::NOTIFIES)
            || (effects.contains(Effects::WRITES) && !self.is_read_only(read_only_by_default));
    }

    pub(super) fn is_read_only(&self, by_default: bool) -> bool {
        self.read_only.unwrap_or(by_default)
    }

    /// Whether these statements, run in this status, may commit by themselves.
    pub(super) fn may_commit(&self, block: Block) -> bool {
        self.effects.contains(Effects::MAY_COMMIT)
            || (block == Block::Idle && self.effects.contains(Effects::STANDS_ALONE))
    }

    /// A server reports that it has become writable only after the next request, and a savepoint
    /// undoes READ ONLY, so neither is proof.
    pub(super) fn may_write(&self) -> bool {
        let is_declared = self.effects.contains(Effects::READ_ONLY);
        self.effects.contains(Effects::WRITES)
            || (self.touches_data() && (!is_declared || self.effects.contains(Effects::READ_WRITE)))
    }

    pub(super) fn touches_data(&self) -> bool {
        self.effects.intersects(Effects::READS | Effects::WRITES | Effects::NOTIFIES)
    }
}

/// One attempt at a transaction.
#[derive(Default)]
pub(super) struct Work {
    /// Where the server will be if all that was sent succeeds.
    pub(super) block: Block,
    /// Where its replies have shown it to be.
    pub(super) shown_block: Block,
    pub(super) sum: Sum,
    /// Why a request that was sent may commit without a witness. Nothing is added to such work.
    pub(super) exposed: Option<Reason>,
    pub(super) end: Option<End>,
    /// An upper bound on the client's open savepoints.
    pub(super) savepoints: usize,
    /// Some of its statements may have been undone.
    pub(super) rolled_back: bool,
    /// The client has an error, and not yet the ReadyForQuery that follows.
    pub(super) is_after_error: bool,
    /// The latest Execute may start a COPY, which changes what the next message means.
    pub(super) may_copy: bool,
    /// The client was sent a long message that no replay repeats.
    pub(super) tore_reply: bool,
    pub(super) settings: Pending,
    pub(super) keeping: Keeping,
    /// The kinds of pin that it has let go of.
    pub(super) unpinned: Effects,
    pub(super) portals: ByName<Portal>,
    /// The statements that were parsed since the last Sync, whose replies may be outstanding.
    pub(super) parsed: ByName<Arc<Prepared>>,
}

pub(super) struct Portal {
    pub(super) intent: Arc<StatementInfo>,
    pub(super) statement: Option<Arc<Prepared>>,
    /// A suspended portal does not run again when the rest of its rows are asked for.
    pub(super) has_run: bool,
    pub(super) keys: KeyHandling,
}

impl Work {
    pub(super) fn at(block: Block) -> Self {
        Self { block, shown_block: block, ..Self::default() }
    }

    /// A block that is still open may hold any of this work, and is as read-only as it was.
    pub(super) fn followed_in(&self, block: Block) -> Self {
        let sum = if block == Block::Idle { Sum::default() } else { self.sum };
        Self { sum, ..Self::at(block) }
    }
}

/// The request that ends the transaction.
pub(super) struct End {
    pub(super) form: Form,
    pub(super) stage: Stage,
    pub(super) commits: bool,
    pub(super) chain: bool,
    /// A wrapped query's last CommandComplete, which the server sends only after the commit.
    pub(super) withheld: Option<Frame>,
}

pub(super) enum Form {
    /// COMMIT or ROLLBACK as a simple query, or as the last statement of one.
    Query(Vec<u8>),
    /// The same as an Execute, and whether a Sync was taken with it.
    Execute(Frame, bool),
    /// The proxy's own COMMIT, after an autocommit query.
    Wrapped,
    /// The Sync of a transaction without a block, or an autocommit query that only reads.
    Implicit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// The statements before it in the same query are running.
    Body,
    /// It waits for a witness to be chosen.
    Due,
    Probing,
    Sent(Cover),
    /// The server has said that it is done.
    Done,
}

/// What would tell whether a commit that was sent has happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cover {
    Witness,
    /// It seems to have written nothing, which a read-only replay can confirm.
    ReadOnly,
    Nothing,
}

impl End {
    pub(super) fn new(control: Control, form: Form) -> Self {
        let (commits, chain) = match control {
            Control::Commit { chain } => (true, chain),
            Control::Rollback { chain } => (false, chain),
            _ => (false, false),
        };
        Self { form, stage: Stage::Due, commits, chain, withheld: None }
    }

    pub(super) fn commit(form: Form, stage: Stage) -> Self {
        Self { form, stage, commits: true, chain: false, withheld: None }
    }

    /// The status once it has succeeded.
    pub(super) fn block_after(&self) -> Block {
        if self.chain { Block::Open } else { Block::Idle }
    }
}
