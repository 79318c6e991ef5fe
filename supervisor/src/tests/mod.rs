//! The supervisor between scripted clients and origins, in memory and on a paused clock.

mod connections;
mod deadlines;
mod names;
mod relaying;
mod rig;
mod websocket;
