//! Reading the SQL of one request.

use pgretry_sql::{Control, Effects, StatementInfo, Statements};

use crate::env::SessionEnv;
use crate::state::{ParseSettings, SessionState};

/// The most routines of one request that the catalog is asked about.
const MAX_LOOKED_UP: usize = 256;

/// Calls `visit` with each statement and its offset. Adds to `unknown` the routines that `env` does
/// not know, which count as [`Effects::UNREAD_ROUTINE`].
pub(super) fn read_sql(
    sql: Option<&[u8]>,
    settings: ParseSettings,
    env: &dyn SessionEnv,
    unknown: &mut Vec<String>,
    mut visit: impl FnMut(StatementInfo, usize),
) {
    let Some(sql) = sql.filter(|sql| !settings.has_unsafe_encoding || sql.is_ascii()) else {
        return visit(StatementInfo::unreadable(), 0);
    };
    let mut routine = |name: &str| {
        env.routine(name).unwrap_or_else(|| {
            if unknown.len() < MAX_LOOKED_UP && !unknown.iter().any(|other| other == name) {
                unknown.push(name.to_owned());
            }
            Effects::UNREAD_ROUTINE
        })
    };
    for statement in Statements::new(sql, settings.strings) {
        visit(StatementInfo::of(&statement, sql, &mut routine), statement.first.start);
    }
}

/// A statement's effects, with those of the prepared statement that it runs.
pub(super) fn effects_of(info: &StatementInfo, session: &SessionState) -> Effects {
    let Some(name) = &info.executes else { return info.effects };
    info.effects
        | match session.statement(name).map(|prepared| prepared.info()) {
            Some(executed) if executed.edit.is_some() => StatementInfo::unreadable().effects,
            Some(executed) if executed.control == Control::None => executed.effects,
            _ => StatementInfo::unknown().effects,
        }
}
