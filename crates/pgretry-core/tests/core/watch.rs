//! What counts as evidence that a node or a link has gone.

use std::time::Duration;

use pgretry_core::Policy;
use pgretry_core::watch::*;

use crate::support::{ms, secs};

const OLD: Identity = Identity { system: 7, started: 100, timeline: Some(1) };
const NEW: Identity = Identity { system: 7, started: 200, timeline: Some(2) };
const STANDBY: Identity = Identity { timeline: None, ..NEW };
const PID: u32 = 42;

fn sighting(identity: Identity) -> Sighting {
    let is_standby = identity.timeline.is_none();
    Sighting { is_standby, accepts_writes: !is_standby, identity: Some(identity) }
}

fn see(survey: &mut Survey, node: usize, identity: Identity, at: Duration) -> Findings {
    survey.saw(node, &sighting(identity), at, at);
    survey.take_findings()
}

/// Node 0 was the primary at 1 s.
fn survey() -> Survey {
    let mut survey = Survey::new(2, &Policy::default());
    assert_eq!(see(&mut survey, 0, OLD, secs(1)), Findings::default());
    survey
}

fn known(server: Identity) -> Link {
    Link { node: 0, opened: secs(2), backend: Some((server, PID)) }
}

const POOLED: Link = Link { node: 0, opened: secs(2), backend: None };

fn stay_silent(survey: &mut Survey, from: u64, to: u64) {
    for second in from..=to {
        survey.is_unanswered(0, secs(second));
    }
}

#[test]
fn a_later_timeline_rules_out_the_old_primarys_connections() {
    let mut survey = survey();
    see(&mut survey, 1, STANDBY, secs(3));
    assert_eq!(survey.rules_out(&known(OLD)), None);

    let findings = see(&mut survey, 1, NEW, secs(4));

    assert_eq!((findings.has_writer, findings.promoted), (true, Some(1)));
    assert_eq!(survey.rules_out(&known(OLD)), Some(Departure::Replaced));
    assert_eq!(survey.rules_out(&POOLED), None, "both addresses may lead to the new primary");
    stay_silent(&mut survey, 4, 5);
    assert_eq!(survey.rules_out(&POOLED), Some(Departure::Replaced));
}

#[test]
fn a_node_that_is_met_already_promoted_waits_until_the_primary_stops_answering() {
    let mut survey = survey();
    assert_eq!(see(&mut survey, 1, NEW, secs(3)), Findings::default());
    assert!(survey.is_outdated(&sighting(NEW)) && survey.rules_out(&known(OLD)).is_none());

    stay_silent(&mut survey, 3, 5);

    assert_eq!(survey.take_findings().promoted, Some(1));
    assert_eq!(survey.rules_out(&known(OLD)), Some(Departure::Replaced));
}

#[test]
fn a_second_primary_gets_the_work_only_after_a_demotion_or_a_window() {
    for is_demoted in [true, false] {
        let mut survey = survey();
        see(&mut survey, 1, NEW, secs(3));
        assert_eq!(see(&mut survey, 0, OLD, secs(4)).rival, Some(1));
        survey.missed(0, secs(5), secs(5));
        assert_eq!(see(&mut survey, 1, NEW, secs(6)).promoted, None);

        let findings = if is_demoted {
            see(&mut survey, 0, Identity { timeline: None, ..OLD }, secs(7))
        } else {
            see(&mut survey, 1, NEW, secs(66))
        };
        assert_eq!(findings.promoted, Some(1));
    }
}

#[test]
fn a_read_only_copy_does_not_succeed_a_primary_that_accepts_writes() {
    let mut survey = survey();
    see(&mut survey, 1, STANDBY, secs(2));
    survey.saw(1, &Sighting { accepts_writes: false, ..sighting(NEW) }, secs(3), secs(3));
    assert!(survey.is_primary(0) && survey.rules_out(&known(OLD)).is_none());
}

