//! `weir policy explain`: what a policy decides for one request, without any traffic.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::json;
use weir_credentials::INFERENCE_HOST;
use weir_l7::http::{Fields, Framing, Method, Request};
use weir_l7::websocket::{FrameError, Text};
use weir_l7::{ContentError, Url};
use weir_limits::Limits;
use weir_policy::{
    Allow, Caller, Decision, Denial, MessageRules, Policy, Reason, Source, Transport, Verdict, WEBSOCKET_TEXT,
};

use crate::config::policy::load;
use crate::config::{Config, middleware};
use crate::{Failure, print};

#[derive(clap::Args)]
pub(crate) struct Explain {
    /// The policy file
    #[arg(long, value_name = "FILE", required_unless_present_any = ["allow", "provider"])]
    policy: Option<PathBuf>,
    /// The operator file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Decide as `weir run` would with this flag
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<Allow>,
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
struct Answer {
    /// Whether it is about a message after a WebSocket upgrade, and not about the request.
    on_message: bool,
    verdict: Verdict,
    source: Option<Source>,
    /// The target that the origin would get, where it is not the URL's.
    rewritten: Option<String>,
    notes: Vec<String>,
}

impl Explain {
    pub(super) fn run(self) -> Result<bool, Failure> {
        let config = Config::load(self.config.as_deref())?;
        let mut policy = load(self.policy.as_deref(), &config.settings)?;
        self.allow.iter().cloned().for_each(|allow| policy.allow(allow));
        config.providers.check(&self.provider, &mut policy)?;
        policy.resolve_binaries(|path| fs::canonicalize(path).ok());

        let method = Method::parse(&self.method)
            .map_err(|_| Failure::new("the method must be one word, such as GET, and comes before the URL"))?;
        // A client keeps the fragment to itself.
        let sent = self.url.split('#').next().unwrap_or_default();
        let url = Url::parse(sent.as_bytes(), &Limits::new(policy.settings())).map_err(Failure::new)?;
        if url.authority.is(INFERENCE_HOST.as_bytes(), 443) {
            return Err(Failure::new("no policy decides on inference.local; the operator file's routes do"));
        }
        let (request, body) = self.request(method, &url)?;
        let programs = self.binary.iter().map(|path| program(path)).collect::<Result<Vec<_>, _>>()?;
        let checked = config.identify_binaries && !programs.is_empty();

        let mut answer = self.answer(
            &policy,
            &url,
            request,
            &body,
            if checked { Caller::Programs(&programs) } else { Caller::Unchecked },
        );
        let allowed = !matches!(answer.verdict, Verdict::Deny(_));
        if allowed && !checked && answer.source.as_ref().is_some_and(|source| source.line.is_some()) {
            let cause = if config.identify_binaries { "pass --binary" } else { "the operator file turns that off" };
            answer.notes.push(format!("`binaries` were not checked: {cause}"));
        }
        print(io::stdout(), &if self.json { self.as_json(&url, &answer) } else { self.as_text(&url, &answer) });
        Ok(allowed)
    }

    fn request(&self, method: Method, url: &Url) -> Result<(Request, Vec<u8>), Failure> {
        let body = match &self.body {
            Some(path) => crate::files::read(path, weir_limits::policy::MCP_BODY_BYTES)?,
            None => Vec::new(),
        };
        let mut fields = Fields::default();
        for header in &self.header {
            let added = header.split_once(':').and_then(|(name, value)| fields.append(name, value.as_bytes()).ok());
            added.ok_or_else(|| Failure::new("--header takes one field, such as 'Mcp-Name: search'"))?;
        }
        for (name, value) in [("Content-Type", "application/json"), ("Accept", "application/json, text/event-stream")] {
            if fields.get(name).is_none() {
                fields.append(name, value.as_bytes()).map_err(Failure::new)?;
            }
        }
        let request = Request::new(method, url.target.clone(), fields, Framing::Length(body.len() as u64));
        Ok((Request { websocket: self.url.starts_with(['w', 'W']), ..request }, body))
    }

