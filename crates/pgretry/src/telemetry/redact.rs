//! Keeping users' values out of logs.

use std::error::Error as StdError;
use std::{io, iter};

use crate::error::{Fault, FaultKind};

/// The marks that servers put around values, in the languages of `lc_messages`.
const QUOTES: [char; 12] = ['"', '`', '«', '»', '„', '“', '”', '‘', '「', '」', '‹', '›'];

/// Hides the values in a server's message. They stand in quotes or brackets, and are not escaped,
/// so everything from the first opening mark to the last closing one goes.
///
/// Round brackets hold asides such as an error number, unless they follow `=` or `contains`.
pub(super) fn mask(message: &str) -> String {
    let Some((start, mark)) = message.char_indices().find(|&(at, c)| opens(&message[..at], c))
    else {
        return message.to_owned();
    };
    let (before, rest) = (&message[..start], &message[start + mark.len_utf8()..]);
    let closes = |c: char| QUOTES.contains(&c) || "')]}’".contains(c);
    // A message that was cut short may end inside a value.
    let after = rest.rsplit_once(closes).filter(|_| is_balanced(&message[start..]));
    format!("{before}[masked]{}", after.map_or("", |(_, after)| after))
}

/// Whether the text could be, or quote, a connection string of either form.
pub(crate) fn may_hold_a_secret(text: &str) -> bool {
    text.contains(['@', '=']) || text.contains("://") || text.contains(char::is_control)
}

/// Why no connection could be made: the I/O error, wherever the driver keeps one.
pub(crate) fn connect_error(fault: &Fault) -> String {
    if let Some(error) = &fault.server {
        return format!("{}: {}", error.sqlstate(), mask(error.message())).escape_debug().collect();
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
