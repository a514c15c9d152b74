//! Reading the SQL that code builds, on input that no server would take.

use std::time::Duration;

use fastrand::Rng;
use pgretry_sql::{Access, Effects, ReachBuilder, Source, Strings, UsedNames};

const PIECES: &str = "EXECUTE|DECLARE|BEGIN|END|CASE|WHEN|THEN|ELSE|INTO|STRICT|FOR|IN|LOOP|SELECT|\
    FROM|DO|CREATE FUNCTION|AS|q|q text|CONSTANT|NEW|tg_argv|format|concat_ws|quote_ident|crosstab|\
    :=|=|::|;|,|.|..|(|(|)|)|[|]|$1|'%I'|'%'|'%0$s%9$L'|'a'''|E'\\x'|$$|'|\"|é|\"\"|1";

fn effects(source: &str) -> Effects {
    let mut builder = ReachBuilder::default();
    let text = source.as_bytes();
    builder.add_source("f", Access::Call, Source { arguments: text, ..Source::new(text) });
    builder.build().of_routine("f")
}

#[test]
fn no_text_causes_a_panic() {
    let pieces: Vec<_> = PIECES.split('|').chain(["||"; 3]).collect();
    let (mut random, mut unreadable) = (Rng::with_seed(1), 0);
    for _ in 0..5000 {
        let text = (0..random.usize(..24)).map(|_| *random.choice(&pieces).unwrap());
        let text = text.collect::<Vec<_>>().join(" ");
        unreadable += u32::from(effects(&text).contains(Effects::HOLDS_LOCK));
        let mut names = UsedNames::default();
        names.add_sql(format!("DO $do${text}$do$; {text}").as_bytes(), Strings::Escaped);
        names.effects(&ReachBuilder::default().build(), Duration::ZERO);
    }
    assert!((200..4800).contains(&unreadable), "{unreadable}");
}

#[test]
fn what_is_too_much_to_follow_can_be_anything() {
    let doubling = "q := q || q;".repeat(200);
    let doubling = format!("DECLARE q text := 'x '; BEGIN {doubling} EXECUTE q; END");
    let nested = format!("EXECUTE {}'x'{}", "(".repeat(50_000), ")".repeat(50_000));
    for source in [doubling, nested, "EXECUTE ".repeat(50_000)] {
        assert!(effects(&source).contains(Effects::HOLDS_LOCK | Effects::EXTERNAL));
    }
}
