//! `cancel-run`, `retry-run` and `signal-run`

use reliable_mq::Raw;
use reliable_mq::admin::StepKind;
use serde_json::json;

use super::Which;
use crate::commands::Context;
use crate::confirm::Author;
use crate::output::{Out, warn};
use crate::parse;
use crate::problem::Result;

#[derive(Clone, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    which: Which,
    #[command(flatten)]
    author: Author,
}

#[derive(Clone, clap::Args)]
pub(crate) struct SignalArgs {
    #[command(flatten)]
    which: Which,
    /// The signal's name
    signal: String,
    /// Its payload
    #[arg(value_name = "JSON", default_value = "null", value_parser = parse::json, allow_negative_numbers = true)]
    payload: String,
    #[command(flatten)]
    author: Author,
}

fn report(out: &Out, action: &str, Which { workflow, key }: &Which, sentence: &str) -> Result {
    let object = json!({ "action": action, "workflow": workflow, "key": key });
    out.result(object, &format!("Run {key:?} of {workflow:?} {sentence}."))
}

pub(crate) async fn cancel(Context { database, out }: &Context, args: Args) -> Result {
    let (which, by) = (&args.which, args.author.with_reason()?);
    database.admin().await?.cancel_run(&which.workflow, &which.key, &by).await?;
    report(out, "cancel-run", which, "starts no further step, and its compensations will run")
}

pub(crate) async fn retry(Context { database, out }: &Context, args: Args) -> Result {
    let (which, by) = (&args.which, args.author.with_reason()?);
    database.admin().await?.retry_run(&which.workflow, &which.key, &by).await?;
    report(out, "retry-run", which, "goes on from where it stopped")
}

pub(crate) async fn signal(Context { database, out }: &Context, args: SignalArgs) -> Result {
    let (which, by, payload) = (&args.which, args.author.with_reason()?, Raw::from(&*args.payload));
    let admin = database.admin().await?;
    let run = admin.run(&which.workflow, &which.key).await?;
    admin.signal_run(&which.workflow, &which.key, &args.signal, &payload, &by).await?;
    let waits = run.into_iter().flat_map(|run| run.waiting_for);
    let awaited: Vec<_> =
        waits.filter(|it| it.kind == StepKind::Signal).filter_map(|it| it.target).collect();
    if !awaited.is_empty() && !awaited.contains(&args.signal) {
        warn(&format!(
            "the run waits for {awaited:?}, so this signal stays for a later wait: check its name"
        ));
    }
    report(out, "signal-run", which, &format!("was sent the signal {:?}", args.signal))
}
