//! Choosing the upstream connection for a request, and the version of HTTP on it.
//!
//! HTTP/1.1 is preferred whatever the client speaks: its connections are pooled, and TCP sizes their windows with no
//! memory of ours. HTTP/2 is offered where the request may need it, and used where the origin speaks nothing else.

use std::sync::Arc;

use weir_l7::http::Framing;
use weir_limits::Deadline;
use weir_limits::egress::CONNECT;
use weir_net::{DialError, Offer, TlsError, Upstream};

use super::Forward;
use crate::links::{Multiplexed, Speaks};
use crate::refusal::Cause;

#[expect(clippy::large_enum_variant, reason = "it lives for a moment, and a box would cost every request")]
pub(super) enum Link {
    Http1(Upstream),
    Http2(Arc<Multiplexed>),
}

impl Forward<'_> {
    /// A connection that is ready for this request now.
    pub(super) fn kept_link(&self) -> Option<Link> {
        let links = &self.route.links;
        match links.speaks() {
            Speaks::Http2(shared) if !self.request.websocket => return Some(Link::Http2(shared)),
            Speaks::Unknown if self.wants_http2() => return None,
            _ => {}
        }
        let own = links.take_quiet(|own| own.is_tls() == self.tls);
        own.or_else(|| self.shared.network.reuse(&self.route.destination, self.tls)).map(Link::Http1)
    }

    pub(super) async fn new_link(&self) -> Result<Link, Cause> {
        if self.wants_http2()
            && let Some(link) = self.negotiate().await?
        {
            return Ok(link);
        }
        let refused = match self.connect(Offer::Http1).await {
            Err(refused @ DialError::Tls(TlsError::NoCommonProtocol)) if !self.request.websocket => refused,
            connected => return Ok(Link::Http1(connected?)),
        };
        self.negotiate().await?.ok_or(refused.into())
    }

    /// gRPC needs trailers, a body of unknown length may be half of a two-way stream, and a client that speaks
    /// HTTP/2 without TLS knows something about its origin.
    fn wants_http2(&self) -> bool {
        let request = self.request;
        (request.accepts_trailers && self.tls && !request.websocket)
            || (request.http2 && (request.framing == Framing::Chunked || !self.tls))
    }

    /// Offers HTTP/2. `None` if the origin is known to speak HTTP/1 alone.
    async fn negotiate(&self) -> Result<Option<Link>, Cause> {
        let (links, limits) = (&self.route.links, &self.shared.limits);
        let _turn = Deadline::total(limits, CONNECT).run(links.negotiating.lock()).await.map_err(DialError::from)?;
        match links.speaks() {
            Speaks::Unknown => {}
            Speaks::Http1Only => return Ok(None),
            Speaks::Http2(shared) => return Ok(Some(Link::Http2(shared))),
        }
        let permit = self.shared.seats.http2().map_err(Cause::Overloaded)?;
        let upstream = self.connect(Offer::Both).await?;
        let (speaks, link) = if self.tls && !upstream.is_http2() {
            (Speaks::Http1Only, Some(Link::Http1(upstream)))
        } else {
            match Multiplexed::start(upstream.wire, permit, limits).await.map(Arc::new) {
                Ok(shared) => (Speaks::Http2(Arc::clone(&shared)), Some(Link::Http2(shared))),
                Err(broken) if self.tls => return Err(Cause::Upstream(broken)),
                // Without TLS, trying is the only way to ask.
                Err(_) => (Speaks::Http1Only, None),
            }
        };
        links.set_speaks(speaks);
        Ok(link)
    }

    async fn connect(&self, offer: Offer) -> Result<Upstream, DialError> {
        let network = &self.shared.network;
        let plain = match self.route.links.take_quiet(|own| own.is_unused()) {
            Some(dialled) => dialled,
            None => network.dial(&self.route.destination).await?,
        };
        if self.tls { network.secure(plain, offer).await } else { Ok(plain) }
    }
}
