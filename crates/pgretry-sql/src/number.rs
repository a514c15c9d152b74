//! Where a number ends.

/// Letters after a number are left for the next token. PostgreSQL 14 reads them so, and later
/// versions refuse the text.
pub(super) fn end(text: &[u8]) -> usize {
    let radix = match text {
        [b'0', b'x' | b'X', ..] => 16,
        [b'0', b'o' | b'O', ..] => 8,
        [b'0', b'b' | b'B', ..] => 2,
        _ => return decimal_end(text),
    };
    match digits_end(text, 2, radix) {
        2 => 1,
        end => end,
    }
}

fn decimal_end(text: &[u8]) -> usize {
    let whole = digits_end(text, 0, 10);
    let mantissa = match text[whole..] {
        [b'.', b'.', ..] => return whole,
        [b'.', b'0'..=b'9', ..] => digits_end(text, whole + 1, 10),
        [b'.', ..] => whole + 1,
        _ => whole,
    };
    match text[mantissa..] {
        [b'e' | b'E', b'0'..=b'9', ..] => digits_end(text, mantissa + 1, 10),
        [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] => digits_end(text, mantissa + 2, 10),
        _ => mantissa,
    }
}

/// One underscore may stand before each digit.
fn digits_end(text: &[u8], mut at: usize, radix: u32) -> usize {
    loop {
        match text[at..] {
            [b'_', digit, ..] if char::from(digit).is_digit(radix) => at += 2,
            [digit, ..] if char::from(digit).is_digit(radix) => at += 1,
            _ => return at,
        }
    }
}
