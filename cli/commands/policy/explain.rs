//! This module implements `weir policy explain`, which shows how a policy decides one request
//! without sending it.
//!
//! It builds the request from the arguments and prints the result. The decision itself is made in
//! `evaluate`.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde_json::json;
use weir_credentials::INFERENCE_HOST;
use weir_daemon::config::policy;
use weir_daemon::{OperatorConfig, files};
use weir_l7::Url;
use weir_l7::http::{Fields, Framing, Method, Request};
use weir_limits::Limits;
use weir_limits::policy::MCP_BODY_BYTES;
use weir_policy::{AllowFlag, Caller, DenyReason, Policy, RuleSource, Verdict, WEBSOCKET_TEXT};

use super::evaluate::{Explanation, evaluate};
use crate::error::CliError;
use crate::output::{print, reporter};

/// The header fields that an MCP client sends, which are added unless `--header` gives others.
const DEFAULT_FIELDS: [(&str, &str); 2] = [
    ("Content-Type", "application/json"),
    ("Accept", "application/json, text/event-stream"),
];

/// The arguments of `weir policy explain`.
#[derive(clap::Args)]
pub(crate) struct ExplainArgs {
    /// The policy file
    #[arg(long, value_name = "FILE", required_unless_present_any = ["allow", "provider"])]
    policy: Option<PathBuf>,
    /// The operator file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Evaluate as `weir run` would with this --allow flag
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<AllowFlag>,
    /// Evaluate as `weir run` would with this --provider flag. No secret is read
    #[arg(long, value_name = "PROFILE")]
    provider: Vec<String>,
    /// The calling program. Repeat the flag for its ancestors. Without it, `binaries` are not
    /// checked
    #[arg(long, value_name = "PATH")]
    binary: Vec<PathBuf>,
    /// The request body, for MCP, JSON-RPC and GraphQL rules. With a ws:// or wss:// URL, it is one
    /// text message
    #[arg(long, value_name = "FILE")]
    body: Option<PathBuf>,
    /// Add a header field. By default, Content-Type and Accept are those of an MCP client
    #[arg(long, short = 'H', value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// The request's method, such as GET
    method: String,
    /// An http:// or https:// URL, or a ws:// or wss:// URL for a WebSocket upgrade
    url: String,
}

impl ExplainArgs {
    /// Prints the decision, and returns whether the request would be allowed.
    pub(super) fn run(self) -> Result<bool, CliError> {
        let config = OperatorConfig::load(self.config.as_deref())?;
        let policy = self.load_policy(&config)?;

        let method = Method::parse(&self.method).map_err(|_| {
            CliError::new("the method must be one word, such as GET, and comes before the URL")
        })?;
        let url = self.parse_url(&policy)?;
        let body = match &self.body {
            Some(path) => Some(files::read(path, MCP_BODY_BYTES)?),
            None => None,
        };
        let request = self.build_request(method, &url, body.as_ref().map_or(0, Vec::len))?;

        let programs = self
            .binary
            .iter()
            .map(|path| resolve_program(path))
            .collect::<Result<Vec<_>, _>>()?;
        let checks_binaries = config.identify_binaries && !programs.is_empty();
        let caller = if checks_binaries {
            Caller::Programs(&programs)
        } else {
            Caller::Unchecked
        };

        let mut explanation = evaluate(&policy, &url.authority, caller, &request, body.as_deref());
        // A rule that comes from a flag has no line, and applies to every program.
        let is_from_policy_file = explanation
            .source
            .as_ref()
            .is_some_and(|source| source.line.is_some());
        if explanation.is_allowed() && is_from_policy_file && !checks_binaries {
            let cause = if config.identify_binaries {
                "pass --binary"
            } else {
                "the operator file turns that off"
            };
            explanation
                .notes
                .push(format!("`binaries` were not checked: {cause}"));
        }

        let text = if self.json {
            self.format_json(&url, &explanation)
        } else {
            self.format_text(&url, &explanation)
        };
        print(io::stdout(), &text);
        Ok(explanation.is_allowed())
    }

    /// Loads the policy, and applies `--allow` and `--provider` to it as `weir run` would.
    fn load_policy(&self, config: &OperatorConfig) -> Result<Policy, CliError> {
        let mut policy = policy::load(self.policy.as_deref(), &config.settings, &reporter())?;
        for flag in &self.allow {
            policy.add_allow_flag(flag.clone());
        }
        config.providers.validate(&self.provider, &mut policy)?;
        policy.resolve_binaries(|path| fs::canonicalize(path).ok());
        Ok(policy)
    }

    fn parse_url(&self, policy: &Policy) -> Result<Url, CliError> {
        // A client never sends the fragment.
        let without_fragment = self.url.split('#').next().unwrap_or_default();
        let url = Url::parse(without_fragment.as_bytes(), &Limits::new(policy.settings()))
            .map_err(CliError::new)?;
        // The supervisor itself serves this host, by forwarding to the models that the operator has
        // configured.
        if url
            .authority
            .matches_host_header(INFERENCE_HOST.as_bytes(), 443)
        {
            return Err(CliError::new(
                "no policy decides on inference.local; the operator file's routes do",
            ));
        }
        Ok(url)
    }

