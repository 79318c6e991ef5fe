//! This module builds the list of the tool servers' tools that the sub-agent is permitted to call.

use std::sync::Arc;

use globset::Glob;
use serde_json::Value;

use super::handle::ServerHandle;
use crate::error::ServerError;
use crate::text::{fingerprint, prefix, sanitize_name};
use crate::tool::{Arguments, Output, ToolSpec};

/// The longest tool name that models' APIs accept.
const MAX_NAME_BYTES: usize = 64;
/// A name that had to be altered ends with this many digits of the original's digest, which keeps
/// it unique.
const NAME_DIGEST_DIGITS: usize = 8;

/// A snapshot of the tools that the servers offer.
#[derive(Default)]
pub(crate) struct ToolCatalog {
    pub(crate) tools: Vec<PermittedTool>,
    /// The full names of the tools that exist but are not permitted.
    pub(crate) denied: Vec<String>,
    /// The servers that did not list their tools. Without this, an expired login would look like a
    /// tool that does not exist.
    pub(crate) unavailable: Vec<UnavailableServer>,
}

/// A server whose tools could not be listed.
pub(crate) struct UnavailableServer {
    pub(crate) name: String,
    pub(crate) cause: ServerError,
}

/// A tool that the sub-agent may call. Only the catalog creates one, and a server's tool can be
/// called only through one.
pub(crate) struct PermittedTool {
    /// The name as the operator writes it: `SERVER__TOOL`.
    full_name: String,
    /// The name by which the server knows the tool.
    server_side_name: String,
    /// The description for the model. Its name differs from `full_name` if a model's API would
    /// reject that.
    pub(crate) spec: ToolSpec,
    server: Arc<ServerHandle>,
}

impl ToolCatalog {
    /// Adds one of a server's tools to either the permitted or the denied list. A duplicate is
    /// ignored.
    pub(super) fn add(&mut self, server: &Arc<ServerHandle>, tool: rmcp::model::Tool) {
        let full_name = format!("{}__{}", server.config().name, tool.name);
        let marked_read_only =
            tool.annotations.and_then(|hints| hints.read_only_hint) == Some(true);
        if !server.config().permits(&tool.name, marked_read_only) {
            self.denied.push(full_name);
            return;
        }
        let name = name_for_model(&full_name);
        if self.tools.iter().any(|known| known.spec.name == name) {
            return;
        }

        let mut schema = Arc::unwrap_or_clone(tool.input_schema);
        schema.entry("type").or_insert("object".into());
        let description = tool.description.unwrap_or_default().into();
        self.tools.push(PermittedTool {
            full_name,
            server_side_name: tool.name.into(),
            spec: ToolSpec {
                name,
                description,
                schema: Value::Object(schema),
            },
            server: Arc::clone(server),
        });
    }

    /// Returns the indexes in `tools` of the tools that match `pattern`. It is a name, or a glob if
    /// it contains `*`.
    pub(crate) fn matching(&self, pattern: &str) -> Vec<usize> {
        let glob = if pattern.contains('*') {
            Glob::new(pattern).ok()
        } else {
            None
        };
        let matcher = glob.map(|glob| glob.compile_matcher());
        let matches = |tool: &PermittedTool| {
            tool.is_named(pattern)
                || matcher
                    .as_ref()
                    .is_some_and(|matcher| matcher.is_match(&tool.full_name))
        };
        (0..self.tools.len())
            .filter(|&index| matches(&self.tools[index]))
            .collect()
    }
}

impl PermittedTool {
    /// Returns whether `name` is the tool's name, as either the operator or the model writes it.
    pub(crate) fn is_named(&self, name: &str) -> bool {
        self.spec.name == name || self.full_name == name
    }

    pub(crate) fn server_name(&self) -> &str {
        &self.server.config().name
    }

    /// Calls the tool. Dropping the future tells the server that the call is cancelled.
    pub(crate) async fn call(&self, arguments: Arguments) -> Result<Output, ServerError> {
        self.server
            .call_tool(&self.server_side_name, arguments)
            .await
    }
}

/// Returns `full_name` if models' APIs accept it, and otherwise a sanitised and shortened form.
fn name_for_model(full_name: &str) -> String {
    let sanitized = sanitize_name(full_name);
    if sanitized == full_name && sanitized.len() <= MAX_NAME_BYTES {
        return sanitized;
    }
    let digest = fingerprint([full_name.as_bytes()]);
    let suffix = format!("_{}", prefix(&digest, NAME_DIGEST_DIGITS));
    format!(
        "{}{suffix}",
        prefix(&sanitized, MAX_NAME_BYTES - suffix.len())
    )
}
