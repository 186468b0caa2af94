//! `push`

mod file;
mod route;
mod values;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::routing::get;
use reliable_mq::push::Endpoint;
use reliable_mq::{Config, Queue, Raw, Topic};
use serde_json::json;

use super::{Context, metrics};
use crate::output::Out;
use crate::parse;
use crate::problem::{Exit, Problem, Result};
use crate::serve::{Server, stop_requested};
use route::Route;

const DEFAULT_CONCURRENCY: usize = 10;
const EXAMPLES: &str = "\
Examples:
  reliable-mq push order.created --group billing --to http://localhost:8000/orders
  reliable-mq push --config routes.toml --listen 127.0.0.1:9465

Set RELIABLE_MQ_SECRET to sign requests as Standard Webhooks specifies. In a file, each route has its own `secret`.
A reply of 2xx means done, and 422 dead. 429 and 503 may give Retry-After. Anything else is retried.";

#[derive(Clone, clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(override_usage = "reliable-mq push [OPTIONS] <TOPIC> --group <GROUP> --to <URL>
       reliable-mq push [OPTIONS] --config <FILE>")]
#[command(mut_arg("topic", |topic| {
    topic.required(false).required_unless_present("config").requires("group").requires("to")
}))]
pub(crate) struct Args {
    #[command(flatten)]
    route: Option<Route>,
    /// A TOML file with a [[route]] table for each route
    #[arg(long, value_name = "FILE", conflicts_with = "route", help_heading = "Process options")]
    config: Option<PathBuf>,
    /// Only read the routes and print them, with no database
    #[arg(long, help_heading = "Process options")]
    check: bool,
    /// Serve /health and /metrics there
    #[arg(long, value_name = "HOST:PORT", help_heading = "Process options")]
    listen: Option<String>,
    /// How long running requests get after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SPAN", default_value = "25s", value_parser = parse::duration)]
    #[arg(help_heading = "Process options")]
    grace: Duration,
}

/// A route that has been read, and what its errors begin with.
struct Checked {
    place: String,
    route: Route,
    endpoint: Endpoint,
}

pub(super) async fn run(Context { database, out }: &Context, args: Args) -> Result {
    let routes = check(match &args.config {
        Some(path) => file::read(path)?,
        None => args.route.map(|route| (String::new(), route)).into_iter().collect(),
    })?;
    if args.check {
        return routes.iter().try_for_each(|route| print(out, "Would push", route));
    }
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();
    let mut config = Config::default();
    (config.concurrency, config.shutdown_grace) = (DEFAULT_CONCURRENCY, args.grace);
    let queue = Queue::with_config(database.pool().await?.clone(), config).await?;
    let stopping = queue.shutdown_on(stop_requested());

    let work = async {
        if let Some(address) = &args.listen {
            serve(out, address, queue.clone()).await?;
        }
        subscribe(&queue, &routes).await?;
        routes.iter().try_for_each(|route| print(out, "Pushing", route))?;
        std::future::pending().await
    };
    let result = tokio::select! {
        biased;
        () = stopping => Ok(()),
        result = work => result,
    };
    out.hint("Stopping once the running requests have ended");
    tokio::select! {
        () = queue.shutdown() => result,
        () = stop_requested() => Err(Exit::Interrupted.because("running requests will be repeated")),
    }
}

fn check(routes: Vec<(String, Route)>) -> Result<Vec<Checked>> {
    let mut checked: Vec<Checked> = Vec::new();
    for (place, route) in routes {
        let name = (&route.topic, &route.group);
        if checked.iter().any(|other| (&other.route.topic, &other.route.group) == name) {
            let text = "an earlier route has this topic and group: give each its own group";
            return Err(Exit::BadInput.because(text).at(&place));
        }
        route.check().map_err(|problem| problem.at(&place))?;
        let endpoint = route.endpoint().map_err(|problem| problem.at(&place))?;
        checked.push(Checked { place, route, endpoint });
    }
    Ok(checked)
}

async fn subscribe(queue: &Queue, routes: &[Checked]) -> Result {
    // All of a topic's groups come first, or the first to subscribe would take the backlog alone.
    let mut groups = BTreeMap::<&str, Vec<&str>>::new();
    for Checked { route, .. } in routes.iter().filter(|it| it.route.can_be_declared()) {
        groups.entry(&route.topic).or_default().push(&route.group);
    }
    for (topic, groups) in groups.into_iter().filter(|_| routes.len() > 1) {
        queue.declare(&Topic::<Raw>::parse(topic)?, groups).await?;
    }
    for Checked { place, route, endpoint } in routes {
        let start = async { Ok(route.subscription(queue)?.push(endpoint.clone()).await?) };
        start.await.map_err(|problem: Problem| problem.at(place))?;
    }
    Ok(())
}

fn print(out: &Out, verb: &str, Checked { route, endpoint, .. }: &Checked) -> Result {
    let (mut object, signed) = (json!(route), route.is_signed());
    (object["to"], object["signed"]) = (json!(endpoint.to_string()), json!(signed));
    let (topic, group) = (&route.topic, &route.group);
    let signed = if signed { "signed" } else { "unsigned" };
    out.result(object, &format!("{verb} {topic:?} in group {group:?} to {endpoint}, {signed}"))
}

/// It serves until the program ends, so a probe sees the shutdown.
async fn serve(out: &Out, address: &str, queue: Queue) -> Result {
    let health = get(async move || {
        let health = queue.health().await;
        let status = if health.healthy { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        (status, Json(health))
    });
    let (router, server) =
        (metrics::router()?.route("/health", health), Server::bind(address).await?);
    let url = format!("http://{}", server.address);
    server.spawn(router);
    out.result(json!({ "url": url }), &format!("Serving {url}/health and {url}/metrics"))
}
