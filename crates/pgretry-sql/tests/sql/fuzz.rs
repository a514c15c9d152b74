//! Seeded noise for the lexer. `PGRETRY_FUZZ_SECONDS` makes it last.

use std::time::{Duration, Instant};

use fastrand::Rng;
use pgretry_sql::{Effects, Lexer, Statements, Strings, effects_of_source};

fn for_each_seed(test: impl Fn(&mut Rng)) {
    let seconds = std::env::var("PGRETRY_FUZZ_SECONDS").map_or(0, |text| text.parse().unwrap());
    let ends = Instant::now() + Duration::from_secs(seconds);
    let mut seed = 0;
    while seed < 3000 || Instant::now() < ends {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            test(&mut Rng::with_seed(seed));
        }));
        assert!(outcome.is_ok(), "seed {seed}");
        seed += 1;
    }
    println!("{seed} seeds");
}

fn pick(random: &mut Rng, choices: &'static str, separator: &str) -> &'static str {
    random.choice(choices.split(separator).collect::<Vec<_>>()).unwrap()
}

fn sql(random: &mut Rng) -> String {
    const PARTS: &str = "BEGIN COMMIT ROLLBACK TO AND CHAIN SAVEPOINT SET LOCAL RESET ALL SELECT \
        INSERT INTO COPY FROM STDIN PREPARE EXECUTE DEALLOCATE DISCARD DO CREATE FUNCTION ATOMIC \
        END TEMP AS set_config writes true ; ; ( ) , . = ' '' \" $$ $a$ $1 \\ E' U& -- /* */ \n \
        1e+ 0x é +-";
    let length = random.usize(1..10);
    let part = |_| [pick(random, PARTS, " "), if random.u8(..4) > 0 { " " } else { "" }].concat();
    (0..length).map(part).collect()
}

fn damage(random: &mut Rng, bytes: &mut [u8]) {
    if !bytes.is_empty() && random.u8(..20) == 0 {
        bytes[random.usize(..bytes.len())] = random.u8(..);
    }
}

#[test]
fn tokens_add_up_to_any_text() {
    for_each_seed(|random| {
        let mut text = (sql(random) + &sql(random)).into_bytes();
        damage(random, &mut text);
        for strings in [Strings::Standard, Strings::Escaped] {
            let tokens: Vec<_> = Lexer::new(&text, strings).map(|token| token.text).collect();
            assert_eq!(tokens.concat(), text);
            let spans: Vec<_> = Statements::new(&text, strings).map(|s| s.span()).collect();
            assert!(spans.windows(2).all(|pair| pair[0].end < pair[1].start));
        }
        effects_of_source(&text, &mut |_| Effects::empty());
    });
}
