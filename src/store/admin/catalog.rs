//! Which topics, groups and lanes there are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::columns::{IN_LISTED_LANE, lane_table, name};
use crate::records::{Filter, Phase};
use crate::store::lane::{INDEX_ORDER, ONE_ROW};
use crate::store::sql::{get, join, literal};
use crate::store::{GroupId, KEEPER, Lane, Result, State, Store};

#[derive(Debug, Default)]
pub(crate) struct Catalog {
    pub(crate) topics: BTreeMap<Arc<str>, TopicEntry>,
}

#[derive(Debug, Default)]
pub(crate) struct TopicEntry {
    pub(crate) paused: bool,
    pub(crate) groups: Vec<GroupEntry>,
}

#[derive(Debug)]
pub(crate) struct GroupEntry {
    pub(crate) id: GroupId,
    pub(crate) name: String,
    pub(crate) paused: bool,
    /// It stays listed while it has done or closed messages.
    pub(crate) removed: bool,
}

impl Catalog {
    /// The lanes in which messages that match the filter's topic, group and status can be.
    pub(crate) fn lanes(&self, filter: &Filter) -> Vec<Lane> {
        let wanted = |state: &State| {
            let in_phase = filter
                .phase
                .is_none_or(|phase| (phase == Phase::Blocked) == (*state == State::Blocked));
            in_phase
                && filter.implied_status().is_none_or(|status| state.statuses().contains(&status))
                && (!filter.callback_given_up || *state == State::CallbackGivenUp)
        };
        let states: Vec<State> = State::ALL.into_iter().filter(wanted).collect();
        let mut lanes = Vec::new();
        for (topic, entry) in &self.topics {
            let named =
                |group: &&GroupEntry| filter.group.as_ref().is_none_or(|name| *name == group.name);
            let mut groups: Vec<GroupId> =
                entry.groups.iter().filter(named).map(|group| group.id).collect();
            if filter.topic.as_deref().is_some_and(|name| name != &**topic)
                || (filter.group.is_some() && groups.is_empty())
            {
                continue;
            }
            groups.push(GroupId::NONE);
            for group in groups {
                let possible =
                    states.iter().filter(|state| state.is_possible(group != GroupId::NONE));
                lanes.extend(possible.map(|state| Lane::new(topic, group, *state)));
            }
        }
        lanes
    }

    pub(crate) fn group_name(&self, topic: &str, id: GroupId) -> Option<&str> {
        let group = self.topics.get(topic)?.groups.iter().find(|group| group.id == id)?;
        Some(&*group.name).filter(|name| *name != KEEPER)
    }

    pub(crate) fn group(&self, topic: &str, name: &str) -> Option<&GroupEntry> {
        self.topics.get(topic)?.groups.iter().find(|group| group.name == name && !group.removed)
    }
}

impl Store {
    /// Every topic that has a message, a group or a pause.
    pub(crate) async fn catalog(&self) -> Result<Catalog> {
        let (mut catalog, mut known) = (Catalog::default(), BTreeSet::<Vec<u8>>::new());
        let sql = "SELECT topic, id, name, paused, removed > 0 AS is_removed FROM mq_group
            UNION ALL SELECT topic, 0, '', 1, 0 FROM mq_paused_topic ORDER BY name";
        for row in self.query(sql.into()).await? {
            known.insert(get(&row, "topic")?);
            let entry = catalog.topics.entry(name(&row, "topic")?.into()).or_default();
            match GroupId(get(&row, "id")?) {
                GroupId::NONE => entry.paused = true,
                id => entry.groups.push(GroupEntry {
                    id,
                    name: name(&row, "name")?,
                    paused: get(&row, "paused")?,
                    removed: get(&row, "is_removed")?,
                }),
            }
        }

        let starts = known.into_iter().chain([Vec::new()]).map(|topic| (">", topic));
        for topic in self.hop_topics(starts.collect(), |_| true).await? {
            catalog.topics.entry(crate::records::name::name(&topic).into()).or_default();
        }
        Ok(catalog)
    }

    /// The `wanted` topics of messages that come next after any of `starts`, or after one of those in
    /// turn. Each start has its comparison. It hops through the index, where DISTINCT could read all of it.
    pub(in crate::store) async fn hop_topics(
        &self,
        mut starts: Vec<(&'static str, Vec<u8>)>,
        wanted: impl Fn(&[u8]) -> bool,
    ) -> Result<BTreeSet<Vec<u8>>> {
        let after = starts.iter().filter(|(comparison, _)| *comparison == ">");
        let mut started: BTreeSet<Vec<u8>> = after.map(|(_, topic)| topic.clone()).collect();
        let mut found = BTreeSet::new();
        while !starts.is_empty() {
            let hops = starts.split_off(starts.len().saturating_sub(500));
            let hop = |(comparison, topic): (&str, Vec<u8>)| {
                format!(
                    "SELECT MIN(topic) FROM mq_message WHERE topic {comparison} {}",
                    literal(topic)
                )
            };
            for row in self.query(join(hops.into_iter().map(hop), " UNION ALL ")).await? {
                if let Some(topic) = get::<Option<Vec<u8>>>(&row, 0)?.filter(|it| wanted(it)) {
                    if started.insert(topic.clone()) {
                        starts.push((">", topic.clone()));
                    }
                    found.insert(topic);
                }
            }
        }
        Ok(found)
    }

    /// Those of the lanes that have any row.
    pub(crate) async fn occupied(&self, lanes: Vec<Lane>) -> Result<Vec<Lane>> {
        let mut occupied = Vec::new();
        for lanes in lanes.chunks(4000) {
            let sql = format!(
                "SELECT j.n, (SELECT sort_key + {ONE_ROW} FROM mq_message m FORCE INDEX (by_lane)
                    WHERE {IN_LISTED_LANE} {INDEX_ORDER} LIMIT 1) AS head
                FROM {}",
                lane_table(lanes)
            );
            let mut places = BTreeSet::new();
            for row in self.query(sql).await? {
                if get::<Option<i64>>(&row, "head")?.is_some() {
                    places.insert(get::<u32>(&row, "n")? as usize);
                }
            }
            occupied.extend(places.into_iter().filter_map(|place| lanes.get(place).cloned()));
        }
        Ok(occupied)
    }
}
