//! This module reads the `network_middlewares` section. Each entry names a middleware, which
//! inspects or rewrites traffic, and selects the hosts whose traffic passes through it.

use std::sync::Arc;

use serde_json::{Map, Value};
use weir_limits::{Limit, Settings, policy};

use super::work_budget::{BudgetExhausted, WorkBudget};
use crate::matcher::endpoint::Endpoint;
use crate::matcher::host_pattern::HostPattern;
use crate::model::middleware::MiddlewareConfig;
use crate::syntax::fields::Pair;
use crate::syntax::keys;
use crate::syntax::message::{Message, limit_message, quote};
use crate::syntax::node::Node;
use crate::syntax::yaml::NodeKind;

/// Reads the section, and returns its entries sorted by `order`. `endpoints` are all those of the
/// policy.
pub(super) fn read(
    node: Node<'_>,
    endpoints: &[Arc<Endpoint>],
    settings: &Settings,
    budget: &mut WorkBudget<'_>,
) -> Vec<MiddlewareConfig> {
    let pairs = node.map();
    if !check_limit(
        node,
        pairs.len(),
        policy::MIDDLEWARE_CONFIGS,
        "there are too many middleware entries",
        settings,
    ) {
        return Vec::new();
    }

    let mut configs: Vec<MiddlewareConfig> = Vec::new();
    for pair in pairs {
        let Some(config) = read_entry(pair, settings) else {
            continue;
        };
        if let Some(other) = configs.iter().find(|other| other.order == config.order) {
            pair.key.error_with_help(
                format!(
                    "{} has the same `order`, {}, as {}",
                    quote(pair.name),
                    other.order,
                    quote(&other.key)
                ),
                "give each entry an `order` of its own",
            );
        }
        if !config.fail_open
            && reject_bypassing_tunnels(&config, pair.key, endpoints, budget).is_err()
        {
            return Vec::new();
        }
        configs.push(config);
    }
    configs.sort_by_key(|config| config.order);
    configs
}

/// Reports, at `key`, each `tls: skip` endpoint whose traffic the middleware selects but could
/// never see.
fn reject_bypassing_tunnels(
    config: &MiddlewareConfig,
    key: Node<'_>,
    endpoints: &[Arc<Endpoint>],
    budget: &mut WorkBudget<'_>,
) -> Result<(), BudgetExhausted> {
    let selector_labels: usize = config
        .include
        .iter()
        .chain(&config.exclude)
        .map(HostPattern::label_count)
        .sum();
    for tunnel in endpoints.iter().filter(|endpoint| endpoint.skip_tls) {
        budget.spend(selector_labels * tunnel.host.label_count(), tunnel)?;
        if config.may_select(&tunnel.host) {
            let line = tunnel.source.line.unwrap_or_default();
            let message = format!(
                "this middleware fails closed, \
                 but cannot see the `tls: skip` endpoint on line {line}"
            );
            key.error_with_help(message, format!("add `{}` to its `exclude`", tunnel.host));
        }
    }
    Ok(())
}

/// Returns whether `amount` is within `limit`, and reports the `problem` at `node` if it is not.
fn check_limit(
    node: Node<'_>,
    amount: usize,
    limit: Limit,
    problem: &str,
    settings: &Settings,
) -> bool {
    let is_within = amount as u64 <= settings.get(limit);
    if !is_within {
        node.error(limit_message(problem, limit, settings.get(limit)));
    }
    is_within
}

fn read_entry(pair: Pair<'_>, settings: &Settings) -> Option<MiddlewareConfig> {
    let fields = pair.value.fields("a middleware entry", keys::MIDDLEWARE);
    // `name` is a label that weir does not use. Reading it reports a value that is not text.
    fields.non_empty("name").and_then(Node::text);
    let middleware = fields.require("middleware").and_then(Node::text);
    if pair.name.is_empty() || middleware == Some("") {
        pair.key
            .error("neither the key of a middleware entry nor its `middleware` may be empty");
    }
    let order = fields
        .get("order")
        .map_or(Some(0), |node| node.number("a whole number"));
    let fail_open = fields
        .keyword("on_error", &[("fail_closed", false), ("fail_open", true)])
        .unwrap_or(false);
    let config = fields
        .get("config")
        .map(|node| read_config(node, middleware, settings))
        .unwrap_or_default();

    let hosts = fields
        .require("endpoints")?
        .fields("the `endpoints` of a middleware entry", keys::SELECTORS);
    if hosts.non_empty("include").is_none() {
        hosts.report_missing(Message::with_help(
            "`include` needs at least one host",
            "`\"**\"` is every host",
        ));
    }
    let include: Vec<_> = hosts.list("include").collect();
    let exclude: Vec<_> = hosts.list("exclude").collect();
    let host_count = include.len() + exclude.len();
    if !check_limit(
        hosts.node,
        host_count,
        policy::MIDDLEWARE_SELECTORS,
        "there are too many hosts",
        settings,
    ) {
        return None;
    }
    let include = include.into_iter().filter_map(read_selector).collect();
    let exclude = exclude.into_iter().filter_map(read_selector).collect();

    Some(MiddlewareConfig {
        key: pair.name.into(),
        middleware: middleware?.to_owned(),
        order: order?,
        config,
        fail_open,
        line: pair.key.line(),
        include,
        exclude,
    })
}

fn read_selector(node: Node<'_>) -> Option<HostPattern> {
    HostPattern::parse_selector(node.text()?)
        .inspect_err(|error| node.error(error.to_string()))
        .ok()
}

/// Converts an entry's free-form `config` to JSON.
fn read_config(
    node: Node<'_>,
    middleware: Option<&str>,
    settings: &Settings,
) -> Map<String, Value> {
    let check_size = |size| {
        check_limit(
            node,
            size,
            policy::MIDDLEWARE_CONFIG_BYTES,
            "`config` is too large",
            settings,
        )
    };
    let mut config = Map::new();
    // The tree is measured before it is converted, because JSON values take many times its memory.
    if check_size(node_count(node)) {
        config = to_json_object(node);
        check_size(serde_json::to_vec(&config).map_or(usize::MAX, |json| json.len()));
    }

    if middleware == Some("openshell/regex") {
        let fields = node.fields("the config of `openshell/regex`", &["mode"]);
        // The keyword may be in any letter case, so it is normalized.
        if fields.keyword("mode", &[("redact", ())]).is_some() {
            config.insert("mode".to_owned(), "redact".into());
        }
    }
    config
}

/// Counts the nodes of a tree, which is a lower bound on the length of its JSON.
/// `policy.yaml_depth` bounds the recursion, here and below.
fn node_count(node: Node<'_>) -> usize {
    1 + node.children().map(node_count).sum::<usize>()
}

fn to_json_object(node: Node<'_>) -> Map<String, Value> {
    node.map()
        .into_iter()
        .map(|pair| (pair.name.to_owned(), to_json(pair.value)))
        .collect()
}

fn to_json(node: Node<'_>) -> Value {
    if node.is_null() {
        return Value::Null;
    }
    match (node.kind(), node.scalar().unwrap_or_default()) {
        (NodeKind::Map, _) => to_json_object(node).into(),
        (NodeKind::List, _) => node.children().map(to_json).collect(),
        (NodeKind::Plain, "true" | "True" | "TRUE") => true.into(),
        (NodeKind::Plain, "false" | "False" | "FALSE") => false.into(),
        (NodeKind::Plain, text) => text.parse().map_or_else(|_| text.into(), Value::Number),
        (NodeKind::Quoted, text) => text.into(),
    }
}
