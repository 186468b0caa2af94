//! The command line.

use anyhow::{Result, bail, ensure};
use clap::builder::RangedU64ValueParser;
use clap::{ColorChoice, Parser};
use url::Url;

use crate::trial::Size;
use crate::workloads::{self, Workload};

/// Measures reliable-mq beside its baselines, in databases that it creates and drops.
#[derive(Parser)]
#[command(bin_name = "scripts/bench", after_help = catalogue(), color = ColorChoice::Never)]
pub struct Options {
    /// Workloads to run [default: all]
    workloads: Vec<String>,

    /// Rounds of each workload [default: 3, or 1 with --quick]
    #[arg(long, value_parser = positive())]
    rounds: Option<usize>,

    /// Messages a round, in place of the named workloads' own numbers
    #[arg(long, value_parser = positive(), requires = "workloads")]
    messages: Option<usize>,

    /// Bytes in each payload, in place of the named workloads' own sizes
    #[arg(long, value_parser = positive(), requires = "workloads")]
    payload: Option<usize>,

    /// Run only these contenders
    #[arg(long, value_name = "CONTENDER", value_delimiter = ',')]
    only: Vec<String>,

    /// One round, with a tenth of the messages
    #[arg(long)]
    quick: bool,

    /// The server, as an account with every privilege
    #[arg(long, env, hide_env_values = true)]
    pub database_url: Url,

    /// Act as the consumer process of the memory workloads
    #[arg(long, hide = true)]
    pub consume: Option<usize>,
}

impl Options {
    pub fn select(&self) -> Result<Vec<Workload>> {
        let mut chosen = workloads::all();
        for name in &self.workloads {
            if !chosen.iter().any(|workload| workload.name == name) {
                bail!("there is no workload '{name}'\n\n{}", catalogue());
            }
        }
        chosen.retain(|workload| allows(&self.workloads, workload.name));

        for name in &self.only {
            let mut contenders = chosen.iter().flat_map(|workload| &workload.contenders);
            ensure!(
                contenders.any(|contender| contender.name == name),
                "these workloads have no contender '{name}'\n\n{}",
                catalogue()
            );
        }
        chosen.retain_mut(|workload| {
            let contenders = &mut workload.contenders;
            contenders.retain(|contender| allows(&self.only, contender.name));
            !contenders.is_empty()
        });
        Ok(chosen)
    }

    pub fn rounds(&self) -> usize {
        self.rounds.unwrap_or(if self.quick { 1 } else { 3 })
    }

    pub fn size_of(&self, workload: &Workload) -> Size {
        let divisor = if self.quick { 10 } else { 1 };
        let messages = workload.size.messages.div_ceil(divisor);
        Size {
            messages: self.messages.unwrap_or(messages),
            payload_bytes: self.payload.unwrap_or(workload.size.payload_bytes),
        }
    }
}

fn allows(names: &[String], name: &str) -> bool {
    names.is_empty() || names.iter().any(|allowed| allowed == name)
}

fn positive() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..)
}

fn catalogue() -> String {
    let mut text = String::from("Workloads, with their contenders:\n");
    for workload in workloads::all() {
        let names: Vec<_> = workload.contenders.iter().map(|each| each.name).collect();
        text += &format!("  {:<15} {}\n", workload.name, workload.about);
        text += &format!("  {:<15} [{}]\n", "", names.join(", "));
    }
    text
}
