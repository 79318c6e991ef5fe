//! The supervisor between scripted clients and origins, in memory and on a paused clock.

mod connections;
mod deadlines;
mod inspecting;
mod names;
mod relaying;
mod rig;
