//! These tests cover `weir limits`, and check that the table of limits agrees with the manual and
//! with the tests.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use weir_limits::Limit;

use crate::user::assert_success;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Cargo marks its target directories with this file.
fn is_build_output(directory: &Path) -> bool {
    directory.join("CACHEDIR.TAG").exists() || directory == Path::new(ROOT).join("target")
}

/// Appends the text of every Rust and Python file under `directory`.
fn append_sources(directory: &Path, text: &mut String) {
    for path in fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if path.is_dir() && !is_build_output(&path) && !path.ends_with(".git") {
            append_sources(&path, text);
        } else if path
            .extension()
            .is_some_and(|extension| extension == "rs" || extension == "py")
        {
            *text += &fs::read_to_string(&path).unwrap();
        }
    }
}

#[test]
fn the_manual_page_is_current() {
    let written = fs::read_to_string(Path::new(ROOT).join("docs/limits.md")).unwrap();
    assert!(
        written == weir_limits::manual_page(),
        "run scripts/generate"
    );
}

/// This keeps the manual's references valid. `scripts/limits-reached.py` checks that the tests
/// really exceed the limits.
#[test]
fn every_row_names_a_test_that_exists() {
    let mut text = String::new();
    append_sources(Path::new(ROOT), &mut text);
    let exists = |test: &str| {
        ["fn", "def"]
            .iter()
            .any(|keyword| text.contains(&format!("{keyword} {test}(")))
    };
    let untested: Vec<_> = Limit::all()
        .filter(|limit| !exists(limit.row().test))
        .collect();
    assert_eq!(untested, []);
}

#[test]
fn json_shows_each_layer_and_what_it_does_to_memory() {
    let scratch = tempfile::tempdir().unwrap();
    fs::write(
        scratch.path().join("config.toml"),
        "[limits]\n\"egress.connections\" = 64\n'http.keep_alive' = '1h'",
    )
    .unwrap();
    fs::write(
        scratch.path().join("policy.yaml"),
        "version: 1\nlimits: { egress.connections: 32 }",
    )
    .unwrap();
    let limits = |flags: &[&str]| -> Value {
        let mut weir = Command::new(env!("CARGO_BIN_EXE_weir"));
        weir.args(["limits", "--json", "--config", "config.toml"])
            .args(flags)
            .current_dir(scratch.path());
        serde_json::from_str(&assert_success(&mut weir)).unwrap()
    };
    let operator = limits(&[]);
    let both = limits(&["--policy", "policy.yaml"]);
    // Each row has the kind, scope, default, ceiling, effective value, and the layer that set it.
    // Times are in milliseconds.
    for (id, expected) in [
        (
            "egress.connections",
            json!(["budget", "sandbox", 2048, 65_536, 32, "policy"]),
        ),
        (
            "http.keep_alive",
            json!([
                "time",
                "connection",
                600_000,
                3_600_000,
                3_600_000,
                "operator"
            ]),
        ),
        (
            "http.connect_head_bytes",
            json!(["size", "message", 8192, 8192, 8192, "platform"]),
        ),
    ] {
        let row = both["limits"]
            .as_array()
            .unwrap()
            .iter()
            .find(|row| row["id"] == id)
            .unwrap();
        assert_eq!(
            json!(
                ["kind", "scope", "default", "ceiling", "effective", "set_by"].map(|key| &row[key])
            ),
            expected
        );
        assert!(row["terminal"].is_string());
    }
    let memory = |document: &Value| document["worst_case_memory_bytes"].as_u64().unwrap();
    // The policy allows 32 fewer connections, and each has two sides of 64 KiB.
    assert_eq!(memory(&operator) - memory(&both), 32 * 128 * 1024);
}

/// Returns a `weir limits` command that runs in `directory`, and that ignores the user's own
/// operator file.
fn limits_command(directory: &Path, arguments: &[&str]) -> Command {
    let mut weir = Command::new(env!("CARGO_BIN_EXE_weir"));
    weir.arg("limits")
        .args(arguments)
        .current_dir(directory)
        .env("XDG_CONFIG_HOME", directory);
    weir
}

#[test]
fn the_snippets_in_an_explanation_load() {
    let scratch = tempfile::tempdir().unwrap();
    for id in [
        "egress.connections",
        "memory.streams",
        "http.head_idle",
        "audit.files",
    ] {
        let explanation = assert_success(&mut limits_command(scratch.path(), &[id]));
        let mut flags = vec![id];
        // The explanation has a snippet for the operator file and, if a policy may set the limit,
        // one for a policy.
        for (snippet_start, flag, layer, file_header) in [
            ("  [limits]", "--config", "operator", ""),
            ("  limits:", "--policy", "policy", "  version: 1\n"),
        ] {
            let mut paragraphs = explanation.split("\n\n");
            let Some(snippet) = paragraphs.find(|paragraph| paragraph.starts_with(snippet_start))
            else {
                continue;
            };
            fs::write(
                scratch.path().join(layer),
                format!("{file_header}{snippet}"),
            )
            .unwrap();
            flags.extend([flag, layer]);
            let changed = assert_success(&mut limits_command(scratch.path(), &flags));
            assert!(
                changed.contains(&format!("set by the {layer}")),
                "{changed}"
            );
        }
        // The flags are the id, and two words for each snippet. A policy may not set `audit.files`.
        assert_eq!(
            flags.len(),
            if id == "audit.files" { 3 } else { 5 },
            "{explanation}"
        );
    }

    assert!(
        assert_success(&mut limits_command(scratch.path(), &["dns.query_bytes"]))
            .contains("It is fixed")
    );
    let misspelt = limits_command(scratch.path(), &["egress.conections"])
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&misspelt.stderr).contains("did you mean `egress.connections`?")
    );
}

#[test]
fn a_policy_is_shown_beside_the_memory_without_it() {
    let scratch = tempfile::tempdir().unwrap();
    fs::write(
        scratch.path().join("p"),
        "version: 1\nlimits: { memory.streams: 8MiB }",
    )
    .unwrap();
    let shown = assert_success(&mut limits_command(scratch.path(), &["--policy", "p"]));
    assert!(
        shown.contains("Without the policy it is")
            && shown.ends_with("  memory.streams: 40 MiB -> 8 MiB\n")
    );
}
