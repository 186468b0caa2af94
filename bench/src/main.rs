//! Measures reliable-mq beside the per-row design and bare SQL. Run it with `scripts/bench`.

mod broker;
mod database;
mod designs;
mod options;
mod order;
mod report;
mod rounds;
mod tally;
mod trial;
mod workloads;

use anyhow::Result;
use clap::Parser;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::database::Server;
use crate::options::Options;

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    if let Ok(filter) = std::env::var("RUST_LOG") {
        let log = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
        let filter: Targets = filter.parse()?;
        tracing_subscriber::registry().with(log).with(filter).init();
    }
    if let Some(messages) = options.consume {
        return workloads::memory::consume(&options.database_url, messages).await;
    }

    let workloads = options.select()?;
    let server = Server::connect(&options.database_url).await?;
    println!("{}", server.describe().await?);
    for workload in &workloads {
        let size = options.size_of(workload);
        let results = rounds::run(&server, workload, size, options.rounds()).await?;
        report::print(workload, size, &results);
    }
    Ok(())
}
