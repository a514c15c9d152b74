//! Deciding whether a fault can be hidden, from what the catalog says that the client's SQL can run.

use pgretry_sql::Effects;

use super::GiveUpReason;
use crate::reason::Reason;

/// Each set of effects is `None` if the catalog could not be read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReachFacts {
    /// What the open transaction may have done.
    pub(crate) of_txn: Option<Effects>,
    /// What the session may have done on a connection that it has lost.
    pub(crate) of_lost_connection: Option<Effects>,
    /// The new connection's server has surely not crashed since the old one was made.
    pub(crate) is_same_server: bool,
    pub(crate) is_read_in_doubt: bool,
    /// What commits by itself on this engine, even in a transaction that fails.
    pub(crate) committing: Effects,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hazard {
    /// The session may have had state that is gone, so it must end.
    LostState,
    /// A part of the transaction may have committed.
    MayHaveCommitted { has_lost_state: bool },
    /// The session can go on, and its transaction cannot.
    NoReplay(GiveUpReason),
}

pub(crate) fn find_hazard(facts: ReachFacts) -> Option<Hazard> {
    let has_lost_state = facts.of_lost_connection.is_none_or(|effects| {
        effects.intersects(Effects::ANY_PIN)
            || (effects.contains(Effects::USES_UNLOGGED) && !facts.is_same_server)
    });
    if facts.of_txn.is_some_and(|effects| effects.intersects(facts.committing)) {
        return Some(Hazard::MayHaveCommitted { has_lost_state });
    } else if has_lost_state {
        return Some(Hazard::LostState);
    }
    let reason = match facts.of_txn {
        None => GiveUpReason::Forbidden(Reason::CatalogUnread),
        Some(effects) if facts.is_read_in_doubt && effects.contains(Effects::WRITES) => {
            GiveUpReason::MayWrite
        }
        // The client was told nothing of a lock that only the catalog shows.
        Some(effects) => {
            GiveUpReason::Forbidden(Reason::against_replay(effects - Effects::SHOWS_LOCK)?)
        }
    };
    Some(Hazard::NoReplay(reason))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hazards() {
        let plain = ReachFacts {
            of_txn: Some(Effects::WRITES | Effects::SHOWS_LOCK | Effects::LOCKS),
            of_lost_connection: Some(Effects::EXTERNAL | Effects::USES_UNLOGGED),
            is_same_server: true,
            is_read_in_doubt: false,
            committing: Effects::RUNS_DDL,
        };
        let forbidden = |reason| Some(Hazard::NoReplay(GiveUpReason::Forbidden(reason)));
        for (facts, hazard) in [
            (plain, None),
            (
                ReachFacts { of_txn: Some(Effects::RUNS_DDL), ..plain },
                Some(Hazard::MayHaveCommitted { has_lost_state: false }),
            ),
            (ReachFacts { is_same_server: false, ..plain }, Some(Hazard::LostState)),
            (
                ReachFacts { of_lost_connection: Some(Effects::PINS), ..plain },
                Some(Hazard::LostState),
            ),
            (ReachFacts { of_lost_connection: None, ..plain }, Some(Hazard::LostState)),
            (ReachFacts { of_txn: None, ..plain }, forbidden(Reason::CatalogUnread)),
            (
                ReachFacts { of_txn: Some(Effects::EXTERNAL), ..plain },
                forbidden(Reason::ExternalEffect),
            ),
            (
                ReachFacts { is_read_in_doubt: true, ..plain },
                Some(Hazard::NoReplay(GiveUpReason::MayWrite)),
            ),
        ] {
            assert_eq!(find_hazard(facts), hazard, "{facts:?}");
        }
    }
}
