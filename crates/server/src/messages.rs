//! The transport of a chain's messages. Each is a call to its receiver's `/batch`, whose barrier drops repeats.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use txshop_outbox::{Failure, Message, Relay, Settings, Transport, Waiting};
use txshop_protocol::{
    Answer, COORDINATOR, Call, Problem, Timeline,
    chain::{Repeated, Undelivered, is_taken},
    json,
};
use txshop_runtime::{
    db::Pool,
    link::{Endpoint, Link},
    peer::Peer,
};

use crate::{
    faults,
    node::{Node, WATCH_INTERVAL},
};

/// A relay that calls `peers`, with each one's name as its topic. Given a `poll`, it only polls.
pub fn relay<'a>(node: &Node, peers: impl Iterator<Item = &'a Arc<Peer>>, poll: Option<Duration>) -> Relay {
    let max_batch = node.max_batch();
    let settings = Settings { max_batch, poll: poll.unwrap_or(Duration::from_secs(1)), only_polls: poll.is_some() };
    peers.fold(Relay::with_settings(&*node.database, settings), |relay, peer| {
        let own_outbox = (peer.name == node.role).then(|| node.database.pool.clone());
        relay.topic(
            &peer.name,
            Calls { link: Link::new(peer, max_batch), own_outbox, coordinator: node.peer(&COORDINATOR).ok().cloned() },
        )
    })
}

/// The outbox of a member, which sends to `receivers` directly or through `--broker`. What comes from that broker, the
/// member sends to itself.
pub fn outbox(node: &Node, receivers: &[&Arc<Peer>]) -> Result<Relay, Problem> {
    let (own, poll) = ([node.peer(&node.role)?], node.options.tuning.outbox_poll_ms.map(Duration::from_millis));
    Ok(match &node.broker {
        None => relay(node, receivers.iter().copied().chain(own), poll),
        Some(broker) => receivers.iter().fold(relay(node, own.into_iter(), poll), |relay, receiver| {
            broker.relay_to(relay, &node.database, &receiver.name)
        }),
    })
}

/// Takes this role's messages from `--broker` from now on.
pub async fn receive(node: &Node, relay: &Relay) {
    if let Some(broker) = &node.broker
        && let Err(problem) = broker.receive(node, relay).await
    {
        tracing::error!("no messages are taken from the broker: {problem}");
    }
}

/// What the coordinator shows of waiting messages.
pub fn undelivered(waiting: Vec<Waiting>) -> Vec<Undelivered> {
    let describe = |Waiting { id, awaited, payload, created_at, stuck }| {
        let chain = json::parse_text::<Call>(&payload).ok().and_then(|call| call.chain);
        Undelivered { tx_id: id, awaited, created_at, stuck, timeline: chain.unwrap_or_default().timeline }
    };
    waiting.into_iter().map(describe).collect()
}

struct Calls {
    link: Link,
    /// Only for calls to this very role.
    own_outbox: Option<Pool>,
    coordinator: Option<Arc<Peer>>,
}

impl Calls {
    /// Lets the timeline of an order with faults show how the barrier answered a repeat. `echo` answered a second copy.
    async fn report_repeats(&self, mut call: Call, attempt: usize, answer: &Answer, echo: Option<Answer>) {
        let (receiver, chain) = (&self.link.peer.name, call.chain.get_or_insert_default());
        let has_faults = chain.timeline.0.iter().any(|event| event.fault.is_some());
        chain.record(receiver, call.op, answer);
        let mut events = vec![chain.timeline.0[attempt].clone()];
        events.retain(|event| event.attempt > 1);
        if let Some(echo) = echo {
            chain.record(receiver, call.op, &echo);
            events.extend(chain.timeline.0.pop());
        }
        if let Some(coordinator) = self.coordinator.as_ref().filter(|_| has_faults && !events.is_empty()) {
            let news = Repeated { tx_id: call.body.tx_id, timeline: Timeline(events) };
            let _ = coordinator.post::<()>("repeated", &news, WATCH_INTERVAL).await;
        }
    }
}

impl Transport for Calls {
    /// A message with faults is left to `deliver`, so that a delay holds up no neighbour.
    fn deliver_at_once(&self, message: Message) -> BoxFuture<'_, bool> {
        if message.payload.contains(r#""faults":"#) {
            return async { false }.boxed();
        }
        self.link.call_in_batch(message.payload, false).map(|answer| is_taken(&answer)).boxed()
    }

    /// The attempt goes into the message's own timeline, and the faults that fired are taken off it.
    fn deliver(&self, message: Message) -> BoxFuture<'_, Result<(), Failure>> {
        Box::pin(async move {
            let (receiver, mut call) = (&self.link.peer.name, json::parse_text::<Call>(&message.payload)?);
            call.is_repeat = true;
            let chain = call.chain.get_or_insert_default();
            let fired = chain.faults.fire(receiver, call.op.step);
            chain.timeline.abandon_calls();
            let attempt = chain.timeline.begin(receiver, call.op, chain.now_us());
            chain.timeline.0[attempt].fault = fired.as_ref().map(|fired| fired.label.clone());
            if let (Some(_), Some(outbox)) = (&fired, &self.own_outbox) {
                // A crash would be the sender's too, and would fire again after every restart.
                let save = sqlx::query("UPDATE txshop_outbox SET payload = $1 WHERE id = $2 AND payload = $3");
                let saved = save.bind(call.to_json()).bind(message.id).bind(&message.payload).execute(outbox).await;
                saved.map_err(Problem::from)?;
            }
            let (answer, echo) = match &fired {
                Some(fired) => faults::call(&self.link, call.clone(), fired).await,
                None => (self.link.call(&call).await, None),
            };
            if is_taken(&answer) {
                self.report_repeats(call, attempt, &answer, echo).await;
                return Ok(());
            }
            call.chain.get_or_insert_default().record(receiver, call.op, &answer);
            Err(Failure { cause: answer.detail(), payload: Some(call.to_json()), retry_after: None })
        })
    }
}
