//! These tests check that git works inside `weir run`, and that nothing the sandbox leaves in the
//! project runs on the host before the user has seen it.
//!
//! A hook or a setting such as `core.fsmonitor` makes git run a command, so a sandbox that can
//! write to a repository could use one to run code on the host. weir's *git guard* watches the
//! project and disables them.

mod everyday;
mod guard;
mod harness;
mod host_changes;
mod non_utf8_paths;
mod settings;
mod surroundings;
