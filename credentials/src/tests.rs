//! Tests of the crate through its public interface. Each loads providers from the text of an
//! operator file, a profile and a policy, with the helpers in [`harness`].

mod harness;
mod inference;
mod injection;
mod loading;
mod mock_issuer;
mod profiles;
mod redaction;
mod signing;
mod spiffe;
mod tokens;
