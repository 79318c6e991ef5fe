//! The one call of the SPIFFE Workload API that a token grant needs.

use std::path::Path;

use bytes::Bytes;
use prost::Message;
use tokio::net::UnixStream;
use weir_limits::Limits;
use weir_limits::credentials::TOKEN_REPLY_BYTES;

use super::TokenError;
use crate::secret::Secret;

/// In front of a gRPC message: whether it is compressed, and its length.
const PREFIX: usize = 5;

#[derive(Message)]
struct JwtSvidRequest {
    #[prost(string, repeated, tag = "1")]
    audience: Vec<String>,
}

#[derive(Message)]
#[prost(skip_debug)]
struct JwtSvidResponse {
    #[prost(message, repeated, tag = "1")]
    svids: Vec<JwtSvid>,
}

#[derive(Message)]
#[prost(skip_debug)]
struct JwtSvid {
    #[prost(string, tag = "2")]
    svid: String,
}

/// The workload's default identity, for `audience`. The caller supplies the deadline.
pub(super) async fn jwt_svid(socket: &Path, audience: &str, limits: &Limits) -> Result<Secret, TokenError> {
    let stream = UnixStream::connect(socket).await.map_err(|error| TokenError::WorkloadApi(error.kind()))?;
    let most = u32::try_from(limits.get(TOKEN_REPLY_BYTES)).unwrap_or(u32::MAX);
    let handshake = h2::client::Builder::new().enable_push(false).max_header_list_size(most).handshake(stream);
    let (sender, connection) = handshake.await.map_err(failed)?;
    let mut call = std::pin::pin!(call(sender, audience, limits));
    let reply = tokio::select! {
        reply = &mut call => reply?,
        // What arrived before the connection ended can still be read.
        _ = connection => call.await?,
    };
    let message = reply.get(PREFIX..).filter(|_| reply[0] == 0).and_then(|bytes| JwtSvidResponse::decode(bytes).ok());
    let first = message.and_then(|message| message.svids.into_iter().next()).filter(|first| !first.svid.is_empty());
    first.map(|first| Secret::new(first.svid)).ok_or(TokenError::NoIdentity)
}

async fn call(sender: h2::client::SendRequest<Bytes>, audience: &str, limits: &Limits) -> Result<Vec<u8>, TokenError> {
    let head = http::Request::post("http://localhost/SpiffeWorkloadAPI/FetchJWTSVID")
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .header("workload.spiffe.io", "true");
    let message = JwtSvidRequest { audience: vec![audience.into()] }.encode_to_vec();
    let length = u32::try_from(message.len()).map_err(failed)?.to_be_bytes();
    let mut sender = sender.ready().await.map_err(failed)?;
    let (response, mut stream) = sender.send_request(head.body(()).map_err(failed)?, false).map_err(failed)?;
    stream.send_data([&[0], &length[..], &message].concat().into(), true).map_err(failed)?;

    let (mut body, mut reply) = (response.await.map_err(failed)?.into_body(), Vec::new());
    while let Some(data) = body.data().await.transpose().map_err(failed)? {
        limits.check(TOKEN_REPLY_BYTES, reply.len() + data.len())?;
        reply.extend_from_slice(&data);
        body.flow_control().release_capacity(data.len()).map_err(failed)?;
    }
    let trailers = body.trailers().await.map_err(failed)?;
    let succeeded = trailers.is_some_and(|trailers| trailers.get("grpc-status").is_some_and(|status| status == "0"));
    succeeded.then_some(reply).ok_or(TokenError::NoIdentity)
}

fn failed<E>(_: E) -> TokenError {
    TokenError::NoIdentity
}
