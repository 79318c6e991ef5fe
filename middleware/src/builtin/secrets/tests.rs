//! Tests of what `weir/secrets` redacts and leaves alone, and of its config.

use serde_json::json;

use super::*;

fn scanner(config: &Value) -> Result<SecretScanner, BuiltinConfigError> {
    SecretScanner::new(config.as_object().unwrap(), &Settings::default())
}

/// Scans `text` as a WebSocket message. Returns the text that is forwarded, and the kinds of the
/// findings.
fn scan(config: &Value, text: &str) -> (String, Vec<String>) {
    let limits = Limits::default();
    let scanner = scanner(config).unwrap();
    let plan = scanner
        .plan(PayloadOrigin::WebSocketMessage, text.len(), &limits)
        .unwrap();
    let result = scanner.inspect(plan, text.as_bytes(), &limits).unwrap();

    let kinds = result
        .findings
        .iter()
        .map(|finding| finding.kind.to_string())
        .collect();
    let forwarded = result.replacement.unwrap_or_else(|| text.into());
    (String::from_utf8(forwarded).unwrap(), kinds)
}

/// Returns `length` characters that are valid in any token.
fn filler(length: usize) -> String {
    "A1B2".chars().cycle().take(length).collect()
}

#[test]
fn each_format_is_found_wherever_a_word_can_start() {
    // Each case has a token's prefix, and the number of characters that follow it.
    for (name, prefix, length) in [
        ("anthropic", "sk-ant-api03-", 95),
        ("openai", "sk-proj-", 2000),
        ("aws", "AKIA", 16),
        ("github", "ghp_", 36),
        ("github", "github_pat_", 82),
        ("gitlab", "glpat-", 20),
        ("slack", "xoxb-1234-", 24),
        ("stripe", "sk_live_", 24),
        ("google", "AIza", 35),
        ("google", "ya29.", 100),
        ("hugging_face", "hf_", 34),
        ("nvidia", "nvapi-", 64),
        ("npm", "npm_", 36),
        ("pypi", "pypi-AgE", 80),
        ("sendgrid", &format!("SG.{}.", filler(22)), 43),
        ("jwt", &format!("eyJ{0}.eyJ{0}.", filler(600)), 43),
    ] {
        // A token must follow a word boundary, or an escape that hides one by ending in a letter or
        // a digit. Those are the escapes of JSON, of forms and of terminal colours.
        for before in [
            "",
            "key: ",
            r"line\n",
            "token%3D",
            "é",
            r"\u0000",
            r"\u001b[1;32m",
            "\x1b[m",
        ] {
            let (text, kinds) = scan(
                &json!({}),
                &format!("{before}{prefix}{}\" end", filler(length)),
            );
            assert_eq!(
                (text, kinds),
                (
                    format!("{before}[REDACTED]\" end"),
                    vec![format!("secrets.{name}")]
                )
            );
        }
    }
}

#[test]
fn an_aws_secret_is_recognized_by_its_name_which_is_kept() {
    for name in [
        "AWS_SECRET_ACCESS_KEY=",
        "aws_secret_access_key  = '",
        r#"{"SecretAccessKey": ""#,
        r#"\"secretAccessKey\":\""#,
    ] {
        // An AWS secret key is 40 characters with no prefix of its own.
        let (text, kinds) = scan(&json!({}), &format!("{name}{}'", filler(40)));
        assert_eq!(
            (text, kinds),
            (format!("{name}[REDACTED]'"), vec!["secrets.aws".into()])
        );
    }
}

#[test]
fn a_binary_body_keeps_its_length() {
    // The NULs make the payload binary. The token has 40 bytes with its prefix.
    let (text, _) = scan(&json!({}), &format!("\0\0\0\0(ghp_{} end", filler(36)));
    // A binary format may have lengths inside it, so each byte of the token becomes a `*`.
    assert_eq!(text, format!("\0\0\0\0({} end", "*".repeat(40)));
}

#[test]
fn ordinary_text_and_base64_are_left_alone() {
    // This imitates base64. Each prefix is inside a word, or starts a run that is too long for a
    // Google key, which has exactly 35 characters after `AIza`.
    let image = format!("xAIza{0}AKIA{0}/AIza{0}", filler(60));
    for text in [
        "task-management-system-overview-page",
        "sk-short",
        "-----BEGIN PUBLIC KEY-----\nMIIB",
        &image,
    ] {
        assert_eq!(scan(&json!({}), text), (text.into(), vec![]));
    }
}

