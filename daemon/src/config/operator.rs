//! The operator file, and the joining of a policy to what it registers.

mod file;
pub(crate) mod middleware;
pub(crate) mod policy;
mod providers;
pub(crate) mod temporal;
mod upstream_proxy;

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::{Spanned, Value};
use weir_credentials::{Credentials, FileCheck, InferenceConfig, ProviderConfig};
use weir_l7::Host;
use weir_limits::reload::TRUSTED_BYTES;
use weir_limits::{Layer, SetBy, Settings};
use weir_middleware::Registration;
use weir_net::{AddressClass, FakeIpRange, NetworkConfig, TrustStore, UpstreamProxy};
use weir_policy::Diagnostic;

pub(crate) use self::file::OperatorFile;
use self::providers::Providers;
pub(crate) use self::providers::print_warnings;
use crate::{CliError, trusted};

/// What the operator has set. With no file, the defaults.
pub(crate) struct OperatorConfig {
    /// Where it was read from.
    pub(crate) file: Option<PathBuf>,
    /// The file and those that it names, none of which a sandbox may change.
    pub(crate) files: Vec<PathBuf>,
    /// Why each CA or login that it names and goes without could not be used.
    pub(crate) unusable_files: Vec<Diagnostic>,
    /// The scripts and skills of delegation, which another process will use and a sandbox may not change either.
    pub(crate) protected_paths: Vec<PathBuf>,
    pub(crate) settings: Settings,
    pub(crate) identify_binaries: bool,
    pub(crate) pins: HashMap<Host, IpAddr>,
    pub(crate) trust: TrustStore,
    fake_ip_range: FakeIpRange,
    pub(crate) proxy: Option<UpstreamProxy>,
    /// The files that hold secrets other than the providers', none of which a sandbox may see.
    pub(crate) secret_files: Vec<PathBuf>,
    pub(crate) providers: Providers,
    /// Empty until [`OperatorConfig::attach`].
    pub(crate) credentials: Credentials,
    pub(crate) middleware: Vec<Arc<Registration>>,
    pub(crate) delegate: weir_delegate::Config,
    pub(crate) reaper: weir_delegate::ReaperConfig,
    pub(crate) temporal: Option<temporal::Section>,
}

