//! Values for `$1`, `$2` and so on.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt::Write;

use anyhow::{bail, ensure};
use clap::{Arg, ArgAction, ArgMatches, Command};
use pgretry_sql::{Kind, Token};

use super::script::Script;
use super::statement::Statement;
use crate::input::MIB;

const MAX_BOUND: usize = 64 * MIB;
/// The driver's limit on a statement's parameters.
const MAX_PLACEHOLDERS: usize = i16::MAX as usize;
/// The commands that take bind parameters. Of CREATE, only `CREATE TABLE .. AS` does.
const BINDING_COMMANDS: [&str; 12] = [
    "SELECT", "INSERT", "UPDATE", "DELETE", "MERGE", "WITH", "VALUES", "TABLE", "(", "CALL",
    "EXPLAIN", "DECLARE",
];

/// One statement, as it is sent.
pub(super) struct Bound<'a> {
    /// With as many lines as the script's.
    pub(super) sql: Cow<'a, str>,
    /// One for each placeholder, so that each takes its type from its own place.
    pub(super) values: Vec<Option<&'a str>>,
    /// False for a SET, which is sent as a query.
    pub(super) shows_rows: bool,
    /// The same with one number for each value, if one is repeated. The server needs that to match
    /// an expression with the one in GROUP BY or DISTINCT.
    pub(super) with_shared_numbers: Option<Box<Self>>,
}

/// In the order of their flags.
pub(super) struct Params {
    values: Vec<Option<String>>,
    /// The same as SQL constants, if they are to be sent that way.
    literals: Option<Vec<String>>,
}

impl Params {
    /// Each placeholder must have a value, and each value a placeholder.
    pub(super) fn check(&self, script: &Script) -> anyhow::Result<()> {
        let (mut used, mut size) = (vec![false; self.values.len()], 0);
        for statement in script.statements() {
            for (count, token) in placeholders(&statement).enumerate() {
                let Some(index) = self.index_of(&token) else {
                    let name: String = statement.text_of(&token).chars().take(20).collect();
                    bail!(
                        "line {}: {name} has no value; --param and --param-null gave {}, from $1 on",
                        statement.line_of(&token),
                        self.values.len()
                    );
                };
                used[index] = true;
                let sent =
                    self.literals.as_ref().map(|all| &all[index]).or(self.values[index].as_ref());
                size += sent.map_or(0, String::len) + "()".len();
                if self.literals.is_none() {
                    let line = statement.line;
                    ensure!(count < MAX_PLACEHOLDERS, "line {line}: more than 32,767 placeholders");
                    ensure!(
                        count > 0 || takes_parameters(&statement),
                        "line {line}: this {} cannot take bind parameters; --inline-params sends \
                         all values as quoted literals, which the server's log can show",
                        statement.command()
                    );
                }
                ensure!(size <= MAX_BOUND, "with its parameters, the SQL is larger than 64 MiB");
            }
        }
        match used.iter().position(|used| !used) {
            Some(index) => {
                bail!("a value was given for ${}, which the SQL does not use", index + 1)
            }
            None => Ok(()),
        }
    }

    pub(super) fn bind<'a>(&'a self, statement: &Statement<'a>) -> Bound<'a> {
        let mut bound = self.bind_with(statement, false);
        if bound.values.len() > 1 {
            let shared = self.bind_with(statement, true);
            bound.with_shared_numbers =
                (shared.values.len() < bound.values.len()).then(|| Box::new(shared));
        }
        bound
    }

    fn bind_with<'a>(&'a self, statement: &Statement<'a>, shares_numbers: bool) -> Bound<'a> {
        let sql = statement.sql.into();
        let mut bound =
            Bound { sql, values: Vec::new(), shows_rows: true, with_shared_numbers: None };
        let mut numbers = HashMap::new();
        if self.values.is_empty() {
            return bound;
        }
        // SET takes a constant, and no expression.
        let (open, close) = if statement.lexed.first.is("SET") { (" ", " ") } else { ("(", ")") };
        let (mut sql, mut copied) = (String::new(), 0);
        for token in placeholders(statement) {
            let Some(index) = self.index_of(&token) else { continue };
            let start = statement.offset_of(&token);
            sql += &statement.sql[copied..start];
            copied = start + token.text.len();
            if let Some(literals) = &self.literals {
                sql.extend([open, &literals[index], close]);
            } else if let Some(number) = numbers.get(&index).filter(|_| shares_numbers) {
                sql += &format!("${number}");
            } else {
                bound.values.push(self.values[index].as_deref());
                numbers.insert(index, bound.values.len());
                sql += &format!("${}", bound.values.len());
            }
        }
        bound.sql = (sql + &statement.sql[copied..]).into();
        if let Some(query) = as_set_config(statement).filter(|_| !bound.values.is_empty()) {
            bound.sql = query.into();
            bound.shows_rows = false;
        }
        bound
    }

    /// What follows the SQL in a key's fingerprint. Without values it is empty, so that keys from
    /// releases that took none still match.
    pub(super) fn canonical(&self) -> String {
        let value = |value: &Option<String>| match value {
            Some(text) => format!("\0={text}"),
            None => "\0NULL".to_owned(),
        };
        self.values.iter().map(value).collect()
    }

