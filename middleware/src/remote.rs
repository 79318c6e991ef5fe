//! Stages that are gRPC services.

pub(crate) mod channel;
pub(crate) mod envelope;
pub(crate) mod grpc;
pub(crate) mod headers;
pub(crate) mod result;
pub(crate) mod service;
pub(crate) mod signing_key;
