//! What the session does differently for its server's [capabilities](pgretry_core::capabilities).

use pgretry_core::capabilities::Capabilities;
use pgretry_sql::{Effects, truth};

use super::Forwarder;
use crate::env::SessionEvent;
use crate::reason::Reason;
use crate::transaction::TxnEffects;

impl Forwarder<'_> {
    pub(super) fn can(&self) -> &'static Capabilities {
        self.backend.server().engine.capabilities()
    }

    /// The [`Effects::MODES`] that may be in force now.
    pub(super) fn modes(&self) -> Effects {
        self.session_modes | (self.execution.effects().all() & Effects::MODES)
    }

    /// Follows the settings past a transaction with these `effects`. Those of a pinned session are
    /// not all known, so there a mode stays on.
    pub(super) fn update_modes(&mut self, effects: Effects) {
        let server = self.backend.server();
        let kept = if self.pins.is_pinned() {
            self.session_modes | (effects & Effects::MODES)
        } else {
            Effects::empty()
        };
        let is_on =
            |(name, mode): &(&str, Effects)| match self.state.settings().value(name.as_bytes()) {
                Some(value) if !value.eq_ignore_ascii_case(b"default") => {
                    truth(value) != Some(false)
                }
                _ => server.modes.contains(*mode),
            };
        let set = Effects::mode_settings(server.engine).filter(is_on).map(|(_, mode)| mode);
        self.session_modes = kept | set.collect();
    }

    /// Whether a replay runs under READ ONLY. Where that would read the past, it relies on the
    /// catalog alone. The setting cannot be turned off for it, since a Bind has taken the snapshot.
    pub(super) fn needs_read_guard(&self) -> bool {
        self.txn.needs_read_guard()
            && !(self.can().stale_read_setting.is_some()
                && self.modes().contains(Effects::ENABLES_STALE_READS))
    }

    /// Whether a write to one row goes without a marker, which would cost it the engine's fast path.
    pub(super) fn keeps_single_row_path(&self) -> bool {
        self.can().has_single_row_path && !self.options.protect_single_row
    }

    /// Why autocommit work with these effects gets no witness.
    pub(super) fn why_unmarked(&self, effects: TxnEffects) -> Option<Reason> {
        if !self.options.protect_autocommit {
            Some(Reason::Autocommit)
        } else {
            effects.is_one_row_write().then_some(Reason::SingleRow)
        }
    }

    /// Takes the transaction's effects with the request that is being sent.
    pub(super) fn note_smart_driver(&self, effects: TxnEffects) {
        if effects.has_any(Effects::LISTS_NODES)
            && self.can().has_smart_drivers
            && !self.execution.effects().has_any(Effects::LISTS_NODES)
        {
            self.env.observe(SessionEvent::Unprotected(Reason::SmartDriver));
        }
    }
}
