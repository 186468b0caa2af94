//! Second runs and retries, which need a reason.

use super::*;

#[test]
fn a_second_run_beside_a_blocked_one_is_a_duplicate() {
    let began = Event::Began { run: 500, group: Group::Plain, uid: 1, id: 1, retries: 0 };
    let blocked = Story::new().send(1, 1, Kind::Plain).at(10, began);
    let blocked = blocked.at(18, Event::Finished { run: 500, ending: Ending::Ok });
    let blocked = blocked.fault(Fault::BlockThreads, Some(1), 10, 18);
    blocked.clone().shows(&[]);
    blocked.run(16, 2, Group::Plain, 1).shows(&[UnexplainedDuplicate]);
}

#[test]
fn a_duplicate_needs_a_fault_of_the_right_kind_process_and_time() {
    let twice = Story::new().send(1, 1, Kind::Plain).run(10, 1, Group::Plain, 1).run(
        60,
        2,
        Group::Plain,
        1,
    );
    let with = |fault, process, from, to| twice.clone().fault(fault, process, from, to);
    with(Fault::KillInstance, Some(1), 12, 12).shows(&[]);
    with(Fault::ReadOnly, None, 11, 30).fault(Fault::RollingRestart, Some(1), 28, 29).shows(&[]);

    for unexplained in [
        twice.clone(),
        with(Fault::KillInstance, Some(2), 12, 12),
        with(Fault::KillInstance, Some(1), 30, 30),
        with(Fault::SkewClock, Some(1), 10, 12),
        with(Fault::StepClock, None, 10, 60),
        with(Fault::BlockThreads, Some(1), 10, 60),
        with(Fault::RollingRestart, Some(1), 11, 12),
        with(Fault::KillServer, None, 10, 20),
    ] {
        unexplained.shows(&[UnexplainedDuplicate]);
    }
}

#[test]
fn only_a_failure_uses_a_retry() {
    let sent = Story::new().send(1, 1, Kind::Plain);
    let retried = |story: Story| story.try_run(5, 1, (Group::Plain, 1), 1, Ending::Ok);
    retried(sent.clone().try_run(2, 1, (Group::Plain, 1), 0, Ending::Failed)).shows(&[]);
    retried(sent.clone().try_run(2, 1, (Group::Plain, 1), 0, Ending::Spared)).shows(&[RetryUsed]);
    retried(sent).shows(&[RetryUsed]);
    Story::new().at(2, Event::ForwardRetried { uid: 906 }).shows(&[RetryUsed]);
}
