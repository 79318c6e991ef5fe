//! policy.local, which the supervisor serves itself.

use weir_advisor::{LOCAL_HOST, Page};
use weir_l7::http::{Fields, Framing, Response};
use weir_limits::Deadline;
use weir_limits::advisor::{BODIES, LOCAL_BODY_BYTES, LOCAL_READ};
use weir_policy::Source;

use super::{Ending, Exchange};
use crate::body::{Reply, Upload};
use crate::held::{Bound, Held, Pacer};
use crate::refusal::{Broken, Cause};

impl Exchange<'_> {
    pub(super) async fn local(&mut self, upload: &mut impl Upload, reply: &mut impl Reply) -> Result<Ending, Cause> {
        let shared = &*self.session.shared;
        let _place = shared.advisor.admit_local(&self.request.target).map_err(Cause::Overloaded)?;
        let page = if self.tls || self.to.as_ref().is_some_and(|to| to.port != 80) {
            Page::wrong_scheme()
        } else {
            let plan = (BODIES, Bound { limit: LOCAL_BODY_BYTES, bytes: shared.limits.get(LOCAL_BODY_BYTES) });
            let read = Held::request(shared, plan, &mut self.request, upload, reply);
            let read = Deadline::total(&shared.limits, LOCAL_READ).run(read).await;
            let held = read.map_err(|late| Cause::Client(late.into()))??;
            let (method, target) = (self.request.method.as_str(), &self.request.target);
            // A client that has only closed its side is still owed its answer, and one that waits has no reason to.
            let waits = target.path().ends_with("/wait");
            tokio::select! {
                biased;
                page = shared.advisor.local(method, target, &held.bytes, self.session.program()) => page,
                _ = upload.departure(), if waits => return Err(Cause::Cancelled),
            }
        };
        self.allowed_by = Some((Source::named(LOCAL_HOST), None));
        self.status = Some(page.status);
        let bodiless = Response::is_bodiless(page.status, &self.request.method);
        let sent = Deadline::total(&shared.limits, LOCAL_READ).run(send(&page, bodiless, reply)).await;
        sent.map_err(Broken::from).flatten().map(|()| Ending::Complete).map_err(Cause::Client)
    }
}

async fn send(page: &Page, bodiless: bool, reply: &mut impl Reply) -> Result<(), Broken> {
    let mut fields = Fields::default();
    fields.append("Content-Type", b"application/json")?;
    let (mut length, mut pacer) = (0, Pacer::default());
    for piece in page.pieces() {
        length += piece.len() as u64;
        pacer.spend(piece.len()).await;
    }
    reply.head(&Response::new(page.status, fields, if bodiless { Framing::None } else { Framing::Length(length) }))?;
    for piece in page.pieces().filter(|_| !bodiless) {
        reply.data(piece.as_bytes()).await?;
        pacer.spend(piece.len()).await;
    }
    reply.end(None).await
}