    fn answer(&self, policy: &Policy, url: &Url, request: Request, body: &[u8], caller: Caller<'_>) -> Answer {
        let refused = |reason, source| Answer {
            on_message: false,
            verdict: Verdict::Deny(reason),
            source,
            rewritten: None,
            notes: vec![],
        };
        let grant = match policy.connect(&url.authority, caller) {
            Ok(grant) => grant,
            Err(Denial { reason, source }) => return refused(reason, source),
        };
        let Decision { mut verdict, mut source, rewritten, inspection } =
            grant.request(request.method.as_str(), &request.target, request.websocket);
        let mut notes = Vec::new();
        if let Some(inspection) = inspection {
            let ruling = grant.body(&inspection, &request, body, &Limits::new(policy.settings()));
            if verdict == Verdict::Allow || matches!(ruling.verdict, Verdict::Deny(_)) {
                (verdict, source) = (ruling.verdict, ruling.source);
            }
            if ruling.lists_tools {
                notes.push("tools that may not be called are taken out of the reply".to_owned());
            }
        }
        match grant.push_rules(&request.target, &source).filter(|_| !matches!(verdict, Verdict::Deny(_))) {
            Some(rules) if self.body.is_some() => {
                let objection = rules.objection(&request.fields, body, &Limits::new(policy.settings()));
                (verdict, source) = objection.unwrap_or((verdict, source));
            }
            Some(_) => notes.push("the refs of a push are judged too, by `git.push`; pass one with --body".to_owned()),
            None => {}
        }
        if let Verdict::Deny(reason) = verdict {
            return refused(reason, Some(source));
        }
        notes.extend(middleware::explain(policy, &url.authority.host));
        let mut on_message = false;
        match request.websocket.then(|| grant.message_rules(&request.target)) {
            Some(Some(rules)) if self.body.is_some() => {
                let judged = message(&rules, body, &source, &Limits::new(policy.settings()));
                if let (Verdict::Deny(reason), source) = judged {
                    return Answer { on_message: true, ..refused(reason, Some(source)) };
                }
                on_message = verdict == Verdict::Allow;
                if on_message {
                    (verdict, source) = judged;
                }
            }
            Some(Some(_)) => notes.push("each text message is judged too; pass one with --body".to_owned()),
            Some(None) => notes.push("no rule looks at the messages that follow the upgrade".to_owned()),
            None => {}
        }
        if grant.transport() == Transport::Tunnel {
            notes.push("the connection is relayed unseen, so every request on it is allowed".to_owned());
        }
        let ranges: Vec<_> = grant.allowed_ips().iter().map(ToString::to_string).collect();
        notes.push(match (&ranges[..], grant.named_exactly()) {
            ([], true) => {
                "the host's addresses are checked on connecting: none may be loopback or link-local".to_owned()
            }
            ([], false) => "the host's addresses are checked on connecting: all must be public".to_owned(),
            _ => format!("the host's addresses are checked on connecting: all must be in {}", ranges.join(", ")),
        });
        Answer {
            on_message,
            verdict,
            source: Some(source),
            rewritten: rewritten.map(|target| target.as_str().to_owned()),
            notes,
        }
    }

    fn method(&self, answer: &Answer) -> &str {
        if answer.on_message { WEBSOCKET_TEXT } else { &self.method }
    }

    fn as_text(&self, url: &Url, answer: &Answer) -> String {
        let (word, reason) = describe(answer.verdict);
        let mut text = format!("{word}: {} {}{}\n", self.method(answer), url.authority, url.target.as_str());
        let mut line = |label: &str, value: &str| text += &format!("  {label:<8}{value}\n");
        if let Some(reason) = reason {
            line("reason:", &reason.to_string());
        }
        match (&answer.source, &self.policy) {
            (Some(Source { entry, line: Some(number), .. }), Some(file)) => {
                line("rule:", &format!("{}:{number}, in `{}`", file.display(), entry.escape_debug()));
            }
            (Some(Source { entry, .. }), _) => line("rule:", entry),
            (None, _) => {}
        }
        answer.rewritten.iter().for_each(|target| line("sent:", target));
        match answer.verdict {
            Verdict::Audit(_) => {
                line("note:", "the endpoint is in audit mode, so the request is logged and let through")
            }
            Verdict::Deny(Reason::HostNotListed | Reason::PortNotListed) => {
                line("help:", &format!("add an endpoint for it, or pass --allow {}", url.authority));
            }
            Verdict::Deny(Reason::Content(_)) if self.body.is_none() && self.method.eq_ignore_ascii_case("POST") => {
                line("help:", "this endpoint judges the body; pass it with --body");
            }
            _ => {}
        }
        answer.notes.iter().for_each(|note| line("note:", note));
        text
    }

    fn as_json(&self, url: &Url, answer: &Answer) -> String {
        let (word, reason) = describe(answer.verdict);
        let line = answer.source.as_ref().and_then(|source| source.line);
        let object = json!({
            "decision": word,
            "allowed": !matches!(answer.verdict, Verdict::Deny(_)),
            "reason": reason.map(Reason::code),
            "message": reason.map(|reason| reason.to_string()),
            "entry": answer.source.as_ref().map(|source| &*source.entry),
            "file": line.and(self.policy.as_deref()).map(Path::to_string_lossy),
            "line": line,
            "method": self.method(answer),
            "host": url.authority.host.as_str(),
            "port": url.authority.port,
            "target": answer.rewritten.as_deref().unwrap_or(url.target.as_str()),
            "notes": answer.notes,
        });
        format!("{object}\n")
    }
}

/// Judges one text message. `upgrade` is the rule that let its session open.
fn message(rules: &MessageRules, bytes: &[u8], upgrade: &Source, limits: &Limits) -> (Verdict, Source) {
    let error = match Text::new(bytes.to_vec(), limits) {
        Ok(text) => return rules.text(&text, limits),
        Err(FrameError::Limit(exceeded)) => exceeded.into(),
        Err(_) => ContentError::Expected("UTF-8 in a text message"),
    };
    (Verdict::Deny(Reason::Content(error)), upgrade.clone())
}

fn describe(verdict: Verdict) -> (&'static str, Option<Reason>) {
    match verdict {
        Verdict::Allow => ("allow", None),
        Verdict::Audit(reason) => ("audit", Some(reason)),
        Verdict::Deny(reason) => ("deny", Some(reason)),
    }
}

/// The path that the kernel would report for the program. One that this machine lacks is taken as written.
fn program(path: &Path) -> Result<PathBuf, Failure> {
    match fs::canonicalize(path) {
        Ok(resolved) => Ok(resolved),
        Err(_) if path.is_absolute() => Ok(path.to_owned()),
        Err(_) => Err(Failure::new(format!("--binary takes a path; try \"$(command -v {})\"", path.display()))),
    }
}
