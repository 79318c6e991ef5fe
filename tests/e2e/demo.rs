//! This test runs `weir demo`, which is the first command that a new user tries.

use crate::user::{User, assert_success};

#[test]
fn the_demo_gets_one_request_through_and_explains_the_other() {
    for user in User::all() {
        let output = assert_success(user.command(user.path("weir")).arg("demo"));
        for expected in [
            "It got through.",
            "policy_denied",
            "weir: denied DELETE api.example.test",
            "to allow it: add",
        ] {
            assert!(
                output.contains(expected),
                "{expected:?} is not in:\n{output}"
            );
        }
        assert!(
            !user.path("state").exists(),
            "the demo leaves nothing behind"
        );
    }
}
