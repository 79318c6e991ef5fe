//! AWS Signature Version 4. The sandbox has only placeholders for the AWS keys, so weir discards
//! any signature that it made, and signs with the real keys.
//!
//! The `aws-sigv4` crate computes the signature. This module decides what is signed: the payload
//! hash, the [`region`], the headers, and the encoding of the target.

pub(crate) mod region;

use std::borrow::Cow;
use std::time::SystemTime;

use aws_lc_rs::digest::{SHA256, digest};
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningInstructions,
    SigningSettings, UriPathNormalizationMode,
};
use aws_sigv4::sign::v4::SigningParams;
use weir_l7::http::{Fields, Framing, Request};
use weir_l7::{Host, Target};
use weir_limits::Limits;
use weir_policy::{SigningMode, SigningRules};

use crate::error::SigningError;
use crate::escape;
use crate::provider::aws_keys::AwsKeys;

/// The header that carries the payload's hash, or a marker that says how the payload is sent.
const CONTENT_SHA256: &str = "x-amz-content-sha256";
const UNSIGNED_PAYLOAD: &[u8] = b"UNSIGNED-PAYLOAD";
/// The marker of an `aws-chunked` body with a checksum in its trailer. It tells S3 to remove that
/// framing.
const UNSIGNED_WITH_TRAILER: &[u8] = b"STREAMING-UNSIGNED-PAYLOAD-TRAILER";
const SHA256_HEX_DIGITS: usize = 64;

/// The headers that make up a signature.
const SIGNATURE_HEADERS: [&str; 4] = [
    "authorization",
    "x-amz-date",
    "x-amz-security-token",
    CONTENT_SHA256,
];

/// The headers that are not signed: the signature itself, and those that something on the way may
/// change.
const UNSIGNED_HEADERS: [&str; 7] = [
    "accept-encoding",
    "amz-sdk-invocation-id",
    "amz-sdk-request",
    "authorization",
    "content-length",
    "user-agent",
    "x-amzn-trace-id",
];

/// Signs one request. It has everything that the signature needs except the body and the time.
pub struct Signer {
    keys: AwsKeys,
    host: Host,
    service: String,
    region: String,
    payload: PayloadHash,
}

/// The value that represents the body in the signature.
enum PayloadHash {
    /// The body is not signed.
    Unsigned,
    /// The body is not signed, and is `aws-chunked` with a checksum in its trailer.
    UnsignedWithTrailer,
    /// The client's own hash is signed, so the body can stream. The server rejects a body that does
    /// not match it.
    FromClient(String),
    /// weir hashes the body, which must be buffered for that.
    Computed,
}

/// Removes the client's signature, which it could only have made with placeholders.
pub(crate) fn remove_signature(fields: &mut Fields) {
    for name in SIGNATURE_HEADERS {
        fields.remove(name);
    }
}

/// Returns whether `target` has a signature in its query, of version 4 or version 2.
pub(crate) fn is_presigned(target: &Target) -> bool {
    target
        .query_pairs()
        .flatten()
        .any(|(name, _)| name == "X-Amz-Signature" || name == "AWSAccessKeyId")
}

impl Signer {
    /// Prepares to sign `request`, which must still have the client's own signature headers.
    pub(crate) fn new(
        keys: AwsKeys,
        rules: SigningRules<'_>,
        request: &Request,
        host: &Host,
    ) -> Result<Self, SigningError> {
        let payload = PayloadHash::select(rules.mode, request)?;
        let region = region::select(rules.region, host.as_str(), &request.fields)
            .ok_or(SigningError::NoRegion)?;
        Ok(Self {
            keys,
            host: host.clone(),
            service: rules.service.into(),
            region: region.into(),
            payload,
        })
    }

    /// Makes the signer hash the body itself instead of trusting the client's hash, since
    /// middleware may have changed the body.
    pub fn discard_client_hash(&mut self) {
        if matches!(self.payload, PayloadHash::FromClient(_)) {
            self.payload = PayloadHash::Computed;
        }
    }

    /// Returns whether [`Signer::sign`] needs the whole body.
    pub fn hashes_body(&self) -> bool {
        matches!(self.payload, PayloadHash::Computed)
    }

    /// Returns whether the service is S3 or one of its variants, for which the path is an object's
    /// key.
    pub fn is_s3(&self) -> bool {
        self.service == "s3" || self.service.starts_with("s3-") || self.service == "s3express"
    }

    /// Adds the signature headers to `request`, and rewrites its target in the encoding that was
    /// signed. `body` is ignored unless [`Signer::hashes_body`] is true.
    pub fn sign(
        &self,
        request: &mut Request,
        body: &[u8],
        now: SystemTime,
        limits: &Limits,
    ) -> Result<(), SigningError> {
        request.target = self.reencode_target(&request.target, limits)?;
        // The crate's error is not kept, since it may quote the request.
        let instructions = self
            .compute_signature(request, body, now)
            .map_err(|_| SigningError::Malformed)?;
        for (name, value) in instructions.headers() {
            let name = if name == "authorization" {
                "Authorization"
            } else {
                name
            };
            request
                .fields
                .set(name, value.as_bytes())
                .map_err(|_| SigningError::Malformed)?;
        }
        Ok(())
    }

