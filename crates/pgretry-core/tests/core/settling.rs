//! The settler's schedule, the reasons for an unknown answer, and the rate of log lines.

use std::ops::ControlFlow::{Break, Continue};

use pgretry_core::Finding::{Committed, Unknown};
use pgretry_core::WhyUnknown::*;
use pgretry_core::notices::{Outage, shows_a_conflict};
use pgretry_core::settling::{Pace, PollSchedule};
use pgretry_core::witness::{Lineage, camo, ledger, xid};
use pgretry_core::*;

use crate::support::*;

#[test]
fn a_ticket_is_asked_about_until_it_expires_or_else_for_an_hour() {
    for (time_left, lasts, last_word) in
        [(Some(secs(600)), 600, Expired), (None, 3600, Unreachable)]
    {
        let (start, mut asked) = (secs(1000), Vec::new());
        let (mut schedule, mut now) = (PollSchedule::new(time_left, start), start);
        let ended = loop {
            asked.push(now - start);
            match schedule.record(Unknown(Unreachable), now) {
                Continue(pause) => now += pause,
                Break(ended) => break ended,
            }
        };
        assert_eq!(ended, Unknown(last_word));
        assert!(asked.windows(2).all(|pair| (ms(250)..=secs(5)).contains(&(pair[1] - pair[0]))));
        let [.., before, last] = asked[..] else { panic!() };
        assert!(before >= secs(lasts) - ms(250) && last >= secs(lasts), "{before:?} {last:?}");
    }
}

#[test]
fn only_what_time_can_mend_is_asked_again_and_an_expired_ticket_can_still_be_found() {
    let record =
        |finding, left| PollSchedule::new(Some(secs(left)), secs(9)).record(finding, secs(9));
    assert_eq!(record(Unknown(StillRunning), 600), Continue(ms(250)));
    for why in [Expired, OtherDatabase, ServerChanged, Unproven, Refused] {
        assert_eq!(record(Unknown(why), 600), Break(Unknown(why)));
    }
    assert_eq!(record(Committed, 0), Break(Committed));
}

#[test]
fn questions_are_spaced_out_and_more_so_in_an_outage() {
    let (mut pace, now) = (Pace::default(), secs(9));
    assert_eq!([(); 3].map(|()| pace.book(now)), [ms(0), ms(20), ms(40)]);
    pace.record(Committed, now);
    assert_eq!(pace.book(now), ms(60));
    pace.record(Unknown(Unreachable), now);
    assert_eq!(pace.book(now), ms(330));
    assert_eq!([(); 2].map(|()| pace.book(secs(99))), [ms(0), ms(20)], "idle time is not saved up");
}

#[test]
fn each_unknown_answer_has_its_reason() {
    for (finding, why) in [
        (ledger(false, false), Expired),
        (xid(None, Lineage::Unbroken), Expired),
        (xid(Some("in progress"), Lineage::Unbroken), StillRunning),
        (xid(Some("committed"), Lineage::Interrupted), ServerChanged),
        (xid(Some("aborted"), Lineage::Foreign), OtherDatabase),
        (camo("committed", false, secs(15 * 60)), Expired),
        (camo("aborted", true, secs(1)), Unproven),
    ] {
        assert_eq!(finding, Unknown(why));
    }
}

#[test]
fn an_outage_is_logged_at_once_then_every_ten_seconds_and_its_end_once() {
    let mut outage = Outage::default();
    assert_eq!(outage.ended(secs(99)), None);
    let lines: Vec<_> = (100..125).filter_map(|at| outage.failed(secs(at))).collect();
    assert_eq!(lines, [(1, secs(0)), (10, secs(10)), (10, secs(20))]);
    assert_eq!([outage.ended(secs(125)), outage.ended(secs(126))], [Some(secs(25)), None]);
}

#[test]
fn a_node_that_flaps_gets_two_lines_in_ten_seconds() {
    let mut outage = Outage::default();
    let flap = |at| [outage.failed(ms(at)).is_some(), outage.ended(ms(at + 5)).is_some()];
    let logged: Vec<_> = (0..30_000).step_by(10).map(flap).filter(|l| l.contains(&true)).collect();
    assert_eq!(logged, [[true, true]; 3]);
}

#[test]
fn a_number_alone_is_no_sign_of_a_conflict() {
    assert!(shows_a_conflict("db error: ERROR: deadlock detected"));
    assert!(!shows_a_conflict("order 40001 does not exist"));
}

#[test]
fn only_a_full_server_spares_a_breaker_that_several_roles_share() {
    let policy = Policy::default();
    for (code, opens) in [("53300", false), ("57P03", true)] {
        let (mut bench, error) = (Bench::new(&policy), ServerError::new(code, "any text"));
        for _ in 0..10 {
            let mut call = bench.call(Effect::ReadOnly);
            let step = bench
                .fail(&mut call, AttemptFailure::of_shared_login(&policy, Cause::Server(&error)));
            assert!(matches!(step, Step::Sleep(_)), "{step:?}");
        }
        assert_eq!(bench.breaker.state(bench.now) != BreakerState::Closed, opens, "{code}");
    }
}
