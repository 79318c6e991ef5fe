//! Checks of the properties that each parser must have for any input.
//!
//! libFuzzer runs them on generated inputs, and `cargo test` runs them on the saved corpus.
#![expect(clippy::unwrap_used, reason = "a panic is how a check fails")]

mod advisor;
mod agent;
mod bodies;
mod credentials;
mod delegation;
mod forwarded;
mod git;
mod http;
mod middleware;
mod names;
mod oauth;
mod policy;
mod protobuf;
mod support;
mod vm;
mod websocket;

use std::sync::LazyLock;

use support::{LIMITS, block_on, splits, within};

/// A function that panics if a parser mishandles the input.
type Check = fn(&[u8]);

/// The fuzz targets by name. Each has a folder of the same name in `corpus/`.
const TARGETS: &[(&str, Check)] = &[
    ("agent", agent::replies),
    ("chunks", http::chunks),
    ("dns", names::dns),
    ("echoes", credentials::echoes),
    ("forwarded", forwarded::request),
    ("git_config", git::config),
    ("git_push", git::push),
    ("graphql", bodies::graphql),
    ("host", names::host),
    ("mcp", bodies::mcp),
    ("middleware_reply", middleware::reply),
    ("oauth_reply", oauth::reply),
    ("placeholders", credentials::placeholders),
    ("policy", policy::file),
    ("profile", credentials::profile),
    ("proposal", advisor::proposal),
    ("protobuf", protobuf::fields),
    ("request_head", http::request_head),
    ("response_head", http::response_head),
    ("rows", delegation::result),
    ("secrets", middleware::secrets),
    ("skill", delegation::skill),
    ("target", names::target),
    ("tool_lists", bodies::tool_lists),
    ("vm_channel", vm::channel),
    ("vm_tree", vm::tree),
    ("websocket", websocket::client_frames),
];

/// Runs the check named `target` on `input`, and panics if it fails.
pub fn check(target: &str, input: &[u8]) {
    // Initialise the limits first, so that no check counts their allocation.
    LazyLock::force(&LIMITS);
    let (_, check_target) = TARGETS.iter().find(|(name, _)| *name == target).unwrap();
    check_target(input);
}

#[test]
fn the_corpus_still_passes() {
    for (target, _) in TARGETS {
        let files =
            std::fs::read_dir(format!("{}/corpus/{target}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let mut replayed = 0;
        for file in files {
            let path = file.unwrap().path();
            println!("{}", path.display());
            check(target, &std::fs::read(path).unwrap());
            replayed += 1;
        }
        assert!(replayed > 0, "{target}");
    }
}