    fn build_request(
        &self,
        method: Method,
        url: &Url,
        body_length: usize,
    ) -> Result<Request, CliError> {
        let mut fields = Fields::default();
        for header in &self.header {
            let invalid = || CliError::new("--header takes one field, such as 'Mcp-Name: search'");
            let (name, value) = header.split_once(':').ok_or_else(invalid)?;
            fields
                .append(name, value.as_bytes())
                .map_err(|_| invalid())?;
        }
        for (name, value) in DEFAULT_FIELDS {
            if fields.get(name).is_none() {
                fields
                    .append(name, value.as_bytes())
                    .map_err(CliError::new)?;
            }
        }
        let mut request = Request::new(
            method,
            url.target.clone(),
            fields,
            Framing::Length(body_length as u64),
        );
        // The URL has been parsed, so only the schemes ws and wss can start with this letter.
        request.websocket = self.url.starts_with(['w', 'W']);
        Ok(request)
    }

    /// Returns the method to show: the request's own, or the pseudo-method of a WebSocket text
    /// message.
    fn displayed_method(&self, explanation: &Explanation) -> &str {
        if explanation.is_about_message {
            WEBSOCKET_TEXT
        } else {
            &self.method
        }
    }

    fn format_text(&self, url: &Url, explanation: &Explanation) -> String {
        let (decision, reason) = verdict_parts(explanation.verdict);
        let method = self.displayed_method(explanation);
        let mut text = format!(
            "{decision}: {method} {}{}\n",
            url.authority,
            url.target.as_str()
        );
        let mut add_line = |label: &str, value: &str| text += &format!("  {label:<8}{value}\n");

        if let Some(reason) = reason {
            add_line("reason:", &reason.to_string());
        }
        match (&explanation.source, &self.policy) {
            (
                Some(RuleSource {
                    entry,
                    line: Some(line),
                    ..
                }),
                Some(file),
            ) => {
                add_line(
                    "rule:",
                    &format!("{}:{line}, in `{}`", file.display(), entry.escape_debug()),
                );
            }
            (Some(RuleSource { entry, .. }), _) => add_line("rule:", entry),
            (None, _) => {}
        }
        if let Some(target) = &explanation.rewritten_target {
            add_line("sent:", target);
        }

        let is_post_without_body = self.body.is_none() && self.method.eq_ignore_ascii_case("POST");
        match explanation.verdict {
            Verdict::Audit(_) => {
                add_line(
                    "note:",
                    "the endpoint is in audit mode, so the request is logged and let through",
                );
            }
            Verdict::Deny(DenyReason::HostNotListed | DenyReason::PortNotListed) => {
                add_line(
                    "help:",
                    &format!("add an endpoint for it, or pass --allow {}", url.authority),
                );
            }
            Verdict::Deny(DenyReason::InvalidContent(_)) if is_post_without_body => {
                add_line(
                    "help:",
                    "this endpoint inspects the body; pass it with --body",
                );
            }
            _ => {}
        }
        for note in &explanation.notes {
            add_line("note:", note);
        }
        text
    }

    fn format_json(&self, url: &Url, explanation: &Explanation) -> String {
        let (decision, reason) = verdict_parts(explanation.verdict);
        let line = explanation.source.as_ref().and_then(|source| source.line);
        // A rule without a line comes from a flag, and not from the file.
        let file = if line.is_some() {
            self.policy.as_deref()
        } else {
            None
        };
        let object = json!({
            "decision": decision,
            "allowed": explanation.is_allowed(),
            "reason": reason.map(DenyReason::code),
            "message": reason.map(|reason| reason.to_string()),
            "entry": explanation.source.as_ref().map(|source| &*source.entry),
            "file": file.map(Path::to_string_lossy),
            "line": line,
            "method": self.displayed_method(explanation),
            "host": url.authority.host.as_str(),
            "port": url.authority.port,
            "target": explanation.rewritten_target.as_deref().unwrap_or(url.target.as_str()),
            "notes": explanation.notes,
        });
        format!("{object}\n")
    }
}

/// Returns the name of a verdict, and its reason unless it is a plain allow.
fn verdict_parts(verdict: Verdict) -> (&'static str, Option<DenyReason>) {
    match verdict {
        Verdict::Allow => ("allow", None),
        Verdict::Audit(reason) => ("audit", Some(reason)),
        Verdict::Deny(reason) => ("deny", Some(reason)),
    }
}

/// Returns the path that the kernel would report for a program. An absolute path that does not
/// exist here is unchanged.
fn resolve_program(path: &Path) -> Result<PathBuf, CliError> {
    match fs::canonicalize(path) {
        Ok(resolved) => Ok(resolved),
        Err(_) if path.is_absolute() => Ok(path.to_owned()),
        Err(_) => Err(CliError::new(format!(
            "--binary takes a path; try \"$(command -v {})\"",
            path.display()
        ))),
    }
}
