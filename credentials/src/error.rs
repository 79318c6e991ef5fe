//! The crate's errors, both for loading credentials and for using them in a request.
//!
//! The errors of a request are `Copy` and have no text fields, so they cannot contain a secret or
//! anything that a peer wrote. In their messages, "it" is the request.
//!
//! The sandbox has a placeholder instead of each secret. A provider supplies the secrets, and binds
//! each to the hosts, ports and paths that it may be sent to.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;

use weir_l7::http::HttpError;
use weir_limits::Exceeded;
use weir_limits::policy::FILE_BYTES;
use weir_net::{DestinationError, DialError, TransportError};
use weir_policy::Diagnostic;
use weir_secrets::SecretReadError;

/// The reason why a request is rejected, or why its response is not forwarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum CredentialError {
    #[error("it needs a secret that is not bound to this host, port and path")]
    NotBound,
    #[error(
        "it holds a placeholder somewhere other than where the provider's profile puts that secret"
    )]
    Misplaced,
    #[error(
        "AWS keys are never injected, and are used only on an endpoint with `credential_signing`"
    )]
    SigningKeyOnly,
    #[error("a secret is never sent without TLS to a public address or to port 443")]
    Cleartext,
    #[error(
        "a secret is bound here, and the endpoint has neither rules nor `allow_uninspected_credentials`"
    )]
    UninspectedEndpoint,
    #[error("a secret is bound here, so a binary message needs `allow_uninspected_credentials`")]
    BinaryMessage,
    #[error("it holds a placeholder that no attached provider gave out")]
    UnknownPlaceholder,
    #[error(
        "it needs a secret that weir can no longer read; the reason is on weir's standard error"
    )]
    UnreadableSecret,
    #[error(
        "it holds a placeholder where no secret is injected: \
         a name, an encoded header, or a body that is not text"
    )]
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

/// The reason why an OAuth token could not be obtained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum TokenError {
    #[error(transparent)]
    Limit(#[from] Exceeded),
    #[error("for the token endpoint, {0}")]
    Address(#[from] DestinationError),
    #[error("for the token endpoint, {0}")]
    Dial(#[from] DialError),
    #[error("the token endpoint has no TLS and a public address")]
    Cleartext,
    #[error("the token endpoint answered with status {0}")]
    Status(u16),
    #[error("the token endpoint's reply is not JSON with a usable `access_token`")]
    Malformed,
    #[error("the SPIFFE Workload API cannot be reached: {0}")]
    WorkloadApi(ErrorKind),
    #[error("the SPIFFE Workload API gave no JWT-SVID")]
    NoIdentity,
    #[error("the refresh token cannot be kept in the state directory: {0}")]
    Store(ErrorKind),
    #[error("the saved refresh token is damaged, or from a later version of weir")]
    InvalidSavedToken,
}

impl From<HttpError> for TokenError {
    fn from(error: HttpError) -> Self {
        match error {
            HttpError::Limit(exceeded) => Self::Limit(exceeded),
            _ => Self::Malformed,
        }
    }
}

impl From<TransportError> for TokenError {
    fn from(error: TransportError) -> Self {
        match error {
            TransportError::Limit(exceeded) => Self::Limit(exceeded),
            TransportError::Io(kind) => Self::Dial(DialError::Io(kind)),
            TransportError::Tls(error) => Self::Dial(DialError::Tls(error)),
        }
    }
}

/// The reason why a request cannot be signed with AWS SigV4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum SigningError {
    #[error("no attached provider has AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")]
    NoKeys,
    #[error(
        "neither the host nor the client's signature names a region; \
         set `signing_region` on the endpoint"
    )]
    NoRegion,
    #[error(
        "each chunk of its body has a signature of its own; have the client send an unsigned payload"
    )]
    SignedChunks,
    #[error(
        "`sigv4:body` hashes the body, which must have a Content-Length and not be `aws-chunked`"
    )]
    Chunked,
    #[error("its target or one of its fields has no form that can be signed")]
    Malformed,
}

/// The reason why inference.local does not serve a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum InferenceError {
    #[error("inference.local has no routes")]
    NoRoutes,
    #[error("inference.local does not serve this method and path")]
    UnsupportedPath,
    #[error("no route of inference.local has the protocol `{0}`")]
    UnsupportedProtocol(&'static str),
    #[error("the body is not a plain JSON object, so the route's model cannot be set")]
    InvalidBody,
}

