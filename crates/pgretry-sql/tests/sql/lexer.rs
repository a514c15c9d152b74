//! What holds for any bytes. `./dev oracle` compares the tokens with PostgreSQL's.

use fastrand::Rng;
use pgretry_sql::{Kind, Lexer, Statements, Strings};

fn texts(sql: &str, strings: Strings) -> Vec<&str> {
    let tokens = Lexer::new(sql.as_bytes(), strings).filter(|token| token.kind != Kind::Space);
    tokens.map(|token| &sql[token.start..token.end()]).collect()
}

#[test]
fn the_tokens_of_any_bytes_are_the_whole_text() {
    const BYTES: &[u8] = b"''\"\\$$;()-/*+<.:\n\r\0\xff\xc3 01_exUu&b";
    let mut rng = Rng::with_seed(3);
    for _ in 0..20_000 {
        let sql: Vec<u8> = (0..rng.usize(..16)).map(|_| BYTES[rng.usize(..BYTES.len())]).collect();
        for strings in [Strings::Standard, Strings::Escaped] {
            let mut at = 0;
            for token in Lexer::new(&sql, strings) {
                assert!(token.start == at && token.end() > at, "{sql:?}");
                at = token.end();
                assert!(!token.is_unterminated || at == sql.len(), "{sql:?}");
            }
            assert_eq!(at, sql.len(), "{sql:?}");
            for statement in Statements::new(&sql, strings) {
                assert_eq!(statement.tokens().last(), Some(statement.last), "{sql:?}");
            }
        }
    }
}

#[test]
fn only_a_plain_string_depends_on_standard_conforming_strings() {
    assert_eq!(texts(r"'\' a '", Strings::Standard), [r"'\'", "a", "'"]);
    assert_eq!(texts(r"'\' a '", Strings::Escaped), [r"'\' a '"]);
    for strings in [Strings::Standard, Strings::Escaped] {
        assert_eq!(texts(r"E'\'' B'\' $$\$$", strings), [r"E'\''", r"B'\'", r"$$\$$"]);
    }
}

#[test]
fn a_string_keeps_its_escapes_across_a_line_comment() {
    let wanted = ["E'a'", "-- b", r"'\';'"];
    assert_eq!(texts("E'a' -- b\n'\\';'", Strings::Standard), wanted);
}

/// A lexer that read any of these again for each piece would not finish in hours.
#[test]
fn long_runs_that_invite_a_second_reading_are_read_once() {
    const PIECES: usize = 1_000_000;
    for (start, piece, tokens) in [
        ("", "+", PIECES),
        ("", "/*", 1),
        ("$a$", "$b", 1),
        ("''", "\n--", 1 + 2 * PIECES),
        ("", "(", PIECES),
    ] {
        let sql = start.to_owned() + &piece.repeat(PIECES);
        assert_eq!(Lexer::new(sql.as_bytes(), Strings::Standard).count(), tokens, "{piece}");
    }
}
