//! What a supervisor is told to read, at its start and at every reload.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use weir_credentials::FileCheck;
use weir_limits::policy::FILE_BYTES;
use weir_limits::{Layer, Limit, Settings};
use weir_middleware::Registration;
use weir_policy::{AllowFlag, Policy};

use super::membership::Membership;
use super::stamps::Stamps;
use crate::config::{OperatorConfig, OperatorFile};
use crate::{CliError, trusted};

/// Where a policy comes from.
#[derive(Clone, Default)]
pub(crate) enum PolicySource {
    /// Nothing is allowed but what the flags open.
    #[default]
    None,
    File(PathBuf),
    Text {
        name: String,
        text: Arc<str>,
    },
}

#[derive(Clone, Default)]
pub(crate) struct ConfigInputs {
    pub(crate) policy: PolicySource,
    /// Without one, the user's own if there is one.
    pub(crate) config: Option<PathBuf>,
    pub(crate) allow: Vec<AllowFlag>,
    /// `--provider`.
    pub(crate) providers: Vec<String>,
    /// Leaves out the operator's providers and routes.
    pub(crate) without_providers: bool,
    /// Its place in a fleet.
    pub(crate) membership: Option<Arc<Membership>>,
    /// Whether the policy is a gateway's revision, which nothing here may amend.
    pub(crate) governed: bool,
    /// The file that a revision has taken the place of. A later run may read it, so it stays guarded.
    pub(crate) displaced: Option<PathBuf>,
    /// Figures from a template, which narrow the operator's as a policy's do.
    pub(crate) resources: Vec<(Limit, u64)>,
    /// The policy's text, once it has been read.
    pub(crate) text: Arc<str>,
    /// The operator file, once it has been read.
    pub(crate) operator_file: Option<OperatorFile>,
}

/// All that one reading of the inputs gave.
pub(crate) struct LoadedConfig {
    pub(crate) config: OperatorConfig,
    pub(crate) policy: Policy,
    pub(crate) inputs: ConfigInputs,
    /// The state that the files were in.
    pub(super) stamps: Stamps,
}

impl From<Option<&PathBuf>> for PolicySource {
    fn from(file: Option<&PathBuf>) -> Self {
        file.cloned().map_or(Self::None, Self::File)
    }
}

impl ConfigInputs {
    /// Reads both files and every secret, for a supervisor's start. Anything that cannot be read is an error.
    pub(crate) fn load(self) -> Result<LoadedConfig, CliError> {
        let stamps = RefCell::new(Stamps::of(self.policy_file().into_iter().chain(self.config.as_deref())));
        let check = |path: &Path| {
            stamps.borrow_mut().add(path);
            trusted::verify(path).map_err(|error| error.to_string())
        };
        let operator_file = OperatorFile::read(self.config.as_deref())?;
        let mut inputs = self.with_operator_file(operator_file);
        let mut config = inputs.configure(&check, &[])?.complete()?;
        inputs.text = inputs.read_policy()?;
        // A pipe can be read only once.
        if let Some(path) = inputs.policy_file().filter(|path| !path.is_file()) {
            inputs.policy = PolicySource::Text { name: path.display().to_string(), text: Arc::clone(&inputs.text) };
        }
        let mut policy = inputs.compile(&config.settings)?;
        crate::config::policy::print_warnings(&policy);
        config.attach(&inputs.providers, &mut policy, &check)?;
        let mut stamps = stamps.into_inner();
        stamps.follow(inputs.watched(&config));
        Ok(LoadedConfig { config, policy, inputs, stamps })
    }

    pub(super) fn with_operator_file(self, operator_file: Option<OperatorFile>) -> Self {
        Self { config: operator_file.as_ref().map(|file| file.path.clone()), operator_file, ..self }
    }

    /// Parses the operator file as [`OperatorConfig::parse`] does, and fits it to this sandbox.
    pub(super) fn configure(
        &self,
        check: FileCheck<'_>,
        registered: &[Arc<Registration>],
    ) -> Result<OperatorConfig, CliError> {
        let mut config = OperatorConfig::parse(self.operator_file.as_ref(), check, registered)?;
        if self.without_providers {
            config.providers = <_>::default();
        }
        for &(limit, figure) in &self.resources {
            config
                .settings
                .set_value(Layer::Policy, limit, figure)
                .map_err(CliError::cannot("give what the template asks"))?;
        }
        config.secret_files.extend(self.membership.iter().flat_map(|membership| membership.secret_files()));
        Ok(config)
    }

    /// The files whose change is a reason to load again.
    pub(super) fn watched(&self, config: &OperatorConfig) -> Vec<PathBuf> {
        let mut files: Vec<_> =
            self.guarded_policy().map(PathBuf::from).into_iter().chain(config.loaded_files().cloned()).collect();
        // A confirmation is a reason to try again.
        files.extend(files.iter().filter_map(|path| trusted::confirmation(path)).collect::<Vec<_>>());
        // A gateway's store is hidden too, and is being written for as long as the gateway runs.
        let unread: Vec<_> = self.membership.iter().flat_map(|membership| membership.secret_files()).collect();
        files.extend(config.hidden_files().filter(|path| !unread.contains(path)).cloned());
        files
    }

    pub(crate) fn policy_file(&self) -> Option<&Path> {
        match &self.policy {
            PolicySource::File(path) => Some(path),
            PolicySource::None | PolicySource::Text { .. } => None,
        }
    }

    pub(crate) fn guarded_policy(&self) -> Option<&Path> {
        self.policy_file().or(self.displaced.as_deref())
    }

    /// Puts a gateway's revision in the place of the policy.
    pub(crate) fn govern(&mut self, name: String, text: &str) {
        self.displaced = self.guarded_policy().map(Into::into);
        self.text = text.into();
        (self.policy, self.governed) = (PolicySource::Text { name, text: Arc::clone(&self.text) }, true);
    }

    /// The policy's text as it is now.
    pub(super) fn read_policy(&self) -> Result<Arc<str>, CliError> {
        match &self.policy {
            PolicySource::None => Ok(Arc::default()),
            PolicySource::Text { text, .. } => Ok(Arc::clone(text)),
            PolicySource::File(path) => {
                let name = path.display().to_string();
                let bytes = trusted::read(path, FILE_BYTES, FILE_BYTES.row().ceiling);
                let bytes = bytes.map_err(CliError::cannot(format!("read the policy {name}")))?;
                Ok((*weir_policy::decode_text(&name, &bytes)?).into())
            }
        }
    }

    /// Compiles the text that has been read, and adds what the flags open.
    pub(super) fn compile(&self, operator: &Settings) -> Result<Policy, CliError> {
        let mut policy = match &self.policy {
            PolicySource::None => Policy::deny_all(operator),
            PolicySource::Text { name, .. } => Policy::parse(name, self.text.as_bytes(), operator)?,
            PolicySource::File(path) => Policy::parse(&path.display().to_string(), self.text.as_bytes(), operator)?,
        };
        self.allow.iter().for_each(|allow| policy.add_allow_flag(allow.clone()));
        Ok(policy)
    }
}
