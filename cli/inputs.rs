//! What a supervisor is told to read, at its start and at every reload.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use weir_limits::policy::FILE_BYTES;
use weir_limits::{Layer, Limit, Settings};
use weir_policy::{Allow, Policy};

use crate::config::Config;
use crate::fleet::member::Membership;
use crate::reload::Stamps;
use crate::{Failure, trusted};

/// Where a policy comes from.
#[derive(Clone, Default)]
pub(crate) enum Origin {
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
pub(crate) struct Inputs {
    pub(crate) policy: Origin,
    /// Without one, the user's own if there is one.
    pub(crate) config: Option<PathBuf>,
    pub(crate) allow: Vec<Allow>,
    /// `--provider`.
    pub(crate) opened: Vec<String>,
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
}

impl From<Option<&PathBuf>> for Origin {
    fn from(file: Option<&PathBuf>) -> Self {
        file.cloned().map_or(Self::None, Self::File)
    }
}

impl Inputs {
    /// Reads both files and every secret.
    pub(crate) fn load(mut self) -> Result<(Config, Policy), Failure> {
        let mut stamps = Stamps::before(&self);
        let mut config = Config::load(self.config.as_deref())?;
        self.config.clone_from(&config.file);
        if self.without_providers {
            config.providers = <_>::default();
        }
        for &(limit, figure) in &self.resources {
            config
                .settings
                .set_value(Layer::Policy, limit, figure)
                .map_err(Failure::to("give what the template asks"))?;
        }
        config.secret_files.extend(self.membership.iter().flat_map(|membership| membership.secret_files()));
        let mut policy = self.read_policy(&config.settings)?;
        self.allow.iter().for_each(|allow| policy.allow(allow.clone()));
        config.attach(&self.opened, &mut policy)?;
        stamps.follow(&self, &config);
        config.trusted_files().try_for_each(|path| trusted::verify(path))?;
        (config.inputs, config.stamps) = (self, stamps);
        Ok((config, policy))
    }

    pub(crate) fn policy_file(&self) -> Option<&Path> {
        match &self.policy {
            Origin::File(path) => Some(path),
            Origin::None | Origin::Text { .. } => None,
        }
    }

    pub(crate) fn guarded_policy(&self) -> Option<&Path> {
        self.policy_file().or(self.displaced.as_deref())
    }

    /// Puts a gateway's revision in the place of the policy.
    pub(crate) fn govern(&mut self, name: String, text: &str) {
        self.displaced = self.guarded_policy().map(Into::into);
        (self.policy, self.governed) = (Origin::Text { name, text: text.into() }, true);
    }

    fn read_policy(&mut self, operator: &Settings) -> Result<Policy, Failure> {
        let (name, bytes) = match &self.policy {
            Origin::None => return Ok(Policy::deny_all(operator)),
            Origin::Text { name, text } => (name.clone(), text.as_bytes().to_vec()),
            Origin::File(path) => {
                let (name, read) = (path.display().to_string(), trusted::read(path, operator.get(FILE_BYTES)));
                let bytes = read.map_err(Failure::to(format!("read the policy {name}")))?;
                (name, bytes)
            }
        };
        let policy = crate::policy::parse(&name, &bytes, operator)?;
        self.text = (*weir_policy::decode(&name, &bytes)?).into();
        // A pipe can be read only once.
        if self.policy_file().is_some_and(|path| !path.is_file()) {
            self.policy = Origin::Text { name, text: Arc::clone(&self.text) };
        }
        Ok(policy)
    }
}
