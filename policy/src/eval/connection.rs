//! What `--learn`, `--ask` and proposals need to know of a policy.

use weir_l7::Authority;

use crate::eval::decision::{Denial, DenyReason};
use crate::eval::grant::Grant;
use crate::matcher::allow_flag::AllowFlag;
use crate::matcher::binaries::Caller;
use crate::matcher::glob::SPECIAL;
use crate::matcher::host_pattern::HostPattern;
use crate::model::policy::Policy;

impl Policy {
    /// As [`Policy::connect`] would judge if `--allow` named `to`. `flag` is the source of what only that allows.
    pub fn evaluate_connection_as_allowed(
        &self,
        to: &Authority,
        caller: Caller<'_>,
        flag: &str,
    ) -> Result<Grant, Denial> {
        self.connect_beside(
            to,
            caller,
            Some((&AllowFlag { is_host_port: false, host: to.host.clone().into(), ports: vec![to.port] }, flag)),
        )
    }
}

impl DenyReason {
    /// Whether one more allow rule is all that the traffic lacks.
    pub fn is_missing_rule(self) -> bool {
        matches!(
            self,
            Self::HostNotListed
                | Self::PortNotListed
                | Self::BinaryNotListed
                | Self::CallerUnknown
                | Self::NoEndpointPath
                | Self::NoRule
                | Self::NoMethodRule
                | Self::NoToolRule
                | Self::NoOperationRule
        )
    }
}

/// Could one host match both of these, each a host or a pattern? For two patterns it may say so wrongly.
pub fn hosts_overlap(a: &str, b: &str) -> bool {
    let (Ok(a), Ok(b)) = (HostPattern::selector(a).or(HostPattern::endpoint(a)), HostPattern::endpoint(b)) else {
        return false;
    };
    match (a.exact(), b.exact()) {
        (Some(host), _) => b.matches(host),
        (_, Some(host)) => a.matches(host),
        _ => {
            for (ours, theirs) in a.as_str().rsplit('.').zip(b.as_str().rsplit('.')) {
                if ours == "**" || theirs == "**" {
                    return true;
                }
                if ours != theirs && !ours.contains(SPECIAL) && !theirs.contains(SPECIAL) {
                    return false;
                }
            }
            a.label_count() == b.label_count()
        }
    }
}
