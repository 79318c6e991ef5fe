//! These tests check that the git guard protects paths that are not UTF-8 as it does any other.

use super::harness::{all_users, current_user, run_script};

/// Sets `$name` to "café" in Latin-1, which is not valid UTF-8.
const SET_NAME: &str = r"name=$(printf 'caf\351')";

#[test]
fn a_nested_repositorys_secret_is_hidden() {
    for user in all_users() {
        user.run_on_host(&format!(
            "{SET_NAME}; git init -q $name
            git -C $name remote add origin https://u:canary@a.test/a"
        ));
        let script = format!(
            "{SET_NAME}; if grep canary $name/.git/config; then exit 1; fi
            test $(git -C $name remote get-url origin) = https://a.test/a"
        );
        run_script(&user, "home/repo", &script);
        user.run_on_host(&format!("{SET_NAME}; grep -q canary $name/.git/config"));
    }
}

#[test]
fn a_nested_repositorys_hooks_directory_is_protected() {
    for user in all_users() {
        user.run_on_host(&format!(
            "{SET_NAME}; git init -q $name; mkdir $name/checks
            git -C $name config core.hooksPath checks"
        ));
        run_script(
            &user,
            "home/repo",
            &format!("{SET_NAME}; hook $name/checks/pre-commit"),
        );
        user.run_on_host(&format!(
            "{SET_NAME}; git -C $name commit -qm host --allow-empty"
        ));
        assert!(!user.path("marker").exists());
    }
}

#[test]
fn a_hooks_directory_that_does_not_exist_yet_is_watched() {
    let user = current_user();
    user.run_on_host(&format!("{SET_NAME}; git config core.hooksPath $name"));
    run_script(
        &user,
        "home/repo",
        &format!("{SET_NAME}; hook $name/pre-commit || true"),
    );
    user.run_on_host("git commit -qm host --allow-empty");
    assert!(!user.path("marker").exists());
}

#[test]
fn a_worktree_is_not_pruned() {
    let user = current_user();
    user.run_on_host(&format!(
        "{SET_NAME}; git worktree add -q -b other ../$name"
    ));
    run_script(&user, "home/repo", "git worktree prune");
    user.run_on_host(&format!("{SET_NAME}; git -C ../$name status --short"));
}

#[test]
fn a_project_can_have_such_a_path() {
    let user = current_user();
    user.run_on_host(&format!(
        "{SET_NAME}; git init -q ../$name; ln -s $name ../link"
    ));
    run_script(&user, "home/link", "git config user.name Inside");
    assert_eq!(
        user.run_on_host("git -C ../link config user.name"),
        "Inside\n"
    );
}
