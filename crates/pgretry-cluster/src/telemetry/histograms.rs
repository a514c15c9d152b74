//! The two histograms that every call records. Their keys are kept, since building one costs more
//! than recording a value. The handles are not, since the recorder can change.

use std::collections::BTreeMap;
use std::sync::{PoisonError, RwLock};

use metrics::{Histogram, Key, Label, Level, Metadata};

use super::meters::{self, TARGET};

static METADATA: Metadata<'_> = Metadata::new(TARGET, Level::INFO, Some(module_path!()));

#[derive(Default)]
pub(super) struct Histograms {
    attempts: Keys<&'static str>,
    duration: Keys<(&'static str, &'static str, Option<&'static str>)>,
}

#[derive(Default)]
struct Keys<Id>(RwLock<BTreeMap<Id, Key>>);

impl Histograms {
    pub(super) fn attempts(&self, db: &'static str, name: &'static str) -> Histogram {
        self.attempts.histogram(name, || {
            Key::from_parts(meters::ATTEMPTS, vec![Label::new("db", db), Label::new("name", name)])
        })
    }

    pub(super) fn duration(
        &self,
        db: &'static str,
        name: &'static str,
        system: &'static str,
        error_type: Option<&'static str>,
    ) -> Histogram {
        self.duration.histogram((name, system, error_type), || {
            let labels = [("db", db), ("db.system.name", system), ("db.operation.name", name)];
            let labels = labels.into_iter().chain(error_type.map(|kind| ("error.type", kind)));
            let labels: Vec<_> = labels.map(|(key, value)| Label::new(key, value)).collect();
            Key::from_parts(meters::DURATION, labels)
        })
    }
}

impl<Id: Ord> Keys<Id> {
    fn histogram(&self, id: Id, make: impl FnOnce() -> Key) -> Histogram {
        let register = |key: &Key| metrics::with_recorder(|r| r.register_histogram(key, &METADATA));
        if let Some(key) = self.0.read().unwrap_or_else(PoisonError::into_inner).get(&id) {
            return register(key);
        }
        register(self.0.write().unwrap_or_else(PoisonError::into_inner).entry(id).or_insert(make()))
    }
}
