//! This module loads a provider's profile, and adds a profile's endpoints to a policy.
//!
//! A profile is the YAML file that describes a service such as GitHub: its credentials, and the
//! endpoints to which they may be sent. A provider is a profile together with the sources of its
//! secrets. A profile's endpoints have the same form as a policy's, with a few more keys.

use std::collections::HashSet;
use std::sync::Arc;

use weir_limits::Settings;

use super::work_budget::WorkBudget;
use super::{agent, binaries, credential, endpoint, index};
use crate::matcher::endpoint::Endpoint;
use crate::matcher::source::PROVIDER_ENTRY_PREFIX;
use crate::model::binding::Binding;
use crate::model::policy::Policy;
use crate::model::profile::{CredentialSpec, Profile};
use crate::syntax::diagnostic::Diagnostic;
use crate::syntax::document::Document;
use crate::syntax::fields::Fields;
use crate::syntax::message::{Message, quote};
use crate::syntax::node::{Node, TextNode};
use crate::syntax::report::Report;

const PROFILE_KEYS: [&str; 16] = [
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
const CATEGORIES: [&str; 7] = [
    "other",
    "inference",
    "agent",
    "source_control",
    "messaging",
    "data",
    "knowledge",
];

impl Profile {
    /// Loads a profile from `text`. `file` is only the name that diagnostics show.
    pub fn parse(file: &str, text: &str, settings: &Settings) -> Result<Self, Vec<Diagnostic>> {
        let report = Report::for_profile(file, text, settings);
        let profile = read_profile(file, &report, settings);
        let warnings = report.finish()?;
        // A profile is missing only after an error, which `finish` has already returned.
        profile
            .map(|profile| Self {
                warnings,
                ..profile
            })
            .ok_or_else(Vec::new)
    }
}

impl Policy {
    /// Adds a profile's endpoints and binaries to the policy, as an entry for the provider `name`.
    pub fn add_provider(&mut self, name: &str, profile: &Profile) -> Result<(), Vec<Diagnostic>> {
        let mut endpoints = self.index.endpoints();
        let entry_key = unused_entry_key(name, &endpoints);
        let report = Report::for_profile(&profile.file_name, &profile.text, &self.settings);
        let mut added = compile_endpoints(&report, &entry_key, self);

        // A base URL takes over the rules of the first endpoint, and the others are dropped.
        if let Some(base_url) = &profile.base_url {
            added.truncate(1);
            if let Some(first) = added.first_mut() {
                first.host = base_url.host.clone();
                first.ports.clone_from(&base_url.ports);
                first.scope.clone_from(&base_url.scope);
            }
        }

        endpoints.extend(added.into_iter().map(Arc::new));
        endpoints.sort_by(|a, b| a.source.cmp(&b.source));
        let index = index::build(
            &endpoints,
            &report,
            &mut WorkBudget::new(&report, &self.settings),
        );
        report.finish()?;
        self.index = index.unwrap_or_default();
        Ok(())
    }
}

/// Derives an entry key from a provider's name, and numbers it if one of the `endpoints` already
/// has that key.
fn unused_entry_key(provider: &str, endpoints: &[Arc<Endpoint>]) -> Arc<str> {
    let sanitized = provider
        .to_ascii_lowercase()
        .replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    let base = format!("{PROVIDER_ENTRY_PREFIX}{}", sanitized.trim_matches('_'));
    let is_unused = |key: &String| {
        !endpoints
            .iter()
            .any(|endpoint| *endpoint.source.entry == **key)
    };
    let mut keys =
        std::iter::once(base.clone()).chain((2..).map(|number| format!("{base}_{number}")));
    keys.find(is_unused).unwrap_or_default().into()
}

/// Compiles the endpoints of an already validated profile under `policy`'s limits, and adds its
/// `binaries` list to `policy`.
fn compile_endpoints(
    report: &Report<'_>,
    entry_key: &Arc<str>,
    policy: &mut Policy,
) -> Vec<Endpoint> {
    let document = Document::parse(report, &policy.settings);
    let Some(root) = document.as_ref().and_then(Document::root) else {
        return Vec::new();
    };
    let fields = root.fields("a profile", &PROFILE_KEYS);

    let binaries_id = policy.binaries.len();
    policy
        .binaries
        .push(binaries::compile(&read_binaries(&fields)));
    fields
        .list("endpoints")
        .filter_map(|node| endpoint::read(node, entry_key, binaries_id, &policy.settings))
        .collect()
}

/// Reads the report's text as a profile. It returns `None` only after an error.
fn read_profile(file: &str, report: &Report<'_>, settings: &Settings) -> Option<Profile> {
    let document = Document::parse(report, settings)?;
    let Some(root) = document.root() else {
        report.error(0..0, Message::new("the file is empty"));
        return None;
    };
    let fields = root.fields("a profile", &PROFILE_KEYS);

    // The values of these keys are not needed here. Reading them reports any mistakes in them.
    fields.require("display_name").and_then(Node::text);
    credential::read_keyword(&fields, "category", &CATEGORIES);
    read_binaries(&fields);

    let id = fields.require("id").and_then(read_id);
    let has_secrets = fields.non_empty("credentials").is_some();
    let bindings: Vec<_> = fields
        .list("endpoints")
        .filter_map(|node| read_binding(node, has_secrets, settings))
        .collect();
    let mut credentials = read_credentials(&fields, &bindings);
    if let Some(node) = fields.get("discovery") {
        restrict_discovery(node, &mut credentials);
    }
    let variables = fields.map("environment").into_iter();
    let environment = variables
        .filter_map(|pair| {
            Some((
                credential::read_variable_name(pair.key)?,
                pair.value.text()?.into(),
            ))
        })
        .collect();
    let agent = fields.get("agent").and_then(agent::read);
    let base_url_variables = fields
        .list("base_url_vars")
        .filter_map(credential::read_variable_name)
        .collect();

    Some(Profile {
        id: id?.into(),
        credentials,
        bindings,
        environment,
        base_url_variables,
        agent,
        warnings: Vec::new(),
        file_name: file.into(),
        text: report.text.into(),
        base_url: None,
    })
}

fn read_id(node: Node<'_>) -> Option<&str> {
    let is_word = |word: &str| {
        !word.is_empty()
            && word
                .bytes()
                .all(|b| b.is_ascii_lowercase() || b.is_ascii_digit())
    };
    let id = node.text()?;
    if !id.split('-').all(is_word) {
        node.error("an `id` is lower-case words joined by `-`");
    }
    Some(id)
}

/// Validates an endpoint, and returns its binding. It returns `None` for one with `secrets: false`,
/// which is opened but gets no secret.
fn read_binding(node: Node<'_>, has_secrets: bool, settings: &Settings) -> Option<Binding> {
    // The entry key and the `binaries` list do not matter until the profile is added to a policy.
    let entry_key: Arc<str> = Arc::default();
    let binaries_id = 0;
    let endpoint = endpoint::read(node, &entry_key, binaries_id, settings)?;
    let mut gets_secrets = true;
    for pair in node.map() {
        match pair.name {
            "secrets" => gets_secrets = pair.value.boolean()?,
            "rules" | "deny_rules" if pair.value.is_empty() => {
                pair.key.error("a list of rules may not be empty")
            }
            "credential_binding" => pair
                .key
                .error("only a policy's endpoint can have `credential_binding`"),
            _ => {}
        }
    }
    if endpoint.host.is_any() {
        node.error("a profile's endpoint needs `host`");
    }
    if !gets_secrets {
        return None;
    }

    if has_secrets && endpoint.is_unsafe_for_credentials() {
        node.error_with_help(
            "no rules would apply to the use of a secret on this endpoint",
            "add `protocol: rest`, or `allow_uninspected_credentials: true`",
        );
    }
    Some(Binding::for_endpoint(&endpoint))
}

/// Reads `credentials`, and reports names and variables that are used twice.
fn read_credentials(profile: &Fields<'_>, bindings: &[Binding]) -> Vec<CredentialSpec> {
    let mut seen_names = HashSet::new();
    let mut seen_variables = HashSet::new();
    let mut credentials = Vec::new();
    for node in profile.list("credentials") {
        let Some(credential) = credential::read(node, bindings) else {
            continue;
        };
        if !seen_names.insert(credential.name.clone()) {
            node.error(format!(
                "the credential {} is repeated",
                quote(&credential.name)
            ));
        }
        for variable in &credential.variables {
            if !seen_variables.insert(variable.clone()) {
                node.error(format!("the variable {} is repeated", quote(variable)));
            }
        }
        credentials.push(credential);
    }
    credentials
}

/// Reads `discovery`. If it lists credentials, only those are looked for in the environment.
fn restrict_discovery(node: Node<'_>, credentials: &mut [CredentialSpec]) {
    let Some(listed) = node
        .fields("`discovery`", &["credentials"])
        .get("credentials")
    else {
        return;
    };
    for credential in credentials.iter_mut() {
        credential.discoverable = false;
    }
    for name in listed.list().filter_map(Node::text_node) {
        match credentials
            .iter_mut()
            .find(|credential| credential.name == name.text)
        {
            Some(credential) => credential.discoverable = true,
            None => name.node.error(format!(
                "the profile has no credential {}",
                quote(name.text)
            )),
        }
    }
}

/// Reads `binaries`. Unlike in a policy, an item may be a bare path.
fn read_binaries<'a>(profile: &Fields<'a>) -> Vec<TextNode<'a>> {
    let read_item = |node: Node<'a>| {
        if node.scalar().is_some() {
            node.text_node()
        } else {
            binaries::read_item(node)
        }
    };
    profile.list("binaries").filter_map(read_item).collect()
}
