//! What a sandbox runs on and with. Templates and sandbox specs are held to the same bounds, here.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use weir_limits::gateway::{
    DRIVER_CONFIG_BYTES, ENV_BYTES, ENV_ENTRIES, ENV_NAME_BYTES, ENV_VALUE_BYTES, IMAGE_BYTES, RESOURCES_BYTES,
};
use weir_limits::{Exceeded, Limits};

use crate::{BackendKind, SandboxSpec};

/// Text that is empty was not given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Workload {
    /// The image of a VM.
    pub image: String,
    /// Variables.
    pub environment: BTreeMap<String, String>,
    /// As Kubernetes writes it: `2` or `2000m`.
    pub cpu: String,
    /// As Kubernetes writes it: `512Mi` or `2G`.
    pub memory: String,
    /// How many GPUs it needs.
    pub gpus: Option<u32>,
    /// A JSON object, for a backend that takes one.
    pub driver_config: String,
}

/// Why a workload is not admitted, or cannot be run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum WorkloadError {
    #[error("{0} is too large: {1}")]
    Limit(&'static str, Exceeded),
    #[error("{0:?} cannot name a variable: use letters, digits and `_`, and start with no digit and not OPENSHELL_")]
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
    Unsupported { backend: BackendKind, unsupported: Vec<String> },
}

impl Workload {
    /// Whether it is within bounds and well formed. Quantities are read only by [`Workload::apply`].
    pub fn check(&self, limits: &Limits) -> Result<(), WorkloadError> {
        let check_limit =
            |what, limit, amount| limits.check(limit, amount).map_err(|exceeded| WorkloadError::Limit(what, exceeded));
        check_limit("the environment", ENV_ENTRIES, self.environment.len())?;
        for (name, value) in &self.environment {
            check_limit("a variable's name", ENV_NAME_BYTES, name.len())?;
            let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            if !is_plain || !name.starts_with(|first: char| !first.is_ascii_digit()) || name.starts_with("OPENSHELL_") {
                return Err(WorkloadError::InvalidName(name.clone()));
            }
            check_limit("a variable's value", ENV_VALUE_BYTES, value.len())?;
            if value.contains(['\0', '\r', '\n']) {
                return Err(WorkloadError::InvalidValue(name.clone()));
            }
        }
        check_limit("the environment", ENV_BYTES, self.environment.iter().map(|(name, v)| name.len() + v.len()).sum())?;
        check_limit("the image's name", IMAGE_BYTES, self.image.len())?;
        check_limit("the text of the resources", RESOURCES_BYTES, self.cpu.len() + self.memory.len())?;
        check_limit("the driver config", DRIVER_CONFIG_BYTES, self.driver_config.len())?;
        if self.image.contains(char::is_control) {
            return Err(WorkloadError::InvalidImage);
        }
        if self.gpus == Some(0) {
            return Err(WorkloadError::ZeroGpus);
        }
        self.driver_keys().map(drop)
    }

    /// Puts it into `spec`, or names all that the spec's backend cannot give.
    pub fn apply(&self, spec: &mut SandboxSpec) -> Result<(), WorkloadError> {
        let (cpus, memory, keys) = (parse_whole_cpus(&self.cpu), parse_bytes(&self.memory), self.driver_keys()?);
        let mut unsupported = Vec::new();
        if !self.image.is_empty() && spec.backend == BackendKind::Native {
            unsupported.push(format!("the image {:?} (--backend vm can)", self.image));
        }
        if !self.cpu.is_empty() && cpus.is_none() {
            unsupported.push(format!("the cpu {:?}, which is not a whole number of processors", self.cpu));
        }
        if !self.memory.is_empty() && memory.is_none() {
            unsupported.push(format!("the memory {:?}, which is not a quantity such as 512Mi", self.memory));
        }
        unsupported.extend(self.gpus.map(|count| format!("a gpu, of which it needs {count}")));
        unsupported.extend((!keys.is_empty()).then(|| format!("the driver_config {keys:?}")));
        if !unsupported.is_empty() {
            return Err(WorkloadError::Unsupported { backend: spec.backend, unsupported });
        }
        spec.image = Some(self.image.clone()).filter(|image| !image.is_empty());
        spec.env = self.environment.iter().map(|(name, value)| format!("{name}={value}")).collect();
        (spec.cpus, spec.memory) = (cpus, memory);
        Ok(())
    }

    fn driver_keys(&self) -> Result<Vec<String>, WorkloadError> {
        let text = if self.driver_config.is_empty() { "{}" } else { &self.driver_config };
        let object = serde_json::from_str::<BTreeMap<String, IgnoredAny>>(text);
        Ok(object.map_err(|_| WorkloadError::InvalidDriverConfig)?.into_keys().collect())
    }
}