/// The reason why providers or inference routes cannot be loaded. It may contain names that the
/// operator wrote, but never a secret.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum SetupError {
    #[error("provider `{name}`: {source}")]
    Provider {
        name: String,
        source: Box<SetupError>,
    },
    #[error("inference route `{name}`: {source}")]
    Route {
        name: String,
        source: Box<SetupError>,
    },
    #[error("{}", one_per_line(.0))]
    InvalidProfile(Vec<Diagnostic>),
    #[error("there is no profile `{name}`; name a profile's file, or one of {built_in}")]
    UnknownProfile { name: String, built_in: String },
    #[error("cannot read the profile {}: {source}", path.display())]
    UnreadableProfile { path: PathBuf, source: io::Error },
    #[error("cannot read the profile {}: {source} ({})", path.display(), FILE_BYTES.id())]
    ProfileTooLarge { path: PathBuf, source: io::Error },
    #[error("another has the same name")]
    DuplicateName,
    #[error("more than one [[provider]] has this profile; name one of them")]
    AmbiguousProfile,
    #[error(
        "the variable {variable} is also set by the provider `{other_provider}`; attach only one of them"
    )]
    DuplicateVariable {
        variable: String,
        other_provider: String,
    },
    #[error("`{name}` is not in the profile, or is given twice; the profile has {known}")]
    UnknownCredential { name: String, known: String },
    #[error("cannot read {description}: {source}")]
    UnreadableSecret {
        description: String,
        source: SourceError,
    },
    #[error("there is no secret: set {variables}, or give its source under `credentials`")]
    MissingSecret { variables: String },
    #[error(
        "weir does not run the strategy `{strategy}`: set {variables}, \
         or give it a source, such as a `command`"
    )]
    UnsupportedStrategy {
        strategy: &'static str,
        variables: String,
    },
    #[error("`{strategy}` needs `material.{name}`")]
    MissingMaterial {
        strategy: &'static str,
        name: String,
    },
    #[error(
        "`material.{0}` is not used; the strategies take client_id, client_secret and refresh_token"
    )]
    UnknownMaterial(String),
    #[error(
        "a token endpoint is an https:// URL, or http:// to loopback or to a cluster's `.svc` name"
    )]
    InvalidTokenUrl,
    #[error(
        "a token grant needs `workload_api = \"unix:///PATH\"`, or SPIFFE_ENDPOINT_SOCKET in that form"
    )]
    MissingWorkloadApi,
    #[error("a refresh token needs a state directory: set WEIR_STATE_DIR or HOME")]
    NoStateDir,
    #[error("`credential_binding` on line {line} of the policy names it, but it is not attached")]
    NotAttached { line: u32 },
    #[error(
        "`credential_binding` on line {line} of the policy names it, \
         but its profile has endpoints of its own"
    )]
    AlreadyBound { line: u32 },
    #[error(
        "its secret is bound to the endpoint on line {line} of `{entry}`, which has no rules; \
         add `protocol: rest`, or `allow_uninspected_credentials: true`"
    )]
    UninspectedEndpoint { entry: String, line: u32 },
    #[error(
        "{variable} must be an http:// or https:// URL with a plain path, \
         and without a login or a query"
    )]
    InvalidBaseUrl { variable: String },
    #[error(
        "{variable} names loopback, which inside a sandbox is the sandbox's own; \
         pin a name to 127.0.0.1 under [network.hosts] in the operator file, \
         and use that name in {variable}"
    )]
    LoopbackBaseUrl { variable: String },
    #[error("`endpoint` is an http:// or https:// URL without a query")]
    InvalidEndpoint,
    #[error("`model` is empty, or cannot stand in a Bedrock path")]
    InvalidModel,
    #[error("`protocols` takes one or more of {known}")]
    InvalidProtocols { known: String },
}

impl SetupError {
    /// Wraps this error with the name of the provider that it is about.
    pub(crate) fn for_provider(self, name: &str) -> Self {
        Self::Provider {
            name: name.into(),
            source: Box::new(self),
        }
    }

    /// Wraps this error with the name of the inference route that it is about.
    pub(crate) fn for_route(self, name: &str) -> Self {
        Self::Route {
            name: name.into(),
            source: Box::new(self),
        }
    }
}

fn one_per_line(diagnostics: &[Diagnostic]) -> String {
    diagnostics
        .iter()
        .map(|diagnostic| format!("\n{diagnostic}"))
        .collect()
}

/// The reason why a secret could not be read from its source.
#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    /// The variable or the file could not be read.
    #[error(transparent)]
    Read(#[from] SecretReadError),
    /// The command failed when it last ran. The error is shared by every load that uses that run's
    /// outcome.
    #[error(transparent)]
    Command(Arc<SecretReadError>),
    /// The [`FileCheck`](crate::FileCheck) rejected the secret's file.
    #[error(transparent)]
    RejectedFile(io::Error),
    /// The [`FileCheck`](crate::FileCheck) rejected a file that the command names.
    #[error("cannot use {}: {source}", path.display())]
    RejectedCommandFile {
        /// The file that was rejected.
        path: PathBuf,
        /// The reason that the check gave.
        source: io::Error,
    },
}
