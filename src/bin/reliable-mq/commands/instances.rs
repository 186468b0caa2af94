//! `instances`

use reliable_mq::admin::InstanceInfo;

use super::Context;
use crate::output::human;
use crate::output::table::Column::{Number, Text, Wrapped};
use crate::output::table::{Table, Tone, cell};
use crate::problem::Result;

pub(super) async fn run(Context { database, out }: &Context) -> Result {
    let instances = database.admin().await?.instances().await?;
    out.rows(&instances, table, "No instance is consuming.")
}

fn table(instances: &[InstanceInfo]) -> Table {
    let row = |instance: &InstanceInfo| {
        let state = match instance.live {
            true => cell("live").tone(Tone::Good),
            false => cell(format!("lost {}", human::relative(instance.expires_at))).tone(Tone::Bad),
        };
        let names =
            instance.subscriptions.iter().map(|(topic, group)| format!("{topic} ({group})"));
        [
            cell(&instance.host),
            cell(instance.pid),
            state,
            cell(human::relative(instance.started_at)),
            cell(names.collect::<Vec<_>>().join(", ")),
        ]
    };
    let columns =
        [Text("HOST"), Number("PID"), Text("STATE"), Text("STARTED"), Wrapped("SUBSCRIPTIONS")];
    Table::new(columns, instances.iter().map(row))
}
