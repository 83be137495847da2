//! The launcher, and the tools that use a shop through its public API.

pub mod audit;
pub mod launcher;
pub mod load;
mod output;
pub mod own_shop;
pub mod probe;
pub mod shop;
pub mod workload;
