use fastrand::Rng;
use pg_query::ParserOptions;
use pgretry_sql::{Statements, Strings, Terminator};

use crate::text;

const SCRIPTS: usize = 20_000;

fn check(strings: Strings, options: ParserOptions) {
    let mut rng = Rng::with_seed(2);
    let mut parsed = 0;
    for _ in 0..SCRIPTS {
        let sql = text::script(&mut rng);
        let Ok(tree) =
            pg_query::parse(&sql, options | ParserOptions::DISABLE_ESCAPE_STRING_WARNING)
        else {
            continue;
        };
        let ours: Vec<_> = Statements::new(sql.as_bytes(), strings).collect();
        assert_eq!(ours.len(), tree.protobuf.stmts.len(), "{sql:?}");
        for (ours, theirs) in ours.iter().zip(&tree.protobuf.stmts) {
            assert_eq!(ours.span().start, theirs.stmt_location as usize, "{sql:?}");
            // A statement without a semicolon has no length.
            if theirs.stmt_len == 0 {
                assert_eq!(ours.ending, Terminator::EndOfText, "{sql:?}");
            } else {
                assert_eq!(ours.ending, Terminator::Semicolon, "{sql:?}");
                let semicolon = (theirs.stmt_location + theirs.stmt_len) as usize;
                assert!(ours.span().end <= semicolon, "{sql:?}");
            }
        }
        parsed += 1;
    }
    println!("of {SCRIPTS} scripts, {parsed} parsed with {strings:?} strings");
    assert!(parsed > SCRIPTS / 2);
}

#[test]
fn statements_part_where_postgresqls_do() {
    check(Strings::Standard, ParserOptions::DEFAULT);
}

#[test]
fn they_also_do_without_standard_conforming_strings() {
    check(Strings::Escaped, ParserOptions::DISABLE_STANDARD_CONFORMING_STRINGS);
}
