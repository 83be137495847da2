//! An order as a transaction on the coordinator: its customer is the scope, and its basket is the input.

use std::collections::BTreeMap;

use axum::{
    Json,
    body::Bytes,
    extract::{FromRequest, Request, State},
    response::Response,
};
use serde::Deserialize;
use serde_json::value::RawValue;
use txshop_coordinator::{Among, Application, Facts, Filter, Outputs, View, answer_start};
use txshop_protocol::{Answer, Code, Mode, Name, Op, Page, Problem, Reason, Status, fingerprint, json};
use txshop_runtime::extract::{Path, Query};
use txshop_server::status::Problems;
use txshop_types::{Amount, Basket, NewOrder, Order, RawBody, Role, Total};
use utoipa::IntoParams;
use uuid::Uuid;

use crate::Shared;

pub struct OrderFlow;

impl Application for OrderFlow {
    fn noun(&self) -> &'static str {
        "order"
    }

    fn members(&self) -> Vec<Name> {
        Role::SERVICES.map(Role::name).into()
    }

    fn chain(&self) -> Vec<Name> {
        Role::CHAIN.map(Role::name).into()
    }

    fn shares_rows(&self, member: &str) -> bool {
        member != Role::Order.as_str()
    }

    fn body(&self, participant: &str, facts: &Facts) -> Result<String, Reason> {
        if facts.are_from_log && json::parse_text::<Basket>(facts.input.get()).is_err() {
            return Err(Reason::new(Reason::INTERRUPTED, "the logged basket is unreadable"));
        }
        // Payment has no use for a basket, which may be most of a call.
        let items = (participant != Role::Payment.as_str()).then_some(facts.input);
        Ok(json::text(&RawBody {
            tx_id: facts.id,
            customer: Some(facts.scope.clone()),
            items,
            total_cents: total(facts.outputs),
        }))
    }

    fn input(&self, customer: &Name, items: &RawValue) -> Box<RawValue> {
        json::raw(&BTreeMap::from([("customer", &*json::raw(customer)), ("items", items)]))
    }

    /// Only the price, which stock gives, and which order brings back at the end of a chain.
    fn keep(&self, participant: &str, mode: Mode, output: &RawValue) -> Option<Box<RawValue>> {
        let has_price =
            participant == Role::Stock.as_str() || (mode.uses_messages() && participant == Role::Order.as_str());
        Some(json::raw(&Total { total_cents: has_price.then(|| Total::read(output.get()))?? }))
    }

    fn called(&self, order_id: Uuid, service: &str, op: Op, answer: &Answer) {
        tracing::debug!(%order_id, service, %op, outcome = answer.word(), detail = answer.detail(), "called");
    }

    fn settled(&self, order_id: Uuid, mode: Mode, status: Status) {
        tracing::debug!(%order_id, role = "coordinator", %mode, %status, "settled");
    }
}

fn total(outputs: &Outputs) -> Option<Amount> {
    [Role::Stock, Role::Order].iter().find_map(|role| Total::read(outputs.get(&role.name())?.get()))
}

fn order(view: View) -> Order {
    let View {
        id,
        mode,
        status,
        phase,
        scope,
        input,
        outputs,
        reason,
        accepted_at,
        decided_at,
        settled_at,
        stuck,
        timeline,
        ..
    } = view;
    let (items, total_cents) = (serde_json::from_str(input.get()).ok(), total(&outputs).map(Amount::get));
    Order {
        id,
        mode,
        status,
        phase,
        customer: scope,
        items,
        total_cents,
        reason,
        accepted_at,
        decided_at,
        settled_at,
        stuck,
        timeline,
    }
}

fn only_order(view: View) -> Result<Json<Order>, Problem> {
    let elsewhere = Code::NotFound.because(format!("{0} is no order; see /transactions/{0}", view.id));
    view.flow.is_none().then(|| Json(order(view))).ok_or(elsewhere)
}

