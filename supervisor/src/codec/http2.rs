//! This module adapts the `h2` crate to the pipeline, and bounds the memory and time that an HTTP/2
//! peer can take.

pub(crate) mod heads;
pub(crate) mod paced;
pub(crate) mod recv;
pub(crate) mod send;
pub(crate) mod settings;
