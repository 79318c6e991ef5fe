//! This module writes the hint that accompanies an error: the flag, rule or setting that would
//! allow the traffic.
//!
//! A hint must work when it is followed. It therefore names only flags that the running command
//! has, and there is no hint for traffic that nothing can allow.
//!
//! Hints refer to two files: the policy, and the operator file, which is the TOML configuration of
//! whoever runs weir.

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

use super::context::{AuditContext, CliCommand};
use crate::error::{ErrorKind, ProxyError};
use crate::ports::is_web_port;

/// The error for a call to inference.local when the operator has configured no model.
pub(super) const NO_INFERENCE_ROUTES: ErrorKind =
    ErrorKind::Credentials(CredentialError::Inference(InferenceError::NoRoutes));
/// The hint for [`NO_INFERENCE_ROUTES`].
pub(super) const ADD_INFERENCE_ROUTE: &str = "add an [[inference.route]] to the operator file";

/// These rules allow `git fetch`, and do not allow `git push`.
const GIT_FETCH_RULES: &str = "{ allow: { method: GET, path: \"**\" } }, \
                               { allow: { method: POST, path: \"/**/git-upload-pack\" } }";

/// Returns the change that would let the traffic through, if there is one.
pub(super) fn hint_for(context: &AuditContext<'_>, error: &ProxyError) -> Option<String> {
    if let ErrorKind::Middleware(chain_error) = error.kind
        && let Some(hint) = middleware_hint(chain_error)
    {
        return Some(hint.to_owned());
    }
    if let Some(exceeded) = error.kind.exceeded() {
        return limit_hint(exceeded);
    }

    let denied = DeniedTraffic {
        context,
        authority: context.authority?,
        rule: error.rule.as_ref(),
    };
    match error.kind {
        ErrorKind::Policy(reason) => denied.policy_hint(reason),
        ErrorKind::Address(error) => denied.address_hint(error),
        NO_INFERENCE_ROUTES => Some(ADD_INFERENCE_ROUTE.into()),
        kind if kind.needs_tunnel() => Some(denied.tunnel_hint()),
        _ => None,
    }
}

/// Traffic to a known destination that a change to the policy might allow.
struct DeniedTraffic<'a> {
    context: &'a AuditContext<'a>,
    authority: &'a Authority,
    rule: Option<&'a RuleSource>,
}

