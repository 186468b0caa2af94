//! `errors`

use reliable_mq::admin::ErrorGroup;

use super::Context;
use crate::filter::Scope;
use crate::output::human;
use crate::output::table::Column::{Number, Text, Wrapped};
use crate::output::table::{Table, Tone, cell, count, optional};
use crate::problem::Result;

pub(super) async fn run(Context { database, out }: &Context, scope: Scope) -> Result {
    let lots = scope.dead_by_error(database.admin().await?).await?;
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
