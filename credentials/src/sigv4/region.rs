//! Chooses the AWS region that a request is signed for.

use weir_l7::http::Fields;

const MAX_REGION_BYTES: usize = 32;

/// Returns the first region that is known from: the policy's `signing_region`, the host name, the
/// client's own signature, and the default of S3's global endpoint.
pub(super) fn select<'a>(
    configured: Option<&'a str>,
    host: &'a str,
    fields: &'a Fields,
) -> Option<&'a str> {
    configured
        .or_else(|| from_host(host))
        .or_else(|| from_client_signature(fields))
        .or_else(|| global_default(host))
}

/// Returns the region in a host name such as `bucket.s3.eu-west-1.amazonaws.com`.
pub(crate) fn from_host(host: &str) -> Option<&str> {
    let name = host
        .strip_suffix(".amazonaws.com")
        .or_else(|| host.strip_suffix(".amazonaws.com.cn"))?;
    let name = name.strip_suffix(".dualstack").unwrap_or(name);
    let (_, label) = name.rsplit_once('.')?;
    // A region has a number after a hyphen, which tells it from the name of a service.
    let is_region = label
        .split('-')
        .skip(1)
        .any(|part| part.starts_with(|first: char| first.is_ascii_digit()));
    if is_region { Some(label) } else { None }
}

/// Returns the region in the client's own signature, whose scope is
/// `KEY/DATE/REGION/SERVICE/aws4_request`.
fn from_client_signature(fields: &Fields) -> Option<&str> {
    let authorization = str::from_utf8(fields.get("authorization")?).ok()?;
    let (scope, _) = authorization.split_once("/aws4_request")?;
    let region = scope.rsplit('/').nth(1)?;
    let is_valid = (1..=MAX_REGION_BYTES).contains(&region.len())
        && region
            .bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    if is_valid { Some(region) } else { None }
}

/// Returns us-east-1 for S3's global host names, which stand for that region.
fn global_default(host: &str) -> Option<&'static str> {
    if host == "s3.amazonaws.com" || host.ends_with(".s3.amazonaws.com") {
        Some("us-east-1")
    } else {
        None
    }
}
