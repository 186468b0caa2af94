//! The faults, and when they strike. Each heals itself, and they overlap freely.

use std::time::Duration;

use clap::ValueEnum;
use futures_util::future::try_join_all;
use rustix::process::Signal;
use tokio::time::{Instant, sleep, sleep_until};

use crate::Options;
use crate::history::{CLOCK_STEP, Event, Fault, Process, SECOND, Time, now};
use crate::instance::Order;
use crate::stage::{CONSUMERS, Slot, Stage};

const ON_A_CLUSTER: [Fault; 2] = [Fault::KillWriter, Fault::SwitchWriter];
/// These would hide a leak, by starting its process anew.
const RESTARTS: [Fault; 4] =
    [Fault::KillInstance, Fault::AbortHandler, Fault::RollingRestart, Fault::KillServer];

/// Deals the faults from a shuffled deck, so that a short run meets each of them.
pub(crate) async fn run(stage: &Stage, options: &Options) -> anyhow::Result<()> {
    let mut rng = fastrand::Rng::with_seed(options.seed);
    let mut deck = Fault::value_variants().to_vec();
    deck.retain(|fault| match options.only.is_empty() {
        true => {
            ON_A_CLUSTER.contains(fault) == options.cluster.is_some()
                && !(options.soak && RESTARTS.contains(fault))
        }
        false => options.only.contains(fault),
    });
    let deal = std::iter::repeat_with(|| {
        rng.shuffle(&mut deck);
        deck.iter().map(|fault| (*fault, rng.fork())).collect::<Vec<_>>()
    });
    let (began, end) = (Instant::now(), Duration::from_secs(options.seconds));

    if options.cluster.is_some() {
        // One at a time, with room after each to see work resume.
        for (fault, rng) in deal.flatten() {
            sleep(Duration::from_secs(8)).await;
            if began.elapsed() >= end {
                break;
            }
            strike(stage, fault, rng).await?;
        }
        return Ok(());
    }
    let gap_ms = if options.soak { 2000..12_000 } else { 1000..3500 };
    let mut at = Duration::ZERO;
    let strikes = deal.flatten().map_while(|(fault, mut rng)| {
        at += Duration::from_millis(rng.u64(gap_ms.clone()));
        let due = began + at;
        (at < end).then_some(async move {
            sleep_until(due).await;
            strike(stage, fault, rng).await
        })
    });
    try_join_all(strikes).await?;
    sleep_until(began + end).await;
    Ok(())
}

/// Restarts vtgate and moves each shard's primary, in turn, with room after each to see work resume.
pub(crate) async fn on_shards(stages: &[Stage], options: &Options) -> anyhow::Result<()> {
    let mut deck = vec![(Fault::RestartVtgate, stages)];
    deck.extend(stages.chunks(1).map(|stage| (Fault::SwitchWriter, stage)));
    fastrand::Rng::with_seed(options.seed).shuffle(&mut deck);
    let end = Instant::now() + Duration::from_secs(options.seconds);
    // Each at least once, however short the run.
    let again = deck.iter().cycle().take_while(|_| Instant::now() < end);
    for &(fault, struck) in deck.iter().chain(again) {
        let shards =
            Vec::from_iter(struck.iter().filter_map(|stage| stage.database.shard.as_ref()));
        let since = announce(fault, None);
        match fault {
            Fault::RestartVtgate => shards[0].vitess.restart_vtgate().await?,
            _ => shards[0].switch_primary().await?,
        }
        for (stage, shard) in struck.iter().zip(shards) {
            shard.await_writable().await?;
            stage.recorder.record(Event::Writable);
            stage.recorder.record(Event::Injected { fault, process: None, since });
        }
        sleep(Duration::from_secs(8)).await;
    }
    Ok(())
}

