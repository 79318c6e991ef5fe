//! This layer builds a policy or a provider profile from its YAML tree.
//!
//! `policy` and `profile` are the entry points, and most other modules read one section. A reader
//! adds each mistake to the file's report and continues, so one run shows every error. The result
//! is discarded if there was any.

mod address_ranges;
mod agent;
mod ambiguity;
mod binaries;
mod body_rules;
mod credential;
mod endpoint;
mod endpoint_settings;
mod filesystem;
mod index;
mod middleware;
mod pattern;
mod policy;
mod profile;
mod rules;
mod work_budget;
