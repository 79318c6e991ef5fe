//! AWS Signature Version 4, over a request that the sandbox signed with placeholders or not at all.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::hmac;
use weir_l7::http::{Fields, Framing, Request};
use weir_l7::{Host, Target};
use weir_limits::Limits;
use weir_policy::{SigningMode, SigningRules};
use weir_text::hex;
use zeroize::Zeroizing;

use crate::escape::{decode, encode, sha256};
use crate::provider::Provider;
use crate::secret::Secret;

pub(crate) const SESSION_TOKEN: &str = "AWS_SESSION_TOKEN";
pub(crate) const VARIABLES: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", SESSION_TOKEN];

const CONTENT_SHA256: &str = "x-amz-content-sha256";
const UNSIGNED: &str = "UNSIGNED-PAYLOAD";
/// `aws-chunked` with a checksum in its trailer. The marker is what tells S3 to take that framing off.
const STREAMED: &str = "STREAMING-UNSIGNED-PAYLOAD-TRAILER";
/// These go on unsigned, since something on the way may change them.
const VOLATILE: [&str; 6] =
    ["accept-encoding", "amz-sdk-invocation-id", "amz-sdk-request", "content-length", "user-agent", "x-amzn-trace-id"];

/// Why a request cannot be signed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum SigningError {
    #[error("no attached provider has AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")]
    NoKeys,
    #[error("neither the host nor the client's signature names a region; set `signing_region` on the endpoint")]
    NoRegion,
    #[error("each chunk of its body has a signature of its own; have the client send an unsigned payload")]
    SignedChunks,
    #[error("`sigv4:body` hashes the body, which must have a Content-Length and not be `aws-chunked`")]
    Chunked,
    #[error("its target or one of its fields has no form that can be signed")]
    Malformed,
}

pub(crate) struct Keys {
    id: Secret,
    secret: Secret,
    session: Option<Secret>,
}

/// All that one signature needs but the body and the time.
pub struct Signer {
    keys: Keys,
    service: String,
    region: String,
    payload: Payload,
}

/// What stands for the body in the signature.
enum Payload {
    /// A word that says that the body is unsigned.
    Unsigned(&'static str),
    /// The hash that the client gave. The origin refuses a body that does not have it.
    ClientHash(String),
    /// The hash of the body, which has to be held for it.
    OwnHash,
}

impl Keys {
    /// Gives `None` if one of the provider's keys could not be read.
    pub(crate) fn of(provider: &Provider) -> Option<Self> {
        let [id, secret, session] = VARIABLES.map(|variable| provider.fixed(variable).cloned());
        if session.is_none() && provider.credential(SESSION_TOKEN).is_some() {
            return None;
        }
        Some(Self { id: id?, secret: secret?, session })
    }
}

pub(crate) fn has_keys(provider: &Provider) -> bool {
    VARIABLES.iter().all(|&variable| variable == SESSION_TOKEN || provider.credential(variable).is_some())
}

pub(crate) fn unsign(fields: &mut Fields) {
    ["authorization", "x-amz-date", "x-amz-security-token", CONTENT_SHA256].iter().for_each(|name| fields.remove(name));
}

pub(crate) fn is_presigned(target: &Target) -> bool {
    target.query_pairs().flatten().any(|(name, _)| name == "X-Amz-Signature" || name == "AWSAccessKeyId")
}

impl Signer {
    pub(crate) fn new(
        keys: Keys,
        rules: SigningRules<'_>,
        request: &Request,
        host: &Host,
    ) -> Result<Self, SigningError> {
        let claimed = request.fields.get(CONTENT_SHA256);
        let (streamed, chunked) = (claimed == Some(STREAMED.as_bytes()), request.framing == Framing::Chunked);
        let payload = match (rules.mode, claimed) {
            (_, Some(claimed)) if claimed.starts_with(b"STREAMING-") && !streamed => {
                return Err(SigningError::SignedChunks);
            }
            (SigningMode::Body, _) if streamed || chunked => return Err(SigningError::Chunked),
            (SigningMode::Body, _) => Payload::OwnHash,
            _ if streamed => Payload::Unsigned(STREAMED),
            (SigningMode::NoBody, _) => Payload::Unsigned(UNSIGNED),
            (SigningMode::FollowClient, Some(claimed)) if claimed == UNSIGNED.as_bytes() => Payload::Unsigned(UNSIGNED),
            (SigningMode::FollowClient, Some(claimed)) => {
                client_hash(claimed).map_or(Payload::OwnHash, Payload::ClientHash)
            }
            (SigningMode::FollowClient, None) if chunked => Payload::Unsigned(UNSIGNED),
            (SigningMode::FollowClient, None) => Payload::OwnHash,
        };
        let host = host.as_str();
        let region = rules.region.or(region(host)).or(client_region(&request.fields)).or(default_region(host));
        Ok(Self { keys, service: rules.service.into(), region: region.ok_or(SigningError::NoRegion)?.into(), payload })
    }

