//! Middleware.

rows! {
    after super::http2::END;
}
