//! Reads one of a profile's `credentials`.

use std::collections::HashSet;

use weir_l7::http::Fields as Headers;

use super::pattern;
use crate::matcher::host_pattern::HostPattern;
use crate::model::profile::{AuthStyle, Binding, CredentialSpec, RefreshSpec, TokenAudience, TokenGrant};
use crate::syntax::diagnostic::{quote, suggest};
use crate::syntax::node::Node;
use crate::syntax::value::Fields;

const KEYS: [&str; 10] = [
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
const GRANT_KEYS: [&str; 7] = [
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
const FRAMING_HEADERS: [&str; 4] = ["host", "content-length", "transfer-encoding", "connection"];

pub(super) fn read(node: Node<'_>, bindings: &[Binding]) -> Option<CredentialSpec> {
    let fields = node.fields("a credential", &KEYS);
    let grant = fields.filled("token_grant").and_then(|node| grant(node, bindings));
    Some(CredentialSpec {
        variables: fields.list("env_vars").filter_map(variable).collect(),
        required: fields.flag("required").unwrap_or(false),
        discoverable: true,
        auth_style: style(&fields, grant.is_some())?,
        refresh: fields.filled("refresh").and_then(refresh),
        name: fields.require("name")?.text()?.into(),
        token_grant: grant,
    })
}

pub(super) fn variable(node: Node<'_>) -> Option<String> {
    let name = node.text()?;
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        node.error("a variable's name holds only letters, digits and `_`");
    }
    Some(name.into())
}

/// One of a few words, in which case and the choice of `-` or `_` do not matter.
pub(super) fn word(fields: &Fields<'_>, name: &str, words: &[&'static str]) -> Option<&'static str> {
    let (text, node) = fields.text(name)?;
    let found = words.iter().find(|word| word.eq_ignore_ascii_case(&text.trim().replace('-', "_")));
    if found.is_none() {
        node.error((format!("{} is not a value of `{name}`", quote(text)), suggest(text, words.iter().copied())));
    }
    found.copied()
}

fn style(fields: &Fields<'_>, granted: bool) -> Option<AuthStyle> {
    let style = word(fields, "auth_style", &["basic", "bearer", "header", "query", "path"]);
    let header = || {
        if granted && style != Some("header") && fields.filled("header_name").is_none() {
            return Some("Authorization".to_owned());
        }
        let node = fields.require("header_name")?;
        let name = node.text()?;
        let frames = FRAMING_HEADERS.iter().any(|framing| framing.eq_ignore_ascii_case(name));
        if frames || Headers::default().append(name, b"").is_err() {
            node.error(format!("{} cannot be the header of a credential", quote(name)));
        }
        Some(name.to_owned())
    };
    Some(match style {
        Some("header") => AuthStyle::Header(header()?),
        Some("bearer") => AuthStyle::Bearer(header()?),
        None if granted => AuthStyle::Bearer(header()?),
        None => AuthStyle::Anywhere,
        Some(_) if granted => {
            fields.get("auth_style")?.error("a `token_grant` is sent as `bearer` or `header`");
            return None;
        }
        Some("query") => AuthStyle::Query(fields.require("query_param")?.text()?.into()),
        Some("path") => {
            let node = fields.require("path_template")?;
            let parts: Vec<_> = node.text()?.split("{credential}").collect();
            if parts.len() != 2 {
                node.error("`path_template` needs `{credential}` exactly once");
            }
            AuthStyle::Path(parts[0].into())
        }
        Some(_) => AuthStyle::Basic,
    })
}

