//! This module reads one item of a profile's `credentials`, with its `refresh` and `token_grant`
//! sections.
//!
//! A profile is the YAML file that describes a service: its credentials, and the endpoints to which
//! they may be sent. The hosts, ports and paths of such an endpoint are called a [`Binding`].

use std::collections::HashSet;

use weir_l7::http::Fields as Headers;

use super::pattern;
use crate::matcher::host_pattern::HostPattern;
use crate::model::binding::Binding;
use crate::model::profile::{AuthStyle, CredentialSpec, RefreshSpec, TokenAudience, TokenGrant};
use crate::syntax::fields::Fields;
use crate::syntax::message::{Message, quote, suggest};
use crate::syntax::node::{Node, TextNode};

const CREDENTIAL_KEYS: [&str; 10] = [
    "name",
    "description",
    "env_vars",
    "required",
    "auth_style",
    "header_name",
    "query_param",
    "path_template",
    "refresh",
    "token_grant",
];
const REFRESH_KEYS: [&str; 7] = [
    "strategy",
    "token_url",
    "scopes",
    "refresh_before_seconds",
    "max_lifetime_seconds",
    "material",
    "additional_outputs",
];
const TOKEN_GRANT_KEYS: [&str; 7] = [
    "token_endpoint",
    "audience",
    "jwt_svid_audience",
    "client_assertion_type",
    "scopes",
    "cache_ttl_seconds",
    "audience_overrides",
];
const STRATEGIES: [&str; 6] = [
    "static",
    "external",
    "oauth2_refresh_token",
    "oauth2_client_credentials",
    "google_service_account_jwt",
    "aws_sts_assume_role",
];
/// A credential may not be put in these headers, because they decide where a request goes and where
/// it ends.
const FRAMING_HEADERS: [&str; 4] = ["host", "content-length", "transfer-encoding", "connection"];

/// Reads a credential of a profile whose endpoints are `bindings`. It returns `None` after an
/// error.
pub(super) fn read(node: Node<'_>, bindings: &[Binding]) -> Option<CredentialSpec> {
    let fields = node.fields("a credential", &CREDENTIAL_KEYS);
    let token_grant = fields
        .non_empty("token_grant")
        .and_then(|node| read_token_grant(node, bindings));
    Some(CredentialSpec {
        variables: fields
            .list("env_vars")
            .filter_map(read_variable_name)
            .collect(),
        required: fields.is_true("required"),
        discoverable: true,
        auth_style: read_auth_style(&fields, token_grant.is_some())?,
        refresh: fields.non_empty("refresh").and_then(read_refresh),
        name: fields.require("name")?.text()?.into(),
        token_grant,
    })
}

/// Reads the name of an environment variable.
pub(super) fn read_variable_name(node: Node<'_>) -> Option<String> {
    let name = node.text()?;
    if name.is_empty()
        || !name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    {
        node.error("a variable's name holds only letters, digits and `_`");
    }
    Some(name.into())
}

/// Reads one of the `keywords`. In a profile, letter case does not matter, and `-` may stand for
/// `_`.
pub(super) fn read_keyword(
    fields: &Fields<'_>,
    name: &str,
    keywords: &[&'static str],
) -> Option<&'static str> {
    let TextNode { text, node } = fields.text(name)?;
    let normalized = text.trim().replace('-', "_");
    let found = keywords
        .iter()
        .copied()
        .find(|keyword| keyword.eq_ignore_ascii_case(&normalized));
    if found.is_none() {
        node.error_with_help(
            format!("{} is not a value of `{name}`", quote(text)),
            suggest(text, keywords.iter().copied()),
        );
    }
    found
}

/// Reads `auth_style`, and the key that goes with the chosen style. With a `token_grant`, the
/// default is a bearer token in `Authorization`.
fn read_auth_style(fields: &Fields<'_>, has_token_grant: bool) -> Option<AuthStyle> {
    let style = read_keyword(
        fields,
        "auth_style",
        &["basic", "bearer", "header", "query", "path"],
    );
    match style {
        Some("header") => Some(AuthStyle::Header(read_header_name(fields)?)),
        Some("bearer") | None if has_token_grant && fields.non_empty("header_name").is_none() => {
            Some(AuthStyle::Bearer("Authorization".to_owned()))
        }
        None if !has_token_grant => Some(AuthStyle::Anywhere),
        Some("bearer") | None => Some(AuthStyle::Bearer(read_header_name(fields)?)),
        Some(_) if has_token_grant => {
            fields
                .get("auth_style")?
                .error("a `token_grant` is sent as `bearer` or `header`");
            None
        }
        Some("query") => Some(AuthStyle::Query(
            fields.require("query_param")?.text()?.into(),
        )),
        Some("path") => {
            let template = fields.require("path_template")?.text_node()?;
            let parts: Vec<_> = template.text.split("{credential}").collect();
            if parts.len() != 2 {
                template
                    .node
                    .error("`path_template` needs `{credential}` exactly once");
            }
            Some(AuthStyle::Path(parts[0].into()))
        }
        // Only `basic` remains.
        Some(_) => Some(AuthStyle::Basic),
    }
}

fn read_header_name(fields: &Fields<'_>) -> Option<String> {
    let TextNode { text: name, node } = fields.require("header_name")?.text_node()?;
    let is_framing = FRAMING_HEADERS
        .iter()
        .any(|framing| framing.eq_ignore_ascii_case(name));
    let is_valid_name = Headers::default().append(name, b"").is_ok();
    if is_framing || !is_valid_name {
        node.error(format!(
            "{} cannot be the header of a credential",
            quote(name)
        ));
    }
    Some(name.to_owned())
}

