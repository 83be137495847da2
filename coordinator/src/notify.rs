//! Tells each `[[notify]]` how a transaction has ended. The messages are written with the settlement, to the outbox
//! in the log's database, so they are sent at least once and delay nothing.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use txshop_outbox::{Failure, Message, Relay, Settings, Transport};
use txshop_protocol::{Answer, Call, Code, Problem, Status, Step, json, request::Content, template::Placeholder};
use txshop_runtime::db::Connections;

use crate::{
    application::Facts,
    flow::{Flow, Flows},
    log::{Log, PostgresLog},
    view::View,
};

/// Each names a flow, and the number of one of its `[[notify]]`.
pub fn notices(flow: &Flow, status: Status) -> Vec<String> {
    let all = flow.definition.notify.iter().enumerate();
    let wanted = all.filter(|(_, notify)| notify.on.as_ref().is_none_or(|on| on.contains(&status)));
    wanted.map(|(number, notify)| json::text(&(flow.id, number, &notify.name))).collect()
}

pub fn relay(database: &Connections, log: &Arc<PostgresLog>, flows: &Arc<Flows>) -> Relay {
    let is_used = flows.current.iter().any(|flow| !flow.listeners.is_empty());
    let settings = Settings { poll: Duration::from_millis(if is_used { 200 } else { 2_000 }), ..Settings::default() };
    Relay::with_settings(database.clone(), settings)
        .topic("notify", Notifier { log: Arc::clone(log), flows: Arc::clone(flows) })
}

struct Notifier {
    log: Arc<PostgresLog>,
    flows: Arc<Flows>,
}

impl Transport for Notifier {
    fn deliver(&self, message: Message) -> BoxFuture<'_, Result<(), Failure>> {
        Box::pin(async move { Ok(self.send(&message).await?) })
    }
}

impl Notifier {
    async fn send(&self, Message { id, payload, .. }: &Message) -> Result<(), Problem> {
        let lost = |what: String| Code::Internal.because(what);
        let (flow_id, number, name): (i64, usize, String) = json::parse_text(payload)?;
        let flow = self.flows.get(flow_id).await.map_err(|error| lost(format!("{error:#}")))?;
        let (notify, listener) =
            flow.definition.notify.get(number).zip(flow.listeners.get(number)).ok_or(lost(format!("no {name}")))?;
        let view =
            View::of(&self.log.find(*id).await?.ok_or_else(|| lost("its transaction is not in the log".into()))?);
        let facts =
            Facts { id: *id, scope: &view.scope, input: &view.input, outputs: &view.outputs, are_from_log: true };
        // An aborted transaction lacks some outputs, and its news must go out all the same.
        let values = |it: &Placeholder| match it.0[0].as_str() {
            "status" => Some(json::raw(&view.status)),
            _ => flow
                .value(it, &facts, &name, "notify")
                .filter(|value| value.get() != "null")
                .or_else(|| Some(json::raw(&""))),
        };
        let whole = json::text(&view.clone().public(flow.application));
        let request = notify.url.request(
            &notify.headers,
            notify.body.as_ref().map_or(Content::Fixed(&whole), Content::Json),
            &values,
        );
        let mut request = request.map_err(|unfit| lost(format!("for {name}, {unfit}")))?;
        request.headers.extend(id.to_string().parse().map(|id| (Call::TX_ID, id)));
        match listener.send(&request, Step::Forward, false).await? {
            Answer::Unknown(problem) => Err(problem),
            _ => Ok(()),
        }
    }
}