    /// Sets the client's own hash aside, for a body that middleware may have changed.
    pub fn discard_client_hash(&mut self) {
        if matches!(self.payload, Payload::ClientHash(_)) {
            self.payload = Payload::OwnHash;
        }
    }

    /// Whether [`Signer::sign`] has to be given the whole body.
    pub fn hashes_body(&self) -> bool {
        matches!(self.payload, Payload::OwnHash)
    }

    /// Whether the service is S3 or one of its relatives, which take a path as an object's key.
    pub fn is_s3(&self) -> bool {
        self.service == "s3" || self.service.starts_with("s3-") || self.service == "s3express"
    }

    /// Signs a request that has no signature.
    pub fn sign(
        &self,
        request: &mut Request,
        body: &[u8],
        now: SystemTime,
        limits: &Limits,
    ) -> Result<(), SigningError> {
        let time = timestamp(now);
        let payload = match &self.payload {
            Payload::Unsigned(marker) => (*marker).to_owned(),
            Payload::ClientHash(hash) => hash.clone(),
            Payload::OwnHash => sha256(body),
        };
        let session = self.keys.session.as_ref().map(|token| ("x-amz-security-token", token.expose()));
        for (name, value) in [("x-amz-date", &*time), (CONTENT_SHA256, &payload)].into_iter().chain(session) {
            request.fields.set(name, value.as_bytes()).map_err(|_| SigningError::Malformed)?;
        }
        request.target = self.in_one_spelling(&request.target, limits)?;
        let (names, headers) = canonical_headers(&request.fields);
        let (method, target) = (request.method.as_str(), &request.target);
        let path = if self.is_s3() { target.path().to_owned() } else { normalised(target.path()) };
        let canonical = format!("{method}\n{path}\n{}\n{headers}\n{names}\n{payload}", canonical_query(target));

        let parts = [&time[..8], &self.region, &self.service, "aws4_request"];
        let scope = parts.join("/");
        let signed = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", sha256(canonical.as_bytes()));
        let mac = |key: Zeroizing<Vec<u8>>, text: &str| {
            Zeroizing::new(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec())
        };
        let key = parts.into_iter().fold(Zeroizing::new([b"AWS4", self.keys.secret.expose().as_bytes()].concat()), mac);
        let (id, signature) = (self.keys.id.expose(), hex(&*mac(key, &signed)));
        let value = format!("AWS4-HMAC-SHA256 Credential={id}/{scope}, SignedHeaders={names}, Signature={signature}");
        request.fields.set("Authorization", value.as_bytes()).map_err(|_| SigningError::Malformed)
    }

