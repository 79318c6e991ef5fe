//! The messages of weir's gRPC contracts, made from the .proto files beside this crate.

/// `weir.control.v1`.
#[expect(missing_docs, reason = "control.proto is the documentation")]
pub mod control {
    include!(concat!(env!("OUT_DIR"), "/weir.control.v1.rs"));
}

/// `openshell.middleware.v1`.
#[expect(missing_docs, reason = "middleware.proto is the documentation")]
#[expect(clippy::large_enum_variant, reason = "an event is encoded as soon as it is made")]
pub mod middleware {
    include!(concat!(env!("OUT_DIR"), "/openshell.middleware.v1.rs"));
}

#[cfg(test)]
mod tests;
