//! This module works out which rule a request lacks, so that `--learn` can record the rule or
//! `--ask` can ask the user about it.
//!
//! That can involve parsing a large body, so the search owns all its inputs and can run on a worker
//! thread.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::oneshot;
use weir_advisor::{AdvisorMode, MissingRule};
use weir_l7::Authority;
use weir_l7::http::Request;
use weir_limits::Limits;
use weir_policy::{BodyInspection, DenyReason, Grant, RuleSource, Verdict};

use crate::body::{BufferedBody, bytes_or_empty};
use crate::error::ErrorKind;

/// A request together with everything that is needed to evaluate it.
pub(super) struct RuleSearch {
    pub(super) mode: AdvisorMode,
    pub(super) authority: Authority,
    /// The current policy's rules for this caller and destination, or the reason why it denies the
    /// destination.
    pub(super) grant: Result<Grant, ErrorKind>,
    /// The grant that the caller would get if `mode` allowed the destination.
    pub(super) grant_if_allowed: Option<Grant>,
    pub(super) caller_path: Option<PathBuf>,
    pub(super) request: Request,
    pub(super) body: SharedBody,
    pub(super) limits: Limits,
}

/// A denial that one more rule would turn into an allow.
pub(super) struct FixableDenial {
    pub(super) missing_rule: MissingRule,
    /// The reason why the policy denies the request without that rule.
    pub(super) reason: DenyReason,
}

/// The policy's decision on a request, which is not applied or recorded.
pub(super) struct Evaluation {
    verdict: Verdict,
    rule: RuleSource,
    pub(super) inspection: Option<BodyInspection>,
}

impl RuleSearch {
    /// Returns the missing rule, or `None` if the request lacks none or would be denied even with
    /// it.
    pub(super) fn run(&self) -> Result<Option<FixableDenial>, ErrorKind> {
        let bytes = self.body.bytes();
        let is_body_unread = bytes.is_empty() && !self.request.framing.is_empty();
        let whole_body = if is_body_unread { None } else { Some(bytes) };
        let evaluate_under = |grant| evaluate(grant, &self.request, whole_body, &self.limits);

        let evaluation = self.grant.as_ref().ok().map(evaluate_under);
        let reason = match (&evaluation, &self.grant) {
            (Some(evaluation), _) => reason_to_consult(self.mode, evaluation),
            (None, Err(ErrorKind::Policy(reason))) if reason.is_missing_rule() => Some(*reason),
            (None, _) => None,
        };
        let Some(reason) = reason else {
            return Ok(None);
        };

        let Some(grant_if_allowed) = &self.grant_if_allowed else {
            return Ok(None);
        };
        if let Verdict::Deny(_) = evaluate_under(grant_if_allowed).verdict {
            return Ok(None);
        }

        // The rule is added to the entry that matched, unless that is only an `--allow` flag.
        let entry = match &evaluation {
            Some(evaluation) if !evaluation.rule.is_allow_flag() => Some(&*evaluation.rule.entry),
            _ => None,
        };
        let inspection = evaluation
            .as_ref()
            .and_then(|evaluation| evaluation.inspection.as_ref());
        let rule = MissingRule::new(self.caller_path.as_deref(), &self.authority, entry);
        match rule.with_request(&self.request, bytes, inspection, &self.limits) {
            Ok(missing_rule) => Ok(Some(FixableDenial {
                missing_rule,
                reason,
            })),
            Err(error) => Err(ErrorKind::Policy(DenyReason::InvalidTarget(error))),
        }
    }
}

/// Evaluates the request's head, and its body too if that is given.
pub(super) fn evaluate(
    grant: &Grant,
    request: &Request,
    body: Option<&[u8]>,
    limits: &Limits,
) -> Evaluation {
    let head = grant.evaluate_request(request.method.as_str(), &request.target, request.websocket);
    if let (Some(inspection), Some(body)) = (&head.inspection, body) {
        let decision = grant.evaluate_body(inspection, request, body, limits);
        return Evaluation {
            verdict: decision.verdict,
            rule: decision.source,
            inspection: head.inspection,
        };
    }
    Evaluation {
        verdict: head.verdict,
        rule: head.source,
        inspection: head.inspection,
    }
}

/// Returns the denial that the request should be learned or asked about for, or `None` if the
/// policy's decision stands.
///
/// A request that only `--allow` permits is learned too, so that the learned policy works without
/// the flag.
pub(super) fn reason_to_consult(mode: AdvisorMode, evaluation: &Evaluation) -> Option<DenyReason> {
    match evaluation.verdict {
        Verdict::Deny(reason) if reason.is_missing_rule() => Some(reason),
        Verdict::Deny(_) => None,
        _ if mode == AdvisorMode::Learn && evaluation.rule.is_allow_flag() => {
            Some(DenyReason::NoRule)
        }
        _ => None,
    }
}

/// A request's buffered body, if it has one, that is shared with jobs on worker threads.
///
/// The user may answer while a job is still evaluating the body, and a running job cannot be
/// cancelled. The last clone to be dropped therefore sends the body back to the request.
#[derive(Clone)]
pub(super) struct SharedBody(Arc<ReturnOnDrop>);

/// The channel on which the last clone of a [`SharedBody`] sends the body back.
pub(super) type BodyReceiver = oneshot::Receiver<BufferedBody>;

/// Sends the body on `sender` when it is dropped.
struct ReturnOnDrop {
    body: Option<BufferedBody>,
    sender: Option<oneshot::Sender<BufferedBody>>,
}

impl SharedBody {
    /// Shares `body`, and returns the receiver that [`SharedBody::reclaim`] needs.
    pub(super) fn new(body: Option<BufferedBody>) -> (Self, BodyReceiver) {
        let (sender, receiver) = oneshot::channel();
        (
            Self(Arc::new(ReturnOnDrop {
                body,
                sender: Some(sender),
            })),
            receiver,
        )
    }

    /// Returns the body's bytes, which are empty if it has not been buffered.
    pub(super) fn bytes(&self) -> &[u8] {
        bytes_or_empty(self.0.body.as_ref())
    }

    pub(super) fn is_buffered(&self) -> bool {
        self.0.body.is_some()
    }

    /// Waits until no job is using the body, and returns it.
    pub(super) async fn reclaim(self, receiver: BodyReceiver) -> Option<BufferedBody> {
        if !self.is_buffered() {
            return None;
        }
        drop(self);
        receiver.await.ok()
    }
}

impl Drop for ReturnOnDrop {
    fn drop(&mut self) {
        if let (Some(body), Some(sender)) = (self.body.take(), self.sender.take()) {
            // If the request has ended, the body is freed here.
            let _ = sender.send(body);
        }
    }
}
