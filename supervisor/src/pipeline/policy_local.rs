//! policy.local, which the supervisor serves itself.

use weir_advisor::{LocalResponse, POLICY_LOCAL_HOST};
use weir_l7::http::{Fields, Framing, Response};
use weir_limits::Deadline;
use weir_limits::advisor::{BODIES, LOCAL_BODY_BYTES, LOCAL_READ};
use weir_policy::RuleSource;

use super::{Ending, Exchange};
use crate::body::{RequestBody, ResponseWriter};
use crate::held::{BodyLimit, BufferedBody, Pacer};
use crate::refusal::{ErrorKind, StreamError};

impl Exchange<'_> {
    pub(super) async fn local(
        &mut self,
        upload: &mut impl RequestBody,
        reply: &mut impl ResponseWriter,
    ) -> Result<Ending, ErrorKind> {
        let shared = &*self.session.shared;
        let _place = shared.advisor.acquire_local_permit(&self.request.target).map_err(ErrorKind::Overloaded)?;
        let page = if self.tls || self.to.as_ref().is_some_and(|to| to.port != 80) {
            LocalResponse::wrong_scheme()
        } else {
            let plan = (BODIES, BodyLimit { limit: LOCAL_BODY_BYTES, bytes: shared.limits.get(LOCAL_BODY_BYTES) });
            let read = BufferedBody::request(shared, plan, &mut self.request, upload, reply);
            let read = Deadline::total(&shared.limits, LOCAL_READ).run(read).await;
            let held = read.map_err(|late| ErrorKind::Client(late.into()))??;
            let (method, target) = (self.request.method.as_str(), &self.request.target);
            // A client that has only closed its side is still owed its answer, and one that waits has no reason to.
            let waits = target.path().ends_with("/wait");
            tokio::select! {
                biased;
                page = shared.advisor.serve_local(method, target, &held.bytes, self.session.program()) => page,
                _ = upload.departure(), if waits => return Err(ErrorKind::Cancelled),
            }
        };
        self.allowed_by = Some((RuleSource::named(POLICY_LOCAL_HOST), None));
        self.status = Some(page.status);
        let bodiless = Response::is_bodiless(page.status, &self.request.method);
        let sent = Deadline::total(&shared.limits, LOCAL_READ).run(send(&page, bodiless, reply)).await;
        sent.map_err(StreamError::from).flatten().map(|()| Ending::Complete).map_err(ErrorKind::Client)
    }
}

async fn send(page: &LocalResponse, bodiless: bool, reply: &mut impl ResponseWriter) -> Result<(), StreamError> {
    let mut fields = Fields::default();
    fields.append("Content-Type", b"application/json")?;
    let (mut length, mut pacer) = (0, Pacer::default());
    for piece in page.body_chunks() {
        length += piece.len() as u64;
        pacer.spend(piece.len()).await;
    }
    reply.head(&Response::new(page.status, fields, if bodiless { Framing::None } else { Framing::Length(length) }))?;
    for piece in page.body_chunks().filter(|_| !bodiless) {
        reply.data(piece.as_bytes()).await?;
        pacer.spend(piece.len()).await;
    }
    reply.end(None).await
}
