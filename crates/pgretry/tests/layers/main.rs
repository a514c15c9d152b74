//! Imports point one way: down the library's layers, and never in a circle in any crate.

mod imports;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use imports::{Module, Uses};

/// Each may use only those before it.
const LAYERS: &[&str] = &[
    "plumbing",
    "ticket",
    "error",
    "settings",
    "telemetry",
    "sql",
    "cluster",
    "database",
    "witness",
    "call",
    "inspect",
    "options",
    "db",
    "key_lookup",
    "settling",
    "builder",
    "drivers",
    "blocking",
    "proxy",
];

fn crates() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn sources_of(folder: &Path) -> BTreeMap<Module, String> {
    let mut sources = BTreeMap::new();
    imports::read_sources(&folder.join("src"), &[], &mut sources);
    sources
}

fn describe<'a>(uses: impl IntoIterator<Item = &'a (Module, Module)>) -> Vec<String> {
    uses.into_iter().map(|(from, to)| format!("{} -> {}", from.join("::"), to.join("::"))).collect()
}

fn pointing_up(uses: &Uses) -> Vec<String> {
    let height = |module: &Module| match module.first() {
        Some(layer) => LAYERS.iter().position(|known| known == layer).expect(layer),
        None => LAYERS.len(),
    };
    describe(uses.iter().filter(|(from, to)| height(from) < height(to)))
}

/// The uses that lie on a cycle, of files or of the folders that hold them.
fn on_cycles(of_files: &Uses) -> Vec<String> {
    let of_siblings = of_files.iter().filter_map(|(from, to)| {
        let parting = from.iter().zip(to).position(|(one, other)| one != other)?;
        Some((from[..=parting].to_vec(), to[..=parting].to_vec()))
    });
    let keep_cycles = |mut uses: Uses| loop {
        let before = uses.clone();
        uses.retain(|(from, to)| {
            before.iter().any(|(next, _)| next == to) && before.iter().any(|(_, last)| last == from)
        });
        if uses == before {
            return describe(&uses);
        }
    };
    [keep_cycles(of_files.clone()), keep_cycles(of_siblings.collect())].concat()
}

#[test]
fn each_layer_of_the_library_uses_only_those_below_it() {
    let uses = imports::uses(&sources_of(&crates().join("pgretry")));
    assert_eq!(pointing_up(&uses), [""; 0]);
}

#[test]
fn no_crate_has_a_cycle_among_its_modules() {
    let mut cycles = BTreeMap::new();
    for folder in crates().read_dir().unwrap().map(|entry| entry.unwrap()) {
        let uses = imports::uses(&sources_of(&folder.path()));
        assert!(!uses.is_empty(), "{folder:?}");
        cycles.insert(folder.file_name(), on_cycles(&uses));
    }
    assert!(cycles.values().all(Vec::is_empty), "{cycles:#?}");
}

#[test]
fn an_import_that_points_up_is_found_however_it_is_written() {
    for planted in [
        "use crate::Db;",
        "use crate::{Outcome, db::Db as Handle};",
        "use super::super::db::*;",
        "use crate::db::{self}; fn f(_: db::Db) {}",
        "fn f() { assert!(crate::Db::new(pool).is_open()) }",
    ] {
        let mut sources = sources_of(&crates().join("pgretry"));
        *sources.get_mut(&["sql", "begin"].map(String::from)[..]).unwrap() += planted;

        let uses = imports::uses(&sources);

        assert!(pointing_up(&uses).contains(&"sql::begin -> db".to_owned()), "{planted}");
        assert!(on_cycles(&uses).contains(&"sql -> db".to_owned()), "{planted}");
    }
}

#[test]
fn the_blocking_api_has_each_method_of_the_async_one() {
    let sources = sources_of(&crates().join("pgretry"));
    let blocking =
        sources.iter().filter(|(module, _)| module.first().is_some_and(|m| m == "blocking"));
    let blocking: String = blocking.map(|(_, source)| &**source).collect();
    let handles = ["> Db<D", "> Options<'", "> Builder<D>"];

    let files = sources.values().filter(|source| handles.iter().any(|of| source.contains(of)));
    let methods: Vec<_> = (files.flat_map(|source| source.lines()))
        .filter_map(|line| {
            line.strip_prefix("    pub fn ").or(line.strip_prefix("    pub async fn "))
        })
        .filter_map(|rest| rest.split(['(', '<']).next())
        .collect();

    let has = |name| ["(", "<"].iter().any(|after| blocking.contains(&format!(" {name}{after}")));
    assert!(methods.contains(&"transaction") && methods.contains(&"schema"));
    assert_eq!(Vec::from_iter(methods.into_iter().filter(|name| !has(*name))), [""; 0]);
}
