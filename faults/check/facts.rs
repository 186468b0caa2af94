//! A history, arranged for the rules.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::history::{CLOCK_STEP, Ending, Event, Fault, Letter, Outcome, Process, Record, Time};
use crate::traffic::{Group, Kind, Uid, has_new_shape};

#[derive(Debug)]
pub(super) struct Transaction<'a> {
    pub(super) kind: Kind,
    pub(super) letters: &'a [Letter],
    pub(super) process: Process,
    pub(super) began: Time,
    /// When it ended, what the producer was told, and the server's error.
    pub(super) ended: Option<(Time, Outcome, Option<u16>)>,
    pub(super) duplicates: &'a [Uid],
    /// Its row is in the ledger.
    pub(super) committed: bool,
}

impl Transaction<'_> {
    /// The messages that exist because of it.
    pub(super) fn stored(&self) -> impl Iterator<Item = &Letter> {
        self.letters
            .iter()
            .filter(|letter| self.committed && !self.duplicates.contains(&letter.uid))
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    pub(super) process: Process,
    pub(super) id: u64,
    pub(super) retries: u32,
    pub(super) began: Time,
    /// `None` if its process was killed.
    pub(super) finished: Option<Time>,
    pub(super) ok: bool,
    pub(super) failed: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Spell {
    pub(super) fault: Fault,
    pub(super) process: Option<Process>,
    pub(super) from: Time,
    pub(super) to: Time,
}

#[derive(Debug, Default)]
pub(super) struct Facts<'a> {
    pub(super) history: &'a [Record],
    pub(super) transactions: BTreeMap<u64, Transaction<'a>>,
    /// In order of time.
    pub(super) runs: HashMap<(Group, Uid), Vec<Run>>,
    /// In the order of their writing.
    pub(super) effects: BTreeMap<Group, Vec<Uid>>,
    /// The status of each row that is not done in the end.
    pub(super) left: HashMap<(Option<Group>, Uid), u8>,
    /// An admin closed these, or may have.
    pub(super) closed: HashSet<(Group, Uid)>,
    /// In the order that they began.
    pub(super) spells: Vec<Spell>,
    /// Each process of the new version, and since when it has been subscribed.
    pub(super) new_versions: Vec<(Process, Time)>,
    /// When each message that only those can decode was sent.
    pub(super) new_shapes: HashMap<Uid, Time>,
}

impl<'a> Facts<'a> {
    pub(super) fn gather(history: &'a [Record]) -> Self {
        let mut facts = Self { history, ..Self::default() };
        let (mut open, mut closes) = (HashMap::new(), HashMap::<_, i32>::new());
        for &Record(time, process, ref event) in history {
            match *event {
                Event::Sending { tx, kind, ref letters } => {
                    let (ended, duplicates, committed) = (None, &[][..], false);
                    let transaction = Transaction {
                        kind,
                        letters,
                        process,
                        began: time,
                        ended,
                        duplicates,
                        committed,
                    };
                    facts.transactions.insert(tx, transaction);
                    let new = letters
                        .iter()
                        .filter(|it| kind == Kind::Versioned && has_new_shape(it.uid));
                    facts.new_shapes.extend(new.map(|letter| (letter.uid, time)));
                }
                Event::Duplicates { tx, ref uids } => facts.change(tx, |tx| tx.duplicates = uids),
                Event::Ended { tx, outcome, error } => {
                    facts.change(tx, |tx| tx.ended = Some((time, outcome, error)))
                }
                Event::Ledger { ref txs } => {
                    txs.iter().for_each(|tx| facts.change(*tx, |tx| tx.committed = true))
                }
                Event::Began { run, group, uid, id, retries } => {
                    let runs = facts.runs.entry((group, uid)).or_default();
                    open.insert(run, ((group, uid), runs.len()));
                    runs.push(Run {
                        process,
                        id,
                        retries,
                        began: time,
                        finished: None,
                        ok: false,
                        failed: false,
                    });
                }
                Event::Finished { run, ending } => {
                    if let Some((message, index)) = open.remove(&run) {
                        let run = &mut facts.runs.entry(message).or_default()[index];
                        (run.finished, run.ok, run.failed) =
                            (Some(time), ending == Ending::Ok, ending == Ending::Failed);
                    }
                }
                Event::NewVersion => facts.new_versions.push((process, time)),
                Event::Closing { group, uid } => *closes.entry((group, uid)).or_default() += 1,
                Event::NotClosed { group, uid } => *closes.entry((group, uid)).or_default() -= 1,
                Event::Injected { fault, process, since } => {
                    facts.spells.push(Spell { fault, process, from: since, to: time });
                }
                Event::Effects { group, ref uids } => {
                    facts.effects.entry(group).or_default().extend(uids)
                }
                Event::Left { group, uid, status } => drop(facts.left.insert((group, uid), status)),
                _ => {}
            }
        }
        facts.spells.sort_by_key(|spell| spell.from);
        facts.closed = closes
            .into_iter()
            .filter(|(_, count)| *count > 0)
            .map(|(message, _)| message)
            .collect();
        facts
    }

    fn change(&mut self, tx: u64, change: impl FnOnce(&mut Transaction<'a>)) {
        self.transactions.get_mut(&tx).map(change);
    }

    pub(super) fn runs_of(&self, group: Group, uid: Uid) -> &[Run] {
        self.runs.get(&(group, uid)).map_or(&[], Vec::as_slice)
    }

    /// How far steps of the database's clock between two times may have moved a due time.
    pub(super) fn clock_doubt(&self, time: (Time, Time)) -> Time {
        self.struck(&[Fault::StepClock], 0, time).count() as Time * CLOCK_STEP
    }

    /// The faults of these kinds that touched a process between two times.
    pub(super) fn struck(
        &self,
        faults: &'a [Fault],
        process: Process,
        (from, to): (Time, Time),
    ) -> impl Iterator<Item = &Spell> {
        self.spells.iter().filter(move |spell| {
            faults.contains(&spell.fault)
                && spell.process.is_none_or(|victim| victim == process)
                && spell.from <= to
                && from <= spell.to
        })
    }
}
