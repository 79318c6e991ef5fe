//! The supervisor between scripted clients and origins, in memory and on a paused clock.

mod advice;
mod audit;
mod connections;
mod credentials;
mod dns;
mod git_push;
mod harness;
mod http1;
mod http2;
mod inference;
mod mcp;
mod middleware;
mod other_protocols;
mod reload;
mod timeouts;
mod websocket;
