//! Fuzz targets for `weir-credentials`: injection into requests, redaction of responses, and
//! provider profiles.

use std::path::Path;
use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use weir_credentials::{
    CredentialInputs, CredentialScope, Credentials, FrameRedactor, InferenceConfig, TokenCache,
    contains_placeholder,
};
use weir_l7::http::{Fields, Framing, HeadScanner, RequestHead, Response};
use weir_l7::{Authority, Target};
use weir_limits::{BufferPool, Settings};
use weir_net::{Network, NetworkConfig};
use weir_policy::{Policy, Profile};

use crate::{LIMITS, splits, within};

/// The secret overlaps itself, so that a real match can begin inside a partial one.
const SECRET: &str = "abab/abab+c";
/// A host that the secret is bound to.
const BOUND_HOST: &str = "api.github.com";
/// The most memory that loading a profile may take.
const MAX_PROFILE_MEMORY: usize = 16 << 20;

/// The built-in `github` provider, with [`SECRET`] as its token.
static CREDENTIALS: LazyLock<Arc<Credentials>> = LazyLock::new(|| {
    let inputs = CredentialInputs {
        providers: &[],
        provider_args: &["github".into()],
        inference: &InferenceConfig::default(),
        directory: Path::new(""),
        state_dir: None,
        environment: &|name| {
            if name.ends_with("_TOKEN") {
                Some(SECRET.into())
            } else {
                None
            }
        },
        limits: &LIMITS,
    };
    Arc::new(
        poll_once(Credentials::load(
            &inputs,
            &mut Policy::deny_all(&Settings::default()),
        ))
        .unwrap(),
    )
});

static TOKENS: LazyLock<TokenCache> = LazyLock::new(|| {
    let network = Network::new(NetworkConfig::default(), &BufferPool::new(&LIMITS));
    TokenCache::new(Arc::new(network), &LIMITS)
});

/// Runs a future that must not wait. Nothing here waits, because no credential needs a token to be
/// fetched.
fn poll_once<T>(future: impl Future<Output = T>) -> T {
    let Poll::Ready(output) = pin!(future).poll(&mut Context::from_waker(Waker::noop())) else {
        panic!("it waited")
    };
    output
}

fn scope_for(host: &str) -> CredentialScope {
    let target = Target::parse(Bytes::from_static(b"/"), &LIMITS).unwrap();
    CredentialScope::new(
        &CREDENTIALS,
        &TOKENS,
        &Authority::parse(host, Some(443)).unwrap(),
        &target,
        true,
    )
}

fn count_secrets(text: &[u8]) -> usize {
    text.windows(SECRET.len())
        .filter(|window| *window == SECRET.as_bytes())
        .count()
}

/// Cuts `input` into chunks that end at each of `ends`.
fn chunks<'a>(input: &'a [u8], ends: &[usize]) -> impl Iterator<Item = &'a [u8]> {
    let starts = [0].iter().chain(ends);
    starts.zip(ends).map(|(start, end)| &input[*start..*end])
}

/// Treats the input as a request. No head may be forwarded with a placeholder in it, and only the
/// provider's own hosts may be sent its secret.
pub(crate) fn placeholders(input: &[u8]) {
    let parsed = RequestHead::parse(&mut HeadScanner::default(), input, &LIMITS);
    let Ok(Some((RequestHead::Request(request), head_length))) = parsed else {
        return;
    };
    let body = &input[head_length..];

    let bound = scope_for(BOUND_HOST);
    if let Ok(Some(sent)) = poll_once(bound.inject_head(&request, false)) {
        assert!(!contains_placeholder(sent.target.as_str().as_bytes()));
        for (name, value) in sent.fields.iter() {
            assert!(!contains_placeholder(name.as_bytes()) && !contains_placeholder(value));
        }
    }
    // Any outcome is acceptable here, as long as there is no panic.
    let _ = poll_once(bound.inject_body(&request.fields, body));

    let unbound = scope_for("other.test");
    if let Ok(Some(sent)) = poll_once(unbound.inject_head(&request, false)) {
        assert!(sent == request);
    }
    if let Ok(Some(sent)) = poll_once(unbound.inject_body(&request.fields, body)) {
        assert!(count_secrets(&sent) <= count_secrets(body));
    }
}

/// Treats the input as a plain response body, as a gzip body, and as a WebSocket server's frames. A
/// redacted body must not contain the secret, and must not depend on how the input was split.
pub(crate) fn echoes(input: &[u8]) {
    let scope = scope_for(BOUND_HOST);
    for coding in ["identity", "gzip"] {
        let [unsplit, split] =
            splits(input).map(|ends| redact_body(&scope, coding, chunks(input, &ends)));
        assert!(unsplit == split);
        assert_eq!(count_secrets(&unsplit.unwrap_or_default()), 0);
    }

    for ends in splits(input) {
        let mut redactor = FrameRedactor::default();
        for chunk in chunks(input, &ends) {
            scope.redact_frames(&mut redactor, chunk, &mut Vec::new());
        }
    }
}

/// Returns the redacted body, or `None` if the body is rejected.
fn redact_body<'a>(
    scope: &CredentialScope,
    coding: &str,
    chunks: impl Iterator<Item = &'a [u8]>,
) -> Option<Vec<u8>> {
    let mut fields = Fields::default();
    fields
        .append("Content-Encoding", coding.as_bytes())
        .unwrap();
    let mut redactor = scope.redactor(false).unwrap();
    redactor
        .redact_head(&Response::new(200, fields, Framing::Chunked))
        .unwrap();

    let mut out = Vec::new();
    for mut chunk in chunks {
        while redactor
            .redact_body(&mut chunk, 512, &mut out, &LIMITS)
            .ok()?
        {}
    }
    redactor.finish(&mut out).ok()?;
    Some(out)
}

/// Treats the input as a profile. Loading it must take bounded memory, and its errors must be safe
/// to print.
pub(crate) fn profile(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else {
        return;
    };
    let settings = Settings::default();
    let load = || {
        let profile = Profile::parse("fuzz.yaml", text, &settings)?;
        Policy::deny_all(&settings).add_provider("fuzz", &profile)
    };
    if let Err(errors) = within(MAX_PROFILE_MEMORY, load) {
        assert!(!errors.is_empty());
        for error in errors {
            assert!(
                !error
                    .to_string()
                    .contains(|character: char| character.is_control() && character != '\n')
            );
        }
    }
}
