//! This module validates the operator file, which is weir's TOML configuration, and reads the CAs
//! and other files that it names, into an [`OperatorConfig`].

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use weir_credentials::{Credentials, FileCheck};
use weir_l7::Host;
use weir_limits::reload::TRUSTED_BYTES;
use weir_limits::{Layer, Settings};
use weir_middleware::{Registration, RegistrationConfig};
use weir_net::{AddressClass, FakeIpRange, NetworkConfig, TrustStore, UpstreamProxy};
use weir_policy::Diagnostic;

use super::document::{Document, DottedEntry, NetworkSection, flatten};
use super::file::OperatorFile;
use super::providers::Providers;
use super::temporal::TemporalConfig;
use super::upstream_proxy;
use crate::error::{BoxError, DaemonError};
use crate::trusted;

/// What [`OperatorConfig::parse`] takes at the first load, when there are no earlier registrations
/// to fall back on.
pub(super) const NO_PREVIOUS_MIDDLEWARE: &[Arc<Registration>] = &[];

/// The validated settings of the operator file, or the defaults if there is no such file.
pub struct OperatorConfig {
    /// The operator's values for the limits. A policy may lower them.
    pub settings: Settings,
    /// Whether the supervisor identifies the program behind each connection.
    pub identify_binaries: bool,
    /// The CAs that are trusted for upstream servers.
    pub trust: TrustStore,
    /// The credential providers and inference routes.
    pub providers: Providers,
    /// The providers' secrets. This is empty unless the configuration was loaded for a supervisor.
    pub credentials: Credentials,
    /// The middleware services that a policy may use.
    pub middleware: Vec<Arc<Registration>>,
    /// The `[delegate]` section.
    pub delegate: weir_delegate::Config,
    /// The `[reaper]` section.
    pub reaper: weir_delegate::ReaperConfig,
    /// The `[temporal]` section.
    pub temporal: Option<TemporalConfig>,
    /// The host names that resolve to a fixed address, without DNS.
    pub(crate) pins: HashMap<Host, IpAddr>,
    /// An error for each CA or proxy login that could not be read and was left out.
    pub(crate) unusable_files: Vec<Diagnostic>,
    /// The scripts and skills that `[delegate]` names. Another process will use them, so a sandbox
    /// must not change them.
    pub(crate) protected_paths: Vec<PathBuf>,
    /// The files that contain secrets other than the providers'. A sandbox must not see them.
    pub(crate) secret_files: Vec<PathBuf>,
    /// The operator file and the files without secrets that it names. A sandbox must not change
    /// them.
    files: Vec<PathBuf>,
    fake_ip_range: FakeIpRange,
    proxy: Option<UpstreamProxy>,
}

impl Default for OperatorConfig {
    fn default() -> Self {
        Self {
            settings: Settings::default(),
            identify_binaries: true,
            trust: TrustStore::default(),
            providers: Providers::default(),
            credentials: Credentials::default(),
            middleware: Vec::new(),
            delegate: weir_delegate::Config::default(),
            reaper: weir_delegate::ReaperConfig::default(),
            temporal: None,
            pins: HashMap::new(),
            unusable_files: Vec::new(),
            protected_paths: Vec::new(),
            secret_files: Vec::new(),
            files: Vec::new(),
            fake_ip_range: FakeIpRange::default(),
            proxy: None,
        }
    }
}

impl OperatorConfig {
    /// Loads `path`, or else the user's default operator file if it exists. No provider's secret is
    /// read.
    pub fn load(path: Option<&Path>) -> Result<Self, DaemonError> {
        let file = OperatorFile::read(path)?;
        let accept_any_file = |_: &Path| Ok(());
        Self::parse(file.as_ref(), &accept_any_file, NO_PREVIOUS_MIDDLEWARE)?.require_all_files()
    }

