//! The library against a real store, scripted servers on loopback, and sandboxes in memory, which can be made to fail
//! at any step. `tests/clients/test_delegation.py` has the real ones.
#![allow(clippy::unwrap_used, reason = "a fixture that fails should fail its test")]

mod agent;
mod context;
mod far_end;
mod host;
mod lifecycle;
mod memory;
mod models;
mod reaper;
mod results;
mod rig;
mod sandboxes;
mod servers;
mod skills;
