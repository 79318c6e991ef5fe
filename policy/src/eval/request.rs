//! This module evaluates the head of an HTTP request, and decides whether its body must be
//! inspected too.
//!
//! Servers disagree about what a path such as `/a//b;c` means. Each possible interpretation is
//! called a *reading*, and all of them are evaluated. Allow rules must cover all the readings, and
//! a deny rule applies if it matches any.
//!
//! The methods belong to [`Grant`], the policy's permission for one connection. Its `cli_allow` is
//! set if an `--allow` flag opens the destination, in which case only deny rules can stop a
//! request.

use std::sync::Arc;

use weir_l7::{PathReadings, Target, TargetError};

use super::decision::{Decision, Verdict};
use super::grant::{ConnectionMode, Grant};
use super::inspection::BodyInspection;
use super::reason::DenyReason;
use crate::matcher::endpoint::Endpoint;
use crate::matcher::endpoint_group::{EndpointGroup, RuleMatch};
use crate::matcher::rule::{Effect, RequestFacts};
use crate::matcher::source::RuleSource;

impl Grant {
    /// Evaluates a request by its head.
    ///
    /// This runs for every request. It allocates only for a path with several readings, to decode a
    /// query that a rule matches on, or to plan a body inspection.
    pub fn evaluate_request(
        &self,
        method: &str,
        target: &Target,
        websocket_upgrade: bool,
    ) -> Decision {
        if self.mode != ConnectionMode::Inspect {
            return Decision::new(Verdict::Allow, self.source.clone());
        }
        self.evaluate_head(method, target, websocket_upgrade)
            .unwrap_or_else(|error| invalid_target(error, &self.source))
    }

    fn evaluate_head(
        &self,
        method: &str,
        target: &Target,
        websocket_upgrade: bool,
    ) -> Result<Decision, TargetError> {
        // Only the parts of the target that some rule matches on have to be well-formed.
        if self.all_groups().any(|group| group.matches_on_query)
            && let Some(error) = target.query_pairs().find_map(Result::err)
        {
            return Err(error);
        }
        let matches_on_path = self.matches_on_path();
        let rewritten_target = if matches_on_path {
            target.without_dot_segments()?
        } else {
            None
        };
        let target = rewritten_target.as_ref().unwrap_or(target);
        let readings = self.path_readings(target)?;
        let path = readings.raw();

        let selected = self.select(path);
        if self.cli_allow.is_none() {
            let source = selected.map_or(&self.source, |endpoint| &endpoint.source);
            if matches_on_path
                && path.contains("%2F")
                && !self.accepts_encoded_slash(path, selected)
            {
                return Ok(invalid_target(TargetError::EncodedSlash, source));
            }
            if !self.readings_select_same_endpoint(&readings, selected) {
                return Ok(invalid_target(TargetError::AmbiguousEndpoint, source));
            }
        }

        let request = RequestFacts {
            method,
            path,
            target,
        };
        let mut decision = self.apply_request_rules(
            request,
            &readings,
            selected.map(Arc::as_ref),
            websocket_upgrade,
        );
        if matches!(decision.verdict, Verdict::Deny(_)) {
            return Ok(decision);
        }

        if let Some(handler) = self.body_handler(&readings, selected, &decision)? {
            decision.inspection = Some(BodyInspection {
                handler: Arc::clone(handler),
                path: readings.into_owned(),
            });
        }
        decision.rewritten_target = rewritten_target;
        Ok(decision)
    }

    /// Returns whether the path may contain `%2F`. An endpoint that adds rules to those of a
    /// credential provider's profile need not repeat the profile's `allow_encoded_slash`.
    fn accepts_encoded_slash(&self, path: &str, selected: Option<&Arc<Endpoint>>) -> bool {
        let mut endpoints = selected.into_iter().chain(self.select_from_profiles(path));
        endpoints.any(|endpoint| endpoint.handling.allow_encoded_slash)
    }

    /// Returns whether every reading selects `selected`, the endpoint for the raw path.
    ///
    /// A reading that takes `%2F` for a slash may select another endpoint, provided that the other
    /// has no rules on bodies or messages that the request would bypass.
    fn readings_select_same_endpoint(
        &self,
        readings: &PathReadings<'_>,
        selected: Option<&Arc<Endpoint>>,
    ) -> bool {
        // The raw path comes first, and the readings that decode `%2F` come after those for allow
        // rules.
        let first_with_decoded_slash = readings.for_allow_rules().count();
        readings.all().enumerate().skip(1).all(|(position, path)| {
            let other = self.select(path);
            let has_content_rules =
                other.is_some_and(|other| other.inspects_bodies() || other.is_websocket());
            other.map(Arc::as_ptr) == selected.map(Arc::as_ptr)
                || (position >= first_with_decoded_slash && !has_content_rules)
        })
    }

