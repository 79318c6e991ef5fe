//! The step of the pipeline that holds a push to its refs.

use weir_policy::{DenyReason, PushRules};

use super::Exchange;
use crate::body::{RequestBody, ResponseWriter};
use crate::push::Start;
use crate::refusal::{ErrorKind, ProxyError};
use crate::route::Route;

impl Exchange<'_> {
    /// The rules on refs that a request whose head has passed is under.
    pub(super) fn push_rules(&self, route: &Route) -> Option<PushRules> {
        let (allowed_by, _) = self.allowed_by.as_ref().filter(|_| !self.request.framing.is_empty())?;
        route.grant.push_rules(&self.request.target, allowed_by)
    }

    /// Gives what it has read of a push that may go on.
    pub(super) async fn judge_push(
        &mut self,
        rules: &PushRules,
        upload: &mut impl RequestBody,
        reply: &mut impl ResponseWriter,
    ) -> Result<Box<Start>, ProxyError> {
        let shared = &*self.session.shared;
        self.inspected_by = Some("l7-git");
        let start = Start::read(shared, &mut self.request, upload, reply).await.map_err(|cause| self.stopped(cause))?;
        let Err(refusal) = self.judge_refs(rules, &start.bytes) else { return Ok(Box::new(start)) };
        if matches!(refusal.cause, ErrorKind::Policy(DenyReason::RefNotListed | DenyReason::RefDeletion)) {
            // On record as a denial, even if the client leaves before it has been told.
            self.refusal = Some(refusal.clone());
            let told = start.reject(rules, upload, reply, &shared.limits).await;
            self.answered = told == Ok(true);
            self.status = (told != Ok(false)).then_some(200);
        }
        Err(refusal)
    }

    /// Judges the commands at the start of `body`, as they are now.
    pub(super) fn judge_refs(&mut self, rules: &PushRules, body: &[u8]) -> Result<(), ProxyError> {
        let objection = rules.evaluate(&self.request.fields, body, &self.session.shared.limits);
        objection.map_or(Ok(()), |(verdict, source)| self.abide(verdict, source))
    }
}
