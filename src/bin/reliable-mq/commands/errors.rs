//! `errors`

use reliable_mq::admin::ErrorGroup;

use super::Context;
use crate::output::human;
use crate::output::table::Column::{Number, Text, Wrapped};
use crate::output::table::{Table, Tone, cell, count, optional};
use crate::problem::Result;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Only this topic
    #[arg(short, long)]
    topic: Option<String>,
    /// Only this group
    #[arg(short, long)]
    group: Option<String>,
}

pub(super) async fn run(Context { database, out }: &Context, args: Args) -> Result {
    let mut lots = database.admin().await?.dead_by_error().await?;
    lots.retain(|lot| args.topic.as_ref().is_none_or(|topic| *topic == lot.topic));
    lots.retain(|lot| args.group.is_none() || args.group == lot.group);
    out.rows(&lots, table, "There are no dead letters.")?;
    if !lots.is_empty() {
        out.hint("Next: `show EXAMPLE`, then `resend` or `close` with --error 'part of the error'");
    }
    Ok(())
}

fn table(lots: &[ErrorGroup]) -> Table {
    let columns = [
        Number("DEAD"),
        Text("TOPIC"),
        Text("GROUP"),
        Text("LATEST"),
        Number("EXAMPLE"),
        Wrapped("ERROR"),
    ];
    let row = |lot: &ErrorGroup| {
        [
            count(lot.count, Tone::Bad),
            cell(&lot.topic),
            optional(lot.group.as_ref()),
            cell(human::relative(lot.latest)),
            cell(lot.example),
            cell(&lot.pattern),
        ]
    };
    Table::new(columns, lots.iter().map(row))
}