    /// Applies the caller's deny rules, then its allow rules, and then `--allow` under other
    /// programs' deny rules.
    fn apply_request_rules(
        &self,
        request: RequestFacts<'_>,
        readings: &PathReadings<'_>,
        selected: Option<&Endpoint>,
        websocket_upgrade: bool,
    ) -> Decision {
        let has_flag = self.cli_allow.is_some();
        if let Some(endpoint) = selected
            && endpoint.is_websocket()
            && !websocket_upgrade
            && !has_flag
        {
            return Decision::new(
                Verdict::Deny(DenyReason::UpgradeRequired),
                endpoint.source.clone(),
            );
        }

        // The handler sets the enforcement mode. If there is only one endpoint, it also does so
        // outside its own `path`.
        let handler = selected.or_else(|| self.only_inspected_endpoint());
        if let Some(rule) = find_deny_rule(&self.groups, request, readings) {
            let verdict =
                Verdict::for_violation(handler.unwrap_or(rule.endpoint), DenyReason::DenyRule);
            return Decision::new(verdict, rule.source());
        }

        if let Some(endpoint) = selected {
            // The body will decide, and no rule on heads can allow the request in its place.
            if endpoint.inspects_bodies() && !has_flag {
                return Decision::new(Verdict::Allow, endpoint.source.clone());
            }
            if let Some(rule) = find_allow_rule(&self.groups, request, readings) {
                return Decision::new(Verdict::Allow, rule.source());
            }
        }

        if let Some(flag) = &self.cli_allow {
            return match find_deny_rule(&self.other_binaries, request, readings) {
                Some(rule) => Decision::new(
                    Verdict::for_violation(rule.endpoint, DenyReason::DenyRule),
                    rule.source(),
                ),
                None => Decision::new(Verdict::Allow, flag.clone()),
            };
        }

        let reason = if selected.is_some() {
            DenyReason::NoRule
        } else {
            DenyReason::NoEndpointPath
        };
        match handler {
            Some(endpoint) => Decision::new(
                Verdict::for_violation(endpoint, reason),
                endpoint.source.clone(),
            ),
            None => Decision::new(Verdict::Deny(reason), self.source.clone()),
        }
    }

    fn only_inspected_endpoint(&self) -> Option<&Endpoint> {
        let inspected_count: usize = self.groups.iter().map(|group| group.inspected_count).sum();
        if inspected_count != 1 {
            return None;
        }
        self.endpoints().find(|endpoint| endpoint.is_inspected())
    }

    /// Returns the endpoint under which the body must be evaluated, or `None` if the decision on
    /// the `head` is final.
    fn body_handler<'a>(
        &'a self,
        readings: &PathReadings<'_>,
        selected: Option<&'a Arc<Endpoint>>,
        head: &Decision,
    ) -> Result<Option<&'a Arc<Endpoint>>, TargetError> {
        let Some(flag) = &self.cli_allow else {
            return Ok(selected.filter(|endpoint| endpoint.inspects_bodies()));
        };
        let is_allowed_without_flag = selected.is_some_and(|endpoint| !endpoint.inspects_bodies())
            && head.verdict == Verdict::Allow
            && head.source != *flag
            && self.readings_select_same_endpoint(readings, selected);
        if is_allowed_without_flag {
            return Ok(None);
        }

        // Under `--allow`, a body is read only where a deny rule could match it.
        let mut deniers = readings.all().filter_map(|path| self.body_denier(path));
        let Some(first) = deniers.next() else {
            return Ok(None);
        };
        // The body is parsed as one protocol, which must suit every reading of the path.
        if deniers.any(|other| other.handling != first.handling) {
            return Err(TargetError::AmbiguousEndpoint);
        }
        Ok(Some(first))
    }

    /// Returns the most specific endpoint, for any program, that could deny a body sent to `path`.
    fn body_denier(&self, path: &str) -> Option<&Arc<Endpoint>> {
        self.all_groups()
            .flat_map(|group| group.content_deniers())
            .filter(|endpoint| endpoint.inspects_bodies() && endpoint.may_deny(path))
            .min_by_key(|endpoint| endpoint.precedence())
    }
}

fn invalid_target(error: TargetError, source: &RuleSource) -> Decision {
    Decision::new(
        Verdict::Deny(DenyReason::InvalidTarget(error)),
        source.clone(),
    )
}

/// Returns a deny rule that matches any reading of the path.
fn find_deny_rule<'a>(
    groups: &'a [Arc<EndpointGroup>],
    request: RequestFacts<'_>,
    readings: &PathReadings<'_>,
) -> Option<RuleMatch<'a>> {
    readings
        .all()
        .find_map(|path| find_rule(groups, RequestFacts { path, ..request }, Effect::Deny))
}

/// Returns the allow rule for the raw path, provided that each other reading matches an allow rule
/// too.
fn find_allow_rule<'a>(
    groups: &'a [Arc<EndpointGroup>],
    request: RequestFacts<'_>,
    readings: &PathReadings<'_>,
) -> Option<RuleMatch<'a>> {
    let mut rules = readings
        .for_allow_rules()
        .map(|path| find_rule(groups, RequestFacts { path, ..request }, Effect::Allow));
    let for_raw_path = rules.next()??;
    if rules.all(|rule| rule.is_some()) {
        Some(for_raw_path)
    } else {
        None
    }
}

/// Returns the matching rule that comes first by entry key and line.
fn find_rule<'a>(
    groups: &'a [Arc<EndpointGroup>],
    request: RequestFacts<'_>,
    effect: Effect,
) -> Option<RuleMatch<'a>> {
    let rules = groups
        .iter()
        .filter_map(|group| group.find_rule(request, effect));
    rules.min_by_key(|rule| (&rule.endpoint.source, rule.line))
}
