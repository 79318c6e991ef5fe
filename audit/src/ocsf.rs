//! These modules encode audit events as OCSF 1.8.0, with one JSON object on each line.
//!
//! An event is written in two steps. `traffic`, `reload` or `loss` writes a body that says what
//! happened, and `encoder` completes it with a time and an id. The split lets a repeated denial be
//! stored once and completed later.

mod constants;
pub(crate) mod encoder;
pub(crate) mod json;
pub(crate) mod loss;
pub(crate) mod reload;
#[cfg(test)]
mod tests;
pub(crate) mod traffic;
