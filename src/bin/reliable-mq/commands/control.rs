//! `pause`, `resume` and `remove-group`

use reliable_mq::Error;
use serde_json::json;

use super::Context;
use crate::confirm::{Author, confirm};
use crate::output::human::counted;
use crate::output::{progress, warn};
use crate::problem::{Exit, Result};

#[derive(clap::Args)]
pub(crate) struct PauseArgs {
    /// The topic
    topic: String,
    /// Only this group of it
    #[arg(short, long)]
    group: Option<String>,
    #[command(flatten)]
    author: Author,
}

#[derive(clap::Args)]
pub(crate) struct RemoveArgs {
    /// The topic
    topic: String,
    /// The group
    #[arg(short, long)]
    group: String,
    /// Close its unfinished messages and end its subscriptions, where it would be refused
    #[arg(long)]
    force: bool,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    author: Author,
}

fn name(topic: &str, group: Option<&str>) -> String {
    match group {
        Some(group) => format!("group {group:?} of topic {topic:?}"),
        None => format!("topic {topic:?}"),
    }
}

pub(super) async fn pause(Context { database, out }: &Context, args: PauseArgs) -> Result {
    let (topic, group, by) = (&args.topic, args.group.as_deref(), args.author.with_reason()?);
    database.admin().await?.pause(topic, group, &by).await?;
    let sentence =
        format!("Paused {}. Running messages finish, and sending goes on.", name(topic, group));
    out.result(json!({ "action": "pause", "topic": topic, "group": group }), &sentence)
}

pub(super) async fn resume(Context { database, out }: &Context, args: PauseArgs) -> Result {
    let (topic, group, by) = (&args.topic, args.group.as_deref(), args.author.with_reason()?);
    let admin = database.admin().await?;
    admin.resume(topic, group, &by).await?;
    if group.is_none() {
        let all = admin.stats().await.unwrap_or_default();
        for stats in all.iter().filter(|stats| stats.topic == *topic && stats.paused) {
            warn(&format!(
                "{} is still paused: resume it with --group",
                name(topic, stats.group.as_deref())
            ));
        }
    }
    let sentence = format!("Resumed {}.", name(topic, group));
    out.result(json!({ "action": "resume", "topic": topic, "group": group }), &sentence)
}

pub(super) async fn remove_group(Context { database, out }: &Context, args: RemoveArgs) -> Result {
    let (topic, group, by) = (&args.topic, &args.group, args.author.with_reason()?);
    let (admin, name) = (database.admin().await?, name(topic, Some(group)));
    if !args.yes {
        let also = if args.force { ", closing its unfinished messages" } else { "" };
        confirm(&format!("remove {name} from {} for good{also}", database.name()?))?;
    }
    let spinner = progress::bar(None).with_message("Removing");
    let closed = match admin.remove_group(topic, group, args.force, &by).await {
        Err(Error::Refused(text)) => Err(Exit::Refused.because(format!("{text} with --force")))?,
        result => result?,
    };
    drop(spinner);
    let sentence = format!("Removed {name}, and closed {}.", counted(closed, "message"));
    out.result(
        json!({ "action": "remove-group", "topic": topic, "group": group, "closed": closed }),
        &sentence,
    )
}
