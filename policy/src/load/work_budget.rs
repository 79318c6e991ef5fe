//! This module bounds the work of compiling a policy.
//!
//! A small file can take a lot of work, because ports multiply rules and wildcards multiply
//! comparisons.

use weir_limits::{Settings, policy};

use crate::matcher::endpoint::Endpoint;
use crate::syntax::message::{Message, limit_message};
use crate::syntax::report::Report;

/// Counts the steps of one compilation against `policy.compile_steps`.
pub(super) struct WorkBudget<'a> {
    report: &'a Report<'a>,
    max_steps: u64,
    steps: u64,
}

/// Tells the caller to stop. The error has already been added to the report.
pub(super) struct BudgetExhausted;

impl<'a> WorkBudget<'a> {
    pub(super) fn new(report: &'a Report<'a>, settings: &Settings) -> Self {
        Self {
            report,
            max_steps: settings.get(policy::COMPILE_STEPS),
            steps: 0,
        }
    }

    /// Charges `steps` for work on `endpoint`, and reports an error there if that exceeds the
    /// limit.
    pub(super) fn spend(
        &mut self,
        steps: usize,
        endpoint: &Endpoint,
    ) -> Result<(), BudgetExhausted> {
        self.steps = self.steps.saturating_add(steps as u64);
        if self.steps <= self.max_steps {
            return Ok(());
        }
        let message = Message::with_help(
            limit_message(
                "the policy takes too much work to index",
                policy::COMPILE_STEPS,
                self.max_steps,
            ),
            "use fewer ports, or fewer hosts and paths that overlap",
        );
        self.report.error(endpoint.span.clone(), message);
        Err(BudgetExhausted)
    }
}
