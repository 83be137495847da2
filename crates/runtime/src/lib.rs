//! What the libraries and the coordinator stand on: batching, Postgres connections and HTTP calls.

pub mod backoff;
pub mod batcher;
pub mod client;
pub mod db;
pub mod extract;
pub mod link;
pub mod outage;
pub mod peer;
pub mod recent;

#[doc(hidden)]
pub use txshop_protocol::Problem;
