//! What SET, RESET and `set_config` do.

use super::calls::FunctionCall;
use super::effects::Effects;
use super::routines::{name_of, unquoted};
use super::statements::Statement;

/// A change that outlasts its transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    /// A change undoes all that an earlier one with the same key did.
    pub key: Vec<u8>,
    /// Makes the same change on another connection.
    pub sql: Vec<u8>,
    /// The first word or string of the value.
    pub value: Vec<u8>,
    /// What it makes of `pgretry.replay`.
    pub replay: Option<bool>,
    /// What it makes of `pgretry.replay_locks`, where `Some(None)` is the default.
    pub replay_locks: Option<Option<bool>>,
}

impl Setting {
    /// Whether it decides how later changes are read, or whether they are allowed.
    pub fn governs_others(&self) -> bool {
        matches!(
            &self.key[..],
            b"role"
                | b"session_authorization"
                | b"client_encoding"
                | b"standard_conforming_strings"
        )
    }
}

#[derive(Default)]
pub(super) struct Assignments {
    pub(super) effects: Effects,
    pub(super) settings: Vec<Setting>,
    /// The names that have a dot.
    pub(super) custom: Vec<Vec<u8>>,
}

impl Assignments {
    pub(super) fn of_statement(statement: &Statement<'_>, sql: Vec<u8>) -> Self {
        let mut all = Self::default();
        let mut rest = statement.tokens().skip(1).peekable();
        let mut is_local = false;
        let name = loop {
            let mut name = rest.next().as_ref().and_then(name_of);
            while rest.next_if(|token| token.is(".")).is_some() {
                let part = rest.next().as_ref().and_then(name_of);
                name = name.zip(part).map(|(mut name, part)| {
                    name.extend([b'.'].iter().chain(&part));
                    name
                });
            }
            match name.as_deref() {
                Some(b"local") => is_local = true,
                Some(b"session") => {}
                _ => break name.map(|name| name.to_ascii_lowercase()),
            }
        };
        rest.next_if(|token| token.is_any(&["TO", "="]));
        let value = rest.next().map_or(&b"default"[..], |t| unquoted(&t).unwrap_or(t.text));
        match name.as_deref() {
            None => all.effects = Effects::PINS,
            // It runs the deferred triggers of earlier statements, and no more.
            Some(b"constraints") => {}
            Some(b"transaction") => all.effects = access(statement),
            _ if !is_local && statement.has_pair("FROM", &["CURRENT"]) => {
                all.effects = Effects::PINS
            }
            Some(name) => all.add(proper_name(name), value, (!is_local).then_some(sql)),
        }
        all
    }

    /// `None` if a name or a scope cannot be told.
    pub(super) fn of_calls(calls: &[FunctionCall], parameters: &[Option<&[u8]>]) -> Option<Self> {
        let mut all = Self::default();
        for call in calls.iter().filter(|call| call.name == b"set_config") {
            let [name, value, is_local] = &call.arguments[..] else { return None };
            let (name, value) = (name.value(parameters)?, value.value(parameters)?);
            if !name.text.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_.".contains(byte)) {
                return None;
            }
            let is_local = truth(&is_local.value(parameters)?.text)?;
            let sql =
                [b"SELECT pg_catalog.set_config(", &*name.sql, b", ", &value.sql, b", false)"];
            all.add(
                &name.text.to_ascii_lowercase(),
                &value.text,
                (!is_local).then(|| sql.concat()),
            );
        }
        Some(all)
    }

    /// A change that ends with its transaction has no `sql`.
    fn add(&mut self, name: &[u8], value: &[u8], sql: Option<Vec<u8>>) {
        let replay = match name {
            b"pgretry.replay" => Some(truth(value) != Some(false)),
            b"all" => Some(true),
            _ => None,
        };
        let replay_locks = match name {
            b"pgretry.replay_locks" if value.eq_ignore_ascii_case(b"default") => Some(None),
            b"pgretry.replay_locks" => Some(Some(truth(value) == Some(true))),
            b"all" => Some(None),
            _ => None,
        };
        let starts_in_temp = || {
            let first = value.trim_ascii_start();
            first.strip_prefix(b"\"").unwrap_or(first).to_ascii_lowercase().starts_with(b"pg_temp")
        };
        if matches!(name, b"role" | b"session_authorization") {
            self.effects |= Effects::SWITCHES_ROLE;
        }
        self.effects |= match name {
            b"transaction_read_only" if truth(value) == Some(true) => Effects::READ_ONLY,
            b"transaction_read_only" => Effects::READ_WRITE,
            b"seed" => Effects::PINS_FOR_GOOD,
            // Whatever is created next is temporary.
            b"search_path" if starts_in_temp() => Effects::PINS,
            _ if replay == Some(false) => Effects::NO_REPLAY,
            _ if replay_locks == Some(Some(true)) => Effects::REPLAY_LOCKS,
            b"pgretry.replay_locks" => Effects::NO_REPLAY_LOCKS,
            _ => Effects::empty(),
        };
        if truth(value) != Some(false) && !value.eq_ignore_ascii_case(b"default") {
            self.effects |= Effects::mode_of(name);
        }
        if name.contains(&b'.') {
            self.custom.push(name.to_vec());
        }
        if let Some(sql) = sql.filter(|_| !is_mode(name)) {
            // These keep the parts that they do not name.
            let is_partial = matches!(name, b"datestyle" | b"characteristics");
            let key = if is_partial { sql.clone() } else { name.to_vec() };
            self.effects |= Effects::SETS;
            self.settings.push(Setting { key, sql, value: value.to_vec(), replay, replay_locks });
        }
    }
}

fn is_mode(name: &[u8]) -> bool {
    matches!(name, b"transaction_read_only" | b"transaction_isolation" | b"transaction_deferrable")
}

/// Some settings have a syntax of their own.
fn proper_name(first_word: &[u8]) -> &[u8] {
    match first_word {
        b"authorization" => b"session_authorization",
        b"names" => b"client_encoding",
        b"schema" => b"search_path",
        b"time" => b"timezone",
        name => name,
    }
}

/// A boolean as text, or in the binary format.
pub fn truth(text: &[u8]) -> Option<bool> {
    match &text.to_ascii_lowercase()[..] {
        b"t" | b"true" | b"on" | b"y" | b"yes" | b"1" | [1] => Some(true),
        b"f" | b"false" | b"off" | b"n" | b"no" | b"0" | [0] => Some(false),
        _ => None,
    }
}

/// What BEGIN or SET TRANSACTION says about writing.
pub(super) fn access(statement: &Statement<'_>) -> Effects {
    let mut effects = Effects::empty();
    effects.set(Effects::READ_WRITE, statement.has_pair("READ", &["WRITE"]));
    effects.set(Effects::READ_ONLY, statement.has_pair("READ", &["ONLY"]));
    effects
}