    fn compute_signature(
        &self,
        request: &Request,
        body: &[u8],
        now: SystemTime,
    ) -> Result<SigningInstructions, Box<dyn std::error::Error>> {
        let AwsKeys {
            access_key_id,
            secret_access_key,
            session_token,
        } = &self.keys;
        let session_token = session_token
            .as_ref()
            .map(|token| token.expose().to_owned());
        let expires_after = None;
        let provider_name = "weir";
        let identity = aws_credential_types::Credentials::new(
            access_key_id.expose(),
            secret_access_key.expose(),
            session_token,
            expires_after,
            provider_name,
        )
        .into();
        let params = SigningParams::builder()
            .identity(&identity)
            .region(&self.region)
            .name(&self.service)
            .time(now)
            .settings(self.settings())
            .build()?
            .into();

        let headers: Vec<_> = request
            .fields
            .iter()
            .map(|(name, value)| (name, String::from_utf8_lossy(value)))
            .collect();
        let signable = SignableRequest::new(
            request.method.as_str(),
            self.url_to_sign(&request.target),
            headers.iter().map(|(name, value)| (*name, value.as_ref())),
            self.payload.to_signable(body),
        )?;
        let (instructions, _signature) =
            aws_sigv4::http_request::sign(signable, &params)?.into_parts();
        Ok(instructions)
    }

    fn settings(&self) -> SigningSettings {
        let mut settings = SigningSettings::default();
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        settings.excluded_headers = Some(UNSIGNED_HEADERS.map(Cow::Borrowed).into());
        // `url_to_sign` does the second encoding, for the services that need it.
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        // Dots and doubled slashes are part of an S3 key.
        settings.uri_path_normalization_mode = if self.is_s3() {
            UriPathNormalizationMode::Disabled
        } else {
            UriPathNormalizationMode::Enabled
        };
        settings
    }

    /// Returns the URL to give to `aws-sigv4`.
    ///
    /// Every service but S3 signs the path encoded a second time. That is done here because the
    /// crate parses the URL before it encodes it, and would reject some characters that clients
    /// send. The host is there because the crate panics if neither the URL nor a header has one.
    fn url_to_sign(&self, target: &Target) -> String {
        let path = if self.is_s3() {
            Cow::Borrowed(target.path())
        } else {
            Cow::Owned(escape::percent_encode(
                target.path().as_bytes(),
                escape::PATH,
            ))
        };
        format!(
            "https://{}{path}?{}",
            self.host,
            target.query().unwrap_or_default()
        )
    }

    /// Returns the target with its query, and for S3 its path, in SigV4's canonical encoding. A
    /// server then arrives at the same signature whether or not it encodes the target again. An
    /// SDK's target is in that encoding already.
    fn reencode_target(&self, target: &Target, limits: &Limits) -> Result<Target, SigningError> {
        let mut text = if self.is_s3() {
            reencode_path(target.path())
        } else {
            target.path().to_owned()
        };
        if let Some(query) = target.query() {
            text.push('?');
            text.push_str(&reencode_query(query));
        }
        Target::parse(text.into(), limits).map_err(|_| SigningError::Malformed)
    }
}

impl PayloadHash {
    /// Chooses the payload hash from the endpoint's `credential_signing` and the client's
    /// `x-amz-content-sha256`.
    fn select(mode: SigningMode, request: &Request) -> Result<Self, SigningError> {
        let client_value = request.fields.get(CONTENT_SHA256);
        let has_trailer = client_value == Some(UNSIGNED_WITH_TRAILER);
        let is_chunked = request.framing == Framing::Chunked;
        if !has_trailer && client_value.is_some_and(|value| value.starts_with(b"STREAMING-")) {
            return Err(SigningError::SignedChunks);
        }

        Ok(match (mode, client_value) {
            (SigningMode::Body, _) if has_trailer || is_chunked => {
                return Err(SigningError::Chunked);
            }
            (SigningMode::Body, _) => Self::Computed,
            _ if has_trailer => Self::UnsignedWithTrailer,
            (SigningMode::NoBody, _) | (SigningMode::FollowClient, Some(UNSIGNED_PAYLOAD)) => {
                Self::Unsigned
            }
            (SigningMode::FollowClient, Some(value)) if is_sha256_hex(value) => {
                Self::FromClient(String::from_utf8_lossy(value).into())
            }
            (SigningMode::FollowClient, None) if is_chunked => Self::Unsigned,
            (SigningMode::FollowClient, _) => Self::Computed,
        })
    }

    fn to_signable(&self, body: &[u8]) -> SignableBody<'static> {
        match self {
            Self::Unsigned => SignableBody::UnsignedPayload,
            Self::UnsignedWithTrailer => SignableBody::StreamingUnsignedPayloadTrailer,
            Self::FromClient(hash) => SignableBody::Precomputed(hash.clone()),
            // The crate is never given the body, which it can be configured to log.
            Self::Computed => SignableBody::Precomputed(weir_text::hex(digest(&SHA256, body))),
        }
    }
}

fn is_sha256_hex(value: &[u8]) -> bool {
    value.len() == SHA256_HEX_DIGITS
        && value
            .iter()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

fn reencode_path(path: &str) -> String {
    let reencode = |segment: &str| {
        escape::percent_encode(
            &escape::percent_decode(segment.as_bytes()),
            escape::COMPONENT,
        )
    };
    path.split('/').map(reencode).collect::<Vec<_>>().join("/")
}

fn reencode_query(query: &str) -> String {
    let reencode = |part: &str| {
        escape::percent_encode(&escape::form_decode(part.as_bytes()), escape::COMPONENT)
    };
    let reencode_pair = |pair: &str| match pair.split_once('=') {
        Some((name, value)) => format!("{}={}", reencode(name), reencode(value)),
        None => reencode(pair),
    };
    query
        .split('&')
        .map(reencode_pair)
        .collect::<Vec<_>>()
        .join("&")
}
