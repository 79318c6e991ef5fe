//! Tests of validating a `[[middleware]]` table.

use super::*;

const VALID_KEYS: [(&str, &str); 3] = [
    ("name", "'acme/guard'"),
    ("grpc_endpoint", "'https://guard.test'"),
    ("max_payload_bytes", "4194304"),
];

/// Registers a valid table in which `key` is set to `value`. An error is the text that its span
/// covers, and its message.
fn register(key: &str, value: &str) -> Result<Registration, (String, String)> {
    let lines = VALID_KEYS
        .into_iter()
        .filter(|(other, _)| *other != key)
        .chain([(key, value)]);
    let text: String = lines
        .map(|(key, value)| format!("{key} = {value}\n"))
        .collect();
    let config: RegistrationConfig = toml::from_str(&text).unwrap();
    let registered = config.register(Path::new("/nowhere"), std::iter::empty());
    registered.map_err(|error| (text[error.span.clone()].to_owned(), error.to_string()))
}

#[test]
fn an_invalid_value_is_reported_with_its_span() {
    for (key, value, cause) in [
        ("name", "''", "1 to 128"),
        ("name", &format!("'{}'", "n".repeat(129)), "1 to 128"),
        ("name", "'a b'", "1 to 128"),
        ("name", "'openshell/mine'", "built-ins"),
        ("grpc_endpoint", "'guard.test:443'", "https://HOST:PORT"),
        ("grpc_endpoint", "'wss://guard.test'", "https://HOST:PORT"),
        ("grpc_endpoint", "'https://guard.test/v1'", "no path"),
        (
            "grpc_endpoint",
            "'http://guard.test'",
            "allow_insecure_transport",
        ),
        ("tls_ca_cert_path", "'ca.pem'", "cannot use /nowhere/ca.pem"),
        ("audience", "' '", "empty"),
        ("max_payload_bytes", "0", "1 to 4194304"),
        ("max_payload_bytes", "-1", "1 to 4194304"),
        ("max_payload_bytes", "4194305", "1 to 4194304"),
        ("timeout", "'9ms'", "10ms to 30s"),
        ("timeout", "'30001ms'", "10ms to 30s"),
        ("timeout", "'+1s'", "10ms to 30s"),
        ("timeout", "'500'", "10ms to 30s"),
    ] {
        let (spanned, message) = register(key, value).err().unwrap();
        assert!(
            spanned == value && message.contains(cause),
            "{key} = {value}: {spanned}: {message}"
        );
    }
}

#[test]
fn only_a_secure_service_gets_a_token() {
    // The token is the JWT with which weir authenticates itself to the service. Only a registration
    // that sends one has an audience, which by default ends with its name.
    let secure = register("timeout", "'30s'").unwrap();
    assert_eq!(
        secure.audience.as_deref(),
        Some("urn:openshell:extension:middleware:acme/guard")
    );
    assert_eq!(secure.endpoint(), "https://guard.test:443");
    assert_eq!(secure.timeout, parse_timeout("30000ms"));
    // `allow_insecure_transport` turns the token off, even for an `https://` endpoint.
    assert!(
        !register("allow_insecure_transport", "true")
            .unwrap()
            .is_authenticated()
    );
}