impl DeniedTraffic<'_> {
    fn policy_hint(&self, reason: DenyReason) -> Option<String> {
        let location = self.rule_location();
        let add_binary = |path: Value| {
            format!(
                "add `- path: {path}` to the `binaries` of the entry that has \
                 the endpoint {location}"
            )
        };
        let hint = match reason {
            DenyReason::HostNotListed | DenyReason::PortNotListed => self.allow_destination()?,
            DenyReason::NoEndpointPath => self.or_allow_flag(format!(
                "widen the `path` of the endpoint {location}, or remove it"
            )),
            DenyReason::BinaryNotListed => {
                let path = self.context.programs.first()?.path.to_string_lossy();
                self.or_allow_flag(add_binary(path.into()))
            }
            DenyReason::CallerUnknown => self.or_allow_flag(add_binary("/**".into())),
            DenyReason::NoRule => self.or_allow_flag(self.allow_request(self.context.request?)),
            DenyReason::NoOperationRule if self.has_preset() => format!(
                "set `access: read-write` for mutations, or `access: full`, on \
                 the endpoint {location}"
            ),
            DenyReason::NoMethodRule | DenyReason::NoToolRule | DenyReason::NoOperationRule => {
                format!("add a rule for it to the endpoint {location}")
            }
            DenyReason::RefNotListed => {
                format!("push to a ref that it lists, or add this one {location}")
            }
            DenyReason::RefDeletion => {
                format!("list the ref under `delete`, beside `push`, {location}")
            }
            DenyReason::DenyRule => format!("change the deny rule {location}"),
            _ => return None,
        };
        Some(hint)
    }

    fn address_hint(&self, error: DestinationError) -> Option<String> {
        let location = self.rule_location();
        let host = &self.authority.host;
        let hint = match error {
            DestinationError::Loopback if is_loopback(self.authority) => self.allow_host_port(),
            DestinationError::Loopback => format!(
                "pin `\"{host}\" = \"127.0.0.1\"` under [network.hosts] in the \
                 operator file"
            ),
            DestinationError::Internal if self.rule_line().is_none() => self.allow_destination()?,
            DestinationError::Internal => self.or_allow_flag(format!(
                "list the host's address under `allowed_ips` on the endpoint \
                 {location}"
            )),
            DestinationError::NotInAllowedIps => {
                format!("widen `allowed_ips` on the endpoint {location}")
            }
            _ => return None,
        };
        Some(hint)
    }

    fn tunnel_hint(&self) -> String {
        match self.rule_line() {
            Some(_) => format!("set `tls: skip` on the endpoint {}", self.rule_location()),
            None => self.add_entry(", tls: skip"),
        }
    }

    /// Suggests how to allow the whole destination, unless its port or its address is always
    /// blocked.
    fn allow_destination(&self) -> Option<String> {
        if is_loopback(self.authority) {
            return Some(self.allow_host_port());
        }
        let is_blocked_ip = self
            .authority
            .host
            .ip()
            .is_some_and(|ip| AddressClass::of(ip) == AddressClass::Blocked);
        if is_blocked_ip || is_blocked_port(self.authority.port) {
            return None;
        }
        Some(self.allow_flag().unwrap_or_else(|| self.add_entry("")))
    }

    /// Suggests how to reach a port on the host's loopback interface.
    fn allow_host_port(&self) -> String {
        let port = self.authority.port;
        match self.context.command {
            CliCommand::Run => format!("--allow-host-port {port}"),
            CliCommand::Sandbox | CliCommand::Proxy => format!(
                "have the client call host.openshell.internal:{port}, and list \
                 that in the policy"
            ),
        }
    }

    /// Suggests a whole policy entry for the destination. `extra_keys` is appended to the keys of
    /// its endpoint.
    fn add_entry(&self, extra_keys: &str) -> String {
        let Authority { host, port } = self.authority;
        let name = format!(
            "{}_{port}",
            host.as_str()
                .replace(|c: char| !c.is_ascii_alphanumeric(), "_")
        );
        let endpoint = format!(
            "{{ host: {}, port: {port}{extra_keys} }}",
            Value::from(host.as_str())
        );
        let entry =
            format!("{name}: {{ binaries: [{{ path: \"/**\" }}], endpoints: [{endpoint}] }}");
        format!("add `{entry}` under `network_policies` in the file given to --policy")
    }

    /// Suggests the rule, or the `access` preset, that would allow one request.
    fn allow_request(&self, request: &Request) -> String {
        let method = request.method.as_str();
        let location = self.rule_location();
        if !self.has_preset() {
            let path = Value::from(path_pattern(&request.target));
            let rule = format!(
                "- allow: {{ method: {}, path: {path} }}",
                Value::from(method)
            );
            return format!("add `{rule}` to the rules of the endpoint {location}");
        }

        // git fetches with a POST, and a wider preset would let it push as well.
        if method == "POST" && request.target.path().ends_with("/git-upload-pack") {
            return format!(
                "put `rules: [{GIT_FETCH_RULES}]` in place of `access` on the \
                 endpoint {location}"
            );
        }
        let preset = if matches!(method, "POST" | "PUT" | "PATCH" | WEBSOCKET_TEXT) {
            "read-write"
        } else {
            "full"
        };
        format!("set `access: {preset}` on the endpoint {location}")
    }

    /// Returns the `--allow` flag for the destination, if the running command has that flag.
    fn allow_flag(&self) -> Option<String> {
        if self.context.command == CliCommand::Proxy {
            return None;
        }
        let authority = self.authority;
        let argument = if is_web_port(authority.port) {
            authority.host.to_string()
        } else {
            authority.to_string()
        };
        // A shell would take the brackets of an IPv6 address for a glob.
        if argument.starts_with('[') {
            Some(format!("--allow '{argument}'"))
        } else {
            Some(format!("--allow {argument}"))
        }
    }

    /// Appends the `--allow` flag to a suggested policy edit, as an alternative.
    fn or_allow_flag(&self, edit: String) -> String {
        match self.allow_flag() {
            Some(flag) => format!("{edit}, or {flag}"),
            None => edit,
        }
    }

    /// Describes where the rule is written, for example "at line 4 of the policy".
    fn rule_location(&self) -> String {
        let Some(line) = self.rule_line() else {
            return "in a policy".to_owned();
        };
        let is_profile = self
            .rule
            .is_some_and(|rule| rule.entry.starts_with(PROVIDER_ENTRY_PREFIX));
        let file = if is_profile {
            "a copy of the provider's profile"
        } else {
            "the policy"
        };
        format!("at line {line} of {file}")
    }

    fn rule_line(&self) -> Option<u32> {
        self.rule?.line
    }

    /// Returns whether the endpoint uses an `access` preset, and so has no list of rules to add to.
    fn has_preset(&self) -> bool {
        self.rule.is_some_and(|rule| rule.has_preset)
    }
}

