//! A SELECT that does nothing but call built-in routines, each exactly once.

use super::routines::{name_of, unquoted};
use super::statements::Statement;
use super::token::{Kind, Token};

/// A longer statement is not looked into.
const MAX_TOKENS: usize = 512;

/// Quotes a parameter's value, whatever the session makes of a backslash.
const QUOTE: &[u8] = b"$pgretry$";

/// One call of a built-in routine, whose arguments are literals or parameters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FunctionCall {
    pub(super) name: Vec<u8>,
    pub(super) arguments: Vec<Argument>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Argument {
    Literal(ArgumentValue),
    /// Counted from 0.
    Parameter(usize),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct ArgumentValue {
    /// How to write it in a statement.
    pub(super) sql: Vec<u8>,
    /// Without its quotes, but with any escapes.
    pub(super) text: Vec<u8>,
}

impl Argument {
    fn read(token: &Token<'_>) -> Option<Self> {
        let text = match token.kind {
            Kind::Parameter => {
                let number: usize = str::from_utf8(token.text.get(1..)?).ok()?.parse().ok()?;
                return number.checked_sub(1).map(Self::Parameter);
            }
            Kind::Word if token.is_any(&["true", "false", "NULL"]) => token.text,
            _ => unquoted(token)?,
        };
        Some(Self::Literal(ArgumentValue { sql: token.text.to_vec(), text: text.to_vec() }))
    }

    pub(super) fn value(&self, parameters: &[Option<&[u8]>]) -> Option<ArgumentValue> {
        let text = match self {
            Self::Literal(value) => return Some(value.clone()),
            Self::Parameter(at) => *parameters.get(*at)?,
        };
        let Some(text) = text else {
            return Some(ArgumentValue { sql: b"NULL".to_vec(), text: Vec::new() });
        };
        let opening = &QUOTE[..QUOTE.len() - 1];
        let is_quotable = !text.windows(opening.len()).any(|part| part == opening);
        is_quotable
            .then(|| ArgumentValue { sql: [QUOTE, text, QUOTE].concat(), text: text.to_vec() })
    }
}

/// The calls, if the statement has no other clause and their arguments are plain values.
pub(super) fn only_calls(statement: &Statement<'_>) -> Option<Vec<FunctionCall>> {
    const KNOWN: [&[u8]; 3] = [b"set_config", b"current_setting", b"pg_advisory_unlock_all"];
    let mut tokens = statement.tokens().take(MAX_TOKENS).peekable();
    tokens.next_if(|token| token.is("SELECT"))?;
    let mut calls = Vec::new();
    loop {
        if tokens.next_if(|token| token.is("pg_catalog")).is_some() {
            tokens.next_if(|token| token.is("."))?;
        }
        let name = name_of(&tokens.next()?).filter(|name| KNOWN.contains(&&name[..]))?;
        tokens.next_if(|token| token.is("("))?;
        let mut arguments = Vec::new();
        let mut last = loop {
            let token = tokens.next()?;
            if token.is(")") {
                break token;
            }
            arguments.push(Argument::read(&token)?);
            if tokens.next_if(|token| token.is("::")).is_some() {
                tokens.next_if(|token| token.is_any(&["text", "varchar", "bool", "boolean"]))?;
            }
            if !tokens.peek()?.is(")") {
                tokens.next_if(|token| token.is(","))?;
            }
        };
        calls.push(FunctionCall { name, arguments });
        if tokens.next_if(|token| token.is("AS")).is_some() {
            last = tokens.next()?;
        }
        if last == statement.last {
            return Some(calls);
        }
        tokens.next_if(|token| token.is(","))?;
    }
}
