//! Random ids for the requests that are sent to middleware services, and for the JWTs that
//! authenticate them.

/// Returns a version 4 UUID. It needs to be unique but not unpredictable, so a fast generator is
/// enough.
pub(super) fn random_uuid() -> String {
    uuid::Builder::from_random_bytes(fastrand::u128(..).to_ne_bytes())
        .into_uuid()
        .to_string()
}