    fn index_of(&self, placeholder: &Token<'_>) -> Option<usize> {
        let number: usize = str::from_utf8(placeholder.text.get(1..)?).ok()?.parse().ok()?;
        number.checked_sub(1).filter(|index| *index < self.values.len())
    }
}

fn takes_parameters(statement: &Statement<'_>) -> bool {
    let lexed = &statement.lexed;
    let creates_table_as = || {
        let mut depth = 0;
        let mut outside_lists = lexed.tokens().filter(|token| {
            depth += i32::from(token.is("(")) - i32::from(token.is(")"));
            depth == 0
        });
        lexed.first.is("CREATE")
            && lexed.tokens().take(4).any(|token| token.is("TABLE"))
            && outside_lists.any(|token| token.is("AS"))
    };
    lexed.first.is_any(&BINDING_COMMANDS)
        || creates_table_as()
        || as_set_config(statement).is_some()
}

/// `SET [LOCAL] name = $1` or `SET [LOCAL] ROLE $1`, as a query. SET takes no parameter.
fn as_set_config(statement: &Statement<'_>) -> Option<String> {
    const MAX_TOKENS: usize = 16;
    let mut tokens = statement.lexed.tokens().peekable();
    tokens.next_if(|token| token.is("SET"))?;
    let is_local =
        tokens.next_if(|token| token.is_any(&["LOCAL", "SESSION"])).is_some_and(|t| t.is("LOCAL"));
    let rest: Vec<_> = tokens.take(MAX_TOKENS).collect();
    let name = match &rest[..] {
        [.., value]
            if value.kind != Kind::Parameter || value.start != statement.lexed.last.start =>
        {
            return None;
        }
        [role, _] if role.is("ROLE") => "role".to_owned(),
        [time, zone, _] if time.is("TIME") && zone.is("ZONE") => "timezone".to_owned(),
        [name @ .., sign, _] if sign.is_any(&["=", "TO"]) => {
            name.iter().map(|part| statement.text_of(part).trim_matches('"')).collect()
        }
        _ => return None,
    };
    // These must be set before the transaction's first query, and `set_config` is in one.
    if name.to_ascii_lowercase().starts_with("transaction_") {
        return None;
    }
    // SET takes the value for one name, where `set_config` would read a list.
    let is_list =
        ["search_path", "temp_tablespaces"].iter().any(|list| name.eq_ignore_ascii_case(list));
    let value = if is_list { "pg_catalog.quote_ident($1)" } else { "$1" };
    Some(format!("SELECT pg_catalog.set_config({}, {value}, {is_local})", literal(Some(&name))))
}

/// Those in a routine's definition, in PREPARE and in a generic plan are the statement's own.
fn placeholders<'a>(statement: &Statement<'a>) -> impl Iterator<Item = Token<'a>> + use<'a> {
    let lexed = &statement.lexed;
    let defines = |what| {
        lexed.starts_with(&["CREATE", what])
            || lexed.starts_with(&["CREATE", "OR", "REPLACE", what])
    };
    let plans = || {
        let mut options = lexed.tokens().take_while(|token| !token.is(")"));
        lexed.starts_with(&["EXPLAIN", "("]) && options.any(|token| token.is("GENERIC_PLAN"))
    };
    let has_ours = statement.sql.contains('$')
        && !(lexed.first.is("PREPARE") || defines("FUNCTION") || defines("PROCEDURE") || plans());
    lexed.tokens().take_while(move |_| has_ours).filter(|token| token.kind == Kind::Parameter)
}

/// Like a parameter, a literal takes its type from its place. Every sign is escaped, so the value stays
/// text even where the server, under a setting that we do not know, finds other quotes than we did.
fn literal(value: Option<&str>) -> String {
    let Some(text) = value else { return "NULL".to_owned() };
    let mut literal = "E'".to_owned();
    for c in text.chars() {
        if c.is_ascii() && !c.is_ascii_alphanumeric() {
            let _ = write!(literal, "\\x{:02x}", u32::from(c));
        } else {
            literal.push(c);
        }
    }
    literal + "'"
}

// Not derived, since the order between the two flags matters.
impl clap::Args for Params {
    fn augment_args(command: Command) -> Command {
        let flag = |name: &'static str| Arg::new(name).long(name).action(ArgAction::Append);
        let param = flag("param").value_name("VALUE").allow_hyphen_values(true).help(
            "The value of $1 in every statement; given again, of $2, and so on. It is text, never \
             SQL, and takes its type from its place",
        );
        let null = flag("param-null").num_args(0).default_missing_value("");
        let inline = flag("inline-params").action(ArgAction::SetTrue).help(
            "Send the values as quoted literals, for DDL and other statements that take no bind \
             parameters. The server's log can then show them",
        );
        command.arg(param).arg(null.help("As --param, with NULL for the value")).arg(inline)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Params {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let places = |flag| matches.indices_of(flag).into_iter().flatten();
        let texts = matches.get_many::<String>("param").into_iter().flatten().cloned().map(Some);
        let nulls = places("param-null").map(|place| (place, None));
        let mut placed: Vec<_> = places("param").zip(texts).chain(nulls).collect();
        placed.sort();
        let values: Vec<_> = placed.into_iter().map(|(_, value)| value).collect();
        Ok(Self {
            literals: matches
                .get_flag("inline-params")
                .then(|| values.iter().map(|value| literal(value.as_deref())).collect()),
            values,
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|params| *self = params)
    }
}
