//! Credentials, tokens, signing and the corporate proxy.

rows! {
    after super::middleware::END;
}
