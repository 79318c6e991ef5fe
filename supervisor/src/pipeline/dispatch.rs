//! The last step of the pipeline: secrets go in, the request goes upstream, and its reply comes back.

use weir_limits::egress::STALL;

use super::clear::{Cleared, Passed};
use super::{Ending, Exchange};
use crate::attempt::AuditContext;
use crate::body::{RequestBody, ResponseWriter};
use crate::forward::Forward;
use crate::held::Outbound;
use crate::lending::{self, Body, Lending};
use crate::listing::{Filter, Listing};
use crate::refusal::ProxyError;
use crate::websocket::Upgrade;

impl Exchange<'_> {
    pub(super) async fn dispatch(
        &mut self,
        Passed { route, cleared: Cleared { mut held, lists_tools, .. }, chain, terms }: Passed,
        upload: &mut impl RequestBody,
        reply: &mut impl ResponseWriter,
    ) -> Result<Ending, ProxyError> {
        let shared = &*self.session.shared;
        // Nothing can be judged after a switch to a protocol that weir does not read.
        if self.request.upgrade.is_some() && self.session.must_inspect(&route) {
            self.request.upgrade = None;
        }
        let filter = lists_tools.then(|| {
            let _ = self.request.fields.set("Accept-Encoding", b"identity");
            Filter::new(self.session, &route, &self.request)
        });
        let stages = match chain.filter(|_| self.request.websocket) {
            Some(chain) => Box::pin(self.preflight(&route, &chain)).await?,
            None => None,
        };

        let lending = Lending::plan(shared, &route, &mut self.request, self.tls);
        let secrets = lending.as_ref().filter(|_| self.request.websocket).and_then(|lending| lending.messages());
        let upgrade = Upgrade::prepare(&route, &mut self.request, self.tls, stages, secrets);
        let mut upgrade = upgrade.map_err(|cause| self.stopped(cause))?;
        let lent = match lending {
            Some(lending) => {
                let lent = Box::pin(lending.lend(&mut self.request, Body { held: &mut held, upload, reply })).await;
                Some(lent.map_err(|cause| self.stopped(cause))?)
            }
            None => None,
        };
        self.learn();
        self.change = shared.change_by(&self.request);
        let sent = AuditContext {
            request: Some(&self.request),
            tls: self.tls,
            inspected_by: self.inspected_by,
            change: self.change,
            ..self.session.attempt(Some(&route.to))
        };
        let (mut upload, mut reply) = (Outbound::new(upload, held, &shared.buffers), Listing::new(reply, filter));
        let overdue = reply.overdue();
        let forward = Forward {
            shared,
            route: &route,
            tls: self.tls,
            request: &self.request,
            upgrade: upgrade.as_deref_mut(),
            status: &mut self.status,
            stall: STALL,
        };
        let forwarded = tokio::select! {
            biased;
            forwarded = lending::forward(forward, lent, &mut upload, &mut reply) => forwarded,
            cause = overdue => Err(cause),
            never = shared.record_if_slow(&sent, self.allowed_by.as_ref()) => match never {},
        };
        // Merely asking to switch protocols changes nothing, but whatever follows a switch may.
        if matches!(forwarded, Ok(Some(_))) && self.change.is_none() {
            self.change = shared.log.as_ref().map(weir_audit::AuditLog::new_change);
        }
        match (forwarded.map_err(|cause| reply.blame(cause, &mut self.status)), terms) {
            (Ok(None), _) => Ok(Ending::Complete),
            (Ok(Some(upstream)), Some(terms)) => Ok(Ending::Switched(route, Box::new(upstream), upgrade, terms)),
            (Ok(Some(upstream)), None) => Ok(Ending::Relay(route, Box::new(upstream))),
            (Err(cause), _) => Err(self.stopped(cause)),
        }
    }
}
