//! The list of workloads, and the words in which each names its contenders and targets.

mod batch;
mod bridge;
mod bulk;
mod crowded;
mod drain;
mod exactly_once;
mod flow;
mod groups;
mod idle;
mod instances;
mod keyed;
mod latency;
mod lateness;
mod limits;
pub mod memory;
mod ordered;
mod purge;
mod stats;

use anyhow::Result;
use futures_util::future::LocalBoxFuture;

use crate::report::Figures;
use crate::trial::{Size, Trial};

const MESSAGES: &str = "messages/s";
const TRANSACTIONS: &str = "transactions/s";

pub fn all() -> Vec<Workload> {
    vec![
        drain::workload(),
        flow::workload(),
        bulk::workload(),
        latency::busy(),
        latency::quiet(),
        lateness::workload(),
        idle::workload(),
        memory::many(),
        memory::large(),
        crowded::workload(),
        instances::fast(),
        instances::slow(),
        purge::workload(),
        groups::workload(),
        ordered::workload(),
        keyed::single(),
        keyed::bulk(),
        exactly_once::workload(),
        batch::workload(),
        bridge::outbound(),
        bridge::inbound(),
        limits::workload(),
        stats::workload(),
    ]
}

pub struct Workload {
    pub name: &'static str,
    pub about: &'static str,
    pub size: Size,
    pub contenders: Vec<Contender>,
}

impl Workload {
    fn new(name: &'static str, about: &'static str, messages: usize) -> Self {
        let size = Size { messages, payload_bytes: 256 };
        Self { name, about, size, contenders: Vec::new() }
    }

    fn with(mut self, contender: Contender) -> Self {
        self.contenders.push(contender);
        self
    }
}

type Run = Box<dyn Fn(Trial) -> LocalBoxFuture<'static, Result<Figures>>>;

pub struct Contender {
    pub name: &'static str,
    pub run: Run,
    pub goals: Vec<Goal>,
    divisor: usize,
}

pub enum Goal {
    Versus { baseline: &'static str, at_least: Option<f64> },
    AtMost { unit: &'static str, limit: f64 },
}

impl Contender {
    fn new<Fut>(name: &'static str, run: impl Fn(Trial) -> Fut + 'static) -> Self
    where
        Fut: Future<Output = Result<Figures>> + 'static,
    {
        Self {
            name,
            run: Box::new(move |trial| Box::pin(run(trial))),
            goals: Vec::new(),
            divisor: 1,
        }
    }

    /// Reports the ratio to another contender, and the least that it should be.
    fn versus(mut self, baseline: &'static str, at_least: impl Into<Option<f64>>) -> Self {
        let at_least = at_least.into();
        self.goals.push(Goal::Versus { baseline, at_least });
        self
    }

    fn at_most(mut self, limit: f64, unit: &'static str) -> Self {
        self.goals.push(Goal::AtMost { unit, limit });
        self
    }

    /// Gives a slow contender a tenth of the messages, or it would take most of the run.
    fn slow(self) -> Self {
        Self { divisor: 10, ..self }
    }

    pub fn share_of(&self, size: Size) -> Size {
        let messages = size.messages.div_ceil(self.divisor);
        Size { messages, ..size }
    }
}
