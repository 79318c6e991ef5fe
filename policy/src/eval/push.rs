//! This module enforces the `git` section of an endpoint, which limits the refs that a push over
//! smart HTTP may change.

use std::sync::Arc;

use weir_l7::Target;
use weir_l7::git::{PushRequest, RefUpdate};
use weir_l7::http::Fields;
use weir_limits::Limits;

use super::decision::Verdict;
use super::grant::Grant;
use super::reason::DenyReason;
use crate::matcher::endpoint::Endpoint;
use crate::matcher::rule::GitRule;
use crate::matcher::source::RuleSource;

/// The path of a push ends in this segment.
const RECEIVE_PACK: &str = "git-receive-pack";

/// The `git` sections that apply to one request. A push must satisfy all of them.
#[derive(Clone, Debug)]
pub struct PushRules {
    /// Holds the endpoints, with those that enforce before those in audit mode.
    endpoints: Vec<Arc<Endpoint>>,
}

impl Grant {
    /// Returns the rules for a request that `allowed_by` has allowed, or `None` if it is not a push
    /// or no `git` section covers it.
    pub fn push_rules(&self, target: &Target, allowed_by: &RuleSource) -> Option<PushRules> {
        let is_allowed_by_flag = self.cli_allow.as_ref() == Some(allowed_by);
        let other_binaries: &[_] = if is_allowed_by_flag {
            &self.other_binaries
        } else {
            &[]
        };
        let deniers = self
            .groups
            .iter()
            .chain(other_binaries)
            .flat_map(|group| group.content_deniers());
        let mut git_endpoints = deniers.filter(|endpoint| endpoint.git.is_some()).peekable();
        // Most connections have no `git` section, and must not pay for parsing the path.
        let has_git_section = git_endpoints.peek().is_some();
        if !has_git_section {
            return None;
        }

        let mut endpoints: Vec<_> = match target.readings() {
            Ok(readings) if !readings.all().any(is_receive_pack) => return None,
            Ok(readings) => git_endpoints
                .filter(|endpoint| endpoint.may_deny_any(&readings))
                .cloned()
                .collect(),
            // A malformed path has been denied by now. If it had not, it would count as a push
            // everywhere.
            Err(_) => git_endpoints.cloned().collect(),
        };
        if endpoints.is_empty() {
            return None;
        }
        endpoints.sort_by_key(|endpoint| !endpoint.handling.enforce);
        Some(PushRules { endpoints })
    }
}

fn is_receive_pack(path: &str) -> bool {
    let last_segment = path
        .trim_end_matches('/')
        .rsplit('/')
        .next()
        .unwrap_or_default();
    last_segment
        .get(..RECEIVE_PACK.len())
        .is_some_and(|start| start.eq_ignore_ascii_case(RECEIVE_PACK))
}

impl PushRules {
    /// Evaluates a push by its headers and by a prefix of its body that holds all the ref updates.
    ///
    /// It returns the most severe violation, or `None` if there is none. One denied ref denies the
    /// whole push.
    pub fn evaluate(
        &self,
        fields: &Fields,
        body_prefix: &[u8],
        limits: &Limits,
    ) -> Option<(Verdict, RuleSource)> {
        match PushRequest::check_head(fields).and_then(|()| PushRequest::parse(body_prefix, limits))
        {
            Ok(push) => {
                let violations = push
                    .commands()
                    .filter_map(|update| self.evaluate_ref(update));
                // `false` sorts first, so this prefers a denial to a violation that is only
                // audited.
                violations.min_by_key(|(verdict, _)| !matches!(verdict, Verdict::Deny(_)))
            }
            Err(error) => {
                let (endpoint, rule) = self.rules().next()?;
                let verdict = Verdict::for_violation(endpoint, DenyReason::InvalidContent(error));
                Some((verdict, endpoint.source.at_line(rule.line)))
            }
        }
    }

    /// Evaluates one ref update. It returns `None` if every `git` section allows the update.
    pub fn evaluate_ref(&self, update: RefUpdate<'_>) -> Option<(Verdict, RuleSource)> {
        for (endpoint, rule) in self.rules() {
            let (allowed_refs, reason) = if update.is_delete {
                (&rule.delete, DenyReason::RefDeletion)
            } else {
                (&rule.push, DenyReason::RefNotListed)
            };
            if !allowed_refs.matches(update.name) {
                return Some((
                    Verdict::for_violation(endpoint, reason),
                    endpoint.source.at_line(rule.line),
                ));
            }
        }
        None
    }

    fn rules(&self) -> impl Iterator<Item = (&Endpoint, &GitRule)> {
        self.endpoints
            .iter()
            .filter_map(|endpoint| Some((endpoint.as_ref(), endpoint.git.as_ref()?)))
    }
}