    /// Parses an operator file, and reads each file that it names after `check_file` has accepted
    /// that file.
    ///
    /// A CA or a proxy login that cannot be read is left out, and listed in `unusable_files`.
    /// `previous_middleware` is what the same text registered earlier. It replaces any registration
    /// whose CA can no longer be read.
    pub(crate) fn parse(
        file: Option<&OperatorFile>,
        check_file: FileCheck<'_>,
        previous_middleware: &[Arc<Registration>],
    ) -> Result<Self, Diagnostic> {
        let mut config = Self::default();
        let Some(file) = file else { return Ok(config) };
        let document: Document =
            toml::from_str(&file.text).map_err(|error| file.syntax_error(&error))?;

        for DottedEntry { key, value, span } in flatten(&document.limits) {
            config
                .settings
                .set(Layer::Operator, &key, &value)
                .map_err(|error| file.error(span, error))?;
        }
        if let Some(binaries) = &document.identity.binaries {
            config.identify_binaries = match binaries.get_ref().trim().to_ascii_lowercase().as_str()
            {
                "on" => true,
                "off" => false,
                _ => return Err(file.error(binaries.span(), "`binaries` is \"on\" or \"off\"")),
            };
        }
        config.apply_network(&document.network, file, check_file)?;
        config.apply_middleware(&document.middleware, file, check_file, previous_middleware)?;
        config.apply_upstream_proxy(&document.network, file, check_file)?;
        config.providers = Providers::new(document.provider, document.inference, file.directory());
        config.apply_delegate(document.delegate, file);
        config.reaper = document.reaper;
        if let Some(temporal) = document.temporal {
            config.apply_temporal(temporal, file);
        }
        config.files.push(file.path.clone());
        Ok(config)
    }

    /// Fails if [`OperatorConfig::parse`] had to leave a file out. Only a reload tolerates that.
    pub(crate) fn require_all_files(self) -> Result<Self, DaemonError> {
        if self.unusable_files.is_empty() {
            Ok(self)
        } else {
            Err(self.unusable_files.into())
        }
    }

