use std::ops::Range;

use fastrand::Rng;
use pgretry_sql::{Kind, Lexer, Strings};

use crate::text;

const TEXTS: usize = 200_000;

/// Where our tokens are, counted as PostgreSQL's scanner counts them.
fn spans(sql: &str) -> Vec<Range<usize>> {
    let mut spans: Vec<Range<usize>> = Vec::new();
    for token in Lexer::new(sql.as_bytes(), Strings::Standard) {
        match (token.kind, token.text) {
            (Kind::Space, _) => {}
            (Kind::Continuation, _) => spans.last_mut().unwrap().end = token.end(),
            // The N is a keyword to it.
            (Kind::String, [b'n' | b'N', ..]) => {
                spans.extend([token.start..token.start + 1, token.start + 1..token.end()]);
            }
            _ => spans.push(token.start..token.end()),
        }
    }
    spans
}

/// pg_query patches the scanner to report comments, after which one no longer joins two strings.
fn joins_strings_over_a_comment(sql: &str) -> bool {
    let tokens = Lexer::new(sql.as_bytes(), Strings::Standard).filter(|t| t.kind != Kind::Space);
    let kinds: Vec<_> = tokens.map(|token| token.kind).collect();
    kinds.windows(2).any(|pair| pair == [Kind::Comment, Kind::Continuation])
}

#[test]
fn tokens_start_and_end_where_postgresqls_do() {
    let mut rng = Rng::with_seed(1);
    let (mut scanned, mut unterminated) = (0, 0);
    for _ in 0..TEXTS {
        let sql = text::jumble(&mut rng);
        if joins_strings_over_a_comment(&sql) {
            continue;
        }
        let is_open = Lexer::new(sql.as_bytes(), Strings::Standard).any(|t| t.is_unterminated);
        match pg_query::scan(&sql) {
            Ok(scan) => {
                let theirs = scan.tokens.iter().map(|t| t.start as usize..t.end as usize);
                assert_eq!((spans(&sql), is_open), (theirs.collect(), false), "{sql:?}");
                scanned += 1;
            }
            Err(error) if error.to_string().contains("unterminated") => {
                assert!(is_open, "{sql:?}: {error}");
                unterminated += 1;
            }
            // Such as letters after a number. The server refuses the text, however we cut it.
            Err(_) => {}
        }
    }
    println!("of {TEXTS} texts, {scanned} scanned and {unterminated} were unterminated");
    assert!(scanned > TEXTS / 4 && unterminated > TEXTS / 4);
}
