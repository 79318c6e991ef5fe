//! This module checks the WebSocket opening handshake.
//!
//! The relay has to read the client's messages, so it lets the two peers negotiate only the
//! extension that it can decode, which is permessage-deflate.

#[cfg(test)]
mod tests;

use tungstenite::handshake::derive_accept_key;

use crate::http::Fields;

const EXTENSIONS_HEADER: &str = "Sec-WebSocket-Extensions";
const PROTOCOL_HEADER: &str = "Sec-WebSocket-Protocol";
const PERMESSAGE_DEFLATE: &[u8] = b"permessage-deflate";
/// With this parameter each message inflates by itself, so the relay keeps no window between
/// messages.
const CLIENT_NO_CONTEXT_TAKEOVER: &[u8] = b"client_no_context_takeover";
/// These are all the parameters that RFC 7692 defines.
const DEFLATE_PARAMETERS: [&[u8]; 4] = [
    CLIENT_NO_CONTEXT_TAKEOVER,
    b"server_no_context_takeover",
    b"client_max_window_bits",
    b"server_max_window_bits",
];
/// A key of 16 bytes has this many base64 digits before its padding.
const KEY_DIGITS: usize = 22;

/// What an upgrade request offered the server, kept so that the response can be checked against it.
#[derive(Debug)]
pub struct UpgradeOffer {
    /// The value of Sec-WebSocket-Accept that the server must send.
    accept_key: String,
    offers_deflate: bool,
}

/// The reason why an upgrade request or its response is rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum HandshakeError {
    #[error(
        "a WebSocket upgrade needs one Sec-WebSocket-Key of 16 bytes, and \
         Sec-WebSocket-Version 13"
    )]
    Request,
    #[error("Sec-WebSocket-Accept does not answer the client's key")]
    AcceptKey,
    #[error("Sec-WebSocket-Protocol names a subprotocol that was not offered")]
    Subprotocol,
    #[error("Sec-WebSocket-Extensions names an extension or terms that were not offered")]
    Extension,
}

impl UpgradeOffer {
    /// Checks the headers of an upgrade request, and removes from them the extensions that the
    /// relay cannot decode.
    pub fn from_request(request: &mut Fields) -> Result<Self, HandshakeError> {
        let key =
            exactly_one(request.get_all("Sec-WebSocket-Key")).ok_or(HandshakeError::Request)?;
        let version = exactly_one(request.get_all("Sec-WebSocket-Version"));
        if !is_valid_key(key) || version != Some(b"13") {
            return Err(HandshakeError::Request);
        }
        let accept_key = derive_accept_key(key);

        let deflate_offers: Vec<_> = request
            .list(EXTENSIONS_HEADER)
            .filter(|offer| is_deflate(offer))
            .collect();
        let offers_deflate = !deflate_offers.is_empty();
        if !offers_deflate {
            request.remove(EXTENSIONS_HEADER);
        } else if deflate_offers.len() < request.list(EXTENSIONS_HEADER).count() {
            let kept = deflate_offers.join(&b", "[..]);
            request
                .set(EXTENSIONS_HEADER, &kept)
                .map_err(|_| HandshakeError::Request)?;
        }
        Ok(Self {
            accept_key,
            offers_deflate,
        })
    }

    /// Checks the headers of the 101 response to `request`, and returns whether permessage-deflate
    /// was negotiated.
    ///
    /// If it was, `response` is changed so that it asks the client to compress each message by
    /// itself.
    pub fn check_response(
        &self,
        request: &Fields,
        response: &mut Fields,
    ) -> Result<bool, HandshakeError> {
        if exactly_one(response.get_all("Sec-WebSocket-Accept")) != Some(self.accept_key.as_bytes())
        {
            return Err(HandshakeError::AcceptKey);
        }

        let has_subprotocol = response.list(PROTOCOL_HEADER).next().is_some();
        let was_offered = |selected| {
            request
                .list(PROTOCOL_HEADER)
                .any(|offered| offered == selected)
        };
        if has_subprotocol && !exactly_one(response.list(PROTOCOL_HEADER)).is_some_and(was_offered)
        {
            return Err(HandshakeError::Subprotocol);
        }

        if response.list(EXTENSIONS_HEADER).next().is_none() {
            return Ok(false);
        }
        let extension =
            exactly_one(response.list(EXTENSIONS_HEADER)).ok_or(HandshakeError::Extension)?;
        if !self.offers_deflate || !is_deflate(extension) {
            return Err(HandshakeError::Extension);
        }

        // RFC 7692 lets a response ask this of any client, and the server can read the result
        // whatever it expected.
        if !split_extension(extension)
            .any(|parameter| parameter.eq_ignore_ascii_case(CLIENT_NO_CONTEXT_TAKEOVER))
        {
            let amended = [extension, CLIENT_NO_CONTEXT_TAKEOVER].join(&b"; "[..]);
            response
                .set(EXTENSIONS_HEADER, &amended)
                .map_err(|_| HandshakeError::Extension)?;
        }
        Ok(true)
    }
}

/// Returns whether `key` is 16 bytes in base64.
fn is_valid_key(key: &[u8]) -> bool {
    let is_base64_digit = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/');
    key.strip_suffix(b"==")
        .is_some_and(|digits| digits.len() == KEY_DIGITS && digits.iter().all(is_base64_digit))
}

/// Returns whether `extension` is permessage-deflate, with no parameters but those of RFC 7692.
fn is_deflate(extension: &[u8]) -> bool {
    let is_known = |parameter: &[u8]| {
        let name = parameter
            .split(|byte| *byte == b'=')
            .next()
            .unwrap_or_default()
            .trim_ascii();
        DEFLATE_PARAMETERS
            .iter()
            .any(|known| name.eq_ignore_ascii_case(known))
    };
    let mut parts = split_extension(extension);
    parts
        .next()
        .is_some_and(|name| name.eq_ignore_ascii_case(PERMESSAGE_DEFLATE))
        && parts.all(is_known)
}

/// Yields an extension's name, and then each of its parameters.
fn split_extension(extension: &[u8]) -> impl Iterator<Item = &[u8]> {
    extension
        .split(|byte| *byte == b';')
        .map(<[u8]>::trim_ascii)
}

/// Returns the only item, or `None` if there are none or several.
fn exactly_one<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    match (items.next(), items.next()) {
        (Some(item), None) => Some(item),
        _ => None,
    }
}
