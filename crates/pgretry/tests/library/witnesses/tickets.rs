//! A ticket's text.

use pgretry::{Outcome, Ticket, Witness};
use pgretry_lab::Fault;
use pgretry_testkit::{Fixture, Sqlx};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sha2::{Digest, Sha256};

fn sealed(body: &str) -> String {
    let sum: String = Sha256::digest(body)[..4].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{body}.{sum}")
}

fn any_ticket() -> impl Strategy<Value = String> {
    let ledger = any::<(u128, u128)>().prop_flat_map(|(installation, token)| {
        (0..=i64::MAX).prop_map(move |at| format!("pgr1.l.{installation:032x}.{at}.{token:032x}"))
    });
    let xid =
        any::<(i64, u64, u64, u64)>().prop_map(|(a, b, c, d)| format!("pgr1.x.{a}.{b}.{c}.{d}"));
    let camo = any::<(u32, u32, u32, bool)>().prop_map(|(node, xid, sent, flag)| {
        format!("pgr1.c.{node}.{xid}.{sent}.{}", u8::from(flag))
    });
    prop_oneof![ledger, xid, camo].prop_map(|body| sealed(&body))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn it_reads_back_as_it_was_however_it_was_saved(text in any_ticket()) {
        prop_assert!(text.len() <= 200);
        let from_json: Ticket = serde_json::from_value(text.as_str().into()).unwrap();
        prop_assert_eq!(serde_json::to_value(from_json).unwrap(), text.as_str());
        for saved in [text.clone(), format!("\u{feff} {}\r\n", text.to_uppercase())] {
            prop_assert_eq!(&saved.parse::<Ticket>().unwrap().to_string(), &text);
        }
    }

    #[test]
    fn one_that_was_changed_or_cut_is_refused(
        text in any_ticket(),
        at in any::<prop::sample::Index>(),
        typo in "[0-9a-zé.-]?",
    ) {
        let at = at.index(text.len());
        let changed = [&text[..at], &typo, &text[at + 1..]].concat();
        prop_assert_eq!(changed.parse::<Ticket>().is_ok(), changed == text);
        prop_assert!(text[..at].parse::<Ticket>().is_err());
    }

    #[test]
    fn other_text_is_refused_without_being_repeated(text in "(pgr1\\.)?\\PC{30,250}") {
        let message = text.parse::<Ticket>().unwrap_err().to_string();
        prop_assert!(message.starts_with("not a ticket: ") && !message.contains(&text));
    }

    #[test]
    fn odd_fields_with_a_right_checksum_are_refused_or_read_stably(
        body in "pgr1(\\.[lxcz])?(\\.(-?[0-9]{1,21}|[0-9a-f]{32}|é|)){0,5}",
    ) {
        match sealed(&body).parse::<Ticket>() {
            Ok(ticket) => prop_assert_eq!(ticket.to_string().parse(), Ok(ticket)),
            Err(error) => prop_assert!(error.to_string().contains("later release"), "{}", error),
        }
    }
}

#[test]
fn a_later_format_is_named_as_such() {
    let error = sealed("pgr2.x.7.1.0.725").parse::<Ticket>().unwrap_err();
    assert!(error.to_string().contains("later release"), "{error}");
}

#[tokio::test]
async fn an_xid_whose_status_the_server_has_forgotten_is_unknown() {
    let fixture = Fixture::new().await;
    let (ticket, _) = fixture.ticket::<Sqlx>(Witness::Xid, Fault::CutAfter).await;
    let server = ticket.to_string().rsplitn(3, '.').last().unwrap().to_owned();
    // Its status is NULL, as is that of an id which vacuum has left behind.
    let forgotten = sealed(&format!("{server}.0")).parse().unwrap();

    assert_eq!(fixture.db::<Sqlx>().await.resolve(&forgotten).await.unwrap(), Outcome::Unknown);
}
