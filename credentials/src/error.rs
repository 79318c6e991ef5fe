//! What goes wrong, at start-up and with a request.

use std::path::PathBuf;

use weir_limits::Exceeded;
use weir_policy::Diagnostic;

use crate::inference::InferenceError;
use crate::provider::profiles;
use crate::sigv4::SigningError;
use crate::token::TokenError;

/// Why a request is refused, or a reply is not passed on. It has no room for a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum CredentialError {
    #[error("it needs a secret that is not bound to this host, port and path")]
    NotBound,
    #[error("it holds a placeholder somewhere other than where the provider's profile puts that secret")]
    Misplaced,
    #[error("AWS keys are never swapped in, and are used only on an endpoint with `credential_signing`")]
    SigningKeyOnly,
    #[error("a secret is never sent without TLS to a public address or to port 443")]
    Cleartext,
    #[error("a secret is bound here, and the endpoint has neither rules nor `allow_uninspected_credentials`")]
    UninspectedEndpoint,
    #[error("a secret is bound here, so a binary message needs `allow_uninspected_credentials`")]
    BinaryMessage,
    #[error("it holds a placeholder that no attached provider gave out")]
    UnknownPlaceholder,
    #[error("it needs a secret that weir can no longer read; the reason is on weir's standard error")]
    UnreadableSecret,
    #[error("it holds a placeholder where none is swapped: a name, an encoded header, or a body that is not text")]
    UnsupportedLocation,
    #[error("the secret would change the shape of the path")]
    InvalidSubstitution,
    #[error("the reply is compressed in a way that cannot be checked for secrets")]
    UnsupportedEncoding,
    #[error("the reply is too large once decoded: {0}")]
    DecodedTooLarge(Exceeded),
    #[error(transparent)]
    Limit(#[from] Exceeded),
    #[error("no token was obtained: {0}")]
    Token(#[from] TokenError),
    #[error("it cannot be signed: {0}")]
    Signing(#[from] SigningError),
    #[error(transparent)]
    Inference(#[from] InferenceError),
}

/// Why providers or routes cannot be set up. Names in it are the operator's own, and never a secret.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum SetupError {
    #[error("provider `{0}`: {1}")]
    Provider(String, Box<SetupError>),
    #[error("inference route `{0}`: {1}")]
    Route(String, Box<SetupError>),
    #[error("{}", .0.iter().map(|diagnostic| format!("\n{diagnostic}")).collect::<String>())]
    Invalid(Vec<Diagnostic>),
    #[error("there is no profile `{0}`; name a profile's file, or one of {names}", names = profiles::names())]
    UnknownProfile(String),
    #[error("cannot read the profile {}: {}", .0.display(), .1)]
    UnreadableProfile(PathBuf, String),
    #[error("another has the same name")]
    Repeated,
    #[error("more than one [[provider]] has this profile; name one of them")]
    Ambiguous,
    #[error("the variable {0} is also set by the provider `{1}`; attach only one of them")]
    Shared(String, String),
    #[error("`{0}` is not in the profile, or is given twice; the profile has {1}")]
    UnknownCredential(String, String),
    #[error("cannot read {0}: {1}")]
    Source(String, String),
    #[error("there is no secret: set {0}, or give its source under `credentials`")]
    Missing(String),
    #[error("weir does not run the strategy `{1}`: set {0}, or give it a source, such as a `command`")]
    Strategy(String, &'static str),
    #[error("`{1}` needs `material.{0}`")]
    Material(String, &'static str),
    #[error("`material.{0}` is not used; the strategies take client_id, client_secret and refresh_token")]
    UnknownMaterial(String),
    #[error("a token endpoint is an https:// URL, or http:// to loopback or to a cluster's `.svc` name")]
    TokenUrl,
    #[error("a token grant needs `workload_api = \"unix:///PATH\"`, or SPIFFE_ENDPOINT_SOCKET in that form")]
    WorkloadApi,
    #[error("a refresh token needs a state directory: set WEIR_STATE_DIR or HOME")]
    NoStateDir,
    #[error("`credential_binding` on line {0} of the policy names it, but it is not attached")]
    NotAttached(u32),
    #[error("`credential_binding` on line {0} of the policy names it, but its profile has endpoints of its own")]
    AlreadyBound(u32),
    #[error(
        "its secret is bound to the endpoint on line {1} of `{0}`, which has no rules; \
         add `protocol: rest`, or `allow_uninspected_credentials: true`"
    )]
    Unguarded(String, u32),
    #[error("{0} must be an http:// or https:// URL with a plain path, and without a login or a query")]
    BaseUrl(String),
    #[error(
        "{0} names loopback, which inside a sandbox is the sandbox's own; pin a name to 127.0.0.1 under \
         [network.hosts] in the operator file, and use that name in {0}"
    )]
    LoopbackBaseUrl(String),
    #[error("`endpoint` is an http:// or https:// URL without a query")]
    Endpoint,
    #[error("`model` is empty, or cannot stand in a Bedrock path")]
    Model,
    #[error("`protocols` takes one or more of {0}")]
    Protocols(String),
}

/// For `map_err`: says which provider an error is about.
pub(crate) fn of(provider: &str) -> impl Fn(SetupError) -> SetupError {
    move |error| SetupError::Provider(provider.into(), Box::new(error))
}
