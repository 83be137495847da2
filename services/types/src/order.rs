use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use txshop_protocol::{Event, Mode, Name, Phase, Reason, Status, Stuck, json};
use utoipa::ToSchema;
use uuid::Uuid;

use crate::{Amount, Basket};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({"customer": "alice", "items": [{"sku": "book", "quantity": 2}]})))]
pub struct NewOrder {
    pub customer: Name,
    pub items: Basket,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Order {
    pub id: Uuid,
    pub mode: Mode,
    pub status: Status,
    pub phase: Phase,
    pub customer: Name,
    /// Null only if the stored order is damaged.
    pub items: Option<Basket>,
    /// Null until stock has priced the basket.
    pub total_cents: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    #[serde(serialize_with = "json::time")]
    pub accepted_at: DateTime<Utc>,
    #[serde(serialize_with = "json::time")]
    pub decided_at: Option<DateTime<Utc>>,
    #[serde(serialize_with = "json::time")]
    pub settled_at: Option<DateTime<Utc>>,
    #[serde(flatten)]
    pub stuck: Stuck,
    /// Only from `GET /orders/{id}`. Empty once it has been purged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeline: Option<Vec<Event>>,
}

/// The body of a service's route. A first phase needs the fields that the service uses. A second
/// phase needs only `tx_id`: what is confirmed or given back is what the service recorded.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Body {
    pub tx_id: Uuid,
    pub customer: Option<Name>,
    pub items: Option<Basket>,
    #[schema(inline)]
    pub total_cents: Option<Amount>,
}

/// A [`Body`] as it is sent, or passed on with its basket unread.
#[derive(Serialize, Deserialize)]
pub struct RawBody<'a> {
    pub tx_id: Uuid,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub customer: Option<Name>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    pub items: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_cents: Option<Amount>,
}

/// Stock's output.
#[derive(Serialize, Deserialize)]
pub struct Total {
    pub total_cents: Amount,
}

impl Total {
    /// From an output, or from a body.
    pub fn read(json: &str) -> Option<Amount> {
        let alone = json.strip_prefix(r#"{"total_cents":"#).and_then(|rest| rest.strip_suffix('}')?.parse().ok());
        alone.map_or_else(|| serde_json::from_str::<Self>(json).ok().map(|total| total.total_cents), Amount::new)
    }
}