/// Reads `refresh`. It returns `None` for the `static` strategy, which never renews anything.
fn read_refresh(node: Node<'_>) -> Option<RefreshSpec> {
    let fields = node.fields("`refresh`", &REFRESH_KEYS);
    if fields.non_empty("strategy").is_none() {
        fields.report_missing(Message::new("`refresh` needs `strategy`"));
    }
    let required_material = read_required_material(&fields);
    let refresh_before_seconds = read_seconds(&fields, "refresh_before_seconds");
    let max_lifetime_seconds = read_seconds(&fields, "max_lifetime_seconds");

    let strategy = read_keyword(&fields, "strategy", &STRATEGIES)?;
    if strategy == "static" {
        return None;
    }
    if strategy != "aws_sts_assume_role"
        && let Some(node) = fields.non_empty("additional_outputs")
    {
        node.error("only `aws_sts_assume_role` has `additional_outputs`");
    }
    Some(RefreshSpec {
        strategy,
        token_url: fields.string("token_url"),
        scopes: read_scopes(&fields),
        refresh_before_seconds,
        max_lifetime_seconds,
        required_material,
    })
}

/// Reads `material`, the inputs that a refresh needs, and returns the names of those that are
/// required.
fn read_required_material(refresh: &Fields<'_>) -> Vec<String> {
    let mut seen_names = HashSet::new();
    let mut required = Vec::new();
    for node in refresh.list("material") {
        let material = node.fields(
            "an item of `material`",
            &["name", "description", "required", "secret"],
        );
        let Some(name) = material.require("name").and_then(Node::text) else {
            continue;
        };
        if !seen_names.insert(name) {
            node.error(format!("the material {} is repeated", quote(name)));
        }
        if material.is_true("required") {
            required.push(name.to_owned());
        }
    }
    required
}

fn read_token_grant(node: Node<'_>, bindings: &[Binding]) -> Option<TokenGrant> {
    let fields = node.fields("`token_grant`", &TOKEN_GRANT_KEYS);
    let default_name: Option<String> = fields.string("audience");
    let default_scopes = read_scopes(&fields);

    let mut overrides: Vec<TokenAudience> = Vec::new();
    for node in fields.list("audience_overrides") {
        let added = read_override(node, bindings, &default_scopes).unwrap_or_default();
        if added.iter().any(|new| {
            overrides
                .iter()
                .any(|earlier| is_ambiguous(&new.binding, &earlier.binding))
        }) {
            node.error(
                "this override matches the same requests as an earlier one, \
                 and neither is more specific",
            );
        }
        overrides.extend(added);
    }

    let defaults = bindings.iter().map(|binding| TokenAudience {
        binding: binding.clone(),
        name: default_name.clone(),
        scopes: default_scopes.clone(),
    });
    Some(TokenGrant {
        svid_audience: fields.string("jwt_svid_audience"),
        assertion_type: fields.string("client_assertion_type"),
        cache_ttl_seconds: read_seconds(&fields, "cache_ttl_seconds"),
        token_endpoint: fields.require("token_endpoint")?.text()?.into(),
        audiences: defaults.chain(overrides).collect(),
    })
}

/// Reads one item of `audience_overrides`, and returns it once for each endpoint that it overlaps.
/// A host, port or path that it omits is taken from that endpoint.
fn read_override(
    node: Node<'_>,
    endpoints: &[Binding],
    default_scopes: &[String],
) -> Option<Vec<TokenAudience>> {
    let fields = node.fields(
        "an override",
        &["host", "port", "path", "audience", "scopes"],
    );
    let host = match fields.text("host") {
        Some(host) => Some(
            HostPattern::parse_selector(host.text)
                .inspect_err(|error| host.node.error(error.to_string()))
                .ok()?,
        ),
        None => None,
    };
    let port = fields
        .get("port")
        .and_then(|node| node.number::<u16>("a port"))
        .filter(|&port| port != 0);
    let scope = fields.text("path").and_then(pattern::compile_scope);
    let name = fields.require("audience")?.text()?;
    let mut scopes = read_scopes(&fields);
    if scopes.is_empty() {
        scopes = default_scopes.to_vec();
    }

    let mut audiences = Vec::new();
    for endpoint in endpoints {
        let binding = Binding {
            host: host.as_ref().unwrap_or(&endpoint.host).clone(),
            ports: port.map_or_else(|| endpoint.ports.clone(), |port| vec![port]),
            scope: scope.as_ref().or(endpoint.scope.as_ref()).cloned(),
        };
        if endpoint.may_overlap(&binding.host, &binding.ports) {
            audiences.push(TokenAudience {
                binding,
                name: Some(name.into()),
                scopes: scopes.clone(),
            });
        }
    }
    Some(audiences)
}

/// Returns whether two equally specific bindings may match the same request.
fn is_ambiguous(a: &Binding, b: &Binding) -> bool {
    let paths_overlap = match (&a.scope, &b.scope) {
        (Some(a), Some(b)) => a.selector.may_overlap(&b.selector),
        _ => true,
    };
    a.specificity() == b.specificity() && a.may_overlap(&b.host, &b.ports) && paths_overlap
}

fn read_scopes(fields: &Fields<'_>) -> Vec<String> {
    fields
        .list("scopes")
        .filter_map(Node::text)
        .map(str::to_owned)
        .collect()
}

fn read_seconds(fields: &Fields<'_>, name: &str) -> u64 {
    fields
        .get(name)
        .and_then(|node| node.number("a number of seconds"))
        .unwrap_or(0)
}
