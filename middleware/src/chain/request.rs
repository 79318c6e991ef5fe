//! Runs a chain's stages, which are the policy's middleware entries for one host, on one HTTP
//! request.

use std::sync::Arc;

use weir_l7::http::{Framing, Request};
use weir_l7::{Authority, Host};
use weir_limits::Deadline;
use weir_limits::middleware::CHAIN_TIMEOUT;

use crate::chain::Chain;
use crate::error::ChainError;
use crate::finding::{Bypass, StageFinding};
use crate::payload::SharedPayload;
use crate::remote::envelope::RequestMetadata;
use crate::remote::manifest::Operation;
use crate::runner::MiddlewareRunner;
use crate::stage::{RequestOutcome, Stage};

/// The progress of one request through its chain.
///
/// It pauses after each stage that changes the request, so that the policy can evaluate the changed
/// request.
pub struct RequestEvaluation<'a> {
    runner: &'a MiddlewareRunner,
    remaining_stages: std::slice::Iter<'a, Arc<Stage>>,
    host: &'a Host,
    metadata: RequestMetadata,
    deadline: Deadline<'a>,
}

/// The change that a stage has made to a request.
pub enum RequestChange {
    /// Only the headers have changed.
    Fields,
    /// These bytes are to replace the body. The headers may have changed too.
    Body(Vec<u8>),
}

impl Chain {
    /// Begins to evaluate `request`, and starts the chain's timeout.
    ///
    /// The caller must have a permit from [`MiddlewareRunner::admit`], and a reservation for
    /// [`Chain::body_limit`] bytes.
    pub fn evaluate_request<'a>(
        &'a self,
        runner: &'a MiddlewareRunner,
        destination: &'a Authority,
        tls: bool,
        request: &Request,
    ) -> RequestEvaluation<'a> {
        RequestEvaluation {
            runner,
            remaining_stages: self.stages.iter(),
            host: &destination.host,
            metadata: RequestMetadata::for_request(&self.sandbox_id, destination, tls, request),
            deadline: Deadline::total(&runner.limits, CHAIN_TIMEOUT),
        }
    }
}

impl RequestEvaluation<'_> {
    /// Runs stages until one changes the request, and returns that change. Returns `None` once
    /// every stage has run.
    ///
    /// Changes to the head are applied to `request`. The caller replaces the body, and passes the
    /// new one next time.
    pub async fn next_change(
        &mut self,
        request: &mut Request,
        body: &SharedPayload,
        findings: &mut Vec<StageFinding>,
    ) -> Result<Option<RequestChange>, ChainError> {
        for stage in self.remaining_stages.by_ref() {
            if !stage.may_handle(Operation::Http) {
                continue;
            }
            let evaluation =
                stage.evaluate_request(self.runner, self.host, &self.metadata, request, body);
            let outcome = stage
                .run_with_deadline(self.runner, &self.deadline, evaluation)
                .await;
            let RequestOutcome {
                mut result,
                new_fields,
            } = match outcome {
                Ok(outcome) => outcome,
                Err(kind) => {
                    findings.push(stage.on_error(kind, Bypass::RequestFailure, None)?);
                    continue;
                }
            };
            stage.apply_verdict(&mut result, None, findings)?;

            let mut change = None;
            if let Some(fields) = new_fields {
                request.fields = fields;
                change = Some(RequestChange::Fields);
            }
            if let Some(replacement) = result.replacement
                && replacement != body.bytes()
            {
                request.framing = Framing::Length(replacement.len() as u64);
                change = Some(RequestChange::Body(replacement));
            }
            if change.is_some() {
                return Ok(change);
            }
        }
        Ok(None)
    }
}
