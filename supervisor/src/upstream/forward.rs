//! Sending an allowed request to its origin and streaming the response back, both at once.

#[path = "http1.rs"]
mod http1;
#[path = "http2.rs"]
mod http2;
#[path = "connector.rs"]
mod link;

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use tokio::sync::SetOnce;
use weir_l7::http::{Fields, Framing, Request, Response};
use weir_limits::bodies::BODY_FORWARD;
use weir_limits::egress::STALL;
use weir_limits::http::{EOF_IDLE, HALF_CLOSED, RESPONSE_WAIT};
use weir_limits::{Deadline, IdleTimer, Limit, Limits};
use weir_net::{TransportError, Upstream};

use self::link::Link;
use crate::Shared;
use crate::body::{BodySink, BodySource, PumpError, RequestBody, ResponseWriter, pump};
use crate::refusal::{ErrorKind, StreamError};
use crate::route::Route;
use crate::websocket::Upgrade;

pub(crate) struct Forward<'a> {
    pub(crate) shared: &'a Shared,
    pub(crate) route: &'a Route,
    pub(crate) tls: bool,
    pub(crate) request: &'a Request,
    /// Set if what follows a 101 will be parsed.
    pub(crate) upgrade: Option<&'a mut Upgrade>,
    /// Set once the client has been sent the response's head.
    pub(crate) status: &'a mut Option<u16>,
    /// How long the response's body may be silent.
    pub(crate) stall: Limit,
}

/// What the two directions of an exchange know of each other.
struct Progress<'a> {
    limits: &'a Limits,
    silence: IdleTimer<'a>,
    /// Set when sending stops: whether the origin got the whole request.
    sent: SetOnce<bool>,
    /// Set when the client has closed its side.
    half_closed: SetOnce<()>,
    /// Set when the response has begun.
    responding: SetOnce<()>,
}

impl Forward<'_> {
    /// Gives the upstream connection back if it has switched to another protocol.
    pub(crate) async fn run(
        mut self,
        upload: &mut impl RequestBody,
        reply: &mut impl ResponseWriter,
    ) -> Result<Option<Upstream>, ErrorKind> {
        let (request, limits) = (self.request, &self.shared.limits);
        let mut kept = self.kept_link();
        loop {
            // The origin may have closed a waiting connection just as we took it.
            let may_repeat = kept.is_some() && self.may_resend();
            let link = match kept.take() {
                Some(link) => link,
                None => Box::pin(self.new_link()).await?,
            };
            let is_guess = link.is_guess() && self.may_resend();
            if request.expects_continue && !request.framing.is_empty() {
                reply
                    .interim(&Response::new(100, Fields::default(), Framing::None))
                    .await
                    .map_err(ErrorKind::Client)?;
            }
            let progress = Progress {
                limits,
                silence: IdleTimer::new(limits),
                sent: SetOnce::new(),
                half_closed: SetOnce::new(),
                responding: SetOnce::new(),
            };
            let outcome = match link {
                Link::Http1(upstream) => self.over_http1(upstream, upload, reply, &progress).await,
                Link::Http2(upstream) => {
                    Box::pin(self.over_http2(&upstream, upload, reply, &progress)).await.map(|()| None)
                }
            };
            let unanswered = matches!(outcome, Err(ErrorKind::Upstream(StreamError::Unanswered)));
            if unanswered && is_guess {
                kept = Box::pin(self.http2_after_guess()).await;
            }
            if !(unanswered && (may_repeat || kept.is_some())) {
                return outcome;
            }
        }
    }

    /// Passes a final response on, to its end.
    async fn respond(
        &mut self,
        mut response: Response,
        body: &mut impl BodySource,
        reply: &mut impl ResponseWriter,
        progress: &Progress<'_>,
    ) -> Result<(), ErrorKind> {
        // An origin may answer before it has the whole request. What the client sends next is then anyone's guess.
        response.connection_close = !progress.is_sent();
        reply.head(&response).map_err(ErrorKind::Client)?;
        *self.status = Some(response.status);
        let _ = progress.responding.set(());
        let idle =
            if response.framing == Framing::UntilClose && !response.is_streaming() { EOF_IDLE } else { self.stall };
        drop(response);
        pump(body, reply, &progress.silence, idle).await.map_err(|stopped| match stopped {
            PumpError::BodySource(broken) => ErrorKind::Upstream(broken),
            PumpError::BodySink(broken) => ErrorKind::Client(broken),
        })
    }
}

impl Progress<'_> {
    fn is_sent(&self) -> bool {
        self.sent.get() == Some(&true)
    }

    /// Sends the request, and then watches the client. It returns only to end the exchange.
    async fn send(&self, upload: &mut impl RequestBody, upstream: &mut impl BodySink) -> ErrorKind {
        let deadline = upload.is_held().then(|| Deadline::total(self.limits, BODY_FORWARD));
        let sending = pump(upload, upstream, &self.silence, STALL);
        let outcome = match deadline {
            Some(deadline) => deadline.run(sending).await.unwrap_or_else(|late| Err(PumpError::BodySink(late.into()))),
            None => sending.await,
        };
        let _ = self.sent.set(outcome.is_ok());
        match outcome {
            Ok(()) => {}
            Err(PumpError::BodySource(broken)) => return ErrorKind::Client(broken),
            Err(PumpError::BodySink(broken @ StreamError::Wire(TransportError::Limit(_)))) => {
                return ErrorKind::Upstream(broken);
            }
            // An origin that stops reading has often said why, and the client should hear it.
            Err(PumpError::BodySink(_)) => {
                upload.release();
                return std::future::pending().await;
            }
        }
        if let Err(broken) = upload.departure().await {
            return ErrorKind::Client(broken);
        }
        // A close and a half-close look alike. Until the response begins, probes tell them apart. After that, only
        // a body that keeps coming is worth the doubt.
        let _ = self.half_closed.set(());
        self.responding.wait().await;
        self.silence.reset();
        let Err(exceeded) = self.silence.run(HALF_CLOSED, std::future::pending::<Infallible>()).await;
        ErrorKind::Departed(exceeded)
    }

    /// Waits for a response to begin. The origin's time runs only once it has been sent all that it will get.
    async fn response<T>(
        &self,
        begins: impl Future<Output = T>,
        reply: &mut impl ResponseWriter,
    ) -> Result<T, ErrorKind> {
        let mut begins = pin!(begins);
        let mut in_time = pin!(async {
            tokio::select! {
                biased;
                begun = &mut begins => Ok(begun),
                _ = self.sent.wait() => Deadline::idle(self.limits, RESPONSE_WAIT).run(begins).await,
            }
        });
        let mut pause = Duration::ZERO;
        loop {
            let probe_is_due = async {
                self.half_closed.wait().await;
                tokio::time::sleep(pause).await;
            };
            tokio::select! {
                biased;
                begun = &mut in_time => return begun.map_err(|late| ErrorKind::Upstream(late.into())),
                () = probe_is_due => Box::pin(reply.probe()).await.map_err(ErrorKind::Client)?,
            }
            pause = self.limits.time(HALF_CLOSED);
        }
    }
}
