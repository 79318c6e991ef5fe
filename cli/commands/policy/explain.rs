//! `weir policy explain`: what a policy decides for one request, without any traffic.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use weir_daemon::OperatorConfig;
use weir_daemon::config::policy::load;

use serde_json::json;
use weir_credentials::INFERENCE_HOST;
use weir_l7::http::{Fields, Framing, Method, Request};
use weir_l7::websocket::{FrameError, TextMessage};
use weir_l7::{ContentError, Url};
use weir_limits::Limits;
use weir_policy::{
    AllowFlag, Caller, ConnectionMode, Decision, Denial, DenyReason, MessageRules, Policy, RuleSource, Verdict,
    WEBSOCKET_TEXT,
};

use crate::error::CliError;
use crate::output::print;

#[derive(clap::Args)]
pub(crate) struct ExplainArgs {
    /// The policy file
    #[arg(long, value_name = "FILE", required_unless_present_any = ["allow", "provider"])]
    policy: Option<PathBuf>,
    /// The operator file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Decide as `weir run` would with this flag
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<AllowFlag>,
    /// Decide as `weir run` would with this flag. No secret is read
    #[arg(long, value_name = "PROFILE")]
    provider: Vec<String>,
    /// The calling program; repeat it for its ancestors. Without it, `binaries` are not checked
    #[arg(long, value_name = "PATH")]
    binary: Vec<PathBuf>,
    /// The request's body, for MCP, JSON-RPC and GraphQL rules. With a ws:// or wss:// URL, one text message
    #[arg(long, value_name = "FILE")]
    body: Option<PathBuf>,
    /// A header field. Content-Type and Accept are those of an MCP client unless they are given
    #[arg(long, short = 'H', value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// The request's method, such as GET
    method: String,
    /// An http:// or https:// URL; ws:// and wss:// stand for a WebSocket upgrade
    url: String,
}

/// A decision on the connection and the request together.
struct Explanation {
    /// Whether it is about a message after a WebSocket upgrade, and not about the request.
    on_message: bool,
    verdict: Verdict,
    source: Option<RuleSource>,
    /// The target that the origin would get, where it is not the URL's.
    rewritten: Option<String>,
    notes: Vec<String>,
}

impl ExplainArgs {
    pub(super) fn run(self) -> Result<bool, CliError> {
        let config = OperatorConfig::load(self.config.as_deref())?;
        let mut policy = load(self.policy.as_deref(), &config.settings, &crate::output::reporter())?;
        self.allow.iter().cloned().for_each(|allow| policy.add_allow_flag(allow));
        config.providers.validate(&self.provider, &mut policy)?;
        policy.resolve_binaries(|path| fs::canonicalize(path).ok());

        let method = Method::parse(&self.method)
            .map_err(|_| CliError::new("the method must be one word, such as GET, and comes before the URL"))?;
        // A client keeps the fragment to itself.
        let sent = self.url.split('#').next().unwrap_or_default();
        let url = Url::parse(sent.as_bytes(), &Limits::new(policy.settings())).map_err(CliError::new)?;
        if url.authority.matches_host_header(INFERENCE_HOST.as_bytes(), 443) {
            return Err(CliError::new("no policy decides on inference.local; the operator file's routes do"));
        }
        let (request, body) = self.request(method, &url)?;
        let programs = self.binary.iter().map(|path| resolve_program(path)).collect::<Result<Vec<_>, _>>()?;
        let checked = config.identify_binaries && !programs.is_empty();

        let mut explanation = self.evaluate(
            &policy,
            &url,
            request,
            &body,
            if checked { Caller::Programs(&programs) } else { Caller::Unchecked },
        );
        let allowed = !matches!(explanation.verdict, Verdict::Deny(_));
        if allowed && !checked && explanation.source.as_ref().is_some_and(|source| source.line.is_some()) {
            let cause = if config.identify_binaries { "pass --binary" } else { "the operator file turns that off" };
            explanation.notes.push(format!("`binaries` were not checked: {cause}"));
        }
        print(
            io::stdout(),
            &if self.json { self.as_json(&url, &explanation) } else { self.as_text(&url, &explanation) },
        );
        Ok(allowed)
    }

