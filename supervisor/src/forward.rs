//! Sending an allowed request to its origin and streaming the response back, both at once.

use tokio::sync::SetOnce;
use weir_l7::http::{Fields, Framing, HttpError, Request, Response};
use weir_limits::bodies::BODY_FORWARD;
use weir_limits::egress::{CLOSE, STALL};
use weir_limits::http::{EOF_IDLE, INTERIM_RESPONSES, RESPONSE_WAIT};
use weir_limits::{Deadline, Limits, Silence};
use weir_net::{Reader, Upstream, WireError};

use crate::body::{Reply, Sink, Stopped, Upload, pump};
use crate::http1::{Incoming, Outgoing, read_head};
use crate::refusal::{Broken, Cause};
use crate::route::Route;
use crate::websocket::Upgrade;
use crate::{Shared, lock};

pub(crate) struct Forward<'a> {
    pub(crate) shared: &'a Shared,
    pub(crate) route: &'a Route,
    pub(crate) tls: bool,
    pub(crate) request: &'a Request,
    /// Set if what follows a 101 will be parsed.
    pub(crate) upgrade: Option<&'a mut Upgrade>,
    /// Set once the client has been sent the response's head.
    pub(crate) status: &'a mut Option<u16>,
}

/// What the two directions of an exchange know of each other.
struct Progress<'a> {
    limits: &'a Limits,
    silence: Silence<'a>,
    /// Set when sending stops: whether the origin got the whole request.
    sent: SetOnce<bool>,
}

/// What the upstream connection is good for after an exchange.
enum Left {
    Reusable,
    /// It has been authenticated, or is about to be, as this client.
    Personal,
    Spent,
    Switched,
}

impl Forward<'_> {
    /// Gives the upstream connection back if it has switched to WebSocket.
    pub(crate) async fn run(
        mut self,
        upload: &mut impl Upload,
        reply: &mut impl Reply,
    ) -> Result<Option<Upstream>, Cause> {
        let network = &self.shared.network;
        let mut own = lock(&self.route.own_upstream).take().filter(|own| self.tls || !own.is_tls());
        own.take_if(|own| !own.wire.reader.is_quiet());
        let mut found = own.or_else(|| network.reuse(&self.route.destination, self.tls));
        let (mut upstream, left) = loop {
            // The origin may have closed a waiting connection just as we took it.
            let may_repeat = found.is_some() && self.request.framing.is_empty() && self.request.method.is_idempotent();
            let mut upstream = match found.take() {
                Some(ready) if ready.is_tls() == self.tls => ready,
                plain => Box::pin(self.connect(plain)).await?,
            };
            match self.exchange(&mut upstream, upload, reply).await {
                Ok(left) => break (upstream, left),
                Err(Cause::Upstream(Broken::Unanswered)) if may_repeat => {}
                Err(cause) => {
                    upstream.wire.abort();
                    return Err(cause);
                }
            }
        };
        match left {
            Left::Switched => return Ok(Some(upstream)),
            Left::Spent => return Ok(None),
            Left::Personal => upstream.make_personal(),
            Left::Reusable => {}
        }
        if let Some(personal) = network.keep(upstream) {
            *lock(&self.route.own_upstream) = Some(personal);
        }
        Ok(None)
    }

    async fn connect(&self, dialled: Option<Upstream>) -> Result<Upstream, Cause> {
        let network = &self.shared.network;
        let plain = match dialled {
            Some(dialled) => dialled,
            None => network.dial(&self.route.destination).await?,
        };
        Ok(if self.tls { network.secure(plain).await? } else { plain })
    }

    async fn exchange(
        &mut self,
        upstream: &mut Upstream,
        upload: &mut impl Upload,
        reply: &mut impl Reply,
    ) -> Result<Left, Cause> {
        let (request, limits) = (self.request, &self.shared.limits);
        if request.expects_continue && !request.framing.is_empty() {
            reply.interim(&Response::new(100, Fields::default(), Framing::None)).await.map_err(Cause::Client)?;
        }
        let wire = &mut upstream.wire;
        request.encode(wire.writer.staged());
        let mut outgoing = Outgoing::new(&mut wire.writer, request.framing);
        let progress = Progress { limits, silence: Silence::new(limits), sent: SetOnce::new() };
        tokio::select! {
            biased;
            cause = progress.send(upload, &mut outgoing) => Err(cause),
            left = self.receive(&mut wire.reader, reply, &progress) => left,
        }
    }

    async fn receive(
        &mut self,
        reader: &mut Reader,
        reply: &mut impl Reply,
        progress: &Progress<'_>,
    ) -> Result<Left, Cause> {
        let mut response = self.final_head(reader, reply, progress).await?;
        let switches = response.status == 101;
        if switches && !(response.websocket && self.request.websocket) {
            return Err(Cause::UnaskedSwitch);
        }
        if let Some(upgrade) = self.upgrade.as_mut().filter(|_| switches) {
            upgrade.accept(self.request, &response)?;
        }
        // An origin may answer before it has the whole request. What the client sends next is then anyone's guess.
        let origin_closes = std::mem::replace(&mut response.last, progress.sent.get() != Some(&true));
        reply.head(&response).map_err(Cause::Client)?;
        *self.status = Some(response.status);

        let idle = if response.framing == Framing::UntilClose && !response.is_stream() { EOF_IDLE } else { STALL };
        let personal = binds_connection(&self.request.fields, "authorization")
            || (response.status == 401 && binds_connection(&response.fields, "www-authenticate"));
        let mut body = Incoming::new(reader, response.framing);
        drop(response);
        pump(&mut body, reply, &progress.silence, idle).await.map_err(|stopped| match stopped {
            Stopped::Source(broken) => Cause::Upstream(broken),
            Stopped::Sink(broken) => Cause::Client(broken),
        })?;
        Ok(match body.finish() && !origin_closes && progress.sent.get() == Some(&true) {
            _ if switches => Left::Switched,
            true if personal => Left::Personal,
            true => Left::Reusable,
            false => Left::Spent,
        })
    }

    async fn final_head(
        &self,
        reader: &mut Reader,
        reply: &mut impl Reply,
        progress: &Progress<'_>,
    ) -> Result<Response, Cause> {
        let (method, limits) = (&self.request.method, progress.limits);
        let mut interims = 0;
        loop {
            if reader.bytes().is_empty() {
                progress.response_begins(reader).await.map_err(Cause::Upstream)?;
            }
            let response = read_head(reader, |scanner, bytes| Response::parse(scanner, bytes, method, limits)).await;
            let response = response.map_err(Cause::Upstream)?;
            if response.status >= 200 || response.status == 101 {
                return Ok(response);
            }
            interims += 1;
            limits.check(INTERIM_RESPONSES, interims).map_err(|exceeded| Cause::Upstream(exceeded.into()))?;
            // The client has had its 100 from us.
            if response.status != 100 {
                reply.interim(&response).await.map_err(Cause::Client)?;
            }
        }
    }
}

