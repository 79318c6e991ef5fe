//! Choosing the upstream connection for a request, and the version of HTTP on it.
//!
//! HTTP/1.1 is preferred whatever the client speaks: its connections are pooled, and TCP sizes their windows with no
//! memory of ours. HTTP/2 is offered where the request may need it, and used where the origin speaks nothing else.

use std::sync::Arc;

use weir_l7::http::Framing;
use weir_limits::Deadline;
use weir_limits::egress::{ALPN_PROBE, CONNECT};
use weir_net::{AlpnOffer, DialError, OriginProtocol, TlsError, Upstream};

use super::Forward;
use crate::links::{Multiplexed, Speaks};
use crate::refusal::ErrorKind;

#[expect(clippy::large_enum_variant, reason = "it lives for a moment, and a box would cost every request")]
pub(super) enum Link {
    Http1(Upstream),
    Http2(Arc<Multiplexed>),
}

impl Link {
    /// Whether HTTP/1.1 is only a guess, because the origin chose nothing when ALPN offered it.
    pub(super) fn is_guess(&self) -> bool {
        matches!(self, Self::Http1(upstream) if upstream.is_protocol_unknown())
    }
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
        own.or_else(|| self.shared.network.take_idle(&self.route.destination, self.tls)).map(Link::Http1)
    }

    pub(super) async fn new_link(&self) -> Result<Link, ErrorKind> {
        let known = self.shared.network.origin_protocol(&self.route.to).filter(|_| self.tls);
        let needs_http2 = known == Some(OriginProtocol::Http2) && !self.request.websocket;
        if (needs_http2 || self.wants_http2())
            && let Some(link) = self.negotiate().await?
        {
            return Ok(link);
        }
        let refused = match self.connect(AlpnOffer::Http1).await {
            Err(refused @ DialError::Tls(TlsError::NoCommonProtocol)) if !self.request.websocket => refused,
            Ok(upstream) if upstream.is_protocol_unknown() && known.is_none() && !self.may_resend() => {
                return self.confirm_http1(upstream).await;
            }
            connected => return Ok(Link::Http1(connected?)),
        };
        self.negotiate().await?.ok_or(refused.into())
    }

    /// Whether the request can be sent a second time, if the first gets no answer.
    pub(super) fn may_resend(&self) -> bool {
        self.request.framing.is_empty() && self.request.method.is_idempotent()
    }

    /// Offers HTTP/2 to an origin that hung up on a guess of HTTP/1.1, and gives the connection if it accepts.
    pub(super) async fn http2_after_guess(&self) -> Option<Link> {
        if self.request.websocket {
            return None;
        }
        let link @ Link::Http2(_) = self.negotiate().await.ok()?? else { return None };
        self.shared.network.set_origin_protocol(&self.route.to, OriginProtocol::Http2);
        Some(link)
    }

    /// Finds out what an origin speaks before it is sent a request that can't be sent twice.
    ///
    /// An origin that chooses nothing through ALPN either predates it, or speaks only HTTP/2 and is about to hang up.
    /// A second connection that offers both tells them apart. A server that takes one connection at a time leaves
    /// that one waiting, so the wait is bounded.
    async fn confirm_http1(&self, mut first: Upstream) -> Result<Link, ErrorKind> {
        let probe = Deadline::total(&self.shared.limits, ALPN_PROBE).run(self.negotiate()).await;
        let link = match probe {
            Ok(Ok(Some(link @ Link::Http2(_)))) => link,
            _ if first.is_ready() => Link::Http1(first),
            Ok(Ok(Some(link))) => link,
            Ok(Err(cause)) => return Err(cause),
            Ok(Ok(None)) | Err(_) => self.negotiate().await?.unwrap_or(Link::Http1(first)),
        };
        let protocol = match link {
            Link::Http1(_) => OriginProtocol::Http1,
            Link::Http2(_) => OriginProtocol::Http2,
        };
        self.shared.network.set_origin_protocol(&self.route.to, protocol);
        Ok(link)
    }

    /// gRPC needs trailers, a body of unknown length may be half of a two-way stream, and a client that speaks
    /// HTTP/2 without TLS knows something about its origin.
    fn wants_http2(&self) -> bool {
        let request = self.request;
        (request.accepts_trailers && self.tls && !request.websocket)
            || (request.http2 && (request.framing == Framing::Chunked || !self.tls))
    }

    /// Offers HTTP/2. `None` if the origin is known to speak HTTP/1 alone.
    async fn negotiate(&self) -> Result<Option<Link>, ErrorKind> {
        let (links, limits) = (&self.route.links, &self.shared.limits);
        let _turn = Deadline::total(limits, CONNECT).run(links.negotiating.lock()).await.map_err(DialError::from)?;
        match links.speaks() {
            Speaks::Unknown => {}
            Speaks::Http1Only => return Ok(None),
            Speaks::Http2(shared) => return Ok(Some(Link::Http2(shared))),
        }
        let permit = self.shared.seats.http2().map_err(ErrorKind::Overloaded)?;
        let upstream = self.connect(AlpnOffer::Http1AndHttp2).await?;
        let (speaks, link) = if self.tls && !upstream.is_http2() {
            (Speaks::Http1Only, Some(Link::Http1(upstream)))
        } else {
            let awaits_certificate = upstream.awaits_client_certificate();
            match Multiplexed::start(upstream, permit, limits).await.map(Arc::new) {
                Ok(shared) => (Speaks::Http2(Arc::clone(&shared)), Some(Link::Http2(shared))),
                Err(broken) if awaits_certificate && broken.exceeded().is_none() => {
                    return Err(DialError::Tls(TlsError::ClientCertificate).into());
                }
                Err(broken) if self.tls => return Err(ErrorKind::Upstream(broken)),
                // Without TLS, trying is the only way to ask.
                Err(_) => (Speaks::Http1Only, None),
            }
        };
        links.set_speaks(speaks);
        Ok(link)
    }

    async fn connect(&self, offer: AlpnOffer) -> Result<Upstream, DialError> {
        let network = &self.shared.network;
        let plain = match self.route.links.take_quiet(|own| own.is_unused()) {
            Some(dialled) => dialled,
            None => network.dial(&self.route.destination).await?,
        };
        if self.tls { network.start_tls(plain, offer).await } else { Ok(plain) }
    }
}
