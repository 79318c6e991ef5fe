//! These tests run the library against a real store, mock servers on loopback, and fake sandboxes
//! that can be made to fail at any step. `tests/clients/test_delegation.py` uses real sandboxes and
//! servers.
#![allow(
    clippy::unwrap_used,
    reason = "a fixture that fails should fail its test"
)]

mod agent;
mod fake_sandboxes;
mod harness;
mod ledger;
mod lifecycle;
mod mcp;
mod mock_server;
mod models;
mod network;
mod prompts;
mod reaper;
mod results;
mod skills;
mod tool_servers;
