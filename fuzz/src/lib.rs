//! What must hold of each parser, whatever its input. libFuzzer and `cargo test` run the same checks.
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
mod vm;
mod websocket;

use std::hash::{DefaultHasher, Hasher};
use std::sync::LazyLock;

use weir_limits::{Layer, Limits, Settings};

type Check = fn(&[u8]);

/// Each has a folder in `corpus/`.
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

/// Small enough for a fuzzer's inputs to pass them.
static LIMITS: LazyLock<Limits> = LazyLock::new(|| {
    let mut settings = Settings::default();
    for (id, figure) in [
        ("git.push_commands_bytes", "1KiB"),
        ("http.request_head_bytes", "1KiB"),
        ("http.response_head_bytes", "1KiB"),
        ("websocket.text_message_bytes", "16KiB"),
        ("websocket.fragments", "16"),
    ] {
        settings.set(Layer::Operator, id, figure).unwrap();
    }
    Limits::new(&settings)
});

/// Panics unless all that `target` asserts holds for `input`.
pub fn check(target: &str, input: &[u8]) {
    LazyLock::force(&LIMITS);
    TARGETS.iter().find(|(name, _)| *name == target).unwrap().1(input);
}

/// Where reads end, the last at the end of `input`: once all in one, and once in small steps that the input chooses.
fn splits(input: &[u8]) -> [Vec<usize>; 2] {
    let mut seed = DefaultHasher::new();
    seed.write(input);
    let mut random = fastrand::Rng::with_seed(seed.finish());
    let longest = 1 << random.u8(..6);
    let steps = std::iter::successors(Some(0), |end| Some(end + random.usize(1..=longest)));
    [vec![input.len()], steps.skip(1).take_while(|end| *end < input.len()).chain([input.len()]).collect()]
}

/// Runs `work` on a runtime of its own, so that no task outlives its input.
fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(work)
}

/// What `work` gives, having held no more than `bytes` at any time.
#[track_caller]
fn within<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    let mut outcome = None;
    let held = allocation_counter::measure(|| outcome = Some(work())).bytes_max;
    assert!(held <= bytes as u64, "{held} bytes were held, and {bytes} were planned");
    outcome.unwrap()
}

#[test]
fn the_corpus_still_passes() {
    for (target, _) in TARGETS {
        let files = std::fs::read_dir(format!("{}/corpus/{target}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let replayed = files.map(|file| file.unwrap().path()).inspect(|path| println!("{}", path.display()));
        assert!(replayed.map(|path| check(target, &std::fs::read(path).unwrap())).count() > 0, "{target}");
    }
}
