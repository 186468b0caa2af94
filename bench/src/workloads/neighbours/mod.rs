//! The waits of a quiet topic, alone and beside each kind of bad neighbour.

mod cases;
mod quiet;

use anyhow::Result;

pub use self::cases::crash;
use self::quiet::Quiet;
use super::{Contender, Workload};
use crate::contender::Goal;
use crate::designs::Design;
use crate::figures::{Figures, P99};

pub fn workload() -> Workload {
    let about = "commit to handler on a quiet topic with two groups, beside a bad neighbour";
    let beside = [
        contender("open-duplicates", cases::open_duplicates),
        contender("open-cancels", cases::open_cancels),
        contender("uncommitted", cases::uncommitted),
        contender("old-snapshot", cases::old_snapshot),
        contender("expired", cases::expired),
        contender("one-key", cases::one_key),
        contender("suspects", cases::suspects),
        contender("hung-batch", cases::hung_batch),
        contender("many-groups", cases::many_groups),
        contender("ordered-batch", cases::ordered_batch),
        contender("failing-settle", cases::failing_settle),
    ];
    let target = || Goal::AtMostOrTimes { unit: P99, limit: 150.0, times: 3.0, baseline: "alone" };
    Workload::new("neighbours", about, quiet::USUAL_MESSAGES)
        .with(contender("alone", async |quiet| quiet.measure().await))
        .with_all(beside.map(|contender| contender.goal(target())))
}

fn contender(
    name: &str,
    case: impl AsyncFn(&Quiet) -> Result<Figures> + Copy + 'static,
) -> Contender {
    Contender::new(name, move |trial| async move {
        let quiet = Quiet::open(trial).await?;
        let figures = case(&quiet).await?;
        quiet.library.stop().await?;
        Ok(figures)
    })
}
