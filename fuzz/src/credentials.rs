//! Placeholders in a request, secrets in a reply, and profiles.

use std::path::Path;
use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use weir_credentials::{
    CredentialInputs, CredentialScope, Credentials, FrameRedactor, InferenceConfig, TokenCache, holds_placeholder,
};
use weir_l7::http::{Fields, Framing, HeadScanner, RequestHead, Response};
use weir_l7::{Authority, Target};
use weir_limits::{BufferPool, Settings};
use weir_net::{Network, NetworkConfig};
use weir_policy::{Policy, Profile};

use crate::{LIMITS, splits, within};

/// It overlaps itself, so that a match can begin inside a false start.
const SECRET: &str = "abab/abab+c";

static LENDER: LazyLock<(Arc<Credentials>, TokenCache)> = LazyLock::new(|| {
    let setup = CredentialInputs {
        providers: &[],
        provider_args: &["github".into()],
        inference: &InferenceConfig::default(),
        directory: Path::new(""),
        state_dir: None,
        environment: &|name| name.ends_with("_TOKEN").then(|| SECRET.into()),
        limits: &LIMITS,
    };
    let credentials = now(Credentials::load(&setup, &mut Policy::deny_all(&Settings::default()))).unwrap();
    let network = Network::new(NetworkConfig::default(), &BufferPool::new(&LIMITS));
    (Arc::new(credentials), TokenCache::new(Arc::new(network), &LIMITS))
});

/// Nothing here needs a token, so nothing waits.
fn now<T>(work: impl Future<Output = T>) -> T {
    let Poll::Ready(done) = pin!(work).poll(&mut Context::from_waker(Waker::noop())) else { panic!("it waited") };
    done
}

fn loan(host: &str) -> CredentialScope {
    let target = Target::parse(Bytes::from_static(b"/"), &LIMITS).unwrap();
    CredentialScope::new(&LENDER.0, &LENDER.1, &Authority::parse(host, Some(443)).unwrap(), &target, true)
}

fn count(text: &[u8]) -> usize {
    text.windows(SECRET.len()).filter(|window| *window == SECRET.as_bytes()).count()
}

/// No head goes on with a placeholder in it, and no host but the provider's gets its secret.
pub(crate) fn placeholders(input: &[u8]) {
    let parsed = RequestHead::parse(&mut HeadScanner::default(), input, &LIMITS);
    let Ok(Some((RequestHead::Request(request), length))) = parsed else { return };
    let (bound, other, body) = (loan("api.github.com"), loan("other.test"), &input[length..]);
    if let Ok(Some(sent)) = now(bound.inject_head(&request, false)) {
        assert!(!holds_placeholder(sent.target.as_str().as_bytes()));
        assert!(
            !sent.fields.iter().any(|(name, value)| holds_placeholder(name.as_bytes()) || holds_placeholder(value))
        );
    }
    assert!(now(other.inject_head(&request, false)).ok().flatten().is_none_or(|sent| sent == request));
    let _ = now(bound.inject_body(&request.fields, body));
    assert!(
        now(other.inject_body(&request.fields, body)).ok().flatten().is_none_or(|sent| count(&sent) <= count(body))
    );
}

/// As text, as gzip and as a server's frames.
pub(crate) fn echoes(input: &[u8]) {
    let loan = loan("api.github.com");
    for coding in ["identity", "gzip"] {
        let [whole, pieces] = splits(input).map(|ends| {
            let (mut fields, mut scrub, mut out) = (Fields::default(), loan.redactor(false).unwrap(), Vec::new());
            fields.append("Content-Encoding", coding.as_bytes()).unwrap();
            scrub.redact_head(&Response::new(200, fields, Framing::Chunked)).unwrap();
            for (start, end) in [0].iter().chain(&ends).zip(&ends) {
                let mut data = &input[*start..*end];
                while scrub.redact_body(&mut data, 512, &mut out, &LIMITS).ok()? {}
            }
            scrub.finish(&mut out).ok().map(|()| out)
        });
        assert!(whole == pieces && count(&whole.unwrap_or_default()) == 0);
    }
    for ends in splits(input) {
        let mut scrub = FrameRedactor::default();
        for (start, end) in [0].iter().chain(&ends).zip(&ends) {
            loan.redact_frames(&mut scrub, &input[*start..*end], &mut Vec::new());
        }
    }
}

pub(crate) fn profile(input: &[u8]) {
    let (Ok(text), settings) = (str::from_utf8(input), Settings::default()) else { return };
    let open = |profile| Policy::deny_all(&settings).add_provider("fuzz", &profile);
    if let Err(errors) = within(16 << 20, || Profile::parse("fuzz.yaml", text, &settings).and_then(open)) {
        assert!(!errors.is_empty());
        assert!(errors.iter().all(|error| !error.to_string().contains(|c: char| c.is_control() && c != '\n')));
    }
}
