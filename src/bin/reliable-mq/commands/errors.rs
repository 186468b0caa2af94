//! `errors`

use reliable_mq::admin::ErrorGroup;

use super::Context;
use crate::filter::FilterArgs;
use crate::output::table::Column::{Number, Text, Wrapped};
use crate::output::table::{Table, Tone, cell, count, optional};
use crate::output::{human, warn};
use crate::problem::Result;

pub(super) async fn run(Context { database, out }: &Context, args: FilterArgs) -> Result {
    let admin = database.admin().await?;
    let empty = if args.is_empty() { "There are no dead letters." } else { "No message matches." };
    let report = admin.errors(&args.resolve(admin).await?).await?;
    out.rows(&report.groups, table, if report.capped { "Nothing so far." } else { empty })?;
    if report.capped {
        warn("counting stopped before the oldest messages: narrow it with --topic or --until");
    } else if !report.groups.is_empty() {
        out.hint("Next: `show EXAMPLE`, then `resend` or `close` with --error 'part of the error'");
    }
    Ok(())
}

pub(super) fn table(lots: &[ErrorGroup]) -> Table {
    let columns = [
        Number("COUNT"),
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
