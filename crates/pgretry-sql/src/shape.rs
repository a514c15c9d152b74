//! A text without what varies between runs of the same query.

use super::lexer::{Lexer, Strings};
use super::token::{Kind, Token};

/// The text without literals, comments, spacing and letter case: `a<=-1` gives `a < = ? `.
///
/// Query fingerprints are hashes of this string, so its form must not change.
pub fn shape(sql: &str) -> String {
    let sql = sql.trim_start_matches(is_blank);
    let mut shape = String::new();
    for token in Lexer::new(sql.as_bytes(), Strings::Standard) {
        // Tokens part only next to an ASCII byte, which is always between two characters.
        let text = &sql[token.start..token.end()];
        match token.kind {
            Kind::Space | Kind::Comment => {}
            Kind::Number => {
                drop_sign(&mut shape, &sql[..token.start]);
                push(&mut shape, "?");
            }
            Kind::String | Kind::Continuation | Kind::DollarString => {
                push_signs(&mut shape, type_prefix(&token, text));
                push(&mut shape, "?");
            }
            Kind::Operator | Kind::Punctuation => push_signs(&mut shape, text),
            Kind::Word => text.split(is_blank).for_each(|word| push(&mut shape, word)),
            Kind::QuotedName | Kind::Parameter => push(&mut shape, text),
        }
    }
    shape.to_lowercase()
}

/// Wider than the server's idea of space, for text that was pasted or read from a file.
fn is_blank(character: char) -> bool {
    character.is_whitespace() || character == '\u{feff}'
}

/// The `X` of `X'1f'` and the like. `E` says only how the string is spelled.
fn type_prefix<'a>(token: &Token<'_>, text: &'a str) -> &'a str {
    match text.split_once('\'') {
        Some((prefix, _)) if token.kind == Kind::String && !prefix.eq_ignore_ascii_case("e") => {
            prefix
        }
        _ => "",
    }
}

/// A minus directly before a number is part of the literal where it cannot be a subtraction.
fn drop_sign(shape: &mut String, text_before: &str) {
    if let Some(before_sign) = shape.strip_suffix(" - ")
        && before_sign.ends_with(['=', '<', '>', '(', ','])
        && text_before.ends_with('-')
    {
        shape.truncate(before_sign.len() + 1);
    }
}

fn push_signs(shape: &mut String, signs: &str) {
    shape.extend(signs.chars().flat_map(|sign| [sign, ' ']));
}

fn push(shape: &mut String, piece: &str) {
    if !piece.is_empty() {
        shape.extend([piece, " "]);
    }
}