    /// Returns every file and directory, apart from the policy, that a sandbox must not change.
    pub(crate) fn trusted_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.loaded_files().chain(&self.protected_paths)
    }

    /// Returns the trusted files that the supervisor itself reads or runs.
    pub(crate) fn loaded_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().chain(self.credentials.trusted_files())
    }

    /// Returns every file that contains a secret, and that a sandbox therefore must not see.
    pub(crate) fn hidden_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.secret_files
            .iter()
            .chain(self.credentials.secret_files())
    }

    /// Returns whether weir keeps a copy of a file while a sandbox could write it, in order to
    /// detect a change.
    ///
    /// A program that `[delegate]` runs may be too large to copy. It is then only mounted
    /// read-only.
    pub(crate) fn keeps_copy_of(&self, path: &PathBuf) -> bool {
        let is_small = || {
            path.metadata()
                .is_ok_and(|metadata| metadata.len() <= TRUSTED_BYTES.row().default)
        };
        self.loaded_files().any(|file| file == path)
            || (self.protected_paths.contains(path) && is_small())
    }

    /// Returns the `[network]` settings, moving the trust store and the corporate proxy out of
    /// `self`.
    pub fn take_network(&mut self, own_listeners: Vec<SocketAddr>) -> NetworkConfig {
        NetworkConfig {
            pins: self.pins.clone(),
            trust: std::mem::take(&mut self.trust),
            own_listeners,
            proxy: self.proxy.take(),
            fake_ip_range: self.fake_ip_range,
        }
    }

    fn apply_network(
        &mut self,
        network: &NetworkSection,
        file: &OperatorFile,
        check_file: FileCheck<'_>,
    ) -> Result<(), Diagnostic> {
        for entry in flatten(&network.hosts) {
            let (host, address) = parse_pin(&entry, file)?;
            if self.pins.insert(host, address).is_some() {
                return Err(file.error(entry.span, "this host is pinned twice"));
            }
        }
        if let Some(range) = &network.fake_ip_range {
            self.fake_ip_range = range
                .get_ref()
                .parse()
                .map_err(|error| file.error(range.span(), error))?;
        }
        for ca in &network.extra_ca {
            let path = file.directory().join(ca.get_ref());
            if let Err(cause) = self.add_ca(&path, check_file) {
                self.unusable_files
                    .push(file.unusable_file_error(ca.span(), &path, cause));
            }
            self.files.push(path);
        }
        Ok(())
    }

    fn add_ca(&mut self, path: &Path, check_file: FileCheck<'_>) -> Result<(), BoxError> {
        check_file(path)?;
        self.trust.add_file(path)?;
        Ok(())
    }

    fn apply_middleware(
        &mut self,
        sections: &[RegistrationConfig],
        file: &OperatorFile,
        check_file: FileCheck<'_>,
        previous_middleware: &[Arc<Registration>],
    ) -> Result<(), Diagnostic> {
        for (index, section) in sections.iter().enumerate() {
            let registration = match self.register_middleware(section, file, check_file) {
                Ok(registration) => Arc::new(registration),
                Err(error) => {
                    let Some(previous) = previous_middleware.get(index) else {
                        return Err(error);
                    };
                    self.unusable_files.push(error);
                    Arc::clone(previous)
                }
            };
            self.files
                .extend(registration.ca_file().map(Path::to_path_buf));
            self.middleware.push(registration);
        }
        Ok(())
    }

    fn register_middleware(
        &self,
        section: &RegistrationConfig,
        file: &OperatorFile,
        check_file: FileCheck<'_>,
    ) -> Result<Registration, Diagnostic> {
        let registered = self.middleware.iter().map(Arc::as_ref);
        let registration = section
            .register(file.directory(), registered)
            .map_err(|error| file.error(error.span, error.kind))?;
        if let Some(path) = registration.ca_file() {
            check_file(path).map_err(|cause| file.unusable_file_error(0..0, path, cause))?;
        }
        Ok(registration)
    }

    /// Sets the corporate proxy. If its login cannot be read, the proxy is used without a login.
    fn apply_upstream_proxy(
        &mut self,
        network: &NetworkSection,
        file: &OperatorFile,
        check_file: FileCheck<'_>,
    ) -> Result<(), Diagnostic> {
        let Some(mut proxy) = upstream_proxy::parse(network, file)? else {
            return Ok(());
        };
        if let Some(auth_file) = &network.upstream_proxy_auth_file {
            let path = file.directory().join(auth_file.get_ref());
            if let Err(cause) =
                upstream_proxy::load_login(&mut proxy, &path, &self.settings, check_file)
            {
                self.unusable_files
                    .push(file.unusable_file_error(auth_file.span(), &path, cause));
            }
            self.secret_files.push(path);
        }
        self.proxy = Some(proxy);
        Ok(())
    }

    fn apply_delegate(&mut self, mut delegate: weir_delegate::Config, file: &OperatorFile) {
        for secret in delegate.secrets() {
            if let weir_delegate::Secret::File(path) = secret {
                self.secret_files.push(file.directory().join(path));
            }
        }
        let policy = delegate
            .policy
            .as_ref()
            .map(|path| file.directory().join(path));
        self.files.extend(policy.filter(|path| path.is_file()));

        delegate.file = Some(file.path.clone());
        delegate.check_file = Some(trusted::verify);
        self.protected_paths = delegate.protected_paths();
        self.delegate = delegate;
    }

    fn apply_temporal(&mut self, mut temporal: TemporalConfig, file: &OperatorFile) {
        temporal.ca = temporal.ca.map(|path| file.directory().join(path));
        temporal.api_key_file = temporal
            .api_key_file
            .map(|path| file.directory().join(path));
        self.files.extend(temporal.ca.clone());
        self.secret_files.extend(temporal.api_key_file.clone());
        self.temporal = Some(temporal);
    }
}

/// Parses one entry of `[network.hosts]` into a host name and the address to which it is pinned.
fn parse_pin(entry: &DottedEntry, file: &OperatorFile) -> Result<(Host, IpAddr), Diagnostic> {
    let span = entry.span.clone();
    let host = Host::parse(&entry.key).map_err(|error| file.error(span.clone(), error))?;
    if host.ip().is_some() {
        return Err(file.error(span, "only a name can be pinned, not an address"));
    }
    let Ok(address) = entry.value.trim().parse() else {
        return Err(file.error(
            span,
            format!("{host} must be pinned to one IP address, without a port"),
        ));
    };
    if AddressClass::of(address) == AddressClass::Blocked {
        return Err(file.error(span, format!("{address} is always blocked")));
    }
    Ok((host, address))
}