    fn request(&self, method: Method, url: &Url) -> Result<(Request, Vec<u8>), CliError> {
        let body = match &self.body {
            Some(path) => weir_daemon::files::read(path, weir_limits::policy::MCP_BODY_BYTES)?,
            None => Vec::new(),
        };
        let mut fields = Fields::default();
        for header in &self.header {
            let added = header.split_once(':').and_then(|(name, value)| fields.append(name, value.as_bytes()).ok());
            added.ok_or_else(|| CliError::new("--header takes one field, such as 'Mcp-Name: search'"))?;
        }
        for (name, value) in [("Content-Type", "application/json"), ("Accept", "application/json, text/event-stream")] {
            if fields.get(name).is_none() {
                fields.append(name, value.as_bytes()).map_err(CliError::new)?;
            }
        }
        let request = Request::new(method, url.target.clone(), fields, Framing::Length(body.len() as u64));
        Ok((Request { websocket: self.url.starts_with(['w', 'W']), ..request }, body))
    }

    fn evaluate(&self, policy: &Policy, url: &Url, request: Request, body: &[u8], caller: Caller<'_>) -> Explanation {
        let denied = |reason, source| Explanation {
            on_message: false,
            verdict: Verdict::Deny(reason),
            source,
            rewritten: None,
            notes: vec![],
        };
        let grant = match policy.evaluate_connection(&url.authority, caller) {
            Ok(grant) => grant,
            Err(Denial { reason, source }) => return denied(reason, source),
        };
        let Decision { mut verdict, mut source, rewritten_target: rewritten, inspection } =
            grant.evaluate_request(request.method.as_str(), &request.target, request.websocket);
        let mut notes = Vec::new();
        if let Some(inspection) = inspection {
            let ruling = grant.evaluate_body(&inspection, &request, body, &Limits::new(policy.settings()));
            if verdict == Verdict::Allow || matches!(ruling.verdict, Verdict::Deny(_)) {
                (verdict, source) = (ruling.verdict, ruling.source);
            }
            if ruling.lists_tools {
                notes.push("tools that may not be called are taken out of the reply".to_owned());
            }
        }
        match grant.push_rules(&request.target, &source).filter(|_| !matches!(verdict, Verdict::Deny(_))) {
            Some(rules) if self.body.is_some() => {
                let objection = rules.evaluate(&request.fields, body, &Limits::new(policy.settings()));
                (verdict, source) = objection.unwrap_or((verdict, source));
            }
            Some(_) => notes.push("the refs of a push are judged too, by `git.push`; pass one with --body".to_owned()),
            None => {}
        }
        if let Verdict::Deny(reason) = verdict {
            return denied(reason, Some(source));
        }
        let stages = policy.middlewares().iter().filter(|entry| entry.selects(&url.authority.host));
        let keys: Vec<_> = stages.map(|entry| format!("`{}`", entry.key.escape_debug())).collect();
        if !keys.is_empty() {
            notes.push(format!("middleware may still change or refuse it: {}", keys.join(", then ")));
        }
        let mut on_message = false;
        match request.websocket.then(|| grant.message_rules(&request.target)) {
            Some(Some(rules)) if self.body.is_some() => {
                let decision = evaluate_message(&rules, body, &source, &Limits::new(policy.settings()));
                if let (Verdict::Deny(reason), source) = decision {
                    return Explanation { on_message: true, ..denied(reason, Some(source)) };
                }
                on_message = verdict == Verdict::Allow;
                if on_message {
                    (verdict, source) = decision;
                }
            }
            Some(Some(_)) => notes.push("each text message is judged too; pass one with --body".to_owned()),
            Some(None) => notes.push("no rule looks at the messages that follow the upgrade".to_owned()),
            None => {}
        }
        if grant.connection_mode() == ConnectionMode::Tunnel {
            notes.push("the connection is relayed unseen, so every request on it is allowed".to_owned());
        }
        let ranges: Vec<_> = grant.allowed_ips().iter().map(ToString::to_string).collect();
        notes.push(match (&ranges[..], grant.is_named_exactly()) {
            ([], true) => {
                "the host's addresses are checked on connecting: none may be loopback or link-local".to_owned()
            }
            ([], false) => "the host's addresses are checked on connecting: all must be public".to_owned(),
            _ => format!("the host's addresses are checked on connecting: all must be in {}", ranges.join(", ")),
        });
        Explanation {
            on_message,
            verdict,
            source: Some(source),
            rewritten: rewritten.map(|target| target.as_str().to_owned()),
            notes,
        }
    }

