//! Keeping users' values out of logs.

use std::error::Error as StdError;
use std::{io, iter};

use pgretry_core::ServerError;

use crate::error::{Fault, FaultKind};

/// The marks that servers put around values, in the languages of `lc_messages`.
const QUOTES: [char; 12] = ['"', '`', '«', '»', '„', '“', '”', '‘', '「', '」', '‹', '›'];

/// Stands for a message that may be an application's own, which can hold any value anywhere.
const WITHHELD: &str = "[withheld]";
/// From this many digits on, a number may be part of an account's or a card's.
const MIN_MASKED_DIGITS: usize = 4;

/// The error's message, masked, if its code is one for which the server writes the text itself.
pub(super) fn loggable_message(error: &ServerError, is_servers_own: bool) -> String {
    if !is_servers_own {
        return WITHHELD.to_owned();
    }
    // RAISE can take any code, and puts no quotes around a value.
    let masked = mask(error.message());
    let words = masked.split(' ').map(|word| {
        let digits = word.bytes().filter(u8::is_ascii_digit).count();
        if digits >= MIN_MASKED_DIGITS || word.contains('@') { "[masked]" } else { word }
    });
    Vec::from_iter(words).join(" ")
}

/// Hides the values in a server's message. They stand in quotes or brackets, and are not escaped,
/// so everything from the first opening mark to the last closing one goes.
///
/// Round brackets hold asides such as an error number, unless they follow `=` or `contains`.
fn mask(message: &str) -> String {
    let Some((start, mark)) = message.char_indices().find(|&(at, c)| opens(&message[..at], c))
    else {
        return message.to_owned();
    };
    let before = &message[..start];
    let rest = &message[start + mark.len_utf8()..];
    let closes = |c: char| QUOTES.contains(&c) || "')]}’".contains(c);
    // A message that was cut short may end inside a value.
    let after = rest.rsplit_once(closes).filter(|_| is_balanced(&message[start..]));
    format!("{before}[masked]{}", after.map_or("", |(_, after)| after))
}

/// Whether the text could be, or quote, a connection string of either form.
pub fn may_hold_a_secret(text: &str) -> bool {
    text.contains(['@', '=']) || text.contains("://") || text.contains(char::is_control)
}

/// Why no connection could be made: the I/O error, wherever the driver keeps one.
pub(crate) fn connect_error(fault: &Fault) -> String {
    if let Some(error) = &fault.server {
        // A login trigger can raise any text.
        let code = error.sqlstate();
        let is_servers_own = ["08", "53", "57", "XX"].iter().any(|class| code.starts_with(class));
        return format!("{code}: {}", loggable_message(error, is_servers_own))
            .escape_debug()
            .collect();
    }
    let first = fault.source.as_deref().map(|error| error as &(dyn StdError + 'static));
    // A chain of sources can be a cycle.
    let chain = iter::successors(first, |&error| error.source()).take(16);
    let error = chain.clone().find(|error| error.is::<io::Error>()).or(chain.last());
    // libpq's take several lines.
    match error.map(|error| Vec::from_iter(error.to_string().split_whitespace()).join(" ")) {
        // An application's own way to connect may put anything in its errors.
        Some(text) if may_hold_a_secret(&text) => "an error that may quote a password".to_owned(),
        Some(text) => text,
        None if fault.kind == FaultKind::TimedOut => "no answer in time".to_owned(),
        None => "the connection was lost".to_owned(),
    }
}

fn opens(before: &str, mark: char) -> bool {
    match mark {
        '[' | '{' => true,
        '(' => before.trim_end().ends_with('=') || before.ends_with("contains "),
        // "can't" opens nothing, but E'..' and x'..' do.
        '\'' => {
            before.chars().rev().take(2).filter(|c| c.is_alphabetic()).count() < 2
                || !before.ends_with(char::is_alphabetic)
        }
        _ => QUOTES.contains(&mark),
    }
}

fn is_balanced(text: &str) -> bool {
    let count = |marks: &[char]| text.matches(marks).count();
    count(&QUOTES) % 2 == 0
        && count(&['\'']) % 2 == 0
        && count(&['(', '[', '{']) == count(&[')', ']', '}'])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::mask;

    #[test]
    fn a_message_without_values_stays_whole() {
        let message = "Illegal state: can't flush (yb/tablet/tablet.cc:12): busy (system error 16)";
        assert_eq!(mask(message), message);
    }

    #[test]
    fn values_are_hidden_however_they_are_marked() {
        for (message, masked) in [
            (r#"bad input "secret" here"#, "bad input [masked] here"),
            ("ungültige Eingabe »secret« hier", "ungültige Eingabe [masked] hier"),
            ("near E'secret'", "near E[masked]"),
            ("is it 'secret'?", "is it [masked]?"),
            ("no DocKey([], [4111]) found", "no DocKey([masked]"),
            ("Key (a)=(x) secret (y) exists", "Key (a)=[masked] exists"),
            ("Failing row contains (secret", "Failing row contains [masked]"),
            (r#"column "a" has "cut sho"#, "column [masked]"),
        ] {
            assert_eq!(mask(message), masked);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_value_cannot_escape_with_marks_of_its_own(value in r#"[Z"'()\[\]{}«»é= ]{0,16}"#) {
            for (open, close) in [("\"", "\""), ("'", "'"), ("[", "]"), ("=(", ")"), ("«", "»")] {
                let masked = mask(&format!("bad {open}{value}{close} here"));
                prop_assert!(!masked.contains('Z'), "{masked}");
            }
        }
    }
}
