//! This module defines an entry of a policy's `network_middlewares`, from which the middleware
//! crate builds its chain.

use std::sync::Arc;

use serde_json::{Map, Value};
use weir_l7::Host;

use crate::matcher::host_pattern::HostPattern;

/// One entry of `network_middlewares`.
#[derive(Clone, Debug)]
pub struct MiddlewareConfig {
    /// Holds the entry's key, which names it in logs and error responses.
    pub key: Arc<str>,
    /// Names the built-in or registered middleware that the entry runs.
    pub middleware: String,
    /// Gives the entry's position in the chain. No two entries have the same one.
    pub order: i32,
    /// Holds the configuration that the middleware is given with each request.
    pub config: Map<String, Value>,
    /// Says whether traffic is allowed when the middleware fails.
    pub fail_open: bool,
    /// Gives the line of the entry's key.
    pub line: u32,
    pub(crate) include: Vec<HostPattern>,
    pub(crate) exclude: Vec<HostPattern>,
}

impl MiddlewareConfig {
    /// Creates an entry outside any policy, for testing `middleware`. It has no configuration and
    /// selects no host.
    pub fn standalone(middleware: &str) -> Self {
        Self {
            key: middleware.into(),
            middleware: middleware.into(),
            order: 0,
            config: Map::new(),
            fail_open: false,
            line: 0,
            include: Vec::new(),
            exclude: Vec::new(),
        }
    }

    /// Returns whether traffic to `host` passes through this middleware.
    pub fn selects(&self, host: &Host) -> bool {
        self.include.iter().any(|pattern| pattern.matches(host))
            && !self.exclude.iter().any(|pattern| pattern.matches(host))
    }

    /// Returns false only if the middleware selects none of the `hosts`.
    pub(crate) fn may_select(&self, hosts: &HostPattern) -> bool {
        if let Some(host) = hosts.exact() {
            return self.selects(host);
        }
        let excludes_all =
            |pattern: &HostPattern| pattern.is_any() || pattern.as_str() == hosts.as_str();
        self.include
            .iter()
            .any(|pattern| pattern.may_overlap(hosts))
            && !self.exclude.iter().any(excludes_all)
    }
}
