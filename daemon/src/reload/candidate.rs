//! Making the next generation out of whatever can be loaded.
//!
//! The policy is one part, and the operator file with its profiles is another. A part that does not load is replaced by
//! its last good text. A secret, a CA or a login that cannot be read is left out. So none holds up a change to another.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use weir_credentials::{CommandOutputs, CredentialReload};
use weir_limits::Settings;
use weir_middleware::{Registration, Registry, UnreadyEntry};
use weir_policy::MiddlewareConfig;
use weir_supervisor::Generation;

use super::fixed::Fixed;
use super::{Reloader, Shared};
use crate::config::OperatorFile;
use crate::config::middleware::{self, Caller};
use crate::supervisor::inputs::{ConfigInputs, LoadedConfig};
use crate::supervisor::stamps::Stamps;
use crate::{CliError, descriptors, trusted};

/// One combination of texts that may load.
pub(super) struct Attempt {
    pub(super) inputs: ConfigInputs,
    pub(super) kept: Kept,
}

/// Which parts are the last good ones, and not what their files hold now.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Kept {
    pub(super) policy: bool,
    pub(super) operator_file: bool,
}

/// A generation that is ready to be put in force.
pub(super) struct Candidate {
    pub(super) loaded: LoadedConfig,
    pub(super) settings: Settings,
    pub(super) middleware: Registry,
    pub(super) kept: Kept,
    /// What it goes without, and what in it only a restart can apply.
    pub(super) problems: Vec<CliError>,
}

/// What an attempt needs of the generation in force.
struct Earlier {
    generation: Arc<Generation>,
    outputs: CommandOutputs,
    /// Empty unless the attempt has the same operator file.
    registrations: Vec<Arc<Registration>>,
}

impl Reloader {
    /// Reads both parts, and gives the best candidate that they make, with every reason why it is no better.
    pub(super) async fn best_candidate(&self, unsettled: Vec<Arc<Path>>) -> (Option<Candidate>, Vec<CliError>) {
        let (inputs, profiles) = (self.in_force().inputs.clone(), self.profile_files());
        let read = self.off_reactor(move |shared| Ok(shared.attempts(&inputs, &profiles, &unsettled)));
        let (attempts, mut failures) = read.await.unwrap_or_else(|failure| (Vec::new(), vec![failure]));
        for attempt in attempts {
            match self.candidate(attempt).await {
                Ok(candidate) => return (Some(candidate), failures),
                Err(failure) if failures.iter().any(|other| other.message() == failure.message()) => {}
                Err(failure) => failures.push(failure),
            }
        }
        (None, failures)
    }

    pub(super) async fn candidate(&self, attempt: Attempt) -> Result<Candidate, CliError> {
        let generation = self.supervisor().generation();
        let (earlier, has_same_operator_file) = {
            let in_force = self.in_force();
            let is_same = attempt.inputs.operator_file == in_force.inputs.operator_file;
            let registrations = if is_same { in_force.registrations.clone() } else { Vec::new() };
            (Earlier { generation: Arc::clone(&generation), outputs: in_force.outputs.clone(), registrations }, is_same)
        };
        let candidate = self.off_reactor(move |shared| shared.load(attempt, &earlier)).await?;

        // A service that has come to disagree with an entry that is in force is no fault of this change.
        let is_unchanged = |setback: &UnreadyEntry<'_>| {
            has_same_operator_file && generation.policy.middlewares().iter().any(|old| is_same(old, setback.entry))
        };
        middleware::prepare(&candidate.middleware, &candidate.loaded.policy, is_unchanged).await?;
        Ok(candidate)
    }
}