/// Place an order
#[utoipa::path(post, path = "/orders", tag = "orders", request_body = NewOrder,
    params(
        ("X-Tx-Mode" = Option<Mode>, Header, nullable = false, description = "`tcc` by default."),
        ("Idempotency-Key" = Option<Name>, Header, nullable = false, description = "The same request under the same key gets the same order."),
        ("Prefer" = Option<String>, Header, nullable = false, description = "`respond-async`, or `wait=SECONDS` (10 by default)."),
        ("X-Tx-Hold" = Option<bool>, Header, nullable = false, description = "In mode `tcc`, stop once all have tried."),
        ("X-Tx-Timeout-Ms" = Option<u32>, Header, nullable = false, minimum = 1, maximum = 3600000,
            description = "How long the first phase may take. 5000 by default."),
        ("X-Tx-Fault" = Option<String>, Header, nullable = false, description = "Such as `payment.forward=lose-reply`. Needs `--lab`."),
    ),
    responses(
        (status = 201, body = Order, description = "Committed."),
        (status = 202, body = Order, description = "Pending. It will finish without the client."),
        (status = 409, body = Order, description = "Aborted; `reason` says why."),
        Problems,
    ))]
pub async fn place_order(State(shop): Shared, mut request: Request) -> Result<Response, Problem> {
    let headers = std::mem::take(request.headers_mut());
    let body = Bytes::from_request(request, &()).await?;
    let parse = move |mode: Mode, has_key: bool| {
        let NewOrder { customer, items } = json::parse(&body)?;
        let fingerprint = if has_key { fingerprint(&(mode, items.totals())) } else { 0 };
        Ok(txshop_coordinator::Request { scope: customer, input: json::raw(&items), fingerprint })
    };
    Ok(answer_start("/orders/", shop.coordinator.submit(None, headers, parse).await?, order))
}

/// One order, with its timeline
#[utoipa::path(get, path = "/orders/{id}", tag = "orders", params(("id" = Uuid, Path)),
    responses((status = 200, body = Order), Problems))]
pub async fn get_order(State(shop): Shared, Path(id): Path<Uuid>) -> Result<Json<Order>, Problem> {
    only_order(shop.coordinator.get(id).await?)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Search {
    #[param(inline)]
    status: Option<Status>,
    #[param(inline)]
    mode: Option<Mode>,
    customer: Option<Name>,
    /// An `Idempotency-Key`. Each customer has keys of their own, so it needs `customer`.
    key: Option<Name>,
    /// The `next_cursor` of the page before.
    cursor: Option<Uuid>,
    /// 50 by default.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<usize>,
}

/// List orders, newest first
#[utoipa::path(get, path = "/orders", tag = "orders", params(Search), responses((status = 200, body = Page<Order>), Problems))]
pub async fn list_orders(State(shop): Shared, Query(search): Query<Search>) -> Result<Json<Page<Order>>, Problem> {
    let Search { status, mode, customer, key, cursor, limit } = search;
    let ids = match (key, &customer) {
        (Some(key), Some(customer)) => Some(Vec::from_iter(shop.coordinator.find_key(customer, &key).await?)),
        (Some(_), None) => {
            return Err(Code::InvalidField.because("key: needs customer as well, since each has keys of their own"));
        }
        (None, _) => None,
    };
    let Page { items, next_cursor } = shop
        .coordinator
        .list(&Filter { status, mode, among: Among::Application(customer), ids, is_stuck: false, cursor, limit })
        .await?;
    Ok(Json(Page { items: items.into_iter().map(order).collect(), next_cursor }))
}

/// Make a stuck order's next attempt now
#[utoipa::path(post, path = "/orders/{id}/retry", tag = "orders", params(("id" = Uuid, Path)),
    responses((status = 200, body = Order), Problems))]
pub async fn retry_order(State(shop): Shared, Path(id): Path<Uuid>) -> Result<Json<Order>, Problem> {
    only_order(shop.coordinator.retry(id).await?)
}
