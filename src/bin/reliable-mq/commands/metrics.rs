//! `metrics`

use std::time::Duration;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use metrics_exporter_prometheus::PrometheusBuilder;
use serde_json::json;

use super::Context;
use crate::parse;
use crate::problem::{Exit, Result};
use crate::serve::Server;

const EXPOSITION: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to listen. Whoever can reach it sees the names of topics and groups
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:9464")]
    listen: String,
    /// How often to ask the database
    #[arg(long, value_name = "SPAN", default_value = "10s", value_parser = parse::duration)]
    interval: Duration,
}

pub(super) async fn run(Context { database, out }: &Context, args: Args) -> Result {
    let admin = database.admin().await?.clone();
    let recorder = PrometheusBuilder::new().install_recorder();
    let recorder = recorder.map_err(|error| Exit::Failed.because(error.to_string()))?;
    let page = get(async move || ([(CONTENT_TYPE, EXPOSITION)], recorder.render()));

    let server = Server::bind(&args.listen).await?;
    let url = format!("http://{}/metrics", server.address);
    out.result(json!({ "url": url }), &format!("Serving {url}"))?;
    tokio::select! {
        result = server.run(Router::new().route("/metrics", page)) => result,
        never = admin.export_metrics(args.interval) => match never {},
    }
}
