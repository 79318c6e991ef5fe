//! `git.push`: which refs a push may change.

use std::sync::Arc;

use weir_l7::git::{PushRequest, RefUpdate};
use weir_l7::http::Fields;
use weir_l7::{ContentError, Target};
use weir_limits::Limits;

use crate::eval::decision::{DenyReason, RuleSource, Verdict};
use crate::eval::grant::{Grant, violation};
use crate::matcher::endpoint::Endpoint;
use crate::matcher::rule::Matcher;

const SERVICE: &str = "git-receive-pack";

/// An endpoint's `git`.
#[derive(Debug)]
pub(crate) struct Refs {
    pub(crate) line: u32,
    /// Those that may be created or moved.
    pub(crate) push: Matcher,
    pub(crate) delete: Matcher,
}

/// The endpoints whose `git` covers one request. A push must satisfy every one.
#[derive(Clone, Debug)]
pub struct PushRules(Vec<Arc<Endpoint>>);

impl Grant {
    /// What is still to be judged of a request that `allowed_by` has let through, if it may be a push.
    pub fn push_rules(&self, target: &Target, allowed_by: &RuleSource) -> Option<PushRules> {
        let bystanders = self.other_binaries.iter().filter(|_| self.cli_allow.as_ref() == Some(allowed_by));
        let guards = self.groups.iter().chain(bystanders);
        let guards = guards.flat_map(|bundle| bundle.guards.iter().map(|&at| &bundle.endpoints[at]));
        let mut guards = guards.filter(|endpoint| endpoint.git_push.is_some()).peekable();
        guards.peek()?;
        // A path that cannot be read has been refused by now. Were it not, it would count as a push everywhere.
        let readings = target.readings().ok();
        if readings.as_ref().is_some_and(|readings| !readings.all().any(names_the_service)) {
            return None;
        }
        let covers = |endpoint: &&Arc<Endpoint>| readings.as_ref().is_none_or(|path| endpoint.may_deny_any(path));
        let mut covering: Vec<_> = guards.filter(covers).cloned().collect();
        covering.sort_by_key(|endpoint| !endpoint.handling.enforce);
        (!covering.is_empty()).then_some(PushRules(covering))
    }
}

fn names_the_service(path: &str) -> bool {
    let last_segment = path.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    last_segment.get(..SERVICE.len()).is_some_and(|start| start.eq_ignore_ascii_case(SERVICE))
}

impl PushRules {
    /// Judges a whole body, or a start that holds all of its commands. One refused ref refuses the push.
    /// `None` means that these rules have nothing against it.
    pub fn evaluate(&self, fields: &Fields, start: &[u8], limits: &Limits) -> Option<(Verdict, RuleSource)> {
        match PushRequest::check_head(fields).and_then(|()| PushRequest::parse(start, limits)) {
            Ok(push) => {
                let objections = push.commands().filter_map(|command| self.evaluate_ref(command));
                objections.min_by_key(|(verdict, _)| !matches!(verdict, Verdict::Deny(_)))
            }
            Err(error) => self.unreadable(error),
        }
    }

    /// The same for one ref.
    pub fn evaluate_ref(&self, command: RefUpdate<'_>) -> Option<(Verdict, RuleSource)> {
        self.rules().find_map(|(endpoint, refs)| {
            let (allowed, reason) = if command.is_delete {
                (&refs.delete, DenyReason::RefDeletion)
            } else {
                (&refs.push, DenyReason::RefNotListed)
            };
            (!allowed.matches(command.name)).then(|| (violation(endpoint, reason), endpoint.source.at_line(refs.line)))
        })
    }

    fn unreadable(&self, error: ContentError) -> Option<(Verdict, RuleSource)> {
        let (endpoint, refs) = self.rules().next()?;
        Some((violation(endpoint, DenyReason::InvalidContent(error)), endpoint.source.at_line(refs.line)))
    }

    /// Those that enforce come first.
    fn rules(&self) -> impl Iterator<Item = (&Endpoint, &Refs)> {
        self.0.iter().filter_map(|endpoint| Some((&**endpoint, endpoint.git_push.as_ref()?)))
    }
}
