//! What the use of a name can run: triggers, views, rules, defaults, policies and other routines.

use std::collections::HashMap;

use super::effects::Effects;
use super::names::{NameId, NameMap, Usage, names_in_source};
use super::routines::{built_in, effects_of_source};

/// One way to use a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// Reading a relation, or using a type or an operator.
    Read,
    /// Writing a relation.
    Write,
    /// Calling a routine.
    Call,
}

/// What can follow from each name in one database, at one time.
#[derive(Debug, Default)]
pub struct Reach {
    /// By [`Access`]. Names that reach nothing are left out.
    by_name: NameMap<[Effects; 3]>,
    all: Effects,
}

impl Reach {
    /// What this use of a name may do.
    pub fn of(&self, name: NameId, usage: Usage) -> Effects {
        let Some(&[mut effects, written, called]) = self.by_name.get(&name) else {
            return Effects::empty();
        };
        if usage.contains(Usage::WRITTEN) {
            effects |= written;
        }
        if usage.contains(Usage::CALLED) {
            effects |= called;
        }
        effects
    }

    /// What code that cannot be read may do: all that the database has.
    pub fn of_anything(&self) -> Effects {
        self.all
    }
}

type Use = (NameId, Access);

/// Takes what the catalog says, and works out a [`Reach`].
#[derive(Debug, Default)]
pub struct ReachBuilder {
    /// What each use does by itself.
    own: Vec<(Use, Effects)>,
    /// For each use, those that lead to it.
    causes: HashMap<Use, Vec<Use>>,
    opaque: Vec<Use>,
}

impl ReachBuilder {
    /// This use of `name` has these effects.
    pub fn add_effects(&mut self, name: &str, access: Access, effects: Effects) {
        self.own.push(((NameId::of(name.as_bytes()), access), effects));
    }

    /// The first use leads to the second.
    pub fn add_edge(&mut self, from: (&str, Access), to: (&str, Access)) {
        let (name, access) = to;
        if access == Access::Call {
            // Whether a stored `set_config` is local is not known.
            let effects = if name == "set_config" { Some(Effects::PINS) } else { built_in(name) };
            self.add_effects(from.0, from.1, effects.unwrap_or_default());
        }
        self.link((NameId::of(from.0.as_bytes()), from.1), NameId::of(name.as_bytes()), access);
    }

    /// A routine in SQL or PL/pgSQL.
    pub fn add_source(&mut self, name: &str, source: &str) {
        let routine = (NameId::of(name.as_bytes()), Access::Call);
        let mut effects = effects_of_source(source.as_bytes(), &mut |_| Effects::empty());
        let mut of_any_word = Effects::empty();
        let mentions = names_in_source(source.as_bytes(), &mut |word, usage| {
            let id = NameId::of(word);
            let is_written = usage.contains(Usage::WRITTEN);
            self.link(routine, id, if is_written { Access::Write } else { Access::Read });
            if usage.contains(Usage::CALLED) {
                self.link(routine, id, Access::Call);
            } else if word.contains(&b'_') {
                let word = String::from_utf8_lossy(word).to_ascii_lowercase();
                of_any_word |= built_in(&word).unwrap_or_default();
            }
        });
        if mentions.writes {
            effects |= Effects::WRITES;
        }
        if mentions.is_opaque {
            // It may make a call of any name in its strings.
            effects |= of_any_word;
            self.add_opaque(name);
        }
        self.own.push((routine, effects));
    }

    /// A routine that runs SQL which cannot be read.
    pub fn add_opaque(&mut self, name: &str) {
        self.add_effects(name, Access::Call, Effects::WRITES);
        self.opaque.push((NameId::of(name.as_bytes()), Access::Call));
    }

    /// A routine whose source is not read. A known name, such as dblink's, has its known effects.
    pub fn add_native(&mut self, name: &str, is_volatile: bool) {
        let writes = if is_volatile { Effects::WRITES } else { Effects::empty() };
        self.add_effects(name, Access::Call, built_in(name).unwrap_or(writes));
    }

    fn link(&mut self, from: Use, name: NameId, access: Access) {
        // Whatever writes a relation may read it too.
        let accesses = [Some(access), (access == Access::Write).then_some(Access::Read)];
        for access in accesses.into_iter().flatten() {
            let causes = self.causes.entry((name, access)).or_default();
            if causes.last() != Some(&from) {
                causes.push(from);
            }
        }
    }

    /// Hands each effect back along all that leads to it.
    pub fn build(self) -> Reach {
        let Self { own: mut pending, causes, opaque } = self;
        let all = pending.iter().fold(Effects::empty(), |all, (_, effects)| all | *effects);
        pending.extend(opaque.into_iter().map(|routine| (routine, all)));
        let mut by_name = NameMap::<[Effects; 3]>::default();
        while let Some(((name, access), effects)) = pending.pop() {
            if effects.is_empty() {
                continue;
            }
            let known = &mut by_name.entry(name).or_default()[access as usize];
            let new = effects - *known;
            *known |= new;
            if let Some(causes) = causes.get(&(name, access)).filter(|_| !new.is_empty()) {
                pending.extend(causes.iter().map(|cause| (*cause, new)));
            }
        }
        Reach { by_name, all }
    }
}
