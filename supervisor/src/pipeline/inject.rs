//! This module does credential injection: it replaces placeholders with secrets, and signs requests
//! with SigV4.
//!
//! A placeholder is the text that the sandbox has instead of a secret. A secret is *bound* to the
//! destinations that it may be sent to.
//!
//! It is the last step before forwarding, and it works on a copy of the request that only the
//! upstream sees.

use std::sync::Arc;
use std::time::SystemTime;

use weir_credentials::{
    CredentialError, CredentialScope, Credentials, TokenCache, contains_placeholder, is_inference,
};
use weir_l7::http::Request;
use weir_limits::credentials::{BODY_BYTES, GROWTH_BYTES, SIGNED_BYTES};
use weir_net::Network;
use weir_policy::CredentialRules;

use super::inference::prepare_model_call;
use super::upstream_request::{BodyAccess, UpstreamRequest};
use crate::body::{BufferedBody, RequestBody, ResponseWriter};
use crate::error::ErrorKind;
use crate::relay::websocket::secrets::MessageSecrets;
use crate::resources::Resources;
use crate::routing::route::Route;

/// Injects credentials into requests.
pub(crate) struct Injector {
    pub(crate) tokens: Arc<TokenCache>,
    /// The network resolves the model endpoints behind inference.local.
    pub(crate) network: Arc<Network>,
}

/// The credential injection for one request.
pub(super) struct Injection<'a> {
    network: &'a Network,
    route: &'a Route,
    credentials: Arc<Credentials>,
    rules: CredentialRules<'a>,
    scope: Arc<CredentialScope>,
}

impl Injector {
    /// Plans the injection for a request. Returns `None` if credentials have nothing to do with it.
    pub(super) fn plan<'a>(
        &'a self,
        credentials: &Arc<Credentials>,
        route: &'a Route,
        request: &mut Request,
        tls: bool,
    ) -> Option<Box<Injection<'a>>> {
        let authority = &route.authority;
        let rules = route.grant.credential_rules(&request.target);
        let endpoint_opts_in =
            rules.rewrite_body || rules.rewrite_messages || rules.signing.is_some();
        if !(endpoint_opts_in
            || is_inference(authority)
            || credentials.applies_to(authority, request))
        {
            return None;
        }

        let is_safe = route.upstream(tls).is_safe_for_secrets();
        let scope = CredentialScope::new(
            credentials,
            &self.tokens,
            authority,
            &request.target,
            is_safe,
        );
        if request.websocket && scope.destination_has_secrets() {
            // The server's messages could not be redacted if they were compressed.
            request.fields.remove("Sec-WebSocket-Extensions");
        }
        let credentials = Arc::clone(credentials);
        Some(Box::new(Injection {
            network: &self.network,
            route,
            credentials,
            rules,
            scope: Arc::new(scope),
        }))
    }
}

impl Injection<'_> {
    /// Returns the handling of secrets for the messages after a WebSocket upgrade, or `None` if
    /// they need none.
    pub(super) fn message_secrets(&self) -> Option<MessageSecrets> {
        let destination_has_secrets = self.scope.destination_has_secrets();
        if !destination_has_secrets && !self.rules.rewrite_messages {
            return None;
        }
        // `--allow` cannot set `allow_uninspected_credentials`, and means that everything may pass.
        let rejects_binary = destination_has_secrets
            && !self.rules.allow_uninspected
            && self.route.grant.matches_policy_file();
        Some(MessageSecrets {
            scope: Arc::clone(&self.scope),
            injects: self.rules.rewrite_messages,
            rejects_binary,
        })
    }

    /// Builds the request that goes upstream. An error in the head is found before the client is
    /// asked for its body.
    pub(super) async fn apply(
        self: Box<Self>,
        resources: &Resources,
        request: &mut Request,
        mut body: BodyAccess<'_, impl RequestBody, impl ResponseWriter>,
    ) -> Result<Box<UpstreamRequest>, ErrorKind> {
        if is_inference(&self.route.authority) {
            return prepare_model_call(resources, self.network, &self.credentials, request, body)
                .await;
        }

        let mut signer = match self.rules.signing {
            Some(signing) => self.scope.signer(request, signing)?,
            None => None,
        };
        // An earlier step may have changed a body that it buffered, so the client's hash of it
        // cannot be trusted.
        if body.buffered.is_some()
            && let Some(signer) = &mut signer
        {
            signer.discard_client_hash();
        }

        let head = self
            .scope
            .inject_head(request, signer.is_some())
            .await?
            .unwrap_or_else(|| request.clone());
        let is_s3 = signer.as_ref().is_some_and(|signer| signer.is_s3());
        let mut upstream_request =
            UpstreamRequest::new(head, self.scope.redactor(is_s3), &resources.buffers)?;

        if signer.as_ref().is_some_and(|signer| signer.hashes_body()) {
            body.buffer(resources, request, SIGNED_BYTES).await?;
        } else if self.rules.rewrite_body
            && let Some(buffered) = body.buffer(resources, request, BODY_BYTES).await?
            && contains_placeholder(&buffered.bytes)
        {
            self.inject_body(resources, request, buffered).await?;
            // Injecting into the body may have fetched more tokens, and the upstream could echo
            // those too.
            let is_object_store = false;
            upstream_request.redactor = self.scope.redactor(is_object_store);
        }
        upstream_request.update_framing(request, body.buffered.as_ref());

        let Some(signer) = signer else {
            return Ok(upstream_request);
        };
        let limits = resources.limits.clone();
        let sign = move |bytes: &[u8]| {
            signer
                .sign(
                    &mut upstream_request.head,
                    bytes,
                    SystemTime::now(),
                    &limits,
                )
                .map(|()| upstream_request)
        };
        let signed = BufferedBody::compute(
            body.buffered,
            &resources.pools,
            &self.route.authority.host,
            sign,
        )
        .await?;
        Ok(signed.map_err(CredentialError::from)?)
    }

    async fn inject_body(
        &self,
        resources: &Resources,
        request: &Request,
        body: &mut BufferedBody,
    ) -> Result<(), ErrorKind> {
        let scratch_bytes = body.bytes.len() + resources.limits.size(GROWTH_BYTES);
        let scratch = resources
            .pools
            .scratch(scratch_bytes)
            .await
            .map_err(ErrorKind::Overloaded)?;
        if let Some(injected) = self.scope.inject_body(&request.fields, &body.bytes).await? {
            body.replace(injected, scratch);
        }
        Ok(())
    }
}
