//! This module implements `--learn`, under which traffic that has no rule is allowed and recorded.
//! When the run ends, the [`Learner`] produces the smallest policy entries that allow all of that
//! traffic.

mod destination;
pub(crate) mod path_patterns;

use std::collections::BTreeMap;

use weir_limits::Limits;
use weir_limits::advisor::{LEARNT_DESTINATIONS, LEARNT_RULES};
use weir_text::escape_to_ascii;

use self::destination::DestinationTraffic;
use self::path_patterns::generalize_path;
use crate::draft::{ANY_PROGRAM, EndpointDraft, EntryDraft, entry_key};
use crate::edit::add_entry;
use crate::error::AdvisorError;
use crate::missing_rule::{MissingRule, Requester};
use crate::review;
use crate::store::PolicyStore;
use crate::text::counted;

/// No rule is written for an HTTP method that is longer than this.
const MAX_METHOD_BYTES: usize = 32;

/// A learned policy starts with this text if the run had no policy.
const NEW_POLICY: &str = "# Learnt from one run. It allows whatever that run did, so read it first.\n\
    version: 1\n";

/// Accumulates the traffic that had no rule.
#[derive(Default)]
pub(crate) struct Learner {
    /// Holds the traffic by host and port.
    destinations: BTreeMap<(String, u16), DestinationTraffic>,
    /// Counts the distinct pairs of a program and a destination, which
    /// `advisor.learnt_destinations` limits.
    requester_count: usize,
    /// Counts the stored patterns and names, which `advisor.learnt_rules` limits.
    rule_count: usize,
    requests_allowed: usize,
    /// Counts the requests that were allowed but for which no rule could be stored.
    requests_skipped: usize,
}

/// The policy that a run under `--learn` produces.
pub struct LearnedPolicy {
    /// Holds the run's own policy with the missing rules added.
    pub text: String,
    /// Counts the requests and connections that were allowed although they had no rule.
    pub requests_allowed: usize,
    /// Counts the rules that were added. An endpoint without rules counts as one.
    pub rules_added: usize,
    /// Lists what a person should know before using the policy.
    pub warnings: Vec<String>,
}

impl Learner {
    /// Records one request or connection, unless that would exceed a limit.
    pub(crate) fn record(&mut self, missing: &MissingRule, limits: &Limits) {
        self.requests_allowed += 1;
        let key = (
            missing.destination.host.to_string(),
            missing.destination.port,
        );
        let is_known = self
            .destinations
            .get(&key)
            .is_some_and(|known| known.by_requester.contains_key(&missing.requester));
        if !is_known {
            if limits
                .check(LEARNT_DESTINATIONS, self.requester_count + 1)
                .is_err()
            {
                self.requests_skipped += 1;
                return;
            }
            self.requester_count += 1;
        }

        let destination = self.destinations.entry(key).or_default();
        let traffic = destination
            .by_requester
            .entry(missing.requester.clone())
            .or_default();
        let Some(request) = &missing.request else {
            traffic.used_tunnel = true;
            return;
        };

        let pattern = generalize_path(&request.path);
        let growth = traffic.max_growth(request, &pattern);
        // In a rule, the method `*` would match every method.
        let is_valid_method = request.method.len() <= MAX_METHOD_BYTES && request.method != "*";
        if !is_valid_method
            || (growth > 0
                && limits
                    .check(LEARNT_RULES, self.rule_count + growth)
                    .is_err())
        {
            self.requests_skipped += 1;
            return;
        }

        // Patterns may merge, so the size can also shrink.
        self.rule_count -= traffic.size();
        traffic.record(request, &pattern);
        self.rule_count += traffic.size();
        destination.record_shared_settings(request, pattern);
    }

    /// Returns the entries that allow the recorded traffic. Programs that need the same endpoints
    /// share an entry.
    pub(crate) fn entries(&self) -> Vec<EntryDraft> {
        let mut endpoints_by_requester: BTreeMap<&Requester, Vec<EndpointDraft>> = BTreeMap::new();
        for ((host, port), destination) in &self.destinations {
            let base = EndpointDraft {
                host: host.clone(),
                ports: vec![*port],
                ..EndpointDraft::default()
            };
            for (requester, traffic) in &destination.by_requester {
                endpoints_by_requester
                    .entry(requester)
                    .or_default()
                    .extend(destination.endpoints(traffic, &base));
            }
        }
        endpoints_by_requester.retain(|_, endpoints| !endpoints.is_empty());

        let mut entries: Vec<EntryDraft> = Vec::new();
        for (
            Requester {
                program,
                entry: extends,
            },
            endpoints,
        ) in endpoints_by_requester
        {
            match entries
                .iter_mut()
                .find(|entry| entry.endpoints == endpoints && entry.extends == *extends)
            {
                Some(entry) => entry.binaries.push(program.clone()),
                None => entries.push(EntryDraft {
                    name: entry_key(short_name(program)),
                    binaries: vec![program.clone()],
                    endpoints,
                    extends: extends.clone(),
                }),
            }
        }
        entries
    }

    /// Returns the policy in `store` with rules added for the recorded traffic. The store itself is
    /// not changed.
    pub(crate) fn build_policy(&self, store: &dyn PolicyStore) -> LearnedPolicy {
        let current = store.text();
        let mut learned = LearnedPolicy {
            text: if current.trim().is_empty() {
                NEW_POLICY
            } else {
                &current
            }
            .to_owned(),
            requests_allowed: self.requests_allowed,
            rules_added: 0,
            warnings: Vec::new(),
        };

        for entry in self.entries() {
            if learned.try_add(&entry, store).is_ok() {
                continue;
            }
            // Retry one endpoint at a time, so that one that cannot be added does not lose the
            // others.
            for endpoint in &entry.endpoints {
                if let Err(error) =
                    learned.try_add(&entry.with_endpoints(vec![endpoint.clone()]), store)
                {
                    learned.warnings.push(format!(
                        "the rules for {} are left out: {error}",
                        endpoint.host
                    ));
                }
            }
        }

        for ((host, _), destination) in &self.destinations {
            for path in destination.mixed_paths() {
                learned.warnings.push(escape_to_ascii(&format!(
                    "{host}{path} took a request that no rule on bodies can name, \
                     so any call may be sent there"
                )));
            }
        }
        if self.requests_skipped > 0 {
            learned.warnings.push(format!(
                "no rule was kept for {}: see the limits {} and {}",
                counted(self.requests_skipped, "request"),
                LEARNT_DESTINATIONS.id(),
                LEARNT_RULES.id(),
            ));
        }
        learned
    }
}

/// Returns the file name of a program, for use as the key of its entry.
fn short_name(program: &str) -> &str {
    if program == ANY_PROGRAM {
        "any"
    } else {
        program.rsplit('/').next().unwrap_or_default()
    }
}

impl LearnedPolicy {
    /// Adds `entry` if the policy still loads with it, and otherwise leaves the policy unchanged.
    fn try_add(&mut self, entry: &EntryDraft, store: &dyn PolicyStore) -> Result<(), AdvisorError> {
        let amended = add_entry(&self.text, entry)?;
        store.validate(&amended.text).map_err(AdvisorError::Store)?;

        // Each rule is one `- allow:` line of the added text.
        let endpoints_without_rules = amended
            .entry
            .endpoints
            .iter()
            .filter(|endpoint| endpoint.rules.is_empty());
        self.rules_added +=
            amended.added.matches("- allow:").count() + endpoints_without_rules.count();
        self.warnings
            .extend(review::warnings(&amended, &store.operator_context()));
        self.text = amended.text;
        Ok(())
    }
}
