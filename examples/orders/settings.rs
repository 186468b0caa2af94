//! The command line and the environment.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};

pub(super) struct Settings {
    pub(super) address: SocketAddr,
    pub(super) token: Option<String>,
    pub(super) broker: Option<String>,
    /// Each is `None` if that service does not run here on a database of its own.
    pub(super) orders_database: Option<String>,
    pub(super) points_database: Option<String>,
}

impl Settings {
    pub(super) fn read(arguments: &[String]) -> Result<Self> {
        let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
        let (orders, points, broker) = match arguments[..] {
            [] => (true, true, true),
            ["--only", "orders"] => (true, false, true),
            ["--only", "points"] => (false, true, true),
            ["--no-broker"] => (true, false, false),
            _ => bail!("usage: orders [--only orders | --only points | --no-broker]"),
        };
        let host = variable("LISTEN_ON").unwrap_or("127.0.0.1".into());
        let host: IpAddr = host.parse().context("LISTEN_ON is not an IP address")?;
        let port = variable("PORT").map_or(Ok(8080), |port| port.parse());
        let token = variable("ADMIN_TOKEN");
        ensure!(host.is_loopback() || token.is_some(), "set ADMIN_TOKEN to listen beyond loopback");
        ensure!(
            token.as_ref().is_none_or(|token| token.bytes().all(|byte| byte.is_ascii_graphic())),
            "ADMIN_TOKEN must be ASCII with no spaces"
        );
        let needed = |needed: bool, name| {
            needed.then(|| variable(name).with_context(|| format!("{name} is not set"))).transpose()
        };
        Ok(Self {
            address: SocketAddr::new(host, port.context("PORT is not a port number")?),
            token,
            broker: needed(broker, "AMQP_URL")?,
            orders_database: needed(orders, "DATABASE_URL")?,
            points_database: needed(points, "POINTS_DATABASE_URL")?,
        })
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
