//! The change that would allow refused traffic.

use serde_json::Value;
use weir_credentials::{Fault, InferenceError};
use weir_limits::SetBy;
use weir_limits::middleware::{PAYLOAD_BYTES, STAGE_TIMEOUT};
use weir_middleware::Halt;
use weir_net::{TlsError, Unreachable};
use weir_policy::{PROVIDER_ENTRY, Reason};

use crate::attempt::Attempt;
use crate::refusal::{Cause, Refusal};

pub(crate) const NO_ROUTES: Cause = Cause::Credentials(Fault::Inference(InferenceError::NoRoutes));
pub(crate) const ADD_ROUTE: &str = "add an [[inference.route]] to the operator file";

/// The flag, rule or setting that would let this through, where there is one.
pub(crate) fn remedy(attempt: &Attempt<'_>, refusal: &Refusal) -> Option<String> {
    if let Cause::Middleware(halt) = refusal.cause
        && let Some(remedy) = for_stage(halt)
    {
        return Some(remedy.to_owned());
    }
    if let Some(exceeded) = refusal.cause.exceeded() {
        let (limit, row) = (exceeded.limit(), exceeded.limit().row());
        let most = limit.figure(row.ceiling);
        if let Some(setting) = limit.endpoint_key() {
            return (exceeded.figure() < row.ceiling)
                .then(|| format!("raise `{setting}` on the endpoint, to at most {most}"));
        }
        let can_rise = row.set_by != SetBy::Platform && exceeded.figure() < row.ceiling;
        return can_rise
            .then(|| format!("raise \"{}\" under [limits] in the operator file, to at most {most}", row.id));
    }
    let to = attempt.to?;
    let named = if matches!(to.port, 80 | 443) { to.host.to_string() } else { to.to_string() };
    let flag = if named.starts_with('[') { format!("--allow '{named}'") } else { format!("--allow {named}") };
    let line = refusal.source.as_ref().and_then(|source| source.line);
    let is_profile = refusal.source.as_ref().is_some_and(|source| source.entry.starts_with(PROVIDER_ENTRY));
    let file = if is_profile { "a copy of the provider's profile" } else { "the policy" };
    let place = line.map_or_else(|| "in a policy".to_owned(), |line| format!("at line {line} of {file}"));
    Some(match refusal.cause {
        Cause::Policy(Reason::BinaryNotListed) => {
            let path = Value::from(attempt.programs.first()?.path.to_string_lossy());
            format!("add `- path: {path}` to the binaries of the endpoint {place}, or {flag}")
        }
        Cause::Policy(Reason::NoRule) => {
            let request = attempt.request?;
            let (method, path) =
                (Value::from(request.method.as_str()), Value::from(weir_policy::escape(request.target.path())));
            format!(
                "add `- allow: {{ method: {method}, path: {path} }}` to the rules of the endpoint {place}, or {flag}"
            )
        }
        Cause::Policy(Reason::NoMethodRule | Reason::NoToolRule | Reason::NoOperationRule) => {
            format!("add a rule for it to the endpoint {place}")
        }
        NO_ROUTES => ADD_ROUTE.into(),
        Cause::Policy(Reason::RefNotListed) => format!("push to a ref that it lists, or add this one {place}"),
        Cause::Policy(Reason::RefDeletion) => format!("list the ref under `delete`, beside `push`, {place}"),
        Cause::Policy(Reason::DenyRule) => format!("change the deny rule {place}"),
        Cause::Policy(
            Reason::HostNotListed | Reason::PortNotListed | Reason::NoEndpointPath | Reason::CallerUnknown,
        ) => flag,
        Cause::Address(Unreachable::Loopback) if to.host.ip().is_none() => {
            format!("pin `\"{}\" = \"127.0.0.1\"` under [network.hosts] in the operator file", to.host)
        }
        Cause::Address(Unreachable::Internal) => format!("{flag}, or `allowed_ips` on the endpoint {place}"),
        Cause::Address(Unreachable::NotInAllowedIps) => format!("widen `allowed_ips` on the endpoint {place}"),
        Cause::NotHttp | Cause::Handshake(TlsError::Rejected) => format!("`tls: skip` on an endpoint for {to} {place}"),
        _ => return None,
    })
}

/// Where a stage's own figure was hit, the row of the table is not what to raise.
fn for_stage(halt: Halt) -> Option<&'static str> {
    match halt.exceeded().map(|exceeded| exceeded.limit()) {
        Some(limit) if limit == STAGE_TIMEOUT => Some("raise the service's `timeout` in the operator file"),
        Some(limit) if limit == PAYLOAD_BYTES => {
            Some("use a middleware that takes more, or add the host to the `exclude` of this one")
        }
        _ => (halt == Halt::Tunnel).then_some("add the host to the middleware's `exclude`"),
    }
}