fn is_loopback(authority: &Authority) -> bool {
    let host = &authority.host;
    host.as_str() == "localhost"
        || host
            .ip()
            .is_some_and(|ip| AddressClass::of(ip) == AddressClass::Loopback)
}

/// Returns a glob that matches every way in which a server could read the target's path, and
/// nothing else.
fn path_pattern(target: &Target) -> String {
    let resolved = target.without_dot_segments().ok().flatten();
    let Ok(readings) = resolved.as_ref().unwrap_or(target).readings() else {
        return escape_glob(target.path());
    };
    if readings.for_allow_rules().count() == 1 {
        return escape_glob(readings.raw());
    }
    let alternatives: Vec<_> = readings
        .for_allow_rules()
        .map(|path| escape_glob(path).replace(',', "\\,"))
        .collect();
    format!("{{{}}}", alternatives.join(","))
}

/// Suggests raising a limit in the file that set its value, because raising it anywhere else would
/// change nothing.
fn limit_hint(exceeded: Exceeded) -> Option<String> {
    let limit = if exceeded.follows_bodies_pool() {
        BODIES
    } else {
        exceeded.limit()
    };
    // Nothing can be suggested for a limit that is fixed, or that is already at its highest allowed
    // value.
    let row = limit.row();
    if row.set_by == SetBy::Platform || exceeded.value() >= row.ceiling {
        return None;
    }

    let id = row.id;
    let ceiling = limit.quantity(row.ceiling);
    let edit = match exceeded.layer() {
        Layer::Policy => format!("remove `{id}` from `limits` in the policy"),
        _ => format!("raise \"{id}\" under [limits] in the operator file, to at most {ceiling}"),
    };
    Some(match (limit.endpoint_key(), exceeded.layer()) {
        (Some(key), Layer::Platform) => {
            format!("raise `{key}` on the endpoint, to at most {ceiling}")
        }
        (Some(key), _) => format!("{edit}, and raise `{key}` on the endpoint"),
        (None, _) => edit,
    })
}

/// Suggests a change to a middleware stage. If a stage's own timeout or size was hit, raising the
/// limit would not help.
fn middleware_hint(error: ChainErrorKind) -> Option<&'static str> {
    match error.exceeded().map(|exceeded| exceeded.limit()) {
        Some(limit) if limit == STAGE_TIMEOUT => {
            Some("raise the service's `timeout` in the operator file")
        }
        Some(limit) if limit == PAYLOAD_BYTES => Some(
            "use a middleware that takes more, or add the host to the `exclude` \
             of this one",
        ),
        _ if error == ChainErrorKind::Tunnel => Some("add the host to the middleware's `exclude`"),
        _ => None,
    }
}
