//! The launcher, and the tools that use a shop through its public API.

mod arguments;
pub mod audit;
pub mod bench;
pub mod chaos;
pub mod compare;
pub mod delay;
pub mod demo;
mod http;
pub mod interrupt;
pub mod launcher;
pub mod load;
mod machine;
mod output;
mod own_flow;
pub mod own_shop;
pub mod probe;
pub mod shop;
mod spread;
pub mod verify;
pub mod workload;
