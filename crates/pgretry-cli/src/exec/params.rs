//! Values for `$1`, `$2` and so on. The driver reads rows as text only from a simple query, which
//! takes no parameters, so each value is sent as a literal that cannot be read as anything else.

use std::borrow::Cow;
use std::fmt::Write;

use anyhow::{bail, ensure};
use clap::{Arg, ArgAction, ArgMatches, Command};
use pgretry_wire::{Kind, Token};

use super::script::Script;
use super::statement::Statement;
use crate::input::MIB;

const MAX_BOUND: usize = 64 * MIB;

/// In the order of their flags.
pub(super) struct Params {
    values: Vec<Option<String>>,
    literals: Vec<String>,
}

impl Params {
    /// Each placeholder must have a value, and each value a placeholder.
    pub(super) fn check(&self, script: &Script) -> anyhow::Result<()> {
        let (mut used, mut size) = (vec![false; self.values.len()], 0);
        for statement in script.statements() {
            for token in placeholders(&statement) {
                let Some(index) = self.index_of(&token) else {
                    let name: String = statement.text_of(&token).chars().take(20).collect();
                    bail!(
                        "line {}: {name} has no value; --param and --param-null gave {}, from $1 on",
                        statement.line_of(&token),
                        self.values.len()
                    );
                };
                used[index] = true;
                size += self.literals[index].len() + "()".len();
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

    /// The statement's text, with as many lines as before.
    pub(super) fn bind<'a>(&self, statement: &Statement<'a>) -> Cow<'a, str> {
        if self.values.is_empty() {
            return statement.sql.into();
        }
        // SET takes a constant, and no expression.
        let (open, close) = if statement.lexed.first.is("SET") { (" ", " ") } else { ("(", ")") };
        let (mut sql, mut copied) = (String::new(), 0);
        for token in placeholders(statement) {
            if let Some(index) = self.index_of(&token) {
                let start = statement.offset_of(&token);
                sql.extend([&statement.sql[copied..start], open, &self.literals[index], close]);
                copied = start + token.text.len();
            }
        }
        (sql + &statement.sql[copied..]).into()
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

/// Like a parameter, it takes its type from its place. Every sign is escaped, so the value stays
/// text even where the server, under a setting that we do not know, finds other quotes than we did.
fn literal(value: Option<&str>) -> String {
    let Some(text) = value else { return "NULL".to_owned() };
    let mut literal = "E'".to_owned();
    for c in text.chars() {
        match c.is_ascii() && !c.is_ascii_alphanumeric() {
            true => drop(write!(literal, "\\x{:02x}", u32::from(c))),
            false => literal.push(c),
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
        command.arg(param).arg(null.help("As --param, with NULL for the value"))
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
            literals: values.iter().map(|value| literal(value.as_deref())).collect(),
            values,
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|params| *self = params)
    }
}
