//! The proxy: listeners, the one pipeline and the relays.