/// A table whose keys hold dots. Written without quotes, TOML reads those as nested tables.
type Dotted = BTreeMap<Spanned<String>, Value>;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "weir operator file")]
struct Document {
    #[schemars(schema_with = "limits_schema")]
    limits: Dotted,
    identity: IdentitySection,
    network: NetworkSection,
    provider: Vec<ProviderConfig>,
    inference: InferenceConfig,
    middleware: Vec<weir_middleware::RegistrationConfig>,
    delegate: weir_delegate::Config,
    reaper: weir_delegate::ReaperConfig,
    temporal: Option<temporal::Section>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct IdentitySection {
    #[schemars(with = "Option<String>")]
    binaries: Option<Spanned<String>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct NetworkSection {
    #[schemars(with = "Vec<PathBuf>")]
    extra_ca: Vec<Spanned<PathBuf>>,
    #[schemars(with = "BTreeMap<String, String>")]
    hosts: Dotted,
    #[schemars(with = "Option<String>")]
    fake_ip_range: Option<Spanned<String>>,
    #[schemars(with = "Option<String>")]
    upstream_proxy: Option<Spanned<String>>,
    #[schemars(with = "Option<upstream_proxy::Bypass>")]
    upstream_no_proxy: Option<Spanned<upstream_proxy::Bypass>>,
    #[schemars(with = "Option<PathBuf>")]
    upstream_proxy_auth_file: Option<Spanned<PathBuf>>,
    #[schemars(with = "Option<bool>")]
    upstream_proxy_auth_allow_insecure: Option<Spanned<bool>>,
    #[schemars(with = "Option<bool>")]
    upstream_proxy_connect_by_hostname: Option<Spanned<bool>>,
}

impl OperatorConfig {
    /// Reads `path`, or else the user's own file if there is one.
    pub(crate) fn load(path: Option<&Path>) -> Result<Self, CliError> {
        Self::parse(OperatorFile::read(path)?.as_ref(), &|_| Ok(()), &[])?.complete()
    }

    /// Parses an operator file, and reads the files that it names once `check` has passed them. A CA or a login that
    /// cannot be read is left out, and listed in `unusable_files`. `registered` is the middleware that the same text
    /// gave before, which stands in for a registration whose CA can no longer be read.
    pub(crate) fn parse(
        file: Option<&OperatorFile>,
        check: FileCheck<'_>,
        registered: &[Arc<Registration>],
    ) -> Result<Self, CliError> {
        let mut config = Self {
            file: None,
            files: Vec::new(),
            unusable_files: Vec::new(),
            protected_paths: Vec::new(),
            settings: Settings::default(),
            identify_binaries: true,
            pins: HashMap::new(),
            trust: TrustStore::default(),
            fake_ip_range: FakeIpRange::default(),
            proxy: None,
            secret_files: Vec::new(),
            providers: Providers::default(),
            credentials: Credentials::default(),
            middleware: Vec::new(),
            delegate: Default::default(),
            reaper: Default::default(),
            temporal: None,
        };
        let Some(file) = file else { return Ok(config) };
        config.read(file, check, registered)?;
        config.delegate.file = Some(file.path.clone());
        config.delegate.check_file = Some(trusted::verify);
        config.protected_paths = config.delegate.protected_paths();
        config.files.push(file.path.clone());
        config.file = Some(file.path.clone());
        Ok(config)
    }

    /// Refuses a configuration that has had to leave a file out.
    pub(crate) fn complete(self) -> Result<Self, CliError> {
        if self.unusable_files.is_empty() { Ok(self) } else { Err(self.unusable_files.into()) }
    }

    /// Every file or folder that decides something, but for the policy.
    pub(crate) fn trusted_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.loaded_files().chain(&self.protected_paths)
    }

    /// Whether a copy of the file is kept while a sandbox could write it, to tell whether it has been changed. A tool
    /// server's program may be too large for that, and is then only read-only inside.
    pub(crate) fn keeps_copy_of(&self, path: &PathBuf) -> bool {
        let is_small = || path.metadata().is_ok_and(|found| found.len() <= TRUSTED_BYTES.row().default);
        self.loaded_files().any(|file| file == path) || (self.protected_paths.contains(path) && is_small())
    }

    /// Those of the trusted files that a supervisor itself reads or runs.
    pub(crate) fn loaded_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().chain(self.credentials.trusted_files())
    }

