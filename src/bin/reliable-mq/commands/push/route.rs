//! One route's options, which the command line and a file both give.

use std::num::NonZeroUsize;
use std::time::Duration;

use reliable_mq::push::Endpoint;
use reliable_mq::{Fixed, Queue, Raw, Steps, SubscribeBuilder, Topic};
use serde::{Deserialize, Serialize};

use super::file;
use super::values::{Rate, Since, Wait};
use crate::parse;
use crate::problem::{Exit, Result};

/// The library's bounds, which `--check` must apply without a queue. A test holds them together.
const MOST_AT_ONCE: usize = 1_000_000;
const MOST_PER_PERIOD: u32 = 1_000_000_000;
const LONGEST: Duration = Duration::from_secs(36_525 * 86_400);

#[derive(Clone, clap::Args, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
#[group(id = "route")]
pub(super) struct Route {
    /// A topic, or a pattern in which * stands for one word and # for any number, as in 'order.*'
    pub(super) topic: String,
    /// The consumer group. Processes that name the same one share its messages
    #[arg(long, required = false)]
    pub(super) group: String,
    /// Where to post. Only its scheme, host and port are ever printed
    #[arg(long, required = false, value_name = "URL")]
    #[serde(skip_serializing)]
    to: String,
    /// A header for every request, as in 'Authorization: Bearer TOKEN'. Can be repeated
    #[arg(long = "header", value_name = "NAME: VALUE")]
    #[serde(default, deserialize_with = "file::headers", skip_serializing)]
    headers: Vec<String>,
    /// On the command line it comes from the environment, where other users cannot see it.
    #[arg(skip = std::env::var("RELIABLE_MQ_SECRET").into_iter().collect::<Vec<_>>())]
    #[serde(default, deserialize_with = "file::one_or_more", skip_serializing)]
    secret: Vec<String>,
    /// Requests at once in this process [default: the global concurrency, or 10, or twice the tenant concurrency]
    #[arg(long, value_name = "N")]
    concurrency: Option<NonZeroUsize>,
    /// How long a request may take [default: 30s]
    #[arg(long, value_name = "SPAN", value_parser = parse::duration)]
    #[serde(default, with = "humantime_serde")]
    timeout: Option<Duration>,
    /// The wait after each failure, or one for each retry as in 10s,1m,1h [default: 1s, 5s, 25s and so on up to 1h]
    #[arg(long, value_name = "SPAN,...", value_delimiter = ',')]
    #[serde(
        default,
        deserialize_with = "file::one_or_more",
        skip_serializing_if = "Vec::is_empty"
    )]
    retry: Vec<Wait>,
    /// Retries before a message is dead [default: 10, or the length of the list]
    #[arg(long, value_name = "N")]
    max_retries: Option<u32>,
    /// Requests in any span of time, over all processes, as in 100/1s
    #[arg(long, value_name = "N/SPAN")]
    #[serde(default, deserialize_with = "file::text")]
    rate_limit: Option<Rate>,
    /// Requests at once, over all processes
    #[arg(long, value_name = "N")]
    global_concurrency: Option<NonZeroUsize>,
    /// Requests for each tenant in any span of time, over all processes
    #[arg(long, value_name = "N/SPAN")]
    #[serde(default, deserialize_with = "file::text")]
    tenant_rate_limit: Option<Rate>,
    /// Requests at once for each tenant, over all processes
    #[arg(long, value_name = "N")]
    tenant_concurrency: Option<NonZeroUsize>,
    /// How long done and closed messages stay [default: what the group has, at first 7d]
    #[arg(long, value_name = "SPAN", value_parser = parse::duration)]
    #[serde(default, with = "humantime_serde")]
    retention: Option<Duration>,
    /// Give a new group the retained messages that were sent since then, as in 2h or 2030-01-31
    #[arg(long, value_name = "TIME")]
    #[serde(default, deserialize_with = "file::text")]
    start_from: Option<Since>,
    /// For a pattern whose topics have no other consumer, so that nothing is kept for one
    #[arg(long)]
    #[serde(default)]
    take_backlog: bool,
    /// Go on with an ordering key's next message when one is dead
    #[arg(long)]
    #[serde(default)]
    move_on_after_dead_letter: bool,
}

