//! The dashboard's main pages over HTTP, as the `reliable-mq` program serves them.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use ureq::Agent;
use url::Url;

use super::cli::{LARGE_TABLE, TO_SMALL};
use super::{Contender, Workload};
use crate::designs::TOPIC_NAME;
use crate::figures::{Figure, Figures, median_time};
use crate::tally::LONGEST_STALL;
use crate::trial::Trial;
use crate::{program, seed};

const PAGES: [(&str, &str); 6] = [
    ("ms overview", "/"),
    ("ms messages", "/messages"),
    ("ms list dead", "/messages?status=dead"),
    ("ms one message", "/messages/1"),
    ("ms search", "/search?q=no-such-key"),
    ("ms dead letters", "/dead"),
];

pub fn workload() -> Workload {
    Workload::new("dashboard", "the main pages, on a large and a small table", LARGE_TABLE)
        .needs("cli")
        .with(Contender::new("large", run).versus("small", None))
        .with(Contender::new("small", run).share(TO_SMALL))
}

async fn run(trial: Trial) -> Result<Figures> {
    seed::mixed(&trial).await?;
    let token = format!("{:032x}", fastrand::u128(..));
    let mut server = program::command(&trial.database, &["dashboard", "--listen", "127.0.0.1:0"])?
        .env("RELIABLE_MQ_TOKEN", &token)
        .spawn()?;
    let mut lines = BufReader::new(server.stdout.take().context("no output")?).lines();
    let line = lines.next_line().await?.context("the dashboard did not start")?;
    let started: Value = serde_json::from_str(&line)?;
    let base = Url::parse(started["url"].as_str().context("the dashboard gave no address")?)?;

    let config = Agent::config_builder().proxy(None).timeout_global(Some(LONGEST_STALL));
    let agent = Agent::from(config.build());
    let mut figures = Vec::new();
    for (unit, path) in PAGES {
        let url = base.join(path)?;
        // It blocks, but nothing else runs in this process meanwhile.
        let load = async || {
            let request =
                agent.get(url.as_str()).header("Authorization", format!("Bearer {token}"));
            let page = request.call().context(path)?.body_mut().read_to_string()?;
            ensure!(page.contains(TOPIC_NAME) || path.starts_with("/search"), "{path} is empty");
            Ok(())
        };
        figures.push(Figure::new(median_time(5, load).await?, unit));
    }
    server.kill().await?;
    Ok(figures)
}
