//! A decorator around a service. It sends a chain's next message from the service's own transaction, acts out
//! injected faults, and logs and traces each call.

use std::sync::Arc;

use tracing::Span;
use txshop_barrier::{Applied, BatchService, BatchTx, Wait, Work};
use txshop_outbox::{Enqueued, Message, Producer, Relay, Undecided};
use txshop_protocol::{
    Answer, Body, Call, Code, Event, Mode, No, Op, Problem, Reason, Step,
    fault::{CrashPoint, Injected},
    json,
};
use txshop_server::{faults, node::Node, telemetry};
use txshop_types::{RawBody, Role, Total};

use crate::ShopService;

pub struct Participant<S> {
    pub service: S,
    pub relay: Relay,
    pub producer: Arc<Producer>,
    pub node: Arc<Node>,
}

/// What a batch leaves to be done after its commit.
#[derive(Default)]
pub struct Pending {
    outbox: Vec<Enqueued>,
    half_message: Option<Undecided>,
    crashing: Option<Call>,
}

impl<S: ShopService> BatchService for Participant<S> {
    type Payload = S::Payload;
    type Pending = Pending;

    const BRANCH: &str = S::BRANCH;

    fn receive(&self, call: &mut Call) -> Result<Span, Problem> {
        let span = telemetry::span(call.op, call.body.tx_id, call.traceparent.as_deref());
        call.traceparent = telemetry::traceparent(&span).or(call.traceparent.take());
        if !self.node.options.lab {
            call.injected = Injected::default();
            (call.op.mode != Mode::None).ok_or_else(|| Code::LabOnly.because("mode none needs --lab"))?;
        }
        let is_own = call.branch.as_ref().is_none_or(|branch| **branch == *S::BRANCH);
        is_own.ok_or_else(|| Code::InvalidField.because(format!("branch: this service is only ever {}", S::BRANCH)))?;
        if call.op.step != Step::Forward {
            // The barrier needs only its id, but a misspelt field is worth an error, and a chain passes the rest on.
            call.body.parse::<txshop_types::Body>()?;
        }
        Ok(span)
    }

    fn payload(&self, call: &Call) -> Result<(S::Payload, i64), Problem> {
        self.service.payload(call)
    }

    async fn apply(
        &self,
        tx: &mut BatchTx<'_>,
        work: &[Work<'_, S::Payload>],
        wait: &Wait,
    ) -> Result<Vec<Applied>, Problem> {
        let declines = |work: &Work<'_, S::Payload>| work.call.injected.decline && work.call.op.step == Step::Forward;
        let others: Vec<_> = work.iter().filter(|work| !declines(work)).map(|work| Work { ..*work }).collect();
        let mut results = self.service.apply(tx, &others, wait).await?.into_iter();
        let declined =
            || Some(Applied::Answered(Answer::no(Reason::DECLINED, &format!("{} declined the order", S::ROLE))));
        Ok(work.iter().map_while(|work| if declines(work) { declined() } else { results.next() }).collect())
    }

    async fn before_commit(&self, tx: &mut BatchTx<'_>, changes: &[(&Call, &Answer)]) -> Result<Pending, Problem> {
        let messages = |mode: Mode| {
            let in_mode = changes.iter().filter(|(call, _)| call.op.mode == mode);
            in_mode
                .filter_map(|(call, answer)| next_message(S::ROLE, self.node.broker_of(mode), call, answer))
                .collect::<Vec<_>>()
        };
        let (outbox, mq) = (self.relay.enqueue_all(tx.writes(), messages(Mode::Outbox)), messages(Mode::Mq));
        if !mq.is_empty() && !tx.is_optimistic() {
            // A write that fails leaves its half message to check-back, so one that may well fail goes first.
            tx.connection().await?;
        }
        let half_message = if mq.is_empty() { None } else { Some(self.producer.send_half(tx.writes(), mq).await?) };
        // A crash here loses the change, its record and its outbox rows together. Check-back drops a half message.
        changes.iter().for_each(|(call, _)| faults::crash_point(CrashPoint::BeforeCommit, call));
        let crashing = changes.iter().find(|(call, _)| call.injected.crash.is_some()).map(|(call, _)| (*call).clone());
        Ok(Pending { outbox, half_message, crashing })
    }

    fn after_commit(&self, Pending { outbox, half_message, crashing }: Pending) {
        // A crash here leaves the caller to ask again. The relay's poll, or check-back, finds the messages.
        crashing.inspect(|call| faults::crash_point(CrashPoint::AfterCommit, call));
        self.relay.committed(outbox);
        half_message.into_iter().for_each(|half| self.producer.committed(half));
    }

    fn answered(&self, call: &Call, answer: &Answer) {
        tracing::debug!(order_id = %call.body.tx_id, role = S::BRANCH, op = %call.op, outcome = answer.word(), "answered");
        if let (Some(point), Answer::Yes(..) | Answer::No(_)) = (call.injected.crash, answer) {
            faults::crash_point(point, call);
        }
    }
}

/// What to send after `call` has changed this service's record. Its id is the order's.
fn next_message(here: Role, broker: Option<&str>, call: &Call, answer: &Answer) -> Option<Message> {
    let (receiver, step) = here.next_hop(call.op.step, answer.is_yes())?;
    let (mut chain, mut body) = (call.chain.clone().unwrap_or_default(), call.body.parse::<RawBody>().ok()?);
    chain.record(&here.name(), call.op, answer);
    if let Some(broker) = broker {
        let sent = if call.op.mode == Mode::Mq { "half-message" } else { "relay" };
        chain.timeline.push(Event::moment(here.name(), sent, broker, chain.timeline.end_us()));
    }
    match answer {
        Answer::Yes(_, Some(output)) => body.total_cents = Total::read(output.get()),
        Answer::No(No::Refused(reason)) => chain.reason = Some(reason.clone()),
        _ => {}
    }
    body.customer = body.customer.filter(|_| step == Step::Forward);
    body.items = body.items.filter(|_| receiver == Role::Stock);
    let next = Call::new(Op { step, ..call.op }, Body { tx_id: body.tx_id, json: json::text(&body) });
    let payload = Call { traceparent: call.traceparent.clone(), chain: Some(chain), ..next }.to_json();
    Some(Message { id: body.tx_id, topic: receiver.as_str().into(), payload })
}
