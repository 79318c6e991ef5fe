//! The bound on the work of compiling a policy.

use weir_limits::{Settings, policy};

use crate::matcher::endpoint::Endpoint;
use crate::syntax::diagnostic::{Report, limit_message};

/// What is left of `policy.compile_steps`. Ports multiply rules, and wildcards multiply comparisons.
pub(crate) struct Steps<'a> {
    report: &'a Report<'a>,
    figure: u64,
    spent: u64,
}

impl<'a> Steps<'a> {
    pub(crate) fn new(report: &'a Report<'a>, settings: &Settings) -> Self {
        Self { report, figure: settings.get(policy::COMPILE_STEPS), spent: 0 }
    }

    /// `None`, after an error at `endpoint`, if the work is not to be done.
    pub(crate) fn spend(&mut self, steps: usize, endpoint: &Endpoint) -> Option<()> {
        self.spent = self.spent.saturating_add(steps as u64);
        if self.spent <= self.figure {
            return Some(());
        }
        let cause = limit_message("the policy takes too much work to index", policy::COMPILE_STEPS, self.figure);
        self.report.error(endpoint.span.clone(), (cause, "use fewer ports, or fewer hosts and paths that overlap"));
        None
    }
}
