//! One libFuzzer program for all targets, so that there is one to link. `WEIR_FUZZ_TARGET` names
//! the target to run.
#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<String> = LazyLock::new(|| {
    std::env::var("WEIR_FUZZ_TARGET").expect("WEIR_FUZZ_TARGET names a folder in fuzz/corpus")
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| weir_fuzz::check(&TARGET, input));
