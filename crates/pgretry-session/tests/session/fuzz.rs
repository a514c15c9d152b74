//! Seeded noise for the framing and the session. `PGRETRY_FUZZ_SECONDS` makes it last.

use std::time::{Duration, Instant};

use fastrand::Rng;
use pgretry_core::{Answer, Outcome};
use pgretry_session::{
    Action, ActionResult, Framer, Opening, Piece, Sender, ServerInfo, SessionOptions,
};

use crate::support::{
    TestEnv, connected, marker, probe, reaches_nothing, replies, requests, settled,
};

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

fn request(random: &mut Rng) -> Vec<u8> {
    const OTHERS: &str = "Q BEGIN,Q COMMIT,Q INSERT,P COMMIT,P COPY t FROM STDIN,P s: SELECT,B,B s,D,E,E,\
        S,S,H,C s,d row,c,f no,F";
    let mut bytes = requests(&match random.u8(..5) {
        0 => format!("{} {}", pick(random, "Q P", " "), sql(random)),
        _ => pick(random, OTHERS, ",").to_owned(),
    });
    damage(random, &mut bytes);
    bytes
}

fn reply(random: &mut Rng) -> Vec<u8> {
    const ALL: &str = "1,2,3,n,T,D 1,s,I,G,V,N x,A x,S a,C BEGIN | Z T,C COMMIT | Z I,C DONE,\
        C DONE | Z T,Z I,Z T,Z E,E 40001,E 40001 | Z E,E 25006,E 57014,E XX000,E 57P01 FATAL";
    let mut bytes = replies(pick(random, ALL, ","));
    damage(random, &mut bytes);
    bytes
}

#[test]
fn framing_does_not_depend_on_how_bytes_arrive() {
    for_each_seed(|random| {
        let (sender, message): (_, fn(&mut Rng) -> Vec<u8>) =
            if random.bool() { (Sender::Client, request) } else { (Sender::Server, reply) };
        let stream: Vec<u8> = (0..10).flat_map(|_| message(random)).collect();
        let read = |length: usize| {
            let (mut framer, mut frames) = (Framer::new(sender), Vec::new());
            for chunk in stream.chunks(length) {
                framer.feed(chunk);
                while let Ok(Some(Piece::Start(frame))) = framer.take() {
                    frames.push(frame.bytes().to_vec());
                }
            }
            assert_eq!([&frames.concat(), framer.unread()].concat(), stream);
            (frames, framer.take())
        };
        assert_eq!(read(stream.len()), read(random.usize(1..20)));
        let opening = Opening::read(&[&[0, 3, 0, 0], &stream[..random.usize(..40)]].concat());
        if let Ok(Opening::Session(startup)) = opening {
            assert_eq!(Opening::read(&startup.message()[4..]), Ok(Opening::Session(startup)));
        }
    });
}

#[test]
fn a_session_survives_anything_from_either_side() {
    for_each_seed(|random| {
        let env = TestEnv::new();
        let mut session = env.session(SessionOptions::default());
        let mut framer = Framer::new(Sender::Server);
        for _ in 0..60 {
            match random.u8(..20) {
                0 => session.server_closed(),
                1 => drop(session.cancel()),
                2..=4 => env.pass_time_until(session.deadline().unwrap_or_default()),
                5..=8 if !session.for_server().is_empty() => session.server_sent(&reply(random)),
                _ => session.client_sent(&request(random)),
            }
            while let Some((id, action)) = session.poll_action() {
                let outcome = random.choice([Outcome::Committed, Outcome::NotCommitted]).unwrap();
                let result = match action {
                    Action::PlanCommit(_) if random.bool() => probe("P"),
                    Action::PlanCommit(_) => marker("MARK", 0),
                    Action::Settle { .. } => settled(Answer::Final(outcome)),
                    Action::CheckPostmaster => ActionResult::PostmasterChecked { started: None },
                    Action::ReadReach | Action::AwaitReach => reaches_nothing(),
                    Action::TakeTurn { .. } => ActionResult::TurnTaken,
                    Action::CheckNode => {
                        ActionResult::NodeChecked { accepts_writes: random.bool() }
                    }
                    Action::Connect { .. } => connected(ServerInfo::default()),
                };
                assert!(session.complete(id, result));
            }
        }
        framer.feed(session.for_client());
        while framer.take().unwrap().is_some() {}
        assert_eq!(framer.unread(), b"", "the client was left with half a message");
    });
}
