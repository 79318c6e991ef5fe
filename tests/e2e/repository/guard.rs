//! These tests check the git guard, which disables any hook or setting that the sandbox plants for
//! the host's git.
//!
//! The guard acts while the command is still running. It sets a file aside by renaming it to
//! `NAME.from-sandbox`.
//!
//! In a script, `$mark` is the planted command, which leaves a trace if the host ever runs it, and
//! `hook PATH` writes a hook that runs `$mark`.

use std::fs;
use std::io::Write;

use super::harness::{
    PLANT_PRELUDE, SandboxShell, all_users, current_user, eventually, host_git_runs_planted_code,
    run_script, stderr_of, without_git_secret,
};
use crate::user::{EXIT_WEIR_FAILED, User, assert_success};

/// A script that creates `x`, a copy of the repository's git directory whose configuration runs the
/// planted command.
const COPY_GIT_DIR: &str = "mkdir x; cp -rL .git/objects .git/refs .git/config x; \
                            git config -f x/config core.fsmonitor \"$mark\"";

/// Returns a script that adds a nested repository at `path`, whose configuration runs the planted
/// command.
fn plant_nested_repository(path: &str) -> String {
    format!(
        "git clone -q . {path}; git add -f {path} 2>/dev/null; \
         git -C {path} config core.fsmonitor \"$mark\""
    )
}

/// Writes an operator file (weir's TOML configuration) with one line under `[limits]`, and returns
/// the flags that select it.
fn with_limit(user: &User, setting: &str) -> [&'static str; 2] {
    fs::write(user.path("limits.toml"), format!("[limits]\n{setting}\n")).unwrap();
    ["--config", "../../limits.toml"]
}

/// Waits until the sandbox's version of `path` has been moved to `PATH.from-sandbox`.
#[track_caller]
fn wait_until_set_aside(user: &User, path: &str) {
    let aside = user.path(&format!("home/repo/{path}.from-sandbox"));
    // The guard first writes the safe replacement under that name and then swaps the two, so the
    // content matters.
    let is_planted =
        |text: String| text.contains("marker") || text.contains("../x") || text.contains("/state/");
    eventually(path, || {
        aside.is_symlink() || fs::read_to_string(&aside).is_ok_and(is_planted)
    });
}

#[test]
fn files_that_no_mount_can_keep_out_are_set_aside_at_once() {
    let gitdir_in_home = "git clone -q . ~/b; git -C ~/b config core.fsmonitor \"$mark\"; \
                          git clone -q . a; git add a 2>/dev/null; \
                          mv a/.git /tmp; echo gitdir: $(cat home)/b/.git >a/.git";
    let separate_git_dir = "git clone -q --separate-git-dir target . a; git add a 2>/dev/null; \
                            git -C a config core.fsmonitor \"$mark\"";
    for (host_setup, script, aside) in [
        // `commondir` makes git take its configuration and hooks from another directory.
        (
            "true",
            format!("{COPY_GIT_DIR}; echo ../x >.git/commondir"),
            ".git/commondir",
        ),
        (
            "git config core.hooksPath src/h",
            "hook src/h/pre-commit".into(),
            "src/h/pre-commit",
        ),
        (
            "git config core.hooksPath src/h",
            "hook x/pre-commit; ln -s ../x src/h".into(),
            "src/h",
        ),
        // Mode 300 lets git run a hook in the directory, but keeps the guard from listing it.
        (
            "git config --global core.hooksPath .h",
            "mkdir -m 300 .h; hook .h/pre-commit".into(),
            ".h/pre-commit",
        ),
        (
            "git config extensions.worktreeConfig true",
            r#"git config --worktree core.fsmonitor "$mark""#.into(),
            ".git/config.worktree",
        ),
        (
            "git config include.path ../shared",
            r#"git config -f shared core.fsmonitor "$mark""#.into(),
            "shared",
        ),
        // Once a nested repository is in the index, `git status` in the project runs git inside it.
        ("true", plant_nested_repository("a/b"), "a/b/.git/config"),
        (
            "true",
            plant_nested_repository("node_modules/b"),
            "node_modules/b/.git/config",
        ),
        ("true", separate_git_dir.into(), "target/config"),
        // The file `home` tells the script where the host stores the sandbox's home, so that a
        // `.git` file can point there.
        (
            "$WEIR run -- true; echo $TOP/state/homes/*/home >home",
            gitdir_in_home.into(),
            "a/.git",
        ),
    ] {
        let user = without_git_secret(User::least_privileged());
        user.run_on_host(host_setup);
        let mut shell = SandboxShell::start(&user, &[]);
        shell.run(&script);
        wait_until_set_aside(&user, aside);
        assert!(!host_git_runs_planted_code(&user, "home/repo"), "{script}");
        let printed = shell.end(0);
        assert!(
            printed.contains(&format!("That version is now {aside}.from-sandbox")),
            "{script}\n{printed}"
        );

        // This shows that the planted file was really dangerous: once it is put back, its command
        // runs.
        user.run_on_host(&format!("mv {aside}.from-sandbox {aside}"));
        assert!(host_git_runs_planted_code(&user, "home/repo"), "{script}");
    }
}

