//! What the routines of one database may do, as its catalog tells.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Mutex;
use std::time::Duration;

use pgretry_cluster::error::Fault;
use pgretry_cluster::plumbing::lock;
use pgretry_cluster::sql::{Sql, json, literal};
use pgretry_sql::{Effects, effects_of_source};
use tokio::time::Instant;

use super::query::declared;

const TRUSTED_FOR: Duration = Duration::from_secs(60);
/// For a name that could not be looked up, or that no routine has yet.
const BRIEFLY: Duration = Duration::from_secs(5);
/// The cache starts anew when it holds this many names.
const MAX_CACHED: usize = 10_000;
/// How many routines are read for one request, with those that they call.
const MAX_READ: usize = 1024;
/// How many characters of a routine's source are read.
const MAX_SOURCE_LEN: usize = 100_000;

#[derive(Default)]
pub(crate) struct Routines(Mutex<HashMap<String, (Effects, Instant)>>);

/// All routines of one name, in any schema.
struct Routine {
    effects: Effects,
    calls: Vec<String>,
    exists: bool,
}

impl Routines {
    pub(crate) fn get(&self, name: &str) -> Option<Effects> {
        let (effects, until) = *lock(&self.0).get(name)?;
        (Instant::now() < until).then_some(effects)
    }

    pub(crate) async fn look_up(&self, conn: &mut dyn Sql, names: &[String]) -> Result<(), Fault> {
        let mut read = HashMap::new();
        read_with_callees(conn, names.to_vec(), &mut read).await?;
        self.keep(names, &read);
        Ok(())
    }

    /// A name that cannot be looked up counts as writing, besides what it was known to do. One that
    /// was never known stays unknown, which pins the session that calls it.
    pub(crate) fn assume_the_worst(&self, names: &[String]) {
        self.keep(names, &HashMap::new());
    }

    fn keep(&self, names: &[String], read: &HashMap<String, Routine>) {
        let mut known = lock(&self.0);
        if known.len() >= MAX_CACHED {
            known.clear();
        }
        for name in names {
            let entry = match read.get(name) {
                Some(routine) if routine.exists => (reachable(name, read), TRUSTED_FOR),
                // A keyword, a type or an alias. If it is a routine after all, it is a new one.
                Some(_) => (Effects::empty(), BRIEFLY),
                None => match known.get(name) {
                    Some((old, _)) => (*old | Effects::WRITES, BRIEFLY),
                    None => continue,
                },
            };
            known.insert(name.clone(), (entry.0, Instant::now() + entry.1));
        }
    }
}

async fn read_with_callees(
    conn: &mut dyn Sql,
    mut names: Vec<String>,
    read: &mut HashMap<String, Routine>,
) -> Result<(), Fault> {
    while let Some(name) = names.pop().filter(|_| read.len() < MAX_READ) {
        if let Entry::Vacant(entry) = read.entry(name) {
            let routine = read_one(conn, entry.key()).await?;
            // The names that were asked for come first.
            names.splice(..0, routine.calls.iter().cloned());
            entry.insert(routine);
        }
    }
    Ok(())
}

async fn read_one(conn: &mut dyn Sql, name: &str) -> Result<Routine, Fault> {
    let sql = format!(
        "SELECT coalesce(json_agg(json_build_array(provolatile = 'v', CASE WHEN lanname IN \
         ('sql', 'plpgsql') THEN left(CASE WHEN prosrc = '' THEN \
         pg_get_functiondef(p.oid) ELSE prosrc END, {MAX_SOURCE_LEN}) END, \
         lanname IN ('c', 'internal'), obj_description(p.oid, 'pg_proc'))), '[]')::text \
         FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_language l ON l.oid = prolang \
         WHERE proname = {}",
        literal(name)
    );
    let reply = json(conn.secure_text(&sql).await?);
    let rows = reply.as_array().ok_or_else(|| Fault::odd_reply("a routine"))?;
    let mut routine =
        Routine { effects: Effects::empty(), calls: Vec::new(), exists: !rows.is_empty() };
    // One that is declared stable can still call one that is not.
    for row in rows {
        let [volatile, source, native, comment] = [0, 1, 2, 3].map(|at| &row[at]);
        routine.effects |= if volatile == true { Effects::WRITES } else { Effects::empty() };
        routine.effects |= match (comment.as_str().and_then(declared), source.as_str()) {
            (Some(effects), _) => effects,
            (_, Some(source)) if source.chars().count() < MAX_SOURCE_LEN => {
                effects_of_source(source.as_bytes(), &mut |callee| {
                    routine.calls.push(callee.to_owned());
                    Effects::empty()
                })
            }
            (_, None) if native == true || volatile == false => Effects::empty(),
            _ => Effects::UNREAD_ROUTINE,
        };
    }
    routine.calls.sort();
    routine.calls.dedup();
    Ok(routine)
}

/// The effects of a routine and of all that it calls.
fn reachable(name: &str, read: &HashMap<String, Routine>) -> Effects {
    let mut effects = Effects::empty();
    let mut seen = HashSet::from([name]);
    let mut next = vec![name];
    while let Some(name) = next.pop() {
        let Some(routine) = read.get(name) else { return effects | Effects::UNREAD_ROUTINE };
        effects |= routine.effects;
        next.extend(routine.calls.iter().map(String::as_str).filter(|callee| seen.insert(callee)));
    }
    effects
}
