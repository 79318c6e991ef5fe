//! The library against a real store, scripted servers on loopback, and sandboxes in memory, which can be made to fail
//! at any step. `tests/clients/test_delegation.py` has the real ones.
#![allow(clippy::unwrap_used, reason = "a fixture that fails should fail its test")]

mod agent;
mod fake_sandboxes;
mod harness;
mod ledger;
mod lifecycle;
mod mcp;
mod mock_server;
mod models;
mod prompts;
mod reaper;
mod results;
mod skills;
mod tool_servers;
