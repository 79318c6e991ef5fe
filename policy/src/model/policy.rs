//! This module defines a loaded policy and its accessors. `load::policy` parses one, and
//! `eval::connection` makes its decisions.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use weir_l7::Host;
use weir_limits::Settings;

use super::filesystem::FilesystemSection;
use super::middleware::MiddlewareConfig;
use crate::matcher::allow_flag::AllowFlag;
use crate::matcher::binaries::Binaries;
use crate::matcher::endpoint_index::EndpointIndex;
use crate::matcher::host_pattern::HostPattern;
use crate::syntax::diagnostic::Diagnostic;

/// A validated and compiled policy file, together with what `--allow` and providers add to it.
#[derive(Debug)]
pub struct Policy {
    pub(crate) settings: Settings,
    pub(crate) filesystem: Option<FilesystemSection>,
    pub(crate) run_as_user: Option<u32>,
    pub(crate) run_as_group: Option<u32>,
    pub(crate) middlewares: Vec<MiddlewareConfig>,
    /// Holds each distinct `binaries` list. An endpoint refers to its list by index.
    pub(crate) binaries: Vec<Binaries>,
    pub(crate) index: EndpointIndex,
    pub(crate) allow_flags: Vec<AllowFlag>,
    pub(crate) file: Box<str>,
    pub(crate) warnings: Vec<Diagnostic>,
}

impl Policy {
    /// Creates the policy of a run that has no policy file, which denies every connection.
    pub fn deny_all(operator: &Settings) -> Self {
        Self {
            settings: operator.clone(),
            filesystem: None,
            run_as_user: None,
            run_as_group: None,
            middlewares: Vec::new(),
            binaries: Vec::new(),
            index: EndpointIndex::default(),
            allow_flags: Vec::new(),
            file: Box::default(),
            warnings: Vec::new(),
        }
    }

    /// Returns the name of the file, as diagnostics show it.
    pub fn file(&self) -> &str {
        &self.file
    }

    /// Returns the warnings about what loaded but probably does not do what its author meant.
    pub fn warnings(&self) -> &[Diagnostic] {
        &self.warnings
    }

    /// Returns the operator's limits, as lowered by the policy's `limits` section.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Opens a destination to every program and method. The file's deny rules still apply to it.
    pub fn add_allow_flag(&mut self, flag: AllowFlag) {
        self.allow_flags.push(flag);
    }

    /// Makes each literal path in `binaries` also match the target of its symbolic link. `resolve`
    /// is called once for each path.
    pub fn resolve_binaries(&mut self, resolve: impl Fn(&Path) -> Option<PathBuf>) {
        let mut cache = HashMap::new();
        for Binaries { paths, .. } in &mut self.binaries {
            let resolve_cached = |path: &PathBuf| {
                cache
                    .entry(path.clone())
                    .or_insert_with(|| resolve(path))
                    .clone()
            };
            let targets: Vec<_> = paths.iter().filter_map(resolve_cached).collect();
            paths.extend(targets);
        }
    }

    /// Returns the `filesystem_policy` section, if the file has one.
    pub fn filesystem(&self) -> Option<&FilesystemSection> {
        self.filesystem.as_ref()
    }

    /// Returns the user id and the group id from the `process` section. Each is `None` unless it is
    /// given as a number.
    pub fn run_as(&self) -> (Option<u32>, Option<u32>) {
        (self.run_as_user, self.run_as_group)
    }

    /// Returns the entries of `network_middlewares`, by ascending `order`.
    pub fn middlewares(&self) -> &[MiddlewareConfig] {
        &self.middlewares
    }

    /// Returns every port that is open to some host, in ascending order.
    pub fn ports(&self) -> Vec<u16> {
        let ports: BTreeSet<_> = self.hosts_and_ports().map(|(_, port)| port).collect();
        ports.into_iter().collect()
    }

    /// Returns every `host:port` that is open to some program, in sorted order. An endpoint without
    /// a host appears as `**`.
    pub fn destinations(&self) -> Vec<String> {
        let destinations: BTreeSet<_> = self
            .hosts_and_ports()
            .map(|(host, port)| format!("{host}:{port}"))
            .collect();
        destinations.into_iter().collect()
    }

    fn hosts_and_ports(&self) -> impl Iterator<Item = (&HostPattern, u16)> {
        let hosts = self.index.hosts_by_id.iter();
        let from_file =
            hosts.flat_map(|host| host.groups.iter().map(|&(port, _)| (host.pattern(), port)));
        let from_flags = self
            .allow_flags
            .iter()
            .flat_map(|flag| flag.ports.iter().map(|&port| (&flag.host, port)));
        from_file.chain(from_flags)
    }

    /// Returns whether any endpoint or flag matches `host`, on any port and for any program.
    pub fn lists_host(&self, host: &Host) -> bool {
        self.index.find(host).next().is_some()
            || self.allow_flags.iter().any(|flag| flag.host.matches(host))
    }
}
