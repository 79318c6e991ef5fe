//! What a supervisor is told to read, at its start and at every reload.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use weir_limits::policy::FILE_BYTES;
use weir_limits::{Layer, Limit, Settings};
use weir_policy::{Allow, Policy};

use super::membership::Membership;
use super::stamps::Stamps;
use crate::config::Config;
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

/// All that one reading of the inputs gave.
pub(crate) struct Loaded {
    pub(crate) config: Config,
    pub(crate) policy: Policy,
    pub(crate) inputs: Inputs,
    /// The state that the files were in.
    pub(super) stamps: Stamps,
}

impl From<Option<&PathBuf>> for Origin {
    fn from(file: Option<&PathBuf>) -> Self {
        file.cloned().map_or(Self::None, Self::File)
    }
}

impl Inputs {
    /// Reads both files and every secret.
    pub(crate) fn load(mut self) -> Result<Loaded, Failure> {
        let mut stamps = Stamps::of(self.policy_file().into_iter().chain(self.config.as_deref()));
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
        stamps.follow(self.watched(&config));
        config.trusted_files().try_for_each(|path| trusted::verify(path))?;
        Ok(Loaded { config, policy, inputs: self, stamps })
    }

    /// The files whose change is a reason to load again.
    pub(super) fn watched(&self, config: &Config) -> Vec<PathBuf> {
        let mut files: Vec<_> =
            self.guarded_policy().map(PathBuf::from).into_iter().chain(config.trusted_files().cloned()).collect();
        // A confirmation is a reason to try again.
        files.extend(files.iter().filter_map(|path| trusted::confirmation(path)).collect::<Vec<_>>());
        // A gateway's store is hidden too, and is being written for as long as the gateway runs.
        let unread: Vec<_> = self.membership.iter().flat_map(|membership| membership.secret_files()).collect();
        files.extend(config.hidden_files().filter(|path| !unread.contains(path)).cloned());
        files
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
        let policy = crate::config::policy::parse(&name, &bytes, operator)?;
        self.text = (*weir_policy::decode(&name, &bytes)?).into();
        // A pipe can be read only once.
        if self.policy_file().is_some_and(|path| !path.is_file()) {
            self.policy = Origin::Text { name, text: Arc::clone(&self.text) };
        }
        Ok(policy)
    }
}
