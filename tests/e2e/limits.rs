//! `weir limits`, and the table's promises about the manual and the tests.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use weir_limits::Limit;

use crate::confinement::succeed;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn sources(directory: &Path, text: &mut String) {
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() && !path.ends_with("target") && !path.ends_with(".git") {
            sources(&path, text);
        } else if path.extension().is_some_and(|ending| ending == "rs" || ending == "py") {
            *text += &fs::read_to_string(&path).unwrap();
        }
    }
}

#[test]
fn the_manual_page_is_current() {
    let written = fs::read_to_string(Path::new(ROOT).join("docs/limits.md")).unwrap();
    assert!(written == weir_limits::manual_page(), "run: cargo run -q -- limits --markdown > docs/limits.md");
}

#[test]
fn every_row_names_a_test_that_exists() {
    let mut text = String::new();
    sources(Path::new(ROOT), &mut text);
    let exists = |test: &str| ["fn", "def"].iter().any(|keyword| text.contains(&format!("{keyword} {test}(")));
    let untested: Vec<_> = Limit::all().filter(|limit| !exists(limit.row().test)).collect();
    assert_eq!(untested, []);
}

#[test]
fn json_shows_each_layer_and_what_it_does_to_memory() {
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("config.toml"), "[limits]\n\"egress.connections\" = 64\n'http.keep_alive' = '1h'")
        .unwrap();
    fs::write(scratch.path().join("policy.yaml"), "version: 1\nlimits: { egress.connections: 32 }").unwrap();
    let limits = |flags: &[&str]| -> Value {
        let mut weir = Command::new(env!("CARGO_BIN_EXE_weir"));
        weir.args(["limits", "--json", "--config", "config.toml"]).args(flags).current_dir(scratch.path());
        serde_json::from_str(&succeed(&mut weir)).unwrap()
    };
    let (operator, both) = (limits(&[]), limits(&["--policy", "policy.yaml"]));
    for (id, expected) in [
        ("egress.connections", json!(["budget", "sandbox", 2048, 65_536, 32, "policy"])),
        ("http.keep_alive", json!(["time", "connection", 600_000, 3_600_000, 3_600_000, "operator"])),
        ("http.connect_head_bytes", json!(["size", "message", 8192, 8192, 8192, "platform"])),
    ] {
        let row = both["limits"].as_array().unwrap().iter().find(|row| row["id"] == id).unwrap();
        assert_eq!(
            json!(["kind", "scope", "default", "ceiling", "effective", "set_by"].map(|key| &row[key])),
            expected
        );
        assert!(row["terminal"].is_string());
    }
    let memory = |document: &Value| document["worst_case_memory_bytes"].as_u64().unwrap();
    assert_eq!(memory(&operator) - memory(&both), 32 * 96 * 1024);
}
