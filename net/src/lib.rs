//! Reaching a destination: resolving, address classes, dialling, the pool, TLS and the CA.
