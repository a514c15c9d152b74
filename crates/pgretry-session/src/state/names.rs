//! The names that a session or a transaction has used. After a failure, the catalog says what they
//! can have run.

use pgretry_sql::{Effects, NameId, NameMap, Reach, Strings, Usage, names_in_sql};

use super::Prepared;

/// With more names than this, a session is taken to have reached all that its database has.
const MAX_NAMES: usize = 4096;

#[derive(Default)]
pub(crate) struct UsedNames {
    /// Each with the effects that the session has since undone.
    names: NameMap<(Usage, Effects)>,
    /// Likewise, if it has used what cannot be read.
    opaque: Option<Effects>,
    /// How often it has undone any.
    releases: u32,
}

impl UsedNames {
    pub(crate) fn is_empty(&self) -> bool {
        self.names.is_empty() && self.opaque.is_none()
    }

    pub(crate) fn contains(&self, name: &[u8]) -> bool {
        self.names.contains_key(&NameId::of(name))
    }

    /// `sql` is `None` if it was too long to read.
    pub(crate) fn add_sql(&mut self, sql: Option<&[u8]>, strings: Strings) {
        let Self { names, opaque, .. } = self;
        let mut add = |name: &[u8], usage| {
            let id = NameId::of(name);
            if let Some((known, undone)) = names.get_mut(&id) {
                *known |= usage;
                *undone = Effects::empty();
            } else if names.len() < MAX_NAMES {
                names.insert(id, (usage, Effects::empty()));
            } else {
                *opaque = Some(Effects::empty());
            }
        };
        if sql.is_none_or(|sql| names_in_sql(sql, strings, &mut add).is_opaque) {
            self.opaque = Some(Effects::empty());
        }
    }

    /// For the session's names. It reads a statement only once, and again after each release.
    pub(crate) fn add_statement(&mut self, prepared: &Prepared, strings: Strings) {
        if prepared.mark_used(self.releases) {
            self.add_sql(prepared.sql(), strings);
        }
    }

    /// The session has let go of these kinds of state, whatever took them.
    pub(crate) fn release(&mut self, pins: Effects) {
        self.releases = self.releases.wrapping_add(1);
        for undone in self.names.values_mut().map(|(_, undone)| undone).chain(&mut self.opaque) {
            *undone |= pins;
        }
    }

    pub(crate) fn effects(&self, reach: &Reach) -> Effects {
        let opaque = self.opaque.map_or(Effects::empty(), |undone| reach.of_anything() - undone);
        self.names.iter().fold(opaque, |effects, (name, (usage, undone))| {
            effects | (reach.of(*name, *usage) - *undone)
        })
    }
}
