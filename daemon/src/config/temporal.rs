//! `[temporal]`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

/// Every build reads it, so that one operator file serves them all.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "TemporalSection", description = "The server that schedules the reaper.")]
#[cfg_attr(not(feature = "temporal"), expect(dead_code, reason = "only the worker uses it"))]
pub(crate) struct Section {
    pub(crate) address: String,
    pub(crate) namespace: Option<String>,
    pub(crate) ca: Option<PathBuf>,
    pub(crate) api_key_file: Option<PathBuf>,
}
