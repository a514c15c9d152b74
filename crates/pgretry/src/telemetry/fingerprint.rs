//! Naming a query without showing it.

/// A hash that is the same for SQL that differs only in literals, comments, spacing and letter case.
pub(crate) fn sql_fingerprint(sql: &str) -> String {
    let mut shape = String::new();
    let mut rest = skip_blanks(sql);
    while !rest.is_empty() {
        let (length, is_literal) = token(rest);
        let (token, after) = rest.split_at(length);
        let is_sign = token == "-" && shape.trim_end().ends_with(['=', '<', '>', '(', ',']);
        if !(is_sign && after.starts_with(|c: char| c.is_ascii_digit())) {
            shape += if is_literal { "?" } else { token };
            shape.push(' ');
        }
        rest = skip_blanks(after);
    }
    crate::sha256_hex(shape.to_lowercase().as_bytes())[..16].to_owned()
}

/// Skips comments too, since an apostrophe in one starts no string.
fn skip_blanks(mut sql: &str) -> &str {
    loop {
        sql = sql.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let end = match sql.get(..2) {
            Some("--") => "\n",
            Some("/*") => "*/",
            _ => return sql,
        };
        sql = sql[2..].split_once(end).map_or("", |(_, after)| after);
    }
}

/// The length of the token that `sql` starts with, and whether it is a literal.
fn token(sql: &str) -> (usize, bool) {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let run =
        |text: &str, part: &dyn Fn(char) -> bool| text.find(|c| !part(c)).unwrap_or(text.len());
    if let Some(after) = sql.strip_prefix('$') {
        let tag = run(after, &is_word);
        if !after[tag..].starts_with('$') {
            return (1 + tag, false);
        }
        let (quote, body) = sql.split_at(tag + 2);
        (body.find(quote).map_or(sql.len(), |end| end + 2 * quote.len()), true)
    } else if let Some(name) = sql.strip_prefix('"') {
        (name.find('"').map_or(sql.len(), |end| end + 2), false)
    } else if sql.starts_with('\'') {
        (string_length(sql, false), true)
    } else if sql.starts_with("e'") || sql.starts_with("E'") {
        (1 + string_length(&sql[1..], true), true)
    } else if sql.starts_with(|c: char| c.is_ascii_digit()) {
        (run(sql, &|c| is_word(c) || c == '.'), true)
    } else {
        (run(sql, &is_word).max(sql.chars().next().map_or(0, char::len_utf8)), false)
    }
}

fn string_length(quoted: &str, backslash_escapes: bool) -> usize {
    let mut characters = quoted.char_indices().skip(1).peekable();
    while let Some((at, character)) = characters.next() {
        match character {
            '\\' if backslash_escapes => drop(characters.next()),
            '\'' if characters.next_if(|(_, next)| *next == '\'').is_none() => return at + 1,
            _ => {}
        }
    }
    quoted.len()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn literals_comments_spacing_and_case_do_not_change_a_fingerprint() {
        let plain = sql_fingerprint("UPDATE t SET a = 1, b = 'x' WHERE c = $1");
        for same in [
            "update t set a=2.5,b='it''s'\r\n where c=$1",
            r"UPDATE t SET a = 7, b = E'\'' WHERE c = $1",
            "UPDATE t SET a = 7, b = $q$ ' $q$ WHERE c = $1",
            "\u{feff}-- don't\r\nUPDATE t SET a = -7, b = 'y' /* it's 5 */ WHERE c = $1",
        ] {
            assert_eq!(sql_fingerprint(same), plain, "{same}");
        }
        assert_ne!(sql_fingerprint("UPDATE t2 SET a = 1, b = 'x' WHERE c = $1"), plain);
        assert_ne!(sql_fingerprint("SELECT a -1"), sql_fingerprint("SELECT a 1"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_text_has_a_fingerprint(text in r#"[eE'$\\"( )é1._a/*=-]{0,24}"#) {
            prop_assert_eq!(sql_fingerprint(&text).len(), 16);
        }
    }
}
