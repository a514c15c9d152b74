//! Names that are made at run time, and then serve as labels for as long as the process lives.

use std::collections::BTreeSet;
use std::sync::{PoisonError, RwLock};

/// Bounds the memory, and the metrics' labels, of a program that names each call anew.
const MAX_NAMES: usize = 10_000;

pub fn intern(name: &str) -> &'static str {
    static NAMES: RwLock<BTreeSet<&str>> = RwLock::new(BTreeSet::new());
    if let Some(known) = NAMES.read().unwrap_or_else(PoisonError::into_inner).get(name) {
        return known;
    }
    let mut names = NAMES.write().unwrap_or_else(PoisonError::into_inner);
    if names.len() < MAX_NAMES && !names.contains(name) {
        names.insert(Box::leak(name.into()));
    }
    names.get(name).unwrap_or(&"other")
}

#[cfg(test)]
mod tests {
    use super::{MAX_NAMES, intern};

    #[test]
    fn names_past_the_limit_share_one_label_and_earlier_ones_keep_theirs() {
        let last = (0..=MAX_NAMES).map(|n| intern(&format!("call {n}"))).collect::<Vec<_>>().pop();
        assert_eq!((intern("call 7"), last), ("call 7", Some("other")));
    }
}