impl Progress<'_> {
    /// Sends the request, and then watches the client. It returns only to end the exchange.
    async fn send(&self, upload: &mut impl Upload, upstream: &mut impl Sink) -> Cause {
        let deadline = upload.is_held().then(|| Deadline::total(self.limits, BODY_FORWARD));
        let sending = pump(upload, upstream, &self.silence, STALL);
        let outcome = match deadline {
            Some(deadline) => deadline.run(sending).await.unwrap_or_else(|late| Err(Stopped::Sink(late.into()))),
            None => sending.await,
        };
        let _ = self.sent.set(outcome.is_ok());
        match outcome {
            Ok(()) => {}
            Err(Stopped::Source(broken)) => return Cause::Client(broken),
            Err(Stopped::Sink(broken @ Broken::Wire(WireError::Limit(_)))) => return Cause::Upstream(broken),
            // An origin that stops reading has often said why, and the client should hear it.
            Err(Stopped::Sink(_)) => return std::future::pending().await,
        }
        if let Err(broken) = upload.departure().await {
            return Cause::Client(broken);
        }
        // A close and a half-close look alike. Only a response that keeps coming is worth the doubt.
        let _ = self.silence.run(CLOSE, std::future::pending::<()>()).await;
        Cause::Client(HttpError::Truncated.into())
    }

    async fn response_begins(&self, reader: &mut Reader) -> Result<(), Broken> {
        let filled = tokio::select! {
            biased;
            filled = reader.fill() => filled,
            _ = self.sent.wait() => Deadline::idle(self.limits, RESPONSE_WAIT).run(reader.fill()).await?,
        };
        match filled {
            Ok(true) => Ok(()),
            Ok(false) | Err(WireError::Io(_)) => Err(Broken::Unanswered),
            Err(limit) => Err(limit.into()),
        }
    }
}

/// NTLM and Negotiate authenticate the connection, and not the request.
fn binds_connection(fields: &Fields, name: &str) -> bool {
    let mut schemes = fields.list(name).filter_map(|challenge| challenge.split(|byte| *byte == b' ').next());
    schemes.any(|scheme| scheme.eq_ignore_ascii_case(b"ntlm") || scheme.eq_ignore_ascii_case(b"negotiate"))
}