#[test]
fn of_two_primaries_that_one_search_meets_the_later_timeline_wins() {
    let mut survey = Survey::new(2, &Policy::default());
    survey.saw(0, &sighting(OLD), secs(1), secs(2));
    survey.saw(1, &sighting(NEW), secs(1), secs(3));
    assert!(survey.is_primary(1) && survey.is_outdated(&sighting(OLD)));
}

#[test]
fn another_start_time_alone_rules_out_nothing() {
    let mut survey = survey();
    let copy = Identity { started: 300, ..OLD };
    assert_eq!(see(&mut survey, 0, copy, secs(3)), Findings::default());
    assert_eq!([survey.rules_out(&known(OLD)), survey.rules_out(&POOLED)], [None; 2]);
    let waiting = (known(OLD), Awaiting::Ready);
    assert_eq!(verdict(&survey, waiting, copy, |_| None), Some((Departure::BackendGone, 33)));
}

#[test]
fn a_failover_that_nobody_noticed_rules_out_no_pooled_connection() {
    let mut survey = survey();
    see(&mut survey, 0, NEW, secs(3));
    assert_eq!(survey.rules_out(&POOLED), None);
    assert_eq!(survey.rules_out(&known(OLD)), Some(Departure::Replaced));
}

#[test]
fn connections_from_before_an_address_changed_are_ruled_out() {
    let restarted = Identity { started: 300, ..OLD };
    for successor in [NEW, restarted] {
        let mut survey = survey();
        survey.missed(0, secs(3), secs(3));
        assert!(see(&mut survey, 0, successor, secs(5)).has_writer);
        assert_eq!(survey.rules_out(&POOLED), Some(Departure::Replaced));
        assert_eq!(survey.rules_out(&known(OLD)), Some(Departure::Replaced));
        assert_eq!(survey.rules_out(&Link { opened: secs(4), ..POOLED }), None);
    }
}

#[test]
fn a_standby_that_is_promoted_keeps_its_connections() {
    let mut survey = survey();
    see(&mut survey, 0, STANDBY, secs(3));
    see(&mut survey, 0, NEW, secs(4));
    assert_eq!(survey.rules_out(&known(STANDBY)), None);
}

#[test]
fn an_earlier_timeline_is_refused_while_a_better_node_may_return() {
    let mut survey = survey();
    see(&mut survey, 1, STANDBY, secs(2));
    see(&mut survey, 1, NEW, secs(3));
    assert_eq!(see(&mut survey, 0, OLD, secs(4)).outdated, Some(0));
    see(&mut survey, 0, OLD, secs(1000));
    assert!(survey.is_outdated(&sighting(OLD)), "the better node has not been missed");

    survey.missed(1, secs(1001), secs(1001));
    see(&mut survey, 0, OLD, secs(1002));
    see(&mut survey, 0, OLD, secs(1061));
    assert!(survey.is_outdated(&sighting(OLD)));

    let findings = see(&mut survey, 0, OLD, secs(1062));
    assert_eq!((findings.readmitted, findings.has_writer), (Some(0), true));
    assert!(
        survey.is_primary(0) && survey.rules_out(&Link { opened: secs(1063), ..POOLED }).is_none()
    );
}

#[test]
fn another_cluster_behind_the_same_address_is_used_at_once() {
    let mut survey = survey();
    see(&mut survey, 0, NEW, secs(3));
    let other = Identity { system: 8, ..OLD };
    assert_eq!(see(&mut survey, 0, other, secs(4)), Findings::default());
    assert!(survey.is_primary(0) && !survey.is_outdated(&sighting(other)));
}

#[test]
fn a_late_answer_does_not_undo_a_newer_one() {
    let mut survey = survey();
    see(&mut survey, 0, NEW, secs(5));
    survey.saw(0, &sighting(OLD), secs(3), secs(6));
    survey.missed(0, secs(4), secs(6));
    assert!(survey.is_primary(0));
}

