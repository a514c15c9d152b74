//! Reading the SQL of one request.

use pgretry_sql::{Control, Edit, Effects, StatementInfo, Statements};

use crate::env::SessionEnv;
use crate::state::{ParseSettings, Prepared, SessionState};

/// Calls `visit` with each statement and its offset.
pub(super) fn read_sql(
    sql: Option<&[u8]>,
    settings: ParseSettings,
    env: &dyn SessionEnv,
    mut visit: impl FnMut(StatementInfo, usize),
) {
    let Some(sql) = sql.filter(|sql| !settings.has_unsafe_encoding || sql.is_ascii()) else {
        return visit(StatementInfo::unreadable(), 0);
    };
    let mut routine = |name: &str| match env.routine(name) {
        Some(effects) if effects.is_empty() => effects,
        Some(effects) => effects | Effects::CALLS_ROUTINE,
        None => Effects::UNKNOWN_ROUTINE,
    };
    for statement in Statements::new(sql, settings.strings) {
        let mut info = StatementInfo::of(&statement, sql, &mut routine);
        if settings.finds_one_row_writes && statement.may_write_one_row() {
            info.effects |= Effects::WRITES_ONE_ROW;
        }
        visit(info, statement.first.start);
    }
}

/// Reads a statement again if its routines were not known when it was prepared.
pub(super) fn revise(prepared: &Prepared, settings: ParseSettings, env: &dyn SessionEnv) {
    if !prepared.info().effects.contains(Effects::CALLS_UNKNOWN) {
        return;
    }
    read_sql(prepared.sql(), settings, env, |info, _| {
        let effects = match info.edit {
            Some(Edit::Prepare { effects, .. }) => effects,
            _ => info.effects,
        };
        if !effects.contains(Effects::CALLS_UNKNOWN) {
            prepared.revise(effects);
        }
    });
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
