//! `weir demo`.

use crate::confinement::{User, succeed};

#[test]
fn the_demo_gets_one_request_through_and_explains_the_other() {
    for user in User::each() {
        let shown = succeed(user.command(user.path("weir")).arg("demo"));
        for words in ["It got through.", "policy_denied", "weir: denied DELETE api.example.test", "to allow it: add"] {
            assert!(shown.contains(words), "{words:?} is not in:\n{shown}");
        }
        assert!(!user.path("state").exists(), "the demo leaves nothing behind");
    }
}
