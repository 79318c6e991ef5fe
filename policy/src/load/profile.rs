//! Reads a provider's profile. Its endpoints are a policy's, but for a few keys.

use std::collections::HashSet;
use std::sync::Arc;

use weir_limits::Settings;

use super::{agent, binaries, credential, endpoint};
use crate::matcher::endpoint::Endpoint;
use crate::model::policy::Policy;
use crate::model::profile::{Binding, CredentialSpec, Profile};
use crate::syntax::diagnostic::{Report, quote};
use crate::syntax::node::{Document, Node};
use crate::syntax::value::Fields;

const KEYS: [&str; 16] = [
    "id",
    "display_name",
    "description",
    "category",
    "inference_capable",
    "credentials",
    "endpoints",
    "binaries",
    "discovery",
    "environment",
    "base_url_vars",
    "agent",
    "annotations",
    "resource_version",
    "source",
    "scope",
];
const CATEGORIES: [&str; 7] = ["other", "inference", "agent", "source_control", "messaging", "data", "knowledge"];

/// `None` only after an error.
pub(crate) fn read(report: &Report<'_>, settings: &Settings) -> Option<Profile> {
    let document = Document::parse(report, settings)?;
    let Some(root) = document.root().filter(|root| !root.is_null()) else {
        report.error(0..0, "the file is empty");
        return None;
    };
    let top = root.fields("a profile", &KEYS);
    top.require("display_name").and_then(Node::text);
    credential::word(&top, "category", &CATEGORIES);
    let id = top.require("id").and_then(|node| {
        let is_word =
            |word: &str| !word.is_empty() && word.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit());
        let id = node.text()?;
        if !id.split('-').all(is_word) {
            node.error("an `id` is lower-case words joined by `-`");
        }
        Some(id)
    });

    let has_secrets = top.filled("credentials").is_some();
    let bindings: Vec<_> = top.list("endpoints").filter_map(|node| binding(node, has_secrets, settings)).collect();
    let mut credentials = credentials(&top, &bindings);
    if let Some(listed) =
        top.get("discovery").and_then(|node| node.fields("`discovery`", &["credentials"]).get("credentials"))
    {
        credentials.iter_mut().for_each(|credential| credential.discoverable = false);
        for (name, node) in listed.list().filter_map(|node| Some((node.text()?, node))) {
            match credentials.iter_mut().find(|credential| credential.name == name) {
                Some(credential) => credential.discoverable = true,
                None => node.error(format!("the profile has no credential {}", quote(name))),
            }
        }
    }
    paths(&top);
    let variables = top.get("environment").map(Node::map).unwrap_or_default().into_iter();
    let environment = variables.filter_map(|pair| Some((credential::variable(pair.key)?, pair.value.text()?.into())));
    let (environment, warnings, file) = (environment.collect(), Vec::new(), Default::default());
    let agent = top.get("agent").and_then(agent::read);
    let base_url_variables = top.list("base_url_vars").filter_map(credential::variable).collect();
    Some(Profile {
        id: id?.into(),
        credentials,
        bindings,
        environment,
        base_url_variables,
        agent,
        warnings,
        file,
        base_url: None,
    })
}

/// The endpoints of a profile that has been read once, as an entry of `policy`.
pub(crate) fn entry(report: &Report<'_>, key: &Arc<str>, policy: &mut Policy) -> Vec<Endpoint> {
    let document = Document::parse(report, &policy.settings);
    let Some(root) = document.as_ref().and_then(Document::root) else { return Vec::new() };
    let top = root.fields("a profile", &KEYS);
    policy.binaries.push(binaries(&paths(&top)));
    let read = |node| endpoint::read(node, key, policy.binaries.len() - 1, &policy.settings);
    top.list("endpoints").filter_map(read).collect()
}

/// `None` for an endpoint that is opened and gets no secret.
fn binding(node: Node<'_>, has_secrets: bool, settings: &Settings) -> Option<Binding> {
    let endpoint = endpoint::read(node, &"".into(), 0, settings)?;
    let mut bound = true;
    for pair in node.map() {
        match pair.name {
            "secrets" => bound = pair.value.flag()?,
            "rules" | "deny_rules" if pair.value.is_empty() => pair.key.error("a list of rules may not be empty"),
            "credential_binding" => pair.key.error("only a policy's endpoint can have `credential_binding`"),
            _ => {}
        }
    }
    if endpoint.host.as_str() == "**" {
        node.error("a profile's endpoint needs `host`");
    }
    if has_secrets && bound && !endpoint.is_inspected() && !endpoint.bodies.allow_uninspected_credentials {
        let help = "add `protocol: rest`, or `allow_uninspected_credentials: true`";
        node.error(("no rules would apply to the use of a secret on this endpoint", help));
    }
    bound.then(|| Binding::of(&endpoint))
}

fn credentials(top: &Fields<'_>, bindings: &[Binding]) -> Vec<CredentialSpec> {
    let (mut names, mut variables) = (HashSet::new(), HashSet::new());
    let read = |node| {
        let read = credential::read(node, bindings)?;
        if !names.insert(read.name.clone()) {
            node.error(format!("the credential {} is repeated", quote(&read.name)));
        }
        for variable in read.variables.iter().filter(|variable| !variables.insert((*variable).clone())) {
            node.error(format!("the variable {} is repeated", quote(variable)));
        }
        Some(read)
    };
    top.list("credentials").filter_map(read).collect()
}

fn paths<'a>(top: &Fields<'a>) -> Vec<(&'a str, Node<'a>)> {
    let path = |node: Node<'a>| if node.scalar().is_some() { Some((node.text()?, node)) } else { super::binary(node) };
    top.list("binaries").filter_map(path).collect()
}
