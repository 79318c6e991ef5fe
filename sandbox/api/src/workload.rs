//! The image, variables and resources that a sandbox asks for. Sandbox specs, and the templates for
//! them that a fleet's gateway stores, are both validated here, against the same limits.

mod quantity;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use weir_limits::gateway::{
    DRIVER_CONFIG_BYTES, ENV_BYTES, ENV_ENTRIES, ENV_NAME_BYTES, ENV_VALUE_BYTES, IMAGE_BYTES,
    RESOURCES_BYTES,
};
use weir_limits::{Exceeded, Limit, Limits};

use crate::spec::{BackendKind, SandboxSpec};

/// Describes what a sandbox runs on, independently of any backend. An empty string means that a
/// field was not given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Workload {
    /// The name of a VM's image.
    pub image: String,
    /// The environment variables.
    pub environment: BTreeMap<String, String>,
    /// The processors, as a Kubernetes quantity such as `2` or `2000m`.
    pub cpu: String,
    /// The memory, as a Kubernetes quantity such as `512Mi` or `2G`.
    pub memory: String,
    /// The number of GPUs that the workload needs.
    pub gpus: Option<u32>,
    /// Backend-specific settings, as a JSON object.
    pub driver_config: String,
}

/// The reason that a workload is invalid, or cannot be run by a backend.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum WorkloadError {
    #[error("{0} is too large: {1}")]
    Limit(&'static str, Exceeded),
    #[error(
        "{0:?} cannot name a variable: use letters, digits and `_`, and start with \
         no digit and not OPENSHELL_"
    )]
    InvalidName(String),
    #[error("the value of {0} must not hold a line break or NUL")]
    InvalidValue(String),
    #[error("the image's name must not hold control characters")]
    InvalidImage,
    #[error("the GPU count must be more than 0, or left out")]
    ZeroGpus,
    #[error("the driver config must be a JSON object")]
    InvalidDriverConfig,
    #[error("the {backend} backend cannot give {}", .unsupported.join("; nor "))]
    Unsupported {
        backend: BackendKind,
        unsupported: Vec<String>,
    },
}

impl Workload {
    /// Checks that the workload is well formed and within the limits. Quantities are parsed only by
    /// [`Workload::apply`].
    pub fn check(&self, limits: &Limits) -> Result<(), WorkloadError> {
        let check_limit = |what: &'static str, limit: Limit, amount: usize| {
            limits
                .check(limit, amount)
                .map_err(|exceeded| WorkloadError::Limit(what, exceeded))
        };

        check_limit("the environment", ENV_ENTRIES, self.environment.len())?;
        for (name, value) in &self.environment {
            check_limit("a variable's name", ENV_NAME_BYTES, name.len())?;
            if !is_valid_variable_name(name) {
                return Err(WorkloadError::InvalidName(name.clone()));
            }
            check_limit("a variable's value", ENV_VALUE_BYTES, value.len())?;
            if value.contains(['\0', '\r', '\n']) {
                return Err(WorkloadError::InvalidValue(name.clone()));
            }
        }
        let environment_bytes = self
            .environment
            .iter()
            .map(|(name, value)| name.len() + value.len())
            .sum();
        check_limit("the environment", ENV_BYTES, environment_bytes)?;

        check_limit("the image's name", IMAGE_BYTES, self.image.len())?;
        check_limit(
            "the text of the resources",
            RESOURCES_BYTES,
            self.cpu.len() + self.memory.len(),
        )?;
        check_limit(
            "the driver config",
            DRIVER_CONFIG_BYTES,
            self.driver_config.len(),
        )?;
        if self.image.contains(char::is_control) {
            return Err(WorkloadError::InvalidImage);
        }
        if self.gpus == Some(0) {
            return Err(WorkloadError::ZeroGpus);
        }
        // Only the error matters here: the driver config must be a JSON object.
        self.driver_config_keys()?;
        Ok(())
    }

    /// Copies the workload into `spec`, or fails with a list of everything that the spec's backend
    /// cannot provide.
    pub fn apply(&self, spec: &mut SandboxSpec) -> Result<(), WorkloadError> {
        let cpus = quantity::parse_whole_cpus(&self.cpu);
        let memory = quantity::parse_bytes(&self.memory);
        let driver_keys = self.driver_config_keys()?;

        let mut unsupported = Vec::new();
        if !self.image.is_empty() && spec.backend == BackendKind::Native {
            unsupported.push(format!("the image {:?} (--backend vm can)", self.image));
        }
        if !self.cpu.is_empty() && cpus.is_none() {
            unsupported.push(format!(
                "the cpu {:?}, which is not a whole number of processors",
                self.cpu
            ));
        }
        if !self.memory.is_empty() && memory.is_none() {
            unsupported.push(format!(
                "the memory {:?}, which is not a quantity such as 512Mi",
                self.memory
            ));
        }
        if let Some(count) = self.gpus {
            unsupported.push(format!("a gpu, of which it needs {count}"));
        }
        if !driver_keys.is_empty() {
            unsupported.push(format!("the driver_config {driver_keys:?}"));
        }
        if !unsupported.is_empty() {
            return Err(WorkloadError::Unsupported {
                backend: spec.backend,
                unsupported,
            });
        }

        spec.image = if self.image.is_empty() {
            None
        } else {
            Some(self.image.clone())
        };
        spec.env = self
            .environment
            .iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect();
        spec.cpus = cpus;
        spec.memory = memory;
        Ok(())
    }

    /// Returns the top-level keys of the driver config, which must be a JSON object.
    fn driver_config_keys(&self) -> Result<Vec<String>, WorkloadError> {
        if self.driver_config.is_empty() {
            return Ok(Vec::new());
        }
        let object: BTreeMap<String, IgnoredAny> = serde_json::from_str(&self.driver_config)
            .map_err(|_| WorkloadError::InvalidDriverConfig)?;
        Ok(object.into_keys().collect())
    }
}

impl From<&SandboxSpec> for Workload {
    fn from(spec: &SandboxSpec) -> Self {
        let variables = spec
            .env
            .iter()
            .map(|setting| setting.split_once('=').unwrap_or((setting, "")));
        let environment = variables
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        Self {
            image: spec.image.clone().unwrap_or_default(),
            environment,
            ..Self::default()
        }
    }
}

/// Returns whether `name` is a shell identifier outside the prefix that OpenShell, a sandbox
/// runtime whose formats weir accepts, reserves.
fn is_valid_variable_name(name: &str) -> bool {
    name.bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && name.starts_with(|first: char| !first.is_ascii_digit())
        && !name.starts_with("OPENSHELL_")
}
