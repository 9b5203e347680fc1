//! What the planners of every pipelined kernel share.

pub mod cost;
pub mod tma;
mod work;