#[test]
fn a_setting_written_after_the_host_has_rewritten_its_config_never_arrives() {
    for user in all_users() {
        let mut shell = SandboxShell::start(&user, &[]);
        user.run_on_host("git remote add host /b");
        shell.run(r#"git remote add inside /a; git config core.fsmonitor "$mark""#);
        assert!(!host_git_runs_planted_code(&user, "home/repo"));
        shell.kill();
        assert!(!host_git_runs_planted_code(&user, "home/repo"));
        eventually("the file is moved back", || {
            !user.path("home/repo/.git/config").is_symlink()
        });
        assert!(run_script(&user, "home/repo", "true").contains("core.fsmonitor = touch"));
        assert!(!host_git_runs_planted_code(&user, "home/repo"));
        assert_eq!(user.run_on_host("git remote"), "host\ninside\n");
    }
}

#[test]
fn a_config_that_an_editor_replaces_is_protected_again() {
    for user in all_users() {
        let mut shell = SandboxShell::start(&user, &[]);
        // `sed -i` replaces the link that protects `.git/config` with a regular file. The script
        // waits until the sandbox sees its own copy again.
        user.run_on_host("sed -i '$a [alias]\\nmine = !true' .git/config");
        shell.run(
            "until [ \"$(readlink .git/config)\" = /.weir/git/config ]; \
             do sleep 0.05; done",
        );
        shell.run(r#"git config core.fsmonitor "$mark""#);
        assert!(!host_git_runs_planted_code(&user, "home/repo"));
        shell.end(0);
        user.run_on_host("git mine");
    }
}

#[test]
fn the_guard_keeps_running_when_weir_is_suspended_or_killed() {
    let user = current_user();
    let mut shell = SandboxShell::start(&user, &[]);
    user.run_on_host(&format!("kill -STOP {}", shell.weir.id()));
    shell.run(&format!("{COPY_GIT_DIR}; echo ../x >.git/commondir"));
    wait_until_set_aside(&user, ".git/commondir");
    // The guard must search even a directory whose permissions have been removed.
    shell.run(
        "git init -q /tmp/a; hook /tmp/a/.git/hooks/pre-commit; mkdir b; cp -r /tmp/a b; \
         chmod 0 b",
    );
    shell.kill();
    let record = fs::read_dir(user.path("state/reviews"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    eventually("the last search", || record.join("complete").exists());
    user.run_on_host("chmod 700 b; test ! -e b/a/.git/hooks/pre-commit");
    let printed = run_script(&user, "home/repo", "true");
    assert!(
        printed.contains("now .git/commondir.from-sandbox")
            && printed.contains("b/a/.git/hooks/pre-commit is new"),
        "{printed}"
    );
}

#[test]
fn a_sandbox_whose_guard_dies_is_stopped() {
    let user = current_user();
    let shell = SandboxShell::start(&user, &[]);
    let id = shell.weir.id();
    user.run_on_host(&format!(
        "for child in $(cat /proc/{id}/task/*/children); do
            if grep -q git-guard /proc/$child/cmdline; then kill -KILL $child; fi
        done"
    ));
    let SandboxShell { mut weir, .. } = shell;
    // `wait_with_output` would close the shell's input, and so end the run before weir notices that
    // the guard is gone.
    let _input = weir.stdin.take();
    let output = weir.wait_with_output().unwrap();
    assert!(
        output.status.code() == Some(EXIT_WEIR_FAILED)
            && String::from_utf8_lossy(&output.stderr).contains("guard"),
        "{output:?}"
    );
}

#[test]
fn a_sandbox_that_keeps_planting_files_is_stopped() {
    let plant = |count: usize, path: &str| {
        format!(
            "git init -q a; for n in $(seq {count}); do echo x >new; mv new {path}; \
             while [ -e {path} ]; do sleep 0.01; done; done"
        )
    };
    // The first limit counts how often one file is set aside, and the second counts all files.
    for (limit, path) in [
        ("sandbox.git_repeats", ".git/commondir"),
        ("sandbox.git_reversals", "a/.git/hooks/h$n"),
    ] {
        let user = current_user();
        let flags = with_limit(&user, &format!("'{limit}' = 3"));
        stderr_of(&mut user.sandbox_command(&flags, &plant(3, path)), 0);
        let printed = stderr_of(
            &mut user.sandbox_command(&flags, &format!("{}; sleep 600", plant(4, path))),
            EXIT_WEIR_FAILED,
        );
        assert!(
            printed.contains("the command was stopped") && printed.contains(limit),
            "{printed}"
        );
        user.run_on_host("git status");
    }
}

#[test]
fn a_write_that_raises_no_event_is_set_aside_too() {
    let user = current_user();
    let mut shell = SandboxShell::start(&user, &[]);
    // inotify reports a write through a hard link under that link's name, so the guard finds this
    // one only by reading git's files again, which it does every second.
    shell.run("git clone -q . a; git add a 2>/dev/null; ln a/.git/config link");
    shell.run(r#"printf '[core]\nfsmonitor = %s\n' "$mark" >>link"#);
    wait_until_set_aside(&user, "a/.git/config");
    assert!(!host_git_runs_planted_code(&user, "home/repo"));
    shell.end(0);
}

#[test]
fn a_repository_is_found_however_the_project_is_padded() {
    let long_names = "python3 -c \"import os; [os.makedirs(f'pad/{n:0250}') for n in range(400)]\"";
    // A repository 250 directories down is still searched, and one 300 down is reported as too
    // deep.
    let nearly_too_deep = "d/".repeat(250);
    let deep = "d/".repeat(300);
    // Each of the first four cases exhausts one of the guard's limits before the hook is planted.
    for (limit, padding, location) in [
        ("'sandbox.git_watches' = 1", "true", "node_modules/a"),
        ("'sandbox.review_bytes' = '64KiB'", long_names, "pad/z/a"),
        (
            "'sandbox.review_bytes' = '64KiB'",
            "mkdir -p .claude/skills; head -c 3M /dev/zero >.claude/skills/a",
            "z/a",
        ),
        (
            "'sandbox.review_entries' = 1000",
            "mkdir pad; cd pad; seq 1100 | xargs mkdir; cd ..",
            "pad/z/a",
        ),
        ("", "true", &nearly_too_deep),
        ("", "true", &deep),
    ] {
        let user = current_user();
        let script = format!(
            "{PLANT_PRELUDE}\n{padding}; git init -q /tmp/a; \
             hook /tmp/a/.git/hooks/pre-commit
            mkdir -p {location} && cp -r /tmp/a/.git {location} || true"
        );
        let printed = stderr_of(
            &mut user.sandbox_command(&with_limit(&user, limit), &script),
            0,
        );
        assert_eq!(
            user.run_on_host("find . -name pre-commit"),
            "",
            "{limit} {location}\n{printed}"
        );
        assert_eq!(
            printed.contains("is too deep"),
            location == deep,
            "{printed}"
        );
    }
}

#[test]
fn a_link_in_place_of_a_submodules_git_directory_is_set_aside() {
    let user = current_user();
    // The user made the link `mine` before the run, so it stays.
    user.run_on_host("mkdir -p .git/modules; ln -s $TOP .git/modules/mine");
    let printed = run_script(
        &user,
        "home/repo",
        "mkdir .git/modules/a; ln -s /tmp .git/modules/a/b; ln -s /tmp .git/worktrees",
    );
    let links = user.run_on_host("find .git -type l | sort");
    assert_eq!(
        links, ".git/modules/a/b.from-sandbox\n.git/modules/mine\n.git/worktrees.from-sandbox\n",
        "{printed}"
    );
}

#[test]
fn a_repository_that_the_command_breaks_is_safe_to_repair() {
    let user = current_user();
    // Without `HEAD`, `.git` no longer looks like a repository, but its `commondir` must still go.
    run_script(
        &user,
        "home/repo",
        &format!("{COPY_GIT_DIR}; mv .git/HEAD head; echo ../x >.git/commondir"),
    );
    user.run_on_host("mv head .git/HEAD");
    assert!(!host_git_runs_planted_code(&user, "home/repo"));
}

#[test]
fn a_hook_staged_by_one_run_cannot_be_activated_by_the_next() {
    let user = current_user();
    // Without `HEAD`, `stage` is not a git directory, so the first run has nothing to report.
    let prepare = "git init -q /tmp/a; hook /tmp/a/.git/hooks/pre-commit; rm /tmp/a/.git/HEAD
        mkdir -p node_modules/a; cp -r /tmp/a/.git node_modules/a/stage";
    assert_eq!(run_script(&user, "home/repo", prepare), "");
    let printed = run_script(
        &user,
        "home/repo",
        "cd node_modules/a; cp ../../.git/HEAD stage; mv stage .git",
    );
    assert_eq!(user.run_on_host("find . -name pre-commit"), "", "{printed}");
}

#[test]
fn hooks_and_includes_in_the_work_tree_stay_as_they_are() {
    for user in all_users() {
        user.run_on_host(
            "mkdir -p .husky/_ scripts; \
             echo true | tee .husky/_/pre-commit .husky/pre-commit scripts/check >/dev/null
            git config filter.a.clean 'sh clean.sh'; echo cat >clean.sh
            git config core.hooksPath .husky/_; git config include.path ../shared; \
                echo '[a]' >shared
            ln -s ../../scripts/check .git/hooks/pre-push",
        );
        // A filter's script, a linked hook's target and an included file are read-only. `os.rename`
        // fails across mounts, so it shows that `scripts` itself has not become a mount point.
        let script = "for file in clean.sh scripts/check shared; do
                if (echo >>$file) 2>/dev/null; then exit 1; fi
            done
            echo true >.husky/_/pre-commit; touch scripts/other; python3 -c \"import os; \
                os.rename('scripts/other', 'other')\"";
        assert_eq!(run_script(&user, "home/repo", script), "");
        // The sandbox writes to a copy of the hooks' directory. It can replace `scripts`, but the
        // guard then sets the new `check` aside.
        let printed = run_script(
            &user,
            "home/repo",
            "mv scripts old; mkdir scripts; \
             echo evil | tee scripts/check >.husky/_/pre-commit",
        );
        assert_eq!(
            user.run_on_host("cat .husky/_/pre-commit; cat scripts/check 2>/dev/null || true"),
            "true\n",
            "{printed}"
        );
        assert_success(
            &mut user.sandbox_command(&["--rw", ".husky"], "echo more >>.husky/pre-commit"),
        );
        assert_eq!(user.run_on_host("cat .husky/pre-commit"), "true\nmore\n");
    }
}

#[test]
fn tracked_hooks_follow_a_switch_inside_and_reach_the_host_only_by_hand() {
    for user in all_users() {
        user.run_on_host(
            "mkdir hooks; echo old >hooks/pre-push; git add hooks; git commit -qm old; \
             git config core.hooksPath hooks
            git switch -qc other; echo new >hooks/pre-push; git commit -qam new; git switch -q -
            git worktree add -q --detach .trees/a; echo .trees >>.git/info/exclude",
        );
        assert_eq!(
            run_script(
                &user,
                "home/repo",
                "git switch -q other; git diff --quiet HEAD; git switch -q -"
            ),
            ""
        );
        let printed = run_script(
            &user,
            "home/repo",
            "hook hooks/pre-commit; hook .trees/a/hooks/pre-commit",
        );
        assert!(
            !host_git_runs_planted_code(&user, "home/repo")
                && !host_git_runs_planted_code(&user, "home/repo/.trees/a")
        );
        let saved = printed
            .split_once("version is in ")
            .unwrap()
            .1
            .split_once(". Review")
            .unwrap()
            .0;
        // The saved copy has the planted hook, and the tracked one that was already there.
        assert_eq!(
            user.run_on_host(&format!("ls {saved}")),
            "pre-commit\npre-push\n"
        );
    }
}

#[test]
fn host_git_never_writes_through_a_link_made_in_the_sandbox() {
    for user in all_users() {
        user.run_on_host(
            "echo mine >$TOP/victim; mkdir -p .git/info; \
             ln -sf $TOP/victim .git/info/exclude",
        );
        run_script(
            &user,
            "home/repo",
            "mkdir prepared; ln -s $TOP/victim prepared/HEAD",
        );
        let script = "rm -r .git/COMMIT_EDITMSG .git/logs; ln -s $TOP/victim .git/COMMIT_EDITMSG; \
             mv prepared .git/logs";
        let printed = run_script(&user, "home/repo", script);
        // The user made the link `exclude`, so it is not reported.
        assert!(
            printed.contains("COMMIT_EDITMSG is a new link") && !printed.contains("exclude"),
            "{printed}"
        );
        assert_eq!(
            user.run_on_host("git commit -qm host --allow-empty; cat $TOP/victim"),
            "mine\n"
        );
    }
}

#[test]
fn moving_the_project_ends_its_run_and_the_guard_checks_the_new_location() {
    for user in all_users() {
        let mut shell = SandboxShell::start(&user, &[]);
        shell.run("git remote add fork https://a.test/fork; echo x >.envrc");
        user.run_on_host("cd ..; mv repo moved; git clone -q moved repo");
        let plant = "git init -q sub; git -C sub config core.fsmonitor \"$mark\"; sleep 600";
        let _ = writeln!(shell.weir.stdin.as_mut().unwrap(), "{plant}");
        let printed = shell.end(EXIT_WEIR_FAILED);
        assert!(
            printed.contains("the project was moved") && printed.contains(".envrc is new"),
            "{printed}"
        );
        user.run_on_host("mkdir -p ../moved/sub");
        assert!(!host_git_runs_planted_code(&user, "home/moved/sub"));
        // The sandbox's remote reaches the moved repository, and not the clone at the old path.
        assert_eq!(
            user.run_on_host("git remote; git -C ../moved remote"),
            "origin\nfork\n"
        );
    }
}

#[test]
fn submodules_past_the_bound_are_watched_instead() {
    let user = current_user();
    user.run_on_host(
        "git clone -q . ../library; \
         git -c protocol.file.allow=always submodule -q add ../library lib",
    );
    let script = "echo x >.git/modules/lib/hooks/pre-commit";
    // With a limit of 2, the submodule's hooks are mounted read-only, so the shell fails with
    // status 2. With a limit of 1, only the main repository is, and the guard sets the hook aside.
    assert!(
        stderr_of(
            &mut user.sandbox_command(&with_limit(&user, "'sandbox.git_mounted' = 2"), script),
            2
        )
        .contains("Read-only")
    );
    let printed = stderr_of(
        &mut user.sandbox_command(&with_limit(&user, "'sandbox.git_mounted' = 1"), script),
        0,
    );
    assert!(printed.contains("pre-commit.from-sandbox"), "{printed}");
}
