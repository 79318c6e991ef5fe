//! Reads `network_middlewares`.

use std::sync::Arc;

use serde_json::{Map, Value};
use weir_l7::Host;
use weir_limits::{Limit, Settings, policy};

use crate::load::work_budget::Steps;
use crate::matcher::endpoint::Endpoint;
use crate::matcher::host_pattern::HostPattern;
use crate::syntax::diagnostic::{limit_message, quote};
use crate::syntax::keys;
use crate::syntax::node::Node;
use crate::syntax::value::Pair;
use crate::syntax::yaml::NodeKind;

/// One entry of `network_middlewares`.
#[derive(Clone, Debug)]
pub struct MiddlewareConfig {
    /// Its key, which names it in logs and answers.
    pub key: Arc<str>,
    /// The built-in or the registration that it runs.
    pub middleware: String,
    /// Its place in the chain. No two entries have the same.
    pub order: i32,
    /// What the middleware is given with each request.
    pub config: Map<String, Value>,
    /// Does traffic go on when the middleware fails?
    pub fail_open: bool,
    /// The line of its key.
    pub line: u32,
    include: Vec<HostPattern>,
    exclude: Vec<HostPattern>,
}

impl MiddlewareConfig {
    /// An entry of no policy, for trying `middleware` out. It has no config, and selects no host.
    pub fn standalone(middleware: &str) -> Self {
        let (key, middleware) = (middleware.into(), middleware.to_owned());
        Self {
            key,
            middleware,
            order: 0,
            config: Map::new(),
            fail_open: false,
            line: 0,
            include: vec![],
            exclude: vec![],
        }
    }

    /// Does traffic to this host pass through it?
    pub fn selects(&self, host: &Host) -> bool {
        self.include.iter().any(|pattern| pattern.matches(host))
            && !self.exclude.iter().any(|pattern| pattern.matches(host))
    }

    fn may_select(&self, hosts: &HostPattern) -> bool {
        let excludes_all = |pattern: &HostPattern| pattern.as_str() == hosts.as_str() || pattern.as_str() == "**";
        match hosts.exact() {
            Some(host) => self.selects(host),
            None => {
                self.include.iter().any(|pattern| pattern.may_overlap(hosts)) && !self.exclude.iter().any(excludes_all)
            }
        }
    }
}

pub(super) fn read(
    node: Node<'_>,
    endpoints: &[Arc<Endpoint>],
    settings: &Settings,
    steps: &mut Steps<'_>,
) -> Vec<MiddlewareConfig> {
    let pairs = node.map();
    if !within(node, pairs.len(), policy::MIDDLEWARE_CONFIGS, "there are too many middleware entries", settings) {
        return Vec::new();
    }
    let mut configs: Vec<MiddlewareConfig> = Vec::new();
    for pair in pairs {
        let Some(config) = entry(pair, settings) else { continue };
        if let Some(other) = configs.iter().find(|other| other.order == config.order) {
            let cause = format!("{} has the same `order`, {}, as {}", quote(pair.name), other.order, quote(&other.key));
            pair.key.error((cause, "give each entry an `order` of its own"));
        }
        let labels: usize = config.include.iter().chain(&config.exclude).map(HostPattern::label_count).sum();
        for tunnel in endpoints.iter().filter(|endpoint| endpoint.skip_tls && !config.fail_open) {
            if steps.spend(labels * tunnel.host.label_count(), tunnel).is_none() {
                return Vec::new();
            }
            if config.may_select(&tunnel.host) {
                let line = tunnel.source.line.unwrap_or_default();
                let cause =
                    format!("this middleware fails closed, but cannot see the `tls: skip` endpoint on line {line}");
                pair.key.error((cause, format!("add `{}` to its `exclude`", tunnel.host)));
            }
        }
        configs.push(config);
    }
    configs.sort_by_key(|config| config.order);
    configs
}

fn within(node: Node<'_>, amount: usize, limit: Limit, what: &str, settings: &Settings) -> bool {
    let fits = amount as u64 <= settings.get(limit);
    if !fits {
        node.error(limit_message(what, limit, settings.get(limit)));
    }
    fits
}

fn entry(Pair { name, key, value }: Pair<'_>, settings: &Settings) -> Option<MiddlewareConfig> {
    let fields = value.fields("a middleware entry", keys::MIDDLEWARE);
    fields.filled("name").and_then(Node::text);
    let middleware = fields.require("middleware").and_then(Node::text);
    if name.is_empty() || middleware == Some("") {
        key.error("neither the key of a middleware entry nor its `middleware` may be empty");
    }
    let order = fields.get("order").map_or(Some(0), |node| node.number("a whole number"));
    let fail_open = fields.choice("on_error", &[("fail_closed", false), ("fail_open", true)]).unwrap_or(false);
    let mut config = Map::new();
    if let Some(node) = fields.get("config") {
        // The tree is measured first: as JSON values it would take many times the memory.
        let fits = |size| within(node, size, policy::MIDDLEWARE_CONFIG_BYTES, "`config` is too large", settings);
        if fits(least_size(node)) {
            config = object(node);
            fits(serde_json::to_vec(&config).map_or(usize::MAX, |json| json.len()));
        }
        if middleware == Some("openshell/regex")
            && node.fields("the config of `openshell/regex`", &["mode"]).choice("mode", &[("redact", ())]).is_some()
        {
            config.insert("mode".to_owned(), "redact".into());
        }
    }

    let node = fields.require("endpoints")?;
    let selectors = node.fields("the `endpoints` of a middleware entry", keys::SELECTORS);
    if selectors.filled("include").is_none() {
        selectors.lacks(("`include` needs at least one host", "`\"**\"` is every host"));
    }
    let [include, exclude] = ["include", "exclude"].map(|name| selectors.list(name).collect::<Vec<_>>());
    if !within(node, include.len() + exclude.len(), policy::MIDDLEWARE_SELECTORS, "there are too many hosts", settings)
    {
        return None;
    }
    let selector =
        |node: Node<'_>| HostPattern::selector(node.text()?).map_err(|error| node.error(error.to_string())).ok();
    let [include, exclude] = [include, exclude].map(|nodes| nodes.into_iter().filter_map(selector).collect());
    let middleware = middleware?.to_owned();
    Some(MiddlewareConfig {
        key: name.into(),
        middleware,
        order: order?,
        config,
        fail_open,
        line: key.line(),
        include,
        exclude,
    })
}

/// No JSON for the node is shorter than this. `policy.yaml_depth` bounds the recursion, here and below.
fn least_size(node: Node<'_>) -> usize {
    1 + node.children().map(least_size).sum::<usize>()
}

fn object(node: Node<'_>) -> Map<String, Value> {
    node.map().into_iter().map(|pair| (pair.name.to_owned(), json(pair.value))).collect()
}

fn json(node: Node<'_>) -> Value {
    match (node.shape(), node.scalar().unwrap_or_default()) {
        (NodeKind::Map, _) => object(node).into(),
        (NodeKind::List, _) => node.children().map(json).collect(),
        _ if node.is_null() => Value::Null,
        (NodeKind::Plain, "true" | "True" | "TRUE") => true.into(),
        (NodeKind::Plain, "false" | "False" | "FALSE") => false.into(),
        (NodeKind::Plain, text) => text.parse().map_or_else(|_| text.into(), Value::Number),
        (_, text) => text.into(),
    }
}
