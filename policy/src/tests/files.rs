//! These tests cover the encodings and spellings in which people save policies, and the sections
//! other than `network_policies`.

use serde_json::json;
use weir_l7::Host;
use weir_limits::{Layer, egress};

use super::*;
use crate::DenyReason;

const POLICY: &str = "\
# Caf\u{e9}
version: 1
network_policies:
  e:
    binaries:
      - path: /usr/bin/curl
    endpoints:
      - host: a.test
        port: 443
        protocol: rest
        enforcement: enforce
        allow_encoded_slash: true
        rules:
          - allow: { method: GET, path: /a/** }
";

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn equivalent_encodings_and_spellings_load_the_same() {
    let with_bom = format!("\u{feff}{POLICY}");
    let replacements = [
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("\n", "  \n"),
        ("443", "\"443\""),
        ("version: 1", "version: '1.0'"),
        ("rest", "REST"),
        (": enforce", ": Enforce"),
        ("true", "\"True\""),
        ("GET", "get"),
        ("a.test", "A.Test."),
        ("# Caf\u{e9}", "---"),
    ];
    let mut files: Vec<Vec<u8>> = replacements
        .iter()
        .map(|(from, to)| POLICY.replace(from, to).into())
        .collect();
    files.extend([
        with_bom.clone().into(),
        POLICY.trim_end().into(),
        format!("{POLICY}---\n").into(),
    ]);
    for text in [with_bom.clone(), with_bom.replace('\n', "\r\n")] {
        files.extend([
            utf16(&text, u16::to_le_bytes),
            utf16(&text, u16::to_be_bytes),
        ]);
        files.push(text.into());
    }
    for bytes in files {
        let policy = Policy::parse("p.yaml", &bytes, &Settings::default())
            .map_err(|errors| render(&errors))
            .unwrap();
        // The `%2F` passes only if `allow_encoded_slash` was read as true, and the rule is on line
        // 14 of every variant.
        let Decision {
            verdict: allowed,
            source,
            ..
        } = decide(&policy, "GET", "/a/b%2Fc");
        assert_eq!(
            (allowed, source.line),
            (Verdict::Allow, Some(14)),
            "{}",
            String::from_utf8_lossy(&bytes)
        );
        assert_eq!(
            verdict(&policy, "POST", "/a/b"),
            Verdict::Deny(DenyReason::NoRule)
        );
        assert_eq!(policy.warnings(), []);
    }
}

#[test]
fn unreadable_files_get_an_error_that_names_the_cause() {
    let files: [(Vec<u8>, &str); 12] = [
        (
            b"version: 1\r\n# Caf\xe9\r\n".into(),
            "p.yaml:2:6: error: the file is not UTF-8",
        ),
        // These are UTF-32, and UTF-16 without a byte-order mark.
        (b"\xff\xfe\0\0v\0\0\0".into(), "save the file as UTF-8"),
        (
            utf16("version: 1", u16::to_le_bytes),
            "save the file as UTF-8",
        ),
        (utf16(POLICY, u16::to_be_bytes), "save the file as UTF-8"),
        // These are UTF-16 with an odd number of bytes, and with a lone surrogate.
        (
            b"\xff\xfev\0e".into(),
            "p.yaml:1:2: error: the file looks like UTF-16",
        ),
        (b"\xff\xfev\0\0\xd8e\0".into(), "damaged"),
        (b"version: 1\n\0\nother: 2".into(), "NUL"),
        (
            POLICY.replace("version: ", "version:\u{a0}").into(),
            "line 2 holds a no-break space",
        ),
        (format!("```yaml\n{POLICY}```").into(), "code fence"),
        (POLICY.replace("  e:", "\te:").into(), "tab"),
        (
            POLICY.replace("port: 443", "port:\u{a0}443").into(),
            "no-break space",
        ),
        (
            POLICY.replace("443", "\u{201c}443\u{201d}").into(),
            "curly quotes",
        ),
    ];
    for (bytes, cause) in files {
        let errors = render(&Policy::parse("p.yaml", &bytes, &Settings::default()).unwrap_err());
        assert!(errors.contains(cause), "no `{cause}` in:\n{errors}");
    }
}

#[test]
fn anchors_work_and_an_empty_value_is_an_empty_list() {
    let policy = parse(
        "version: 1
network_middlewares:
network_policies:
  a: { binaries: &curl [{ path: /usr/bin/curl }], endpoints: }
  b: { binaries: *curl, endpoints: [{ host: a.test, port: &port 443 }, { host: b.test, port: *port }] }",
    );
    assert_eq!(
        verdict(&policy.unwrap(), "GET", "https://b.test"),
        Verdict::Allow
    );
}

#[test]
fn baseline_paths_come_with_a_network_entry() {
    let section = "filesystem_policy: { read_only: [/tmp/], read_write: [/etc, /work] }\n";
    let offline = parse(&format!("version: 1\n{section}")).unwrap();
    assert_eq!(
        offline.filesystem().unwrap().read_only,
        [PathBuf::from("/tmp")]
    );
    assert!(!offline.filesystem().unwrap().include_workdir);

    let online = parse(&format!("{POLICY}{section}")).unwrap();
    // A policy with a network entry gains the baseline paths that programs need to use the network.
    // `/tmp` and `/etc` are baseline paths too, but a path that the file lists keeps its access.
    let read_only = [
        "/tmp",
        "/usr",
        "/lib",
        "/app",
        "/var/log",
        "/proc",
        "/dev/urandom",
    ]
    .map(PathBuf::from);
    assert_eq!(online.filesystem().unwrap().read_only, read_only);
    assert_eq!(online.filesystem().unwrap().baseline, read_only[1..]);
    assert_eq!(
        online.filesystem().unwrap().read_write,
        ["/etc", "/work"].map(PathBuf::from)
    );
    // Without the section, there is nothing to add the baseline to.
    assert_eq!(parse(POLICY).unwrap().filesystem(), None);
}

#[test]
fn process_and_limits_are_read() {
    let text = "version: 1\nprocess: { run_as_user: 1500, run_as_group: sandbox }\nlimits: { egress.connections: 8 }";
    let policy = parse(text).unwrap();
    // Only a numeric id is reported, so the name `sandbox` gives `None`.
    assert_eq!(policy.run_as(), (Some(1500), None));
    assert_eq!(policy.settings().get(egress::CONNECTIONS), 8);
    assert_eq!(policy.settings().layer(egress::CONNECTIONS), Layer::Policy);
}

#[test]
fn middleware_entries_come_in_order_with_their_config() {
    let policy = parse(
        "version: 1
network_middlewares:
  late: { middleware: x, order: 5, on_error: fail_open, endpoints: { include: ['*.test'], exclude: [B.test] } }
  early: { middleware: y, order: -1, config: { n: 1.5, s: '2', l: [true, ~, no] }, endpoints: { include: ['**'] } }",
    )
    .unwrap();
    let [early, late] = policy.middlewares() else {
        panic!("not two entries")
    };
    assert_eq!(
        (&*early.key, early.line, early.fail_open, late.fail_open),
        ("early", 4, false, true)
    );
    // As in YAML 1.2, `~` is null and `no` is a string.
    assert_eq!(
        json!(early.config),
        json!({ "n": 1.5, "s": "2", "l": [true, null, "no"] })
    );
    assert!(
        late.selects(&Host::parse("a.test").unwrap())
            && !late.selects(&Host::parse("b.test").unwrap())
    );
}

#[test]
fn a_randomly_corrupted_file_loads_or_gets_a_diagnostic() {
    let pieces = [
        "", "*", "&", "{", "[", "]", ":", "\n", "- ", "? ", "'", "\"", "\\", "é", "|", "!!", "&a ",
        "*a ", "%",
    ];
    let mut random = Random(3);
    for _ in 0..4000 {
        let mut text = POLICY.to_owned();
        for _ in 0..=random.below(3) {
            let start = text.floor_char_boundary(random.below(text.len()));
            text.replace_range(
                start..text.floor_char_boundary(start + random.below(6)),
                random.pick(&pieces),
            );
        }
        if let Err(errors) = parse(&text) {
            assert!(errors.starts_with("p.yaml:"), "{text}");
        }
    }
}
