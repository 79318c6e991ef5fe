//! This module turns a request to inference.local into a call to the model that the operator has
//! configured.
//!
//! inference.local is a built-in host. A client calls it with no key, and an inference route in the
//! operator's configuration supplies the real endpoint, the key and the model's name.

use std::sync::Arc;

use weir_credentials::{CredentialError, Credentials};
use weir_l7::http::Request;
use weir_limits::credentials::{INFERENCE_CHUNKS, INFERENCE_REQUEST_BYTES};
use weir_net::Network;

use super::upstream_request::{BodyAccess, ModelCall, UpstreamRequest};
use crate::body::{BufferedBody, RequestBody, ResponseWriter};
use crate::error::{ErrorKind, ModelError};
use crate::resources::Resources;
use crate::upstream::connections::UpstreamConnections;

/// Picks the inference route for `request`, and builds the request for its model, with the route's
/// key and model name.
pub(super) async fn prepare_model_call(
    resources: &Resources,
    network: &Network,
    credentials: &Arc<Credentials>,
    request: &mut Request,
    mut body: BodyAccess<'_, impl RequestBody, impl ResponseWriter>,
) -> Result<Box<UpstreamRequest>, ErrorKind> {
    let Resources {
        limits,
        buffers,
        pools,
    } = resources;
    let call = credentials
        .route_inference(request)
        .map_err(CredentialError::from)?;
    let (authority, tls) = call.upstream();
    let destination = network.check_service(authority).await;
    let model = ModelCall {
        authority: authority.clone(),
        destination: destination.map_err(|error| ErrorKind::Model(ModelError::Address(error)))?,
        connections: UpstreamConnections::default(),
        tls,
        may_stream: call.may_stream(),
    };
    let head = call.upstream_head(request, model.target().is_safe_for_secrets())?;
    let mut upstream_request = UpstreamRequest::new(head, call.redactor(), buffers)?;
    upstream_request.model = Some(model);

    let buffered = body
        .buffer(resources, request, INFERENCE_REQUEST_BYTES)
        .await?;
    let body_length = buffered.map(|buffered| buffered.bytes.len());
    limits
        .check(INFERENCE_CHUNKS, body.source.chunk_count())
        .map_err(ErrorKind::client)?;

    if let Some(length) = body_length {
        let scratch = pools
            .scratch_for(&authority.host, call.scratch_bytes(length))
            .await;
        let scratch = scratch.map_err(ErrorKind::Overloaded)?;
        // `call` borrows the credentials and cannot move to a worker, so the job picks the route
        // again.
        let job_credentials = Arc::clone(credentials);
        let job_request = request.clone();
        let set_model = move |bytes: &[u8]| {
            let rewritten = job_credentials
                .route_inference(&job_request)
                .and_then(|call| call.rewrite_body(bytes));
            (rewritten, scratch)
        };
        let (rewritten, scratch) =
            BufferedBody::compute(body.buffered, pools, &authority.host, set_model).await?;
        if let Some(buffered) = body.buffered {
            if let Some(bytes) = rewritten.map_err(CredentialError::from)? {
                buffered.replace(bytes, scratch);
            }
            buffered.trailers = None;
        }
    }
    upstream_request.update_framing(request, body.buffered.as_ref());
    Ok(upstream_request)
}
