//! The protobuf messages of weir's protocols, generated from the .proto files in this crate's
//! folder.
//!
//! gateway.proto is in the same folder, but `weir-gateway` compiles it, together with its gRPC
//! service.

/// The messages of `weir.control.v1`. A supervisor's control socket speaks it, and so does the
/// agent, which is weir's process inside a long-lived sandbox.
#[expect(missing_docs, reason = "control.proto is the documentation")]
pub mod control {
    include!(concat!(env!("OUT_DIR"), "/weir.control.v1.rs"));
}

/// The messages of `openshell.middleware.v1`, which middleware services use.
#[expect(missing_docs, reason = "middleware.proto is the documentation")]
#[expect(
    clippy::large_enum_variant,
    reason = "an event is encoded as soon as it is made"
)]
pub mod middleware {
    include!(concat!(env!("OUT_DIR"), "/openshell.middleware.v1.rs"));
}

#[cfg(test)]
mod tests;
