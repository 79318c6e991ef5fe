//! One exchange with an HTTP/1 upstream.

use weir_l7::http::{Fields, Response};
use weir_limits::http::INTERIM_RESPONSES;
use weir_net::{BufferedReader, TransportError, Upstream};

use super::{Forward, Progress};
use crate::body::{RequestBody, ResponseWriter};
use crate::framing::http1::{Incoming, Outgoing, read_head};
use crate::refusal::{ErrorKind, StreamError};

/// What the connection is good for afterwards.
enum Left {
    Reusable,
    /// It has been authenticated, or is about to be, as this client.
    Personal,
    Spent,
    Switched,
}

impl Forward<'_> {
    pub(super) async fn over_http1(
        &mut self,
        mut upstream: Upstream,
        upload: &mut impl RequestBody,
        reply: &mut impl ResponseWriter,
        progress: &Progress<'_>,
    ) -> Result<Option<Upstream>, ErrorKind> {
        let wire = &mut upstream.stream;
        self.request.encode(wire.writer.staged());
        let mut outgoing = Outgoing::new(&mut wire.writer, self.request.framing);
        let left = tokio::select! {
            biased;
            cause = progress.send(upload, &mut outgoing) => Err(cause),
            left = self.receive(&mut wire.reader, reply, progress) => left,
        };
        match left {
            Ok(Left::Switched) => return Ok(Some(upstream)),
            Ok(Left::Spent) => return Ok(None),
            Ok(Left::Personal) => upstream.make_exclusive(),
            Ok(Left::Reusable) => {}
            Err(cause) => {
                upstream.stream.abort();
                return Err(cause);
            }
        }
        if let Some(personal) = self.shared.network.release(upstream) {
            self.route.links.put_own(personal);
        }
        Ok(None)
    }

    async fn receive(
        &mut self,
        reader: &mut BufferedReader,
        reply: &mut impl ResponseWriter,
        progress: &Progress<'_>,
    ) -> Result<Left, ErrorKind> {
        let mut response = self.final_head(reader, reply, progress).await?;
        let (switches, origin_closes) = (response.status == 101, response.connection_close);
        let was_offered = (response.websocket && self.request.websocket)
            || (response.upgrade.is_some() && self.request.upgrade.is_some() && progress.is_sent());
        if switches && !was_offered {
            return Err(ErrorKind::UnaskedSwitch);
        }
        if let Some(upgrade) = self.upgrade.as_mut().filter(|_| switches) {
            upgrade.accept(self.request, &mut response)?;
        }
        let personal = binds_connection(&self.request.fields, "authorization")
            || (response.status == 401 && binds_connection(&response.fields, "www-authenticate"));
        let mut body = Incoming::new(reader, response.framing);
        self.respond(response, &mut body, reply, progress).await?;
        Ok(match body.finish() && !origin_closes && progress.is_sent() {
            _ if switches => Left::Switched,
            true if personal => Left::Personal,
            true => Left::Reusable,
            false => Left::Spent,
        })
    }

    async fn final_head(
        &self,
        reader: &mut BufferedReader,
        reply: &mut impl ResponseWriter,
        progress: &Progress<'_>,
    ) -> Result<Response, ErrorKind> {
        let (method, limits) = (&self.request.method, progress.limits);
        let mut interims = 0;
        loop {
            if reader.bytes().is_empty() {
                match progress.response(reader.fill(), reply).await? {
                    Ok(true) => {}
                    Ok(false) | Err(TransportError::AsyncTransport(_)) => {
                        return Err(ErrorKind::Upstream(StreamError::Unanswered));
                    }
                    Err(limit) => return Err(ErrorKind::Upstream(limit.into())),
                }
            }
            let response = read_head(reader, |scanner, bytes| Response::parse(scanner, bytes, method, limits)).await;
            let response = response.map_err(ErrorKind::Upstream)?;
            if response.status >= 200 || response.status == 101 {
                return Ok(response);
            }
            interims += 1;
            limits.check(INTERIM_RESPONSES, interims).map_err(|exceeded| ErrorKind::Upstream(exceeded.into()))?;
            // The client has had its 100 from us.
            if response.status != 100 {
                reply.interim(&response).await.map_err(ErrorKind::Client)?;
            }
        }
    }
}

/// NTLM and Negotiate authenticate the connection, and not the request.
fn binds_connection(fields: &Fields, name: &str) -> bool {
    let mut schemes = fields.list(name).filter_map(|challenge| challenge.split(|byte| *byte == b' ').next());
    schemes.any(|scheme| scheme.eq_ignore_ascii_case(b"ntlm") || scheme.eq_ignore_ascii_case(b"negotiate"))
}
