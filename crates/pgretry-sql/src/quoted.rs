//! Where quotes and block comments end. Each function takes text that starts with the token, and
//! gives `None` if the text ends first.

use super::bytes::{is_newline, is_space, run_end, starts_word};

/// How a quote can stand inside a string.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Escapes {
    None,
    Doubling,
    /// After a backslash, or doubled.
    Backslash,
}

pub(super) fn string_end(text: &[u8], body: usize, escapes: Escapes) -> Option<usize> {
    let mut at = body;
    loop {
        at = match *text.get(at..)? {
            [b'\\', ..] if escapes == Escapes::Backslash => at + 2,
            [b'\'', b'\'', ..] if escapes != Escapes::None => at + 2,
            [b'\'', ..] => return Some(at + 1),
            _ => at + 1,
        };
    }
}

/// The quote at which the string that ends at `at` goes on: the next token, if on a later line.
pub(super) fn continuation(text: &[u8], mut at: usize) -> Option<usize> {
    let mut is_later_line = false;
    loop {
        match text[at..] {
            [b'\'', ..] if is_later_line => return Some(at),
            [b'-', b'-', ..] => at = run_end(text, at, |byte| !is_newline(byte)),
            [byte, ..] if is_space(byte) => {
                is_later_line |= is_newline(byte);
                at += 1;
            }
            _ => return None,
        }
    }
}

pub(super) fn name_end(text: &[u8], body: usize) -> Option<usize> {
    let mut at = body;
    loop {
        match text[at..] {
            [] => return None,
            [b'"', b'"', ..] => at += 2,
            [b'"', ..] => return Some(at + 1),
            _ => at += 1,
        }
    }
}

pub(super) fn comment_end(text: &[u8]) -> Option<usize> {
    let (mut at, mut depth) = (2, 1_usize);
    while depth > 0 {
        match text[at..] {
            [] => return None,
            [b'/', b'*', ..] => {
                at += 2;
                depth += 1;
            }
            [b'*', b'/', ..] => {
                at += 2;
                depth -= 1;
            }
            _ => at += 1,
        }
    }
    Some(at)
}

/// What stands between the dollar signs, if `text` opens a dollar quote.
pub(super) fn dollar_tag(text: &[u8]) -> Option<&[u8]> {
    let end = run_end(text, 1, |byte| starts_word(byte) || byte.is_ascii_digit());
    (text.get(end) == Some(&b'$')).then(|| &text[1..end])
}

pub(super) fn dollar_string_end(text: &[u8], tag: &[u8]) -> Option<usize> {
    // A tag holds no dollar sign, so each stretch between two of them is compared only once.
    let next_dollar =
        |from| Some(run_end(text, from, |byte| byte != b'$')).filter(|at| *at < text.len());
    let mut open = next_dollar(tag.len() + 2)?;
    loop {
        let close = next_dollar(open + 1)?;
        if text[open + 1..close] == *tag {
            return Some(close + 1);
        }
        open = close;
    }
}
