//! Parses the command line so that no message can repeat a password from it. A pattern over the
//! finished message is not enough: the shell may have split the password into several arguments.

use std::ffi::OsString;
use std::sync::LazyLock;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{ArgMatches, Command, Error, Parser};
use regex::Regex;

const ADVICE: &str = "a connection string belongs after --url, in quotes, or in DATABASE_URL";

/// Flags whose values are never printed, and may well hold a connection string.
const NEVER_PRINTED: [&str; 6] = ["url", "key", "key-scope", "param", "match", "message"];

pub(crate) fn parse<T: Parser>(arguments: &[OsString]) -> Result<T, Error> {
    let mut command = T::command();
    let matches = command.try_get_matches_from_mut(arguments).map_err(|error| {
        let words: Vec<_> = arguments.iter().skip(1).map(|word| word.to_string_lossy()).collect();
        without_quotes_from(around_passwords(&words.join(" ")), error)
    })?;
    refuse_misplaced(&command, &matches)?;
    T::from_arg_matches(&matches)
}

/// The whole words of `line` over which passwords may stretch. It errs towards too many.
fn around_passwords(line: &str) -> &str {
    static STRETCH: LazyLock<Regex> = LazyLock::new(|| {
        let after_keyword = r"(?i-u:password|pwd)\s*=.*";
        let up_to_host = format!(":.*@[^ ]*(?:.*{after_keyword})?");
        // The shell ends the command at ; or &, and then no @ is left. Digits alone are a port.
        let cut_short = r"://[^:/\[ ]*:[0-9]*[^0-9/,? ].*";
        let earlier_pairs = "(?:[a-z_]+=[^ ]* )*";
        let pattern =
            format!("(?s){earlier_pairs}[^ ]*(?:{up_to_host}|{after_keyword}|{cut_short})");
        Regex::new(&pattern).expect("a constant pattern")
    });
    let mut stretches = STRETCH.find_iter(line);
    let Some(first) = stretches.next() else { return "" };
    &line[first.start()..stretches.last().unwrap_or(first).end()]
}

fn without_quotes_from(secret: &str, mut error: Error) -> Error {
    let quote = match error.kind() {
        ErrorKind::UnknownArgument => ContextKind::InvalidArg,
        ErrorKind::InvalidSubcommand => ContextKind::InvalidSubcommand,
        _ => ContextKind::InvalidValue,
    };
    let Some(ContextValue::String(quoted)) = error.get(quote) else { return error };
    // Of -abc, clap may quote -b. And a quoted argument can be longer than the secret in it.
    let quoted = quoted.trim_start_matches('-');
    let overlaps = !secret.is_empty()
        && quoted.split(' ').any(|word| !word.is_empty() && secret.contains(word));
    if overlaps {
        let tip = format!("*** may hold part of a password; {ADVICE}");
        error.insert(quote, ContextValue::String("***".to_owned()));
        // clap's own tips repeat the argument.
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

/// Taken for a file's name, for SQL or for an error's text, it would be quoted in the answer.
fn refuse_misplaced(command: &Command, matches: &ArgMatches) -> Result<(), Error> {
    for argument in command.get_arguments() {
        if argument.get_long().is_some_and(|flag| NEVER_PRINTED.contains(&flag)) {
            continue;
        }
        let values = matches.try_get_raw(argument.get_id().as_str()).ok().flatten();
        let values: Vec<_> = values.into_iter().flatten().map(|v| v.to_string_lossy()).collect();
        if starts_connection_string(&values.join("\0")) {
            let message = format!("{argument} was given a connection string; {ADVICE}\n");
            return Err(Error::raw(ErrorKind::InvalidValue, message));
        }
    }
    let inner =
        matches.subcommand().and_then(|(name, m)| Some((command.find_subcommand(name)?, m)));
    inner.map_or(Ok(()), |(command, matches)| refuse_misplaced(command, matches))
}

/// Whether one with a password starts at any of these values, which NULs separate.
fn starts_connection_string(values: &str) -> bool {
    static START: LazyLock<Regex> = LazyLock::new(|| {
        let keyword = r"(?:ssl)?(?:password|pwd)[\s\x00]*=";
        let ours = r"[a-z_=:]*postgres[a-z0-9+]*://[^:/@]*:[0-9]*(?:[^0-9/,?]|$)";
        let any_url = format!(r"[a-z0-9_=:+]+://(?:[^:/]*:.*@|\S*[?&;]{keyword})");
        let pair = r"[a-z_]+(?: id)?[\s\x00]*=[\s\x00]*(?:'[^']*'|[^\s\x00]*)[\s\x00;]+";
        let pattern =
            format!(r#"(?is)(?:^|\x00)[\s'"]*(?:{ours}|{any_url})|^[\s'"]*(?:{pair})*{keyword}"#);
        Regex::new(&pattern).expect("a constant pattern")
    });
    START.is_match(values)
}