#[test]
fn silence_must_be_unbroken_and_lasts_longer_where_there_is_no_other_writer() {
    let mut survey = survey();
    stay_silent(&mut survey, 10, 39);
    survey.heard(0);
    stay_silent(&mut survey, 40, 69);
    stay_silent(&mut survey, 80, 109);
    assert_eq!(survey.rules_out(&POOLED), None);
    stay_silent(&mut survey, 110, 110);
    assert_eq!(survey.rules_out(&POOLED), Some(Departure::NodeSilent));

    let mut survey = Survey::new(2, &Policy::default());
    let without_timelines = Sighting { identity: None, ..sighting(OLD) };
    for second in 10..=20 {
        assert_eq!(survey.rules_out(&POOLED), None);
        survey.saw(1, &without_timelines, secs(second), secs(second));
        survey.is_unanswered(0, secs(second));
    }
    assert_eq!(survey.rules_out(&POOLED), Some(Departure::NodeSilent));
}

#[test]
fn a_standby_is_what_the_user_meant_unless_its_address_led_to_a_primary_lately() {
    let mut survey = survey();
    see(&mut survey, 0, STANDBY, secs(10));
    see(&mut survey, 1, STANDBY, secs(10));
    let expects = |node, at| survey.expects_primary(node, secs(at));
    assert_eq!([expects(0, 69), expects(0, 70), expects(1, 11)], [true, false, false]);
}

/// When work that began to wait at 2 s leaves, if `server` shows this backend at each second.
fn verdict(
    survey: &Survey,
    (link, awaiting): (Link, Awaiting),
    server: Identity,
    backend: impl Fn(Duration) -> Option<Backend>,
) -> Option<(Departure, u64)> {
    let mut wait = Wait::new(link, awaiting, secs(2));
    (3..100).find_map(|second| {
        let at = secs(second);
        let backends = Vec::from_iter(backend(at - secs(2)));
        let activity = Activity { server, asked: at, answered: at, backends };
        wait.judge(survey, Some(&activity)).zip(Some(second))
    })
}

fn in_state(state: BackendState) -> impl Fn(Duration) -> Option<Backend> {
    move |age| Some(Backend { pid: PID, state, state_age: age, transaction_age: Some(age) })
}

#[test]
fn a_known_backend_is_given_up_only_if_it_is_gone_or_idle() {
    use BackendState::*;
    let survey = survey();
    let ready = (known(OLD), Awaiting::Ready);
    assert_eq!(verdict(&survey, ready, OLD, |_| None), Some((Departure::BackendGone, 4)));
    assert_eq!(verdict(&survey, ready, OLD, in_state(Idle)), Some((Departure::LinkSilent, 13)));
    for state in [Active, AwaitingStandby, Hidden] {
        assert_eq!(verdict(&survey, ready, OLD, in_state(state)), None);
    }
    assert_eq!(verdict(&survey, (known(OLD), Awaiting::Progress), OLD, in_state(Idle)), None);
    let on_standby = (known(Identity { started: 5, ..STANDBY }), Awaiting::Ready);
    assert_eq!(verdict(&survey, on_standby, STANDBY, |_| None), None, "another standby answered");
}

#[test]
fn pooled_work_is_given_up_only_if_no_backend_can_be_its_own() {
    use BackendState::*;
    let mut survey = survey();
    let gone = |second| Some((Departure::BackendGone, second));
    let (work, commit) = ((POOLED, Awaiting::Transaction(secs(2))), (POOLED, Awaiting::Commit));
    let outside = (POOLED, Awaiting::Progress);
    let busy = |_| in_state(Active)(ms(5));
    assert_eq!(verdict(&survey, work, OLD, in_state(Idle)), None);
    assert_eq!(verdict(&survey, work, OLD, busy), gone(13));
    assert_eq!(verdict(&survey, commit, OLD, in_state(AwaitingStandby)), None);
    assert_eq!(verdict(&survey, commit, OLD, in_state(Idle)), gone(13));
    assert_eq!(verdict(&survey, outside, OLD, |_| None), None);

    see(&mut survey, 0, NEW, secs(3));
    assert_eq!(verdict(&survey, outside, NEW, in_state(Active)), None);
    assert_eq!(verdict(&survey, outside, NEW, busy), gone(4));
}