async fn strike(stage: &Stage, fault: Fault, mut rng: fastrand::Rng) -> anyhow::Result<()> {
    let short = Duration::from_millis(rng.u64(500..3000));
    // Either side of the moment when others take over.
    let long = stage.stuck_timeout.mul_f64(0.5 + rng.f64() * 1.5);
    let database = &stage.database;
    match fault {
        Fault::ReadOnly
        | Fault::FreezeServer
        | Fault::StepClock
        | Fault::KillServer
        | Fault::KillWriter
        | Fault::SwitchWriter => {
            let (_turn, since) = (database.turn.lock().await, announce(fault, None));
            match fault {
                Fault::ReadOnly => {
                    database.writer().run("SET GLOBAL read_only = ON").await?;
                    sleep(short).await;
                    database.writer().run("SET GLOBAL read_only = OFF").await?;
                }
                Fault::FreezeServer => database.freeze(short + Duration::from_secs(3)).await,
                Fault::StepClock => {
                    database
                        .set_clock(if rng.bool() { 1 } else { -1 } * CLOCK_STEP / SECOND)
                        .await?;
                    sleep(short).await;
                    database.set_clock(0).await?;
                }
                Fault::KillServer => database.crash(short / 2).await?,
                _ => database.move_writer(fault == Fault::KillWriter, &stage.recorder).await?,
            }
            stage.recorder.record(Event::Injected { fault, process: None, since });
        }
        Fault::KillBroker => {
            let (mut broker, since) = (stage.broker.lock().await, announce(fault, None));
            broker.kill().await?;
            broker.start(&[]).await?;
            stage.recorder.record(Event::Injected { fault, process: None, since });
        }
        Fault::FullQueue | Fault::DeleteExchange => {
            let (broker, since) = (stage.broker.lock().await, announce(fault, None));
            match fault {
                Fault::FullQueue => broker.bind_full_queue(short).await?,
                _ => broker.delete_exchange().await?,
            }
            stage.recorder.record(Event::Injected { fault, process: None, since });
        }
        Fault::RollingRestart => {
            for slot in &stage.slots {
                strike_instance(stage, slot, fault, short).await?;
            }
        }
        Fault::BlockThreads => {
            let slot = &stage.slots[rng.usize(..CONSUMERS)];
            strike_instance(stage, slot, fault, stage.stuck_timeout * 3 / 2).await?;
        }
        Fault::SkewClock => {
            let first = rng.usize(..stage.slots.len());
            for (slot, seconds) in stage.slots.iter().cycle().skip(first).zip([3600, -3600]) {
                let instance = slot.take().await;
                let (process, since) =
                    (Some(instance.process()), announce(fault, Some(instance.process())));
                // It stays until the next skew.
                instance.skew(seconds)?;
                stage.recorder.record(Event::Injected { fault, process, since });
            }
        }
        _ => {
            let lasting = matches!(
                fault,
                Fault::FreezeInstance | Fault::SwallowConnections | Fault::Partition
            );
            // Only a consumer has a handler to abort or a claim to lose.
            let among =
                if lasting || fault == Fault::AbortHandler { CONSUMERS } else { stage.slots.len() };
            let slot = &stage.slots[rng.usize(..among)];
            strike_instance(stage, slot, fault, if lasting { long } else { short }).await?;
        }
    }
    Ok(())
}

async fn strike_instance(
    stage: &Stage,
    slot: &Slot,
    fault: Fault,
    time: Duration,
) -> anyhow::Result<()> {
    let mut instance = slot.take().await;
    let process = Some(instance.process());
    let since = announce(fault, process);
    match fault {
        Fault::KillInstance => {
            instance.signal(Signal::KILL)?;
            instance.end(Some(Signal::KILL)).await?;
        }
        Fault::AbortHandler => {
            instance.order(Order::Abort).await?;
            instance.end(Some(Signal::ABORT)).await?;
        }
        Fault::RollingRestart => instance.end(None).await?,
        Fault::FreezeInstance => {
            instance.signal(Signal::STOP)?;
            sleep(time).await;
            instance.signal(Signal::CONT)?;
        }
        Fault::BlockThreads => {
            instance.order(Order::Block(time)).await?;
            sleep(time).await;
        }
        Fault::ExhaustPool => {
            instance.order(Order::HoldPool(time * 2)).await?;
            sleep(time * 2).await;
        }
        Fault::DelayConnections | Fault::LoseCommitReplies => {
            match fault {
                Fault::DelayConnections => slot.weather.lock().delay = time / 20,
                _ => slot.weather.lock().loses_commit_replies = true,
            }
            sleep(time).await;
            let mut weather = slot.weather.lock();
            (weather.delay, weather.loses_commit_replies) = (Duration::ZERO, false);
        }
        Fault::SwallowConnections | Fault::Partition => {
            let silent = slot.weather.lock().silence(fault == Fault::Partition);
            sleep(time).await;
            // As TCP gives up on them in the end.
            silent.cut();
            if fault == Fault::Partition {
                slot.weather.lock().cut_all();
            }
        }
        _ => slot.weather.lock().cut_all(),
    }
    stage.recorder.record(Event::Injected { fault, process, since });
    if RESTARTS.contains(&fault) {
        instance.start().await?;
    }
    Ok(())
}

fn announce(fault: Fault, process: Option<Process>) -> Time {
    let whom = process.map_or(String::new(), |process| format!(" on process {process}"));
    eprintln!("{fault:?}{whom}");
    now()
}