    pub(crate) fn hidden_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.secret_files.iter().chain(self.credentials.secret_files())
    }

    /// Hands over the trust and the corporate proxy.
    pub(crate) fn take_network(&mut self, own_listeners: Vec<SocketAddr>) -> NetworkConfig {
        let (trust, proxy) = (std::mem::take(&mut self.trust), self.proxy.take());
        NetworkConfig { pins: self.pins.clone(), trust, own_listeners, proxy, fake_ip_range: self.fake_ip_range }
    }

    fn read(
        &mut self,
        file: &OperatorFile,
        check: FileCheck<'_>,
        registered: &[Arc<Registration>],
    ) -> Result<(), Diagnostic> {
        let document: Document = toml::from_str(&file.text).map_err(|error| file.syntax_error(&error))?;
        for (id, figure, span) in flatten(&document.limits) {
            self.settings.set(Layer::Operator, &id, &figure).map_err(|error| file.error(span, error))?;
        }
        if let Some(switch) = &document.identity.binaries {
            self.identify_binaries = match switch.get_ref().trim().to_ascii_lowercase().as_str() {
                "on" => true,
                "off" => false,
                _ => return Err(file.error(switch.span(), "`binaries` is \"on\" or \"off\"")),
            };
        }
        for (name, address, span) in flatten(&document.network.hosts) {
            let (host, address) = pin(&name, &address).map_err(|cause| file.error(span.clone(), cause))?;
            if self.pins.insert(host, address).is_some() {
                return Err(file.error(span, "this host is pinned twice"));
            }
        }
        if let Some(range) = &document.network.fake_ip_range {
            self.fake_ip_range = range.get_ref().parse().map_err(|error| file.error(range.span(), error))?;
        }
        for named in &document.network.extra_ca {
            let path = file.directory().join(named.get_ref());
            if let Err(cause) = check(&path).and_then(|()| self.trust.add_file(&path).map_err(|it| it.to_string())) {
                self.unusable_files.push(file.error(named.span(), format!("cannot use {}: {cause}", path.display())));
            }
            self.files.push(path);
        }
        for (index, section) in document.middleware.iter().enumerate() {
            let registration = match (self.register(section, file, check), registered.get(index)) {
                (Ok(registration), _) => Arc::new(registration),
                (Err(error), None) => return Err(error),
                (Err(error), Some(earlier)) => {
                    self.unusable_files.push(error);
                    Arc::clone(earlier)
                }
            };
            self.files.extend(registration.ca_file().map(Path::to_path_buf));
            self.middleware.push(registration);
        }
        self.proxy = self.upstream_proxy(&document.network, file, check)?;
        let (listed, inference) = (document.provider, document.inference);
        self.providers = Providers { listed, inference, directory: file.directory().into() };
        (self.delegate, self.reaper) = (document.delegate, document.reaper);
        for secret in self.delegate.secrets() {
            if let weir_delegate::Secret::File(path) = secret {
                self.secret_files.push(file.directory().join(path));
            }
        }
        self.files
            .extend(self.delegate.policy.iter().map(|path| file.directory().join(path)).filter(|it| it.is_file()));
        self.temporal = document.temporal;
        if let Some(temporal) = &mut self.temporal {
            temporal
                .ca
                .iter_mut()
                .chain(&mut temporal.api_key_file)
                .for_each(|path| *path = file.directory().join(&path));
            self.files.extend(temporal.ca.clone());
            self.secret_files.extend(temporal.api_key_file.clone());
        }
        Ok(())
    }

    fn register(
        &self,
        section: &weir_middleware::RegistrationConfig,
        file: &OperatorFile,
        check: FileCheck<'_>,
    ) -> Result<Registration, Diagnostic> {
        let registered = section.register(file.directory(), self.middleware.iter().map(|earlier| &**earlier));
        let registration = registered.map_err(|(span, cause)| file.error(span, cause))?;
        if let Some(path) = registration.ca_file() {
            check(path).map_err(|cause| file.error(0..0, format!("cannot use {}: {cause}", path.display())))?;
        }
        Ok(registration)
    }
}

/// The JSON Schema of an operator file.
pub(crate) fn schema() -> serde_json::Value {
    schemars::schema_for!(Document).into()
}

fn limits_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    weir_policy::limits_schema(&[SetBy::Operator, SetBy::Policy]).try_into().unwrap_or_default()
}

fn pin(name: &str, address: &str) -> Result<(Host, IpAddr), String> {
    let host = Host::parse(name).map_err(|error| error.to_string())?;
    match address.trim().parse() {
        _ if host.ip().is_some() => Err("only a name can be pinned, not an address".into()),
        Ok(address) if AddressClass::of(address) == AddressClass::Blocked => {
            Err(format!("{address} is always blocked"))
        }
        Ok(address) => Ok((host, address)),
        Err(_) => Err(format!("{host} must be pinned to one IP address, without a port")),
    }
}

/// Each whole key, its value as text, and where the key starts.
fn flatten(table: &Dotted) -> Vec<(String, String, Range<usize>)> {
    let mut pending: Vec<_> = table.iter().map(|(key, value)| (key.get_ref().clone(), value, key.span())).collect();
    let mut flat = Vec::new();
    while let Some((key, value, span)) = pending.pop() {
        match value {
            Value::Table(inner) => {
                pending.extend(inner.iter().map(|(k, value)| (format!("{key}.{k}"), value, span.clone())))
            }
            Value::String(text) => flat.push((key, text.clone(), span)),
            Value::Integer(number) => flat.push((key, number.to_string(), span)),
            _ => flat.push((key, String::new(), span)),
        }
    }
    flat.sort_by_key(|(.., span)| span.start);
    flat
}
