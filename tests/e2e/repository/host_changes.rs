//! These tests check that the git guard never undoes what the user does on the host during a run,
//! and loses no setting.
//!
//! The guard is the process that disables any hook or git setting that the sandbox plants, by
//! renaming its file to `NAME.from-sandbox`. It must tell such files from those that the user
//! writes at the same time.

use std::fs;
use std::time::Duration;

use super::harness::{SandboxShell, all_users, current_user, run_script, stderr_of};
use crate::user::{EXIT_WEIR_FAILED, assert_success};

/// A script that installs a harmless hook.
const INSTALL_HOOK: &str =
    "mkdir -p .git/hooks; printf '#!/bin/sh\\ntrue\\n' >.git/hooks/pre-commit";

#[test]
fn host_settings_made_while_a_sandbox_is_busy_are_kept() {
    for user in all_users() {
        user.run_on_host(
            "git clone -q . ../library; \
             git -c protocol.file.allow=always submodule -q add ../library lib",
        );
        user.run_on_host("rm -r .git/hooks; git remote add both /old");
        let mut shell = SandboxShell::start(&user, &[]);
        // The loop keeps the sandbox busy, so the guard cannot tell from idleness who wrote a file.
        shell.run(
            "git remote set-url both /inside; git remote add new /new; \
                 while sleep 0.01; do :; done >/dev/null &",
        );
        user.run_on_host(&format!(
            "git config commit.gpgsign true; git config core.sshCommand mine; \
             git remote set-url both /outside
            {INSTALL_HOOK}; git -C lib config core.sshCommand mine; \
                echo true >.git/modules/lib/hooks/pre-push"
        ));
        let printed = shell.end(0);
        assert!(
            printed.contains("also changed outside:\n      remote.both.url = /inside"),
            "{printed}"
        );
        let kept = "git config commit.gpgsign; git config core.sshCommand; \
             git -C lib config core.sshCommand
            git remote get-url both; git remote get-url new; sh .git/hooks/pre-commit; \
                sh .git/modules/lib/hooks/pre-push";
        // Where both sides changed a setting, the host's value wins.
        assert_eq!(user.run_on_host(kept), "true\nmine\nmine\n/outside\n/new\n");
        assert_eq!(user.run_on_host("find . -name '*from-sandbox*'"), "");
    }
}

#[test]
fn host_settings_in_a_nested_repository_are_kept_while_a_sandbox_is_idle() {
    for user in all_users() {
        let shell = SandboxShell::start(&user, &[]);
        // The guard must have seen that the sandbox is idle, which takes two polls. Each attempt
        // waits longer for that.
        let is_kept = |attempt: u64| {
            std::thread::sleep(Duration::from_millis(300 * attempt));
            user.run_on_host(&format!(
                "git init -q a{attempt}; cd a{attempt}; {INSTALL_HOOK}; \
                 git config alias.mine '!true'"
            ));
            std::thread::sleep(Duration::from_millis(300));
            user.run_on_host(&format!("find a{attempt} -name '*from-sandbox*'"))
                .is_empty()
        };
        let attempt = (1..10).find(|attempt| is_kept(*attempt)).unwrap();
        shell.end(0);
        user.run_on_host(&format!(
            "cd a{attempt}; git mine; sh .git/hooks/pre-commit"
        ));
    }
}

#[test]
fn a_worktree_of_another_repository_that_the_user_adds_stays() {
    let user = current_user();
    let mut shell = SandboxShell::start(&user, &[]);
    shell.run("while sleep 0.01; do :; done >/dev/null &");
    user.run_on_host("git clone -q . ../other; git -C ../other worktree add -q ../repo/tree");
    assert_eq!(shell.end(0), "");
    user.run_on_host("git -C tree log");
}

