//! These tests run the supervisor between scripted clients and upstreams, in memory and on a paused
//! clock.
//!
//! `harness` sets that up. Because the clock is paused, a test can wait out a timeout of hours at
//! once.

mod advice;
mod audit;
mod connections;
mod credentials;
mod dns;
mod git_push;
mod harness;
mod http1;
mod http2;
mod http2_limits;
mod http2_peers;
mod inference;
mod mcp;
mod middleware;
mod other_protocols;
mod reload;
mod timeouts;
mod websocket;
mod websocket_harness;
mod websocket_limits;
mod websocket_peers;
