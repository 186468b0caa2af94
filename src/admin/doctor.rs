//! Looking for what would keep a queue from working.

use sqlx::MySqlPool;

use super::{Admin, Finding, Level};
use crate::Error;

/// Checks the server, its durability settings, the account's privileges, the schema, and for topics
/// that nobody consumes and groups that nobody runs. It changes nothing.
///
/// It fails only if the database cannot be reached.
pub async fn doctor(pool: &MySqlPool) -> Result<Vec<Finding>, Error> {
    let admin = match Admin::new(pool.clone()).await {
        Ok(admin) => admin,
        Err(Error::Unsupported(text)) => {
            let check =
                if text.contains("table") || text.contains("schema") { "schema" } else { "server" };
            return Ok(vec![Finding { check, level: Level::Error, text }]);
        }
        Err(error) => return Err(error),
    };
    let findings = examine(&admin).await;
    admin.disconnect().await;
    findings
}

async fn examine(admin: &Admin) -> Result<Vec<Finding>, Error> {
    let mut findings = Vec::new();
    let mut report = |check: &'static str, level: Level, problems: Vec<String>, fine: &str| {
        if problems.is_empty() {
            findings.push(Finding { check, level: Level::Ok, text: fine.into() });
        }
        findings.extend(problems.into_iter().map(|text| Finding { check, level, text }));
    };

    let variables = admin.store.durability().await?;
    let get = |name: &str| variables.get(name).map_or("", String::as_str);
    let read_only = (get("read_only") != "OFF")
        .then(|| "the server is read-only: connect to the primary".into());
    report(
        "server",
        Level::Error,
        read_only.into_iter().collect(),
        &format!("{} is supported", get("version")),
    );

    let mut lax = vec!["innodb_flush_log_at_trx_commit", "sync_binlog"];
    lax.retain(|name| get(name) != "1" && (*name != "sync_binlog" || get("log_bin") == "ON"));
    let lax = lax
        .iter()
        .map(|name| format!("{name} is {}, so a crash can lose commits: set it to 1", get(name)));
    report("durability", Level::Warning, lax.collect(), "every commit is synced to disk");
    report("schema", Level::Error, Vec::new(), "the tables are current");

    let missing = admin.store.missing_privileges().await?;
    let can_read = !missing.iter().any(|privilege| privilege.starts_with("SELECT"));
    let lacks = (!missing.is_empty())
        .then(|| format!("the account lacks {}: grant them", missing.join(", ")));
    report(
        "privileges",
        Level::Error,
        lacks.into_iter().collect(),
        "the account has all that it needs",
    );

    if can_read {
        let (mut topics, mut groups) = (Vec::new(), Vec::new());
        for stats in admin.stats().await? {
            let (topic, waiting) = (&stats.topic, stats.ready + stats.delayed + stats.blocked);
            match &stats.group {
                None => topics.push(format!("nobody consumes {topic:?}, with {waiting} waiting: check its name")),
                Some(group) if stats.instances == 0 => groups.push(format!(
                    "nobody runs group {group:?} of {topic:?}, with {waiting} waiting: start it or remove it"
                )),
                Some(group) if stats.paused || stats.topic_paused => {
                    groups.push(format!("group {group:?} of {topic:?} is paused, with {waiting} waiting"));
                }
                Some(_) => {}
            }
        }
        report("topics", Level::Warning, topics, "every topic has a group");
        report("groups", Level::Warning, groups, "every group is running");
    }
    Ok(findings)
}
