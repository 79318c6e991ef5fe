//! The hint that goes with a refusal: the change that would allow the traffic.
//!
//! A hint must work when it is followed. So it names only flags that the running command has, and gives none for
//! what nothing can open.

use serde_json::Value;
use weir_credentials::{CredentialError, InferenceError};
use weir_l7::http::Request;
use weir_l7::{Authority, Target};
use weir_limits::bodies::BODIES;
use weir_limits::middleware::{PAYLOAD_BYTES, STAGE_TIMEOUT};
use weir_limits::{Exceeded, Layer, SetBy};
use weir_middleware::ChainErrorKind;
use weir_net::{AddressClass, DestinationError, is_blocked_port};
use weir_policy::{DenyReason, PROVIDER_ENTRY_PREFIX, RuleSource, WEBSOCKET_TEXT, escape_glob};

use crate::attempt::AuditContext;
use crate::refusal::{ErrorKind, ProxyError};

pub(crate) const NO_ROUTES: ErrorKind = ErrorKind::Credentials(CredentialError::Inference(InferenceError::NoRoutes));
pub(crate) const ADD_ROUTE: &str = "add an [[inference.route]] to the operator file";

/// The command that started the supervisor, which decides the flags that a hint may name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CliCommand {
    /// `weir run` has `--allow` and `--allow-host-port`.
    #[default]
    Run,
    /// `weir sandbox create` has `--allow`.
    Sandbox,
    /// `weir proxy` has neither.
    Proxy,
}

/// The flag, rule or setting that would let this through, where there is one.
pub(crate) fn hint(attempt: &AuditContext<'_>, refusal: &ProxyError) -> Option<String> {
    if let ErrorKind::Middleware(halt) = refusal.cause
        && let Some(hint) = for_stage(halt)
    {
        return Some(hint.to_owned());
    }
    if let Some(exceeded) = refusal.cause.exceeded() {
        return for_limit(exceeded);
    }
    Refused { attempt, to: attempt.to?, source: refusal.source.as_ref() }.hint(refusal.cause)
}

/// Traffic that the policy or the address check refused.
struct Refused<'a> {
    attempt: &'a AuditContext<'a>,
    to: &'a Authority,
    source: Option<&'a RuleSource>,
}

impl Refused<'_> {
    fn hint(&self, cause: ErrorKind) -> Option<String> {
        let (to, place) = (self.to, self.place());
        Some(match cause {
            ErrorKind::Policy(DenyReason::HostNotListed | DenyReason::PortNotListed) => self.open_destination()?,
            ErrorKind::Policy(DenyReason::NoEndpointPath) => {
                self.or_flag(format!("widen the `path` of the endpoint {place}, or remove it"))
            }
            ErrorKind::Policy(DenyReason::BinaryNotListed) => {
                let path = Value::from(self.attempt.programs.first()?.path.to_string_lossy());
                self.or_flag(format!(
                    "add `- path: {path}` to the `binaries` of the entry that has the endpoint {place}"
                ))
            }
            ErrorKind::Policy(DenyReason::CallerUnknown) => self
                .or_flag(format!("add `- path: \"/**\"` to the `binaries` of the entry that has the endpoint {place}")),
            ErrorKind::Policy(DenyReason::NoRule) => self.or_flag(self.allow_request(self.attempt.request?)),
            ErrorKind::Policy(DenyReason::NoOperationRule) if self.has_preset() => {
                format!("set `access: read-write` for mutations, or `access: full`, on the endpoint {place}")
            }
            ErrorKind::Policy(DenyReason::NoMethodRule | DenyReason::NoToolRule | DenyReason::NoOperationRule) => {
                format!("add a rule for it to the endpoint {place}")
            }
            NO_ROUTES => ADD_ROUTE.into(),
            ErrorKind::Policy(DenyReason::RefNotListed) => {
                format!("push to a ref that it lists, or add this one {place}")
            }
            ErrorKind::Policy(DenyReason::RefDeletion) => {
                format!("list the ref under `delete`, beside `push`, {place}")
            }
            ErrorKind::Policy(DenyReason::DenyRule) => format!("change the deny rule {place}"),
            ErrorKind::Address(DestinationError::Loopback) if is_loopback(to) => self.open_host_port(),
            ErrorKind::Address(DestinationError::Loopback) => {
                format!("pin `\"{}\" = \"127.0.0.1\"` under [network.hosts] in the operator file", to.host)
            }
            ErrorKind::Address(DestinationError::Internal) if self.line().is_none() => self.open_destination()?,
            ErrorKind::Address(DestinationError::Internal) => {
                self.or_flag(format!("list the host's address under `allowed_ips` on the endpoint {place}"))
            }
            ErrorKind::Address(DestinationError::NotInAllowedIps) => {
                format!("widen `allowed_ips` on the endpoint {place}")
            }
            _ if cause.needs_a_tunnel() && self.line().is_none() => self.add_entry(", tls: skip"),
            _ if cause.needs_a_tunnel() => format!("set `tls: skip` on the endpoint {place}"),
            _ => return None,
        })
    }

    fn open_destination(&self) -> Option<String> {
        if is_loopback(self.to) {
            return Some(self.open_host_port());
        }
        if is_blocked_port(self.to.port)
            || self.to.host.ip().is_some_and(|ip| AddressClass::of(ip) == AddressClass::Blocked)
        {
            return None;
        }
        Some(self.allow_flag().unwrap_or_else(|| self.add_entry("")))
    }

    fn open_host_port(&self) -> String {
        let port = self.to.port;
        match self.attempt.command {
            CliCommand::Run => format!("--allow-host-port {port}"),
            _ => format!("have the client call host.openshell.internal:{port}, and list that in the policy"),
        }
    }

    /// A whole entry for the destination, with `settings` on its endpoint.
    fn add_entry(&self, settings: &str) -> String {
        let Authority { host, port } = self.to;
        let key = format!("{}_{port}", host.as_str().replace(|c: char| !c.is_ascii_alphanumeric(), "_"));
        let endpoint = format!("{{ host: {}, port: {port}{settings} }}", Value::from(host.as_str()));
        let entry = format!("{key}: {{ binaries: [{{ path: \"/**\" }}], endpoints: [{endpoint}] }}");
        format!("add `{entry}` under `network_policies` in the file given to --policy")
    }

    fn allow_request(&self, request: &Request) -> String {
        let (method, place) = (request.method.as_str(), self.place());
        // git fetches with a POST, and a wider preset would let it push as well.
        if self.has_preset() && method == "POST" && request.target.path().ends_with("/git-upload-pack") {
            let rules =
                "{ allow: { method: GET, path: \"**\" } }, { allow: { method: POST, path: \"/**/git-upload-pack\" } }";
            return format!("put `rules: [{rules}]` in place of `access` on the endpoint {place}");
        }
        if self.has_preset() {
            let is_write = matches!(method, "POST" | "PUT" | "PATCH" | WEBSOCKET_TEXT);
            return format!("set `access: {}` on the endpoint {place}", if is_write { "read-write" } else { "full" });
        }
        let path = Value::from(path_pattern(&request.target));
        format!(
            "add `- allow: {{ method: {}, path: {path} }}` to the rules of the endpoint {place}",
            Value::from(method)
        )
    }

    fn allow_flag(&self) -> Option<String> {
        if self.attempt.command == CliCommand::Proxy {
            return None;
        }
        let named = if matches!(self.to.port, 80 | 443) { self.to.host.to_string() } else { self.to.to_string() };
        Some(if named.starts_with('[') { format!("--allow '{named}'") } else { format!("--allow {named}") })
    }

    fn or_flag(&self, edit: String) -> String {
        match self.allow_flag() {
            Some(flag) => format!("{edit}, or {flag}"),
            None => edit,
        }
    }

    fn place(&self) -> String {
        let is_profile = self.source.is_some_and(|source| source.entry.starts_with(PROVIDER_ENTRY_PREFIX));
        let file = if is_profile { "a copy of the provider's profile" } else { "the policy" };
        self.line().map_or_else(|| "in a policy".to_owned(), |line| format!("at line {line} of {file}"))
    }

    fn line(&self) -> Option<u32> {
        self.source?.line
    }

    fn has_preset(&self) -> bool {
        self.source.is_some_and(|source| source.has_preset)
    }
}

