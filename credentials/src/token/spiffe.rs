//! A client for `FetchJWTSVID`, the method of the SPIFFE Workload API that returns a JWT which
//! proves the workload's identity. A `token_grant` exchanges that JWT for an access token.

use std::error::Error;
use std::io;
use std::path::Path;

use http::uri::PathAndQuery;
use prost::Message;
use tonic::client::Grpc;
use tonic::metadata::MetadataValue;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request};
use tonic_prost::ProstCodec;
use weir_limits::Limits;
use weir_limits::credentials::TOKEN_REPLY_BYTES;

use crate::error::TokenError;
use crate::secret::Secret;

const FETCH_JWT_SVID: &str = "/SpiffeWorkloadAPI/FetchJWTSVID";
/// The size of the flag and the length in front of a gRPC message, which count towards
/// `tokens.reply_bytes`.
const GRPC_PREFIX_BYTES: usize = 5;

// These messages have only the fields of SPIFFE's workload.proto that weir uses.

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

/// Fetches a JWT-SVID of the workload's default identity for `audience`. The caller applies the
/// deadline.
pub(super) async fn fetch_jwt_svid(
    socket: &Path,
    audience: &str,
    limits: &Limits,
) -> Result<Secret, TokenError> {
    let channel = connect(socket, limits)
        .await
        .map_err(|error| connect_error(&error))?;
    let max_message_bytes = limits
        .size(TOKEN_REPLY_BYTES)
        .saturating_sub(GRPC_PREFIX_BYTES);
    let mut client = Grpc::new(channel).max_decoding_message_size(max_message_bytes);
    client
        .ready()
        .await
        .map_err(|error| connect_error(&error))?;

    let mut request = Request::new(JwtSvidRequest {
        audience: vec![audience.into()],
    });
    // The Workload API rejects a call without this header, which guards it against request forgery.
    request
        .metadata_mut()
        .insert("workload.spiffe.io", MetadataValue::from_static("true"));
    let codec = ProstCodec::<JwtSvidRequest, JwtSvidResponse>::default();
    let response = match client
        .unary(request, PathAndQuery::from_static(FETCH_JWT_SVID), codec)
        .await
    {
        Ok(response) => response.into_inner(),
        // tonic reports a message over the size limit with this code.
        Err(status) if status.code() == Code::OutOfRange => {
            return Err(limits.hit(TOKEN_REPLY_BYTES).into());
        }
        // The status is not kept, since its message is the server's text.
        Err(_) => return Err(TokenError::NoIdentity),
    };

    // The first SVID is the default identity.
    match response.svids.into_iter().next() {
        Some(JwtSvid { svid }) if !svid.is_empty() => Ok(Secret::new(svid)),
        _ => Err(TokenError::NoIdentity),
    }
}

/// Connects to the Unix socket. The response's headers and unread data are bounded by
/// `tokens.reply_bytes` too.
async fn connect(socket: &Path, limits: &Limits) -> Result<Channel, tonic::transport::Error> {
    let max_bytes = u32::try_from(limits.get(TOKEN_REPLY_BYTES)).unwrap_or(u32::MAX);
    Endpoint::from_shared(format!("unix://{}", socket.display()))?
        .http2_max_header_list_size(max_bytes)
        .initial_stream_window_size(max_bytes)
        .connect()
        .await
}

/// Converts a transport error, keeping the kind of the I/O error that caused it.
fn connect_error(error: &tonic::transport::Error) -> TokenError {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    match causes.find_map(|cause| cause.downcast_ref::<io::Error>()) {
        Some(cause) => TokenError::WorkloadApi(cause.kind()),
        None => TokenError::NoIdentity,
    }
}