impl Route {
    /// The values that a file may take from the environment.
    pub(super) fn credentials(&mut self) -> impl Iterator<Item = &mut String> {
        [&mut self.to].into_iter().chain(&mut self.secret).chain(&mut self.headers)
    }

    fn is_pattern(&self) -> bool {
        self.topic.contains(['*', '#'])
    }

    /// Whether its group can be made ahead of its subscription, with the same result.
    pub(super) fn can_be_declared(&self) -> bool {
        !self.is_pattern() && self.start_from.is_none()
    }

    pub(super) fn is_signed(&self) -> bool {
        !self.secret.is_empty()
    }

    /// Refuses what a subscription would, so that no route starts unless all of them can.
    pub(super) fn check(&self) -> Result {
        let require = |holds: bool, text| holds.then_some(()).ok_or(Exit::BadInput.because(text));
        // Groups and patterns have the same bounds as the names of topics.
        require(
            [&self.topic, &self.group].iter().all(|name| Topic::<Raw>::parse(*name).is_ok()),
            "a topic and a group each have 1 to 128 bytes, and no control characters",
        )?;
        reliable_mq::check_pattern(&self.topic)?;
        let at_once = [self.concurrency, self.global_concurrency, self.tenant_concurrency];
        require(
            at_once.iter().flatten().all(|most| most.get() <= MOST_AT_ONCE),
            "a concurrency is at most 1000000",
        )?;
        let rates = || [self.rate_limit, self.tenant_rate_limit].into_iter().flatten();
        require(
            rates().all(|Rate(most, _)| most.get() <= MOST_PER_PERIOD),
            "a rate limit is at most 1000000000",
        )?;
        require(
            (rates().map(|Rate(_, span)| span).chain(self.timeout))
                .all(|span| (Duration::from_millis(1)..=LONGEST).contains(&span)),
            "a timeout and the span of a rate limit are each from 1ms to 100 years",
        )?;
        require(
            self.retry.iter().map(|wait| wait.0).chain(self.retention).all(|span| span <= LONGEST),
            "a retention and the wait before a retry are each at most 100 years",
        )
    }

    pub(super) fn endpoint(&self) -> Result<Endpoint> {
        let mut endpoint = Endpoint::new(&self.to)?;
        for secrets in &self.secret {
            // An empty one is refused, since it would mean requests with no signature.
            for secret in secrets.trim().split(' ') {
                endpoint = endpoint.secret(secret)?;
            }
        }
        for header in &self.headers {
            let pair = header.split_once([':', '=']);
            let (name, value) =
                pair.ok_or_else(|| Exit::BadInput.because("write a header as 'NAME: VALUE'"))?;
            endpoint = endpoint.header(name.trim(), value)?;
        }
        Ok(endpoint)
    }

    pub(super) fn subscription(&self, queue: &Queue) -> Result<SubscribeBuilder<Raw>> {
        type Builder = SubscribeBuilder<Raw>;
        fn with<T>(to: Builder, value: Option<T>, set: fn(Builder, T) -> Builder) -> Builder {
            value.into_iter().fold(to, set)
        }

        let mut it = match self.is_pattern() {
            true => queue.subscribe_matching(&self.topic),
            false => queue.subscribe(&Topic::parse(&self.topic)?),
        };
        it = with(it.group(&self.group), self.concurrency, |it, most| it.concurrency(most.get()));
        it = with(it, self.timeout, Builder::timeout);
        it = with(it, self.max_retries, Builder::max_retries);
        it = with(it, self.retention, Builder::retention);
        it = with(it, self.global_concurrency, |it, most| it.global_concurrency(most.get()));
        it = with(it, self.rate_limit, |it, Rate(most, span)| it.rate_limit(most.get(), span));
        it = with(it, self.tenant_concurrency, |it, most| it.tenant_concurrency(most.get()));
        it = with(it, self.tenant_rate_limit, |it, Rate(most, span)| {
            it.tenant_rate_limit(most.get(), span)
        });
        it = with(it, self.start_from, |it, Since(time)| it.start_from(time));
        it = if self.take_backlog { it.take_backlog() } else { it };
        it = match &self.retry[..] {
            [] => it,
            [Wait(wait)] => it.retry(Fixed::new(*wait)),
            waits => it.retry(Steps::new(waits.iter().map(|wait| wait.0))),
        };
        Ok(if self.move_on_after_dead_letter { it.move_on_after_dead_letter() } else { it })
    }
}