#[test]
fn a_private_key_is_redacted_whole_and_json_stays_valid() {
    let lines = format!(
        "-----BEGIN RSA PRIVATE KEY-----\n{}",
        format!("{}\n", filler(64)).repeat(25)
    );
    // This is the key as a listing with line numbers would show it.
    let numbered = lines.replace('\n', "\n  7\t");
    // A match runs from `BEGIN` to the last `KEY`, so the outer dashes stay. Without an `END` line,
    // it stops after the last run of base64.
    for (key, redacted) in [
        (
            format!("{lines}QQ==\n-----END RSA PRIVATE KEY-----"),
            "-----[REDACTED]-----",
        ),
        (
            format!("{numbered}-----END RSA PRIVATE KEY-----"),
            "-----[REDACTED]-----",
        ),
        (lines, "-----[REDACTED]\n"),
    ] {
        let (text, kinds) = scan(&json!({}), &json!({"file": key, "next": 1}).to_string());
        assert_eq!(
            serde_json::from_str::<Value>(&text).unwrap(),
            json!({"file": redacted, "next": 1})
        );
        assert_eq!(kinds, ["secrets.private_key"]);
    }
}

#[test]
fn custom_patterns_apply_beside_the_known_formats() {
    let config = json!({"patterns": ["acme_[0-9]+", "(?s)<<.*?>>", "x."]});
    // The second pattern's match encloses a GitHub token, and both are reported. Patterns match
    // bytes, so `x.` takes half of the `é`, and the match is widened to the whole character.
    let text = format!("acme_1, << ghp_{} {} >>, xé.", filler(36), filler(5000));
    let (text, kinds) = scan(&config, &text);
    assert_eq!(text, "[REDACTED], [REDACTED], [REDACTED].");
    assert_eq!(
        kinds,
        [
            "secrets.github",
            "secrets.pattern_1",
            "secrets.pattern_2",
            "secrets.pattern_3"
        ]
    );
}

/// An ordinary search reads to the end of the text for each match of this pattern. The test asserts
/// how far one search reads, and not how long it takes.
#[test]
fn a_search_does_not_read_far_past_its_match() {
    let pattern = SecretPattern::custom(String::new(), ".*[^A-Z]|[A-Z]", 1 << 20).unwrap();
    let ending_at = |length: usize| format!("{}!", "A".repeat(length - 1));
    // The longer match is found if it ends within the lookahead of 256 bytes, and is given up if it
    // ends far beyond.
    assert_eq!(pattern.find(ending_at(257).as_bytes(), 0), Some(0..257));
    assert_eq!(pattern.find(ending_at(1000).as_bytes(), 0), Some(0..1));
}

#[test]
fn custom_patterns_are_validated_and_limited() {
    // By default there may be 32 patterns, and each may compile to 32 KiB.
    assert!(scanner(&json!({"mode": "deny", "patterns": vec!["[a-z0-9]{32,128}"; 32]})).is_ok());
    for (config, expected) in [
        (
            json!({"patterns": vec!["a"; 33]}),
            "middleware.secret_patterns (32)",
        ),
        (
            json!({"patterns": ["a", "[a-z]{5000}"]}),
            "pattern 2 compiles to more than middleware.secret_pattern_bytes",
        ),
        (
            json!({"patterns": ["("]}),
            "pattern 1 cannot be used: unclosed group",
        ),
        // A pattern that can match the empty string is rejected, because a search would not
        // advance.
        (json!({"patterns": ["a*"]}), "no text at all"),
        (json!({"patterns": [r"\b"]}), "no text at all"),
        (json!({"patterns": [7]}), "not a string"),
        (json!({"patterns": "a"}), "a list"),
        (json!({"mode": "block"}), "`redact` or `deny`"),
        (json!({"pattern": []}), "no \"pattern\""),
    ] {
        let cause = scanner(&config).err().unwrap().to_string();
        assert!(cause.contains(expected), "{cause}");
    }
}