#[test]
fn the_remotes_of_runs_that_end_together_all_arrive() {
    const RUNS: usize = 20;
    let user = current_user();
    let start = |number| {
        let mut shell = SandboxShell::start(&user, &[]);
        shell.run(&format!("git remote add r{number} https://a.test/{number}"));
        shell
    };
    let mut shells: Vec<_> = (0..RUNS).map(start).collect();
    // Closing every shell's input first makes all the runs end at the same time.
    for shell in &mut shells {
        drop(shell.weir.stdin.take());
    }
    for shell in shells {
        shell.end(0);
    }
    assert_eq!(user.run_on_host("git remote").lines().count(), RUNS);
    assert!(!user.path("home/repo/.git/config").is_symlink());
}

#[test]
fn a_full_disk_leaves_the_config_whole_and_fails_the_run() {
    let user = current_user();
    let script = r#"mkdir ../small; mount -t tmpfs -o size=1m tmpfs ../small
        cd ../small; git init -q; cp .git/config $TOP/before
        $WEIR run -- sh -c 'git remote add a https://a.test/a; cat /dev/zero >filler' 2>&1 ||
            echo "status $?"
        cmp .git/config $TOP/before; rm filler; $WEIR run -- true 2>/dev/null; git remote"#;
    let namespaces = if rustix::process::geteuid().is_root() {
        "-m"
    } else {
        "-Urm"
    };
    let output = assert_success(
        user.command("unshare")
            .args([namespaces, "sh", "-ec", script]),
    );
    assert!(
        output.contains("could not be given these (No space left")
            && output.ends_with("status 125\na\n"),
        "{output}"
    );
}

#[test]
fn settings_that_cannot_be_written_wait_for_the_next_run() {
    let user = current_user();
    fs::write(
        user.path("limits.toml"),
        "[limits]\n'sandbox.git_lock_timeout' = '50ms'\n",
    )
    .unwrap();
    let mut shell = SandboxShell::start(&user, &["--config", "../../limits.toml"]);
    shell.run("git remote add a https://a.test/a");
    // During a run the host's configuration is `.git/weir/config`, and this is git's lock on it.
    user.run_on_host("touch .git/weir/config.lock");
    assert!(
        shell
            .end(EXIT_WEIR_FAILED)
            .contains(".git/weir/config.lock stays locked")
    );
    user.run_on_host("rm .git/weir/config.lock");
    assert!(run_script(&user, "home/repo", "true").contains("remote.a.url"));
    assert_eq!(user.run_on_host("git remote"), "a\n");
    assert_eq!(stderr_of(&mut user.sandbox_command(&[], "true"), 0), "");
}

#[test]
fn a_renamed_remote_keeps_its_login_and_a_removed_one_leaves_nothing() {
    let user = current_user();
    user.run_on_host(
        "git remote add a https://me:hush@a.test/a; git remote add b https://a.test/b; \
         git config remote.b.push HEAD",
    );
    // The sandbox sees the URL without its login, which weir must put back under the new name.
    assert!(
        !run_script(
            &user,
            "home/repo",
            "git remote rename a up; git remote remove b"
        )
        .contains("hush")
    );
    assert_eq!(
        user.run_on_host("git remote; git remote get-url up"),
        "up\nhttps://me:hush@a.test/a\n"
    );
}

#[test]
fn a_config_that_the_user_renames_during_a_run_is_not_lost() {
    let user = current_user();
    user.run_on_host("git remote add a https://a.test/a");
    let shell = SandboxShell::start(&user, &[]);
    // During a run `.git/config` is only a link to the real file, which weir moves back at the end.
    user.run_on_host("mv .git/config ../config.bak");
    shell.end(0);
    assert_eq!(user.run_on_host("git remote"), "a\n");
}

#[test]
fn a_new_repository_at_the_same_path_inherits_no_pending_settings() {
    let user = current_user();
    let mut shell = SandboxShell::start(&user, &[]);
    shell.run("git remote add a https://a.test/a");
    shell.kill();
    user.run_on_host("cd ..; mv repo discarded; git init -q repo");
    run_script(&user, "home/repo", "true");
    assert_eq!(user.run_on_host("git remote"), "");
}
