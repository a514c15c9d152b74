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

#[test]
fn text_is_followed_wherever_it_can_come_from() {
    let lock = "'SELECT pg_advisory_lock(1)'";
    for source in [
        "DECLARE e text; BEGIN SELECT j.* INTO e FROM jobs j; EXECUTE 'SELECT ' || e; END"
            .to_owned(),
        "BEGIN EXECUTE 'SELECT ' || (j ->> 1 + 0); END".to_owned(),
        format!(
            "DECLARE q text; BEGIN SELECT 'SELECT 1' INTO q FROM t UNION SELECT {lock}; EXECUTE q; END"
        ),
        format!(
            "DECLARE a text := ''; b text := ''; c text := '';
             BEGIN LOOP EXECUTE a; a := b; b := c; c := {lock}; END LOOP; END"
        ),
        format!(
            "DECLARE a text := 'SELECT 1;'; b text := ''; c text := '';
             BEGIN LOOP EXECUTE a; a := a || b; b := c; c := {lock}; END LOOP; END"
        ),
    ] {
        assert!(effects_without_arguments(&source).contains(Effects::HOLDS_LOCK), "{source}");
    }
}

#[test]
fn a_query_that_is_built_in_steps_reaches_only_what_it_names() {
    for body in [
        "EXECUTE 'SELECT ' || (n * 2 + 1);",
        "q := 'SELECT 1 WHERE true'; q := q || ' AND a = ' || quote_literal(x); q := q || ' LIMIT 1'; EXECUTE q;",
        "w := w || ' AND a = 1'; w := w || ' AND b = ' || quote_literal(x); q := 'SELECT 1 WHERE true' || w; EXECUTE q;",
    ] {
        let source = format!("DECLARE q text; w text := ''; x text := f(); BEGIN {body} END");
        assert!(!effects_without_arguments(&source).contains(Effects::HOLDS_LOCK), "{body}");
    }
}

fn effects_without_arguments(source: &str) -> Effects {
    let mut builder = ReachBuilder::default();
    builder.add_source("f", Access::Call, Source::new(source.as_bytes()));
    builder.build().of_routine("f")
}
