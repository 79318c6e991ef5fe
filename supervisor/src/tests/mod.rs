//! The supervisor between scripted clients and origins, in memory and on a paused clock.

mod advice;
mod audit;
mod connections;
mod deadlines;
mod http2;
mod inference;
mod inspecting;
mod lending;
mod middleware;
mod names;
mod other_protocols;
mod push;
mod relaying;
mod reloading;
mod rig;
mod websocket;
