//! This module defines the operator file's `[temporal]` section. Temporal can schedule the reaper,
//! which is the job that removes idle conversations and their sandboxes.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

/// The Temporal server that schedules the reaper.
///
/// A build without the `temporal` feature also accepts this section, so that one operator file
/// works with every build.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(
    rename = "TemporalSection",
    description = "The server that schedules the reaper."
)]
pub struct TemporalConfig {
    /// The address of the server.
    pub address: String,
    /// The Temporal namespace. The default is `default`.
    pub namespace: Option<String>,
    /// A PEM file with the only CAs to trust for the server's certificate.
    pub ca: Option<PathBuf>,
    /// A file that contains the API key.
    pub api_key_file: Option<PathBuf>,
}
