//! The limits, input splitting and memory measurement that the fuzz checks share.

use std::hash::{DefaultHasher, Hasher};
use std::sync::LazyLock;

use weir_limits::{Layer, Limits, Settings};

/// Limits that are small enough for a fuzzer's inputs to exceed them.
pub(crate) static LIMITS: LazyLock<Limits> = LazyLock::new(|| {
    let mut settings = Settings::default();
    for (id, value) in [
        ("git.push_commands_bytes", "1KiB"),
        ("http.request_head_bytes", "1KiB"),
        ("http.response_head_bytes", "1KiB"),
        ("websocket.text_message_bytes", "16KiB"),
        ("websocket.fragments", "16"),
    ] {
        settings.set(Layer::Operator, id, value).unwrap();
    }
    Limits::new(&settings)
});

/// Returns two ways to split `input` into reads, each as the offsets at which the reads end.
///
/// The first is a single read. The second is many small reads, whose sizes are random but seeded by
/// the input.
pub(crate) fn splits(input: &[u8]) -> [Vec<usize>; 2] {
    let mut seed = DefaultHasher::new();
    seed.write(input);
    let mut random = fastrand::Rng::with_seed(seed.finish());
    let longest_read = 1 << random.u8(..6);

    let mut ends = Vec::new();
    let mut end = random.usize(1..=longest_read);
    while end < input.len() {
        ends.push(end);
        end += random.usize(1..=longest_read);
    }
    ends.push(input.len());
    [vec![input.len()], ends]
}

/// Runs `work` on a runtime of its own, so that no task outlives its input.
pub(crate) fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap()
        .block_on(work)
}

/// Runs `work` and returns its result. Panics if its peak heap use exceeds `bytes`.
#[track_caller]
pub(crate) fn within<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    let mut outcome = None;
    let peak = allocation_counter::measure(|| outcome = Some(work())).bytes_max;
    assert!(
        peak <= bytes as u64,
        "{peak} bytes were allocated, and {bytes} were allowed"
    );
    outcome.unwrap()
}