impl Shared {
    /// The combinations to try, best first, and why some part could not even be read.
    fn attempts(
        &self,
        in_force: &ConfigInputs,
        profiles: &[PathBuf],
        unsettled: &[Arc<Path>],
    ) -> (Vec<Attempt>, Vec<CliError>) {
        let is_settled = |path: &Path| match unsettled.iter().any(|other| **other == *path) {
            true => Err(CliError::new(format!("{} is still being written", path.display()))),
            false => Ok(()),
        };
        let mut failures = Vec::new();

        let mut policies = Vec::new();
        match in_force.policy_file().map_or(Ok(()), is_settled).and_then(|()| in_force.read_policy()) {
            Ok(text) => policies.push((text, false)),
            Err(failure) => failures.push(failure),
        }
        if policies.iter().all(|(text, _)| *text != in_force.text) {
            policies.push((Arc::clone(&in_force.text), true));
        }

        let mut operator_files = Vec::new();
        let settled = in_force.config.iter().chain(profiles).try_for_each(|path| is_settled(path));
        match settled.and_then(|()| self.read_operator_file(in_force)) {
            Ok(file) => operator_files.push((file, false)),
            Err(failure) => failures.push(failure),
        }
        if !profiles.is_empty() || operator_files.iter().all(|(file, _)| *file != in_force.operator_file) {
            operator_files.push((in_force.operator_file.clone(), true));
        }

        let mut attempts = Vec::new();
        for (text, policy) in policies {
            for (file, operator_file) in &operator_files {
                let inputs =
                    ConfigInputs { text: Arc::clone(&text), ..in_force.clone() }.with_operator_file(file.clone());
                attempts.push(Attempt { inputs, kept: Kept { policy, operator_file: *operator_file } });
            }
        }
        (attempts, failures)
    }

    fn read_operator_file(&self, in_force: &ConfigInputs) -> Result<Option<OperatorFile>, CliError> {
        if in_force.operator_file.as_ref().is_some_and(|file| !file.is_regular) {
            return Ok(in_force.operator_file.clone());
        }
        let file = OperatorFile::read(in_force.config.as_deref())?;
        if let Some(OperatorFile { path, .. }) = &file {
            self.fixed.guards(path, &self.surroundings).map_err(CliError::cannot(format!("use {}", path.display())))?;
        }
        Ok(file)
    }

    /// Compiles the texts and reads the files that they name. This blocks, but runs no command and calls no service.
    fn load(&self, Attempt { inputs, kept }: Attempt, earlier: &Earlier) -> Result<Candidate, CliError> {
        let stamps = RefCell::new(Stamps::default());
        let check = |path: &Path| {
            stamps.borrow_mut().add(path);
            self.fixed.guards(path, &self.surroundings)?;
            trusted::verify(path).map_err(|error| error.to_string())
        };
        let mut config = inputs.configure(&check, &earlier.registrations)?;
        let mut policy = inputs.compile(&config.settings)?;
        let profiles_of = kept.operator_file.then_some(&*earlier.generation.credentials);
        let reload = CredentialReload {
            current: &earlier.generation.credentials,
            command_outputs: &earlier.outputs,
            reuse_profiles_of: profiles_of,
            check_file: &check,
        };
        config.credentials = config.providers.reload(&inputs.providers, &mut policy, &reload)?;
        if self.surroundings.forbids_credentials && config.credentials.can_inject() {
            return Err(CliError::new("only a restart can apply credentials for any client"));
        }
        self.surroundings.resolve.iter().for_each(|resolve| policy.resolve_binaries(resolve));
        let state_dir = self.surroundings.state_dir.as_deref();
        let caller = Caller { limits: &self.limits, id: &self.surroundings.id, state_dir };
        let middleware = middleware::bind(&policy, &config, &caller)?;

        let mut problems: Vec<_> = config.unusable_files.drain(..).map(CliError::from).collect();
        let withheld = config.credentials.failures().iter();
        problems.extend(withheld.map(|cause| CliError::new(format!("{cause}; requests that need it are refused"))));
        let mut stamps = stamps.into_inner();
        stamps.follow(inputs.watched(&config));
        let loaded = LoadedConfig { config, policy, inputs, stamps };
        problems.extend(self.fixed.differences(&Fixed::of(&loaded), &self.surroundings));
        let mut settings = descriptors::fit_supervisor(loaded.policy.settings())?;
        self.fixed.restore_figures(&mut settings, &self.surroundings);
        Ok(Candidate { loaded, settings, middleware, kept, problems })
    }
}

fn is_same(a: &MiddlewareConfig, b: &MiddlewareConfig) -> bool {
    a.middleware == b.middleware && a.config == b.config
}
