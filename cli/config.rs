//! The operator file, and the joining of a policy to what it registers.

pub(crate) mod middleware;
pub(crate) mod policy;
mod providers;
pub(crate) mod temporal;
mod upstream_proxy;

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::{Spanned, Value};
use weir_credentials::{Credentials, InferenceConfig, ProviderConfig};
use weir_l7::Host;
use weir_limits::process::CONFIG_BYTES;
use weir_limits::{Layer, SetBy, Settings};
use weir_middleware::Registration;
use weir_net::{Class, NetworkConfig, Trust, UpstreamProxy};
use weir_policy::Diagnostic;

use self::providers::Providers;
use crate::places::xdg;
use crate::{Failure, trusted};

/// What the operator has set. With no file, the defaults.
pub(crate) struct Config {
    /// Where it was read from.
    pub(crate) file: Option<PathBuf>,
    /// The file and those that it names, none of which a sandbox may change.
    pub(crate) files: Vec<PathBuf>,
    pub(crate) settings: Settings,
    pub(crate) identify_binaries: bool,
    pub(crate) pins: HashMap<Host, IpAddr>,
    pub(crate) trust: Trust,
    pub(crate) proxy: Option<UpstreamProxy>,
    /// The files that hold secrets other than the providers', none of which a sandbox may see.
    pub(crate) secret_files: Vec<PathBuf>,
    pub(crate) providers: Providers,
    /// Empty until [`Config::attach`].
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
    middleware: Vec<weir_middleware::Section>,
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

/// The text of an operator file, for errors that point into it.
struct Text<'a> {
    name: &'a str,
    text: &'a str,
    directory: &'a Path,
}

impl Config {
    /// Reads `path`, or else the user's own file if there is one.
    pub(crate) fn load(path: Option<&Path>) -> Result<Self, Failure> {
        let mut config = Self {
            file: None,
            files: Vec::new(),
            settings: Settings::default(),
            identify_binaries: true,
            pins: HashMap::new(),
            trust: Trust::default(),
            proxy: None,
            secret_files: Vec::new(),
            providers: Providers::default(),
            credentials: Credentials::default(),
            middleware: Vec::new(),
            delegate: Default::default(),
            reaper: Default::default(),
            temporal: None,
        };
        let usual =
            || xdg("XDG_CONFIG_HOME", ".config").map(|dir| dir.join("config.toml")).filter(|file| file.exists());
        let Some(path) = path.map(Path::to_path_buf).or_else(usual) else { return Ok(config) };

        let (name, most) = (path.display().to_string(), config.settings.get(CONFIG_BYTES));
        let bytes = trusted::read(&path, most).map_err(Failure::to(format!("read the operator file {name}")))?;
        if bytes.len() as u64 > most {
            return Err(Failure::new(format!(
                "{name} is larger than {} ({})",
                CONFIG_BYTES.id(),
                CONFIG_BYTES.figure(most)
            )));
        }
        let text = weir_policy::decode(&name, &bytes)?;
        config.read(&Text { name: &name, text: &text, directory: path.parent().unwrap_or(Path::new("")) })?;
        config.delegate.file = Some(path.clone());
        config.files.push(path.clone());
        config.file = Some(path);
        Ok(config)
    }

    /// Every file that decides something, but for the policy.
    pub(crate) fn trusted_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().chain(self.credentials.trusted_files())
    }

    pub(crate) fn hidden_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.secret_files.iter().chain(self.credentials.secret_files())
    }

    /// Hands over the trust and the corporate proxy.
    pub(crate) fn take_network(&mut self, own_listeners: Vec<SocketAddr>) -> NetworkConfig {
        let (trust, proxy) = (std::mem::take(&mut self.trust), self.proxy.take());
        NetworkConfig { pins: self.pins.clone(), trust, own_listeners, proxy }
    }

    fn read(&mut self, file: &Text<'_>) -> Result<(), Diagnostic> {
        let document: Document =
            toml::from_str(file.text).map_err(|error| file.error(error.span().unwrap_or(0..0), error.message()))?;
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
        for named in &document.network.extra_ca {
            let path = file.directory.join(named.get_ref());
            let unusable = |error| file.error(named.span(), format_args!("cannot use {}: {error}", path.display()));
            self.trust.add_file(&path).map_err(unusable)?;
            self.files.push(path);
        }
        for section in &document.middleware {
            let registered = section.register(file.directory, self.middleware.iter().map(|earlier| &**earlier));
            let registration = registered.map_err(|(span, cause)| file.error(span, cause))?;
            self.files.extend(registration.ca_file().map(Path::to_path_buf));
            self.middleware.push(Arc::new(registration));
        }
        self.proxy = document.network.proxy(file, &self.settings, &mut self.secret_files)?;
        let (listed, inference) = (document.provider, document.inference);
        self.providers = Providers { listed, inference, directory: file.directory.into() };
        (self.delegate, self.reaper) = (document.delegate, document.reaper);
        for secret in self.delegate.secrets() {
            if let weir_delegate::Secret::File(path) = secret {
                self.secret_files.push(file.directory.join(path));
            }
        }
        self.files.extend(self.delegate.policy.iter().map(|path| file.directory.join(path)).filter(|it| it.is_file()));
        self.temporal = document.temporal;
        if let Some(temporal) = &mut self.temporal {
            temporal
                .ca
                .iter_mut()
                .chain(&mut temporal.api_key_file)
                .for_each(|path| *path = file.directory.join(&path));
            self.files.extend(temporal.ca.clone());
            self.secret_files.extend(temporal.api_key_file.clone());
        }
        Ok(())
    }
}

impl Text<'_> {
    fn error(&self, span: Range<usize>, message: impl Display) -> Diagnostic {
        let line =
            self.text.split('\n').nth(self.text.as_bytes().iter().take(span.start).filter(|c| **c == b'\n').count());
        let error = Diagnostic::at(self.name, self.text, span, message).with_typography();
        if line.is_some_and(may_hold_secret) { error.without_excerpt() } else { error }
    }
}

/// No secret belongs in the file, but the line with the mistake may be one on which somebody wrote one.
fn may_hold_secret(line: &str) -> bool {
    let line = line.to_ascii_lowercase();
    ["@", "credential", "material", "key", "token", "secret", "password"].iter().any(|sign| line.contains(sign))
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
        Ok(address) if Class::of(address) == Class::Blocked => Err(format!("{address} is always blocked")),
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
