//! These tests check that git works inside `weir run`, and that nothing the sandbox leaves in the project runs on the
//! host before the user has seen it.

mod everyday;
mod guard;
mod harness;
mod host_changes;
mod settings;
mod surroundings;