impl From<&SandboxSpec> for Workload {
    fn from(spec: &SandboxSpec) -> Self {
        let pairs = spec.env.iter().map(|setting| setting.split_once('=').unwrap_or((setting, "")));
        let environment = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        Self { image: spec.image.clone().unwrap_or_default(), environment, ..Self::default() }
    }
}

fn parse_whole_cpus(text: &str) -> Option<u64> {
    let thousandths =
        text.strip_suffix('m').map_or_else(|| parse_scaled(text, 1000), |number| parse_scaled(number, 1))?;
    thousandths.is_multiple_of(1000).then_some(thousandths / 1000)
}

fn parse_bytes(text: &str) -> Option<u64> {
    let (number, suffix) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let suffix = suffix.strip_suffix('B').unwrap_or(suffix);
    let (prefix, base) = suffix.strip_suffix('i').map_or((suffix, 1000_u64), |prefix| (prefix, 1024));
    let (_, power) = [("", 0), ("k", 1), ("K", 1), ("M", 2), ("G", 3), ("T", 4)].into_iter().find(|p| p.0 == prefix)?;
    parse_scaled(number, base.pow(power))
}

/// A decimal number times `scale`, rounded up.
fn parse_scaled(number: &str, scale: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u64 = format!("{whole}{fraction}").parse().ok()?;
    Some(digits.checked_mul(scale)?.div_ceil(10_u64.checked_pow(fraction.len().try_into().ok()?)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_environment(variables: impl IntoIterator<Item = (String, String)>) -> Workload {
        Workload { environment: variables.into_iter().collect(), ..Workload::default() }
    }

    #[test]
    fn a_workload_is_accepted_at_each_limit_and_rejected_over_it() {
        type OfSize = fn(usize) -> Workload;
        let cases: [(_, OfSize); 7] = [
            (ENV_ENTRIES, |n| with_environment((0..n).map(|at| (format!("V{at}"), String::new())))),
            (ENV_NAME_BYTES, |n| with_environment([("V".repeat(n), String::new())])),
            (ENV_VALUE_BYTES, |n| with_environment([("V".into(), "x".repeat(n))])),
            (ENV_BYTES, |n| with_environment((0..64).map(|at| (format!("V{at:03}"), "x".repeat((n + at) / 64 - 4))))),
            (IMAGE_BYTES, |n| Workload { image: "x".repeat(n), ..Workload::default() }),
            (RESOURCES_BYTES, |n| Workload { cpu: "1".into(), memory: "1".repeat(n - 1), ..Workload::default() }),
            (DRIVER_CONFIG_BYTES, |n| Workload { driver_config: " ".repeat(n - 2) + "{}", ..Workload::default() }),
        ];
        let limits = Limits::default();
        for (limit, make) in cases {
            assert_eq!(make(limits.size(limit)).check(&limits), Ok(()), "{limit:?}");
            let rejection = make(limits.size(limit) + 1).check(&limits);
            assert!(
                matches!(rejection, Err(WorkloadError::Limit(_, exceeded)) if exceeded.limit() == limit),
                "{limit:?}"
            );
        }
    }

    #[test]
    fn malformed_fields_are_rejected() {
        let rejection = |workload: Workload| workload.check(&Limits::default()).unwrap_err();
        for name in ["", "1A", "A-B", "OPENSHELL_X", "é"] {
            assert_eq!(
                rejection(with_environment([(name.into(), String::new())])),
                WorkloadError::InvalidName(name.into())
            );
        }
        assert_eq!(rejection(with_environment([("A".into(), "a\nb".into())])), WorkloadError::InvalidValue("A".into()));
        assert_eq!(rejection(Workload { gpus: Some(0), ..Workload::default() }), WorkloadError::ZeroGpus);
        assert_eq!(
            rejection(Workload { driver_config: "[]".into(), ..Workload::default() }),
            WorkloadError::InvalidDriverConfig
        );
    }

    #[test]
    fn quantities_parse_as_kubernetes_writes_them() {
        let cpus = ["2", "2000m", "2.0", "500m", "1.5", "", "x"].map(parse_whole_cpus);
        assert_eq!(cpus, [Some(2), Some(2), Some(2), None, None, None, None]);
        let sizes = ["512Mi", "1.5Gi", "2G", "1GiB", "100", "1m", "99999999999Ti"].map(parse_bytes);
        assert_eq!(sizes, [Some(512 << 20), Some(3 << 29), Some(2_000_000_000), Some(1 << 30), Some(100), None, None]);
    }
}
