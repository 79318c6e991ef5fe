//! This module defines the structure and the JSON Schema of the operator file, which is weir's TOML
//! configuration.
//!
//! Values keep their spans so that later checks can point at a line. Doc comments on these types
//! appear in the schema.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::{Spanned, Value};
use weir_credentials::{InferenceConfig, ProviderConfig};
use weir_limits::SetBy;

use super::temporal::TemporalConfig;

/// A table whose keys contain dots. TOML reads such a key as nested tables unless it is quoted, and
/// both forms work.
type DottedTable = BTreeMap<Spanned<String>, Value>;

/// The settings of the person who runs weir, which apply to every policy.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "weir operator file")]
pub(super) struct Document {
    #[schemars(schema_with = "limits_schema")]
    pub(super) limits: DottedTable,
    pub(super) identity: IdentitySection,
    pub(super) network: NetworkSection,
    pub(super) provider: Vec<ProviderConfig>,
    pub(super) inference: InferenceConfig,
    pub(super) middleware: Vec<weir_middleware::RegistrationConfig>,
    pub(super) delegate: weir_delegate::Config,
    pub(super) reaper: weir_delegate::ReaperConfig,
    pub(super) temporal: Option<TemporalConfig>,
}

/// Whether weir identifies the program behind each connection.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct IdentitySection {
    #[schemars(with = "Option<String>")]
    pub(super) binaries: Option<Spanned<String>>,
}

/// How weir reaches upstream servers: extra CAs, pinned addresses and a corporate proxy.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct NetworkSection {
    #[schemars(with = "Vec<PathBuf>")]
    pub(super) extra_ca: Vec<Spanned<PathBuf>>,
    #[schemars(with = "BTreeMap<String, String>")]
    pub(super) hosts: DottedTable,
    #[schemars(with = "Option<String>")]
    pub(super) fake_ip_range: Option<Spanned<String>>,
    #[schemars(with = "Option<String>")]
    pub(super) upstream_proxy: Option<Spanned<String>>,
    #[schemars(with = "Option<NoProxyList>")]
    pub(super) upstream_no_proxy: Option<Spanned<NoProxyList>>,
    #[schemars(with = "Option<PathBuf>")]
    pub(super) upstream_proxy_auth_file: Option<Spanned<PathBuf>>,
    #[schemars(with = "Option<bool>")]
    pub(super) upstream_proxy_auth_allow_insecure: Option<Spanned<bool>>,
    #[schemars(with = "Option<bool>")]
    pub(super) upstream_proxy_connect_by_hostname: Option<Spanned<bool>>,
}

/// The hosts that bypass the corporate proxy, as a comma-separated string like `NO_PROXY`, or as a
/// list.
#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "`upstream_no_proxy` is a string with commas, or a list of strings"
)]
#[schemars(rename = "Bypass")]
pub(super) enum NoProxyList {
    CommaSeparated(String),
    List(Vec<String>),
}

/// One leaf of a table with dotted keys.
pub(super) struct DottedEntry {
    /// The whole key, such as `egress.connections`.
    pub(super) key: String,
    /// The value as text. It is empty if the value is neither a string nor an integer.
    pub(super) value: String,
    /// The position of the key's first part in the file.
    pub(super) span: Range<usize>,
}

/// Returns the leaves of `table`, in the order in which they appear in the file.
pub(super) fn flatten(table: &DottedTable) -> Vec<DottedEntry> {
    let mut pending: Vec<_> = table
        .iter()
        .map(|(key, value)| (key.get_ref().clone(), value, key.span()))
        .collect();
    let mut entries = Vec::new();
    while let Some((key, value, span)) = pending.pop() {
        let value = match value {
            Value::Table(nested) => {
                pending.extend(
                    nested
                        .iter()
                        .map(|(part, value)| (format!("{key}.{part}"), value, span.clone())),
                );
                continue;
            }
            Value::String(text) => text.clone(),
            Value::Integer(number) => number.to_string(),
            _ => String::new(),
        };
        entries.push(DottedEntry { key, value, span });
    }
    entries.sort_by_key(|entry| entry.span.start);
    entries
}

/// Returns the JSON Schema of the operator file.
pub fn schema() -> serde_json::Value {
    schemars::schema_for!(Document).into()
}

fn limits_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    weir_policy::limits_schema(&[SetBy::Operator, SetBy::Policy])
        .try_into()
        .unwrap_or_default()
}