fn refresh(node: Node<'_>) -> Option<RefreshSpec> {
    let fields = node.fields("`refresh`", &REFRESH_KEYS);
    if fields.filled("strategy").is_none() {
        fields.lacks("`refresh` needs `strategy`");
    }
    let mut names = HashSet::new();
    let required = |node: Node<'_>| {
        let material = node.fields("an item of `material`", &["name", "description", "required", "secret"]);
        let name = material.require("name")?.text()?.to_owned();
        if !names.insert(name.clone()) {
            node.error(format!("the material {} is repeated", quote(&name)));
        }
        material.flag("required")?.then_some(name)
    };
    let material = fields.list("material").filter_map(required).collect();
    let (before, longest) = (seconds(&fields, "refresh_before_seconds"), seconds(&fields, "max_lifetime_seconds"));
    let strategy = word(&fields, "strategy", &STRATEGIES).filter(|strategy| *strategy != "static")?;
    if let Some(node) = fields.filled("additional_outputs").filter(|_| strategy != "aws_sts_assume_role") {
        node.error("only `aws_sts_assume_role` has `additional_outputs`");
    }
    Some(RefreshSpec {
        strategy,
        token_url: text(&fields, "token_url"),
        scopes: scopes(&fields),
        refresh_before_seconds: before,
        max_lifetime_seconds: longest,
        required_material: material,
    })
}

fn grant(node: Node<'_>, bindings: &[Binding]) -> Option<TokenGrant> {
    let fields = node.fields("`token_grant`", &GRANT_KEYS);
    let (name, usual) = (text(&fields, "audience"), scopes(&fields));
    let plain = |place: &Binding| TokenAudience { binding: place.clone(), name: name.clone(), scopes: usual.clone() };
    let mut audiences: Vec<_> = bindings.iter().map(plain).collect();
    for node in fields.list("audience_overrides") {
        let others = audiences.len();
        audiences.extend(overrides(node, bindings, &usual).unwrap_or_default());
        let (earlier, ours) = audiences[bindings.len()..].split_at(others - bindings.len());
        if ours.iter().any(|ours| earlier.iter().any(|theirs| tie(&ours.binding, &theirs.binding))) {
            node.error("this override matches the same requests as an earlier one, and neither is more specific");
        }
    }
    Some(TokenGrant {
        svid_audience: text(&fields, "jwt_svid_audience"),
        assertion_type: text(&fields, "client_assertion_type"),
        cache_ttl_seconds: seconds(&fields, "cache_ttl_seconds"),
        token_endpoint: fields.require("token_endpoint")?.text()?.into(),
        audiences,
    })
}

/// An override on each endpoint that it meets. What it leaves out is the endpoint's.
fn overrides(node: Node<'_>, bindings: &[Binding], usual: &[String]) -> Option<Vec<TokenAudience>> {
    let fields = node.fields("an override", &["host", "port", "path", "audience", "scopes"]);
    let host =
        fields.text("host").map(|(text, node)| HostPattern::selector(text).map_err(|e| node.error(e.to_string())));
    let host = host.transpose().ok()?;
    let port = fields.get("port").and_then(|node| node.number::<u16>("a port")).filter(|port| *port != 0);
    let path = fields.text("path").and_then(pattern::scope).map(|scope| (scope.text, scope.selector));
    let name = fields.require("audience")?.text()?;
    let scopes = Some(scopes(&fields)).filter(|own| !own.is_empty()).unwrap_or_else(|| usual.into());
    let on = |endpoint: &Binding| {
        let place = Binding {
            host: host.clone().unwrap_or_else(|| endpoint.host.clone()),
            ports: port.map_or_else(|| endpoint.ports.clone(), |port| vec![port]),
            path: path.clone().or_else(|| endpoint.path.clone()),
        };
        endpoint.meets(&place.host, &place.ports).then(|| TokenAudience {
            binding: place,
            name: Some(name.into()),
            scopes: scopes.clone(),
        })
    };
    Some(bindings.iter().filter_map(on).collect())
}

fn tie(a: &Binding, b: &Binding) -> bool {
    let paths = a.path.as_ref().zip(b.path.as_ref());
    a.specificity() == b.specificity()
        && a.meets(&b.host, &b.ports)
        && paths.is_none_or(|((_, a), (_, b))| a.may_overlap(b))
}

fn text(fields: &Fields<'_>, name: &str) -> Option<String> {
    fields.text(name).map(|(text, _)| text.into())
}

fn scopes(fields: &Fields<'_>) -> Vec<String> {
    fields.list("scopes").filter_map(Node::text).map(str::to_owned).collect()
}

fn seconds(fields: &Fields<'_>, name: &str) -> u64 {
    fields.get(name).and_then(|node| node.number("a number of seconds")).unwrap_or(0)
}