    fn method(&self, explanation: &Explanation) -> &str {
        if explanation.on_message { WEBSOCKET_TEXT } else { &self.method }
    }

    fn as_text(&self, url: &Url, explanation: &Explanation) -> String {
        let (word, reason) = verdict_parts(explanation.verdict);
        let mut text = format!("{word}: {} {}{}\n", self.method(explanation), url.authority, url.target.as_str());
        let mut line = |label: &str, value: &str| text += &format!("  {label:<8}{value}\n");
        if let Some(reason) = reason {
            line("reason:", &reason.to_string());
        }
        match (&explanation.source, &self.policy) {
            (Some(RuleSource { entry, line: Some(number), .. }), Some(file)) => {
                line("rule:", &format!("{}:{number}, in `{}`", file.display(), entry.escape_debug()));
            }
            (Some(RuleSource { entry, .. }), _) => line("rule:", entry),
            (None, _) => {}
        }
        explanation.rewritten.iter().for_each(|target| line("sent:", target));
        match explanation.verdict {
            Verdict::Audit(_) => {
                line("note:", "the endpoint is in audit mode, so the request is logged and let through")
            }
            Verdict::Deny(DenyReason::HostNotListed | DenyReason::PortNotListed) => {
                line("help:", &format!("add an endpoint for it, or pass --allow {}", url.authority));
            }
            Verdict::Deny(DenyReason::InvalidContent(_))
                if self.body.is_none() && self.method.eq_ignore_ascii_case("POST") =>
            {
                line("help:", "this endpoint judges the body; pass it with --body");
            }
            _ => {}
        }
        explanation.notes.iter().for_each(|note| line("note:", note));
        text
    }

    fn as_json(&self, url: &Url, explanation: &Explanation) -> String {
        let (word, reason) = verdict_parts(explanation.verdict);
        let line = explanation.source.as_ref().and_then(|source| source.line);
        let object = json!({
            "decision": word,
            "allowed": !matches!(explanation.verdict, Verdict::Deny(_)),
            "reason": reason.map(DenyReason::code),
            "message": reason.map(|reason| reason.to_string()),
            "entry": explanation.source.as_ref().map(|source| &*source.entry),
            "file": line.and(self.policy.as_deref()).map(Path::to_string_lossy),
            "line": line,
            "method": self.method(explanation),
            "host": url.authority.host.as_str(),
            "port": url.authority.port,
            "target": explanation.rewritten.as_deref().unwrap_or(url.target.as_str()),
            "notes": explanation.notes,
        });
        format!("{object}\n")
    }
}

/// Judges one text message. `upgrade` is the rule that let its session open.
fn evaluate_message(
    rules: &MessageRules,
    bytes: &[u8],
    upgrade: &RuleSource,
    limits: &Limits,
) -> (Verdict, RuleSource) {
    let error = match TextMessage::new(bytes.to_vec(), limits) {
        Ok(text) => return rules.evaluate_text(&text, limits),
        Err(FrameError::Limit(exceeded)) => exceeded.into(),
        Err(_) => ContentError::Expected("UTF-8 in a text message"),
    };
    (Verdict::Deny(DenyReason::InvalidContent(error)), upgrade.clone())
}

fn verdict_parts(verdict: Verdict) -> (&'static str, Option<DenyReason>) {
    match verdict {
        Verdict::Allow => ("allow", None),
        Verdict::Audit(reason) => ("audit", Some(reason)),
        Verdict::Deny(reason) => ("deny", Some(reason)),
    }
}

/// The path that the kernel would report for the program. One that this machine lacks is taken as written.
fn resolve_program(path: &Path) -> Result<PathBuf, CliError> {
    match fs::canonicalize(path) {
        Ok(resolved) => Ok(resolved),
        Err(_) if path.is_absolute() => Ok(path.to_owned()),
        Err(_) => Err(CliError::new(format!("--binary takes a path; try \"$(command -v {})\"", path.display()))),
    }
}
