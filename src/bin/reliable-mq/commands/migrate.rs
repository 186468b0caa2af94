//! `migrate`

use serde_json::json;

use super::Context;
use crate::problem::Result;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print the SQL and connect to nothing
    #[arg(long)]
    print: bool,
}

pub(super) async fn run(Context { database, out }: &Context, args: Args) -> Result {
    match (args.print, out.json) {
        (true, true) => out.objects(&[json!({ "sql": reliable_mq::INIT_SQL })]),
        (true, false) => out.bytes(reliable_mq::INIT_SQL.as_bytes()),
        (false, _) => {
            reliable_mq::migrate(database.pool().await?).await?;
            let sentence = format!("The queue's tables in {} are current.", database.name()?);
            out.result(json!({ "action": "migrate" }), &sentence)
        }
    }
}