fn is_loopback(to: &Authority) -> bool {
    to.host.as_str() == "localhost" || to.host.ip().is_some_and(|ip| AddressClass::of(ip) == AddressClass::Loopback)
}

/// The pattern that matches every reading of the target's path, and nothing else.
fn path_pattern(target: &Target) -> String {
    let resolved = target.without_dot_segments().ok().flatten();
    let Ok(readings) = resolved.as_ref().unwrap_or(target).readings() else { return escape_glob(target.path()) };
    if readings.for_allow_rules().count() == 1 {
        return escape_glob(readings.raw());
    }
    let alternatives: Vec<_> = readings.for_allow_rules().map(|path| escape_glob(path).replace(',', "\\,")).collect();
    format!("{{{}}}", alternatives.join(","))
}

/// Names the file that set the figure, since raising it anywhere else would change nothing.
fn for_limit(exceeded: Exceeded) -> Option<String> {
    let limit = if exceeded.follows_bodies_pool() { BODIES } else { exceeded.limit() };
    let row = limit.row();
    if row.set_by == SetBy::Platform || exceeded.value() >= row.ceiling {
        return None;
    }
    let most = limit.quantity(row.ceiling);
    let in_its_file = match exceeded.layer() {
        Layer::Policy => format!("remove `{}` from `limits` in the policy", row.id),
        _ => format!("raise \"{}\" under [limits] in the operator file, to at most {most}", row.id),
    };
    Some(match (limit.endpoint_key(), exceeded.layer()) {
        (Some(key), Layer::Platform) => format!("raise `{key}` on the endpoint, to at most {most}"),
        (Some(key), _) => format!("{in_its_file}, and raise `{key}` on the endpoint"),
        (None, _) => in_its_file,
    })
}

/// Where a stage's own figure was hit, the row of the table is not what to raise.
fn for_stage(halt: ChainErrorKind) -> Option<&'static str> {
    match halt.exceeded().map(|exceeded| exceeded.limit()) {
        Some(limit) if limit == STAGE_TIMEOUT => Some("raise the service's `timeout` in the operator file"),
        Some(limit) if limit == PAYLOAD_BYTES => {
            Some("use a middleware that takes more, or add the host to the `exclude` of this one")
        }
        _ => (halt == ChainErrorKind::Tunnel).then_some("add the host to the middleware's `exclude`"),
    }
}
