//! Under `--ask`, a request that has no rule becomes a question for the operator, who is the person
//! that runs weir. This module defines questions and their answers.
//!
//! Both are sent as JSON between a supervisor and `weir answer`, so their serialized field names
//! must not change.

use serde::{Deserialize, Serialize};
use weir_text::escape_to_ascii;

/// Asks the operator whether to allow a waiting request. All of its text is printable ASCII.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Question {
    /// Identifies the question to `weir answer`.
    pub id: String,
    /// Describes the request.
    #[serde(rename = "asked")]
    pub request: String,
    /// Names the program that sent the request.
    pub program: String,
    /// Says why the policy denies the request.
    #[serde(rename = "why")]
    pub reason: String,
    /// Holds the lines that [`Answer::Always`] would add to the policy.
    #[serde(rename = "always")]
    pub added_lines: String,
    /// Lists the warnings about those lines.
    #[serde(rename = "flags")]
    pub warnings: Vec<String>,
    /// Gives the time until the question times out and the request is denied.
    pub seconds_left: u64,
}

/// The operator's answer to a [`Question`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Answer {
    /// Allows this request only. The next such request is asked about again.
    Once,
    /// Allows this request, and adds a rule for it to the policy.
    Always,
    /// Denies the request, with a reason that the agent is shown.
    No(String),
}

impl Question {
    /// Returns the lines to show below the description of the request, so that the operator can
    /// decide.
    pub fn details(&self) -> Vec<String> {
        let mut lines = vec![
            format!("from {}", self.program),
            format!("held because {}", self.reason),
        ];
        lines.extend(
            self.warnings
                .iter()
                .map(|flag| format!("take care: {flag}")),
        );
        if !self.added_lines.is_empty() {
            lines.push("`always` adds:".into());
            lines.extend(self.added_lines.lines().map(|line| format!("  {line}")));
        }
        lines.iter().map(|line| escape_to_ascii(line)).collect()
    }
}
