//! The `weir` binary, driven as its users drive it.

mod confinement;
mod policy;
mod terminal;