    /// The target in the encoding that is signed, so that a server which encodes it again and one which does not
    /// arrive at the same. An SDK's target is in that form already. Dots and doubled slashes are part of an S3 key.
    fn in_one_spelling(&self, target: &Target, limits: &Limits) -> Result<Target, SigningError> {
        let again = |text: &str, form| encode(&decode(text.as_bytes(), form), b"");
        let mut text = match self.is_s3() {
            true => target.path().split('/').map(|segment| again(segment, false)).collect::<Vec<_>>().join("/"),
            false => target.path().to_owned(),
        };
        if let Some(query) = target.query() {
            let pair = |pair: &str| pair.splitn(2, '=').map(|part| again(part, true)).collect::<Vec<_>>().join("=");
            text = format!("{text}?{}", query.split('&').map(pair).collect::<Vec<_>>().join("&"));
        }
        Target::parse(text.into(), limits).map_err(|_| SigningError::Malformed)
    }
}

/// Every other service signs the path without empty and dot segments, and encoded a second time.
fn normalised(path: &str) -> String {
    let mut segments = Vec::new();
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(segments.pop()),
            _ => segments.push(encode(segment.as_bytes(), b"")),
        }
    }
    format!("/{}{}", segments.join("/"), if path.ends_with('/') && !segments.is_empty() { "/" } else { "" })
}

fn canonical_query(target: &Target) -> String {
    let pairs = target.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty());
    let mut pairs: Vec<_> = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, ""))).collect();
    pairs.sort_unstable();
    pairs.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join("&")
}

/// The names, and the lines.
fn canonical_headers(fields: &Fields) -> (String, String) {
    let mut sorted: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (name, value) in fields.iter() {
        let value = String::from_utf8_lossy(value).split_ascii_whitespace().collect::<Vec<_>>().join(" ");
        sorted.entry(name.to_ascii_lowercase()).or_default().push(value);
    }
    sorted.retain(|name, _| !VOLATILE.contains(&name.as_str()));
    let lines = sorted.iter().map(|(name, values)| format!("{name}:{}\n", values.join(","))).collect();
    (sorted.into_keys().collect::<Vec<_>>().join(";"), lines)
}

/// The client's own claim, if it is a SHA-256 as SigV4 writes one.
fn client_hash(claimed: &[u8]) -> Option<String> {
    let is_hash = claimed.len() == 64 && claimed.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    is_hash.then(|| String::from_utf8_lossy(claimed).into())
}

/// The region in the client's own signature, whose scope is `KEY/DATE/REGION/SERVICE/aws4_request`.
fn client_region(fields: &Fields) -> Option<&str> {
    let (scope, _) = str::from_utf8(fields.get("authorization")?).ok()?.split_once("/aws4_request")?;
    let region = scope.rsplit('/').nth(1)?;
    let is_plain = region.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    (is_plain && (1..=32).contains(&region.len())).then_some(region)
}

/// S3's global names stand for us-east-1, for a client that names no other region.
fn default_region(host: &str) -> Option<&'static str> {
    (host == "s3.amazonaws.com" || host.ends_with(".s3.amazonaws.com")).then_some("us-east-1")
}

pub(crate) fn region(host: &str) -> Option<&str> {
    let rest = host.strip_suffix(".amazonaws.com").or_else(|| host.strip_suffix(".amazonaws.com.cn"))?;
    let (_, label) = rest.strip_suffix(".dualstack").unwrap_or(rest).rsplit_once('.')?;
    label.split('-').skip(1).any(|part| part.starts_with(|c: char| c.is_ascii_digit())).then_some(label)
}

/// Such as `20130524T000000Z`.
pub(crate) fn timestamp(now: SystemTime) -> String {
    let seconds = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let (mut day, mut year, mut month) = (seconds / 86_400, 1970_u64, 1);
    loop {
        let is_leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let length = match month {
            2 => 28 + u64::from(is_leap),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if day < length {
            break;
        }
        (day, year, month) = (day - length, year + month / 12, month % 12 + 1);
    }
    format!("{year}{month:02}{:02}T{:02}{:02}{:02}Z", day + 1, seconds / 3600 % 24, seconds / 60 % 60, seconds % 60)
}
