//! These tests use git in a sandbox in everyday ways, and check which changes reach the host and
//! what weir reports.
//!
//! The sandbox edits a copy of `.git/config`, and weir's git guard passes only the harmless
//! settings on to the host. The guard keeps its record of each run under `state/reviews`. In a
//! script, `$mark` is a command that leaves a trace if the host ever runs it, and `hook PATH`
//! writes a hook that runs `$mark`.

use std::fs;

use super::harness::{
    PLANT_PRELUDE, SandboxShell, all_users, current_user, host_git_runs_planted_code, run_script,
};
use crate::user::assert_success;

#[test]
fn everyday_git_works_from_a_subdirectory_and_a_worktree() {
    for user in all_users() {
        user.run_on_host(
            "git worktree add -q ../tree; git init -q --bare ../origin; \
             echo '# mine' >>.git/config",
        );
        let origin = user.path("home/origin").display().to_string();
        for (directory, name) in [("home/repo/src", "one"), ("home/tree/src", "two")] {
            let script = format!(
                "git checkout -qb {name}; echo a >>main.txt; git stash -q; \
                 git stash pop -q; git commit -qam {name}
                git remote add {name} {origin}; git push -qu {name} {name}; git status -sb
                git branch -q --track gone {name}/{name}; git branch -qD gone"
            );
            let printed = assert_success(
                user.sandbox_command(&["--rw", &origin], &script)
                    .current_dir(user.path(directory)),
            );
            assert_eq!(printed, format!("## {name}...{name}/{name}\n"));
            assert_eq!(
                user.run_on_host(&format!("git log -1 --format=%s {name}@{{upstream}}")),
                format!("{name}\n")
            );
        }
        let config = fs::read_to_string(user.path("home/repo/.git/config")).unwrap();
        assert!(
            config.contains("# mine") && !config.contains("gone"),
            "{config}"
        );
        // During a run, `.git/config` is a link into `.git/weir`. The end of the run undoes that,
        // and removes the guard's record.
        assert!(
            !user.path("home/repo/.git/config").is_symlink()
                && !user.path("home/repo/.git/weir").exists()
        );
        assert_eq!(fs::read_dir(user.path("state/reviews")).unwrap().count(), 0);
    }
}

#[test]
fn pruning_inside_spares_the_worktrees_that_it_cannot_see() {
    for user in all_users() {
        // `gone` is really gone and may be pruned. `tree` only looks gone from inside the sandbox.
        user.run_on_host("git worktree add -q ../tree; git worktree add -q ../gone; rm -r ../gone");
        assert_eq!(
            run_script(
                &user,
                "home/repo",
                "git worktree prune; git gc -q; test ! -e ../tree/src"
            ),
            ""
        );
        assert_eq!(
            user.run_on_host("ls .git/worktrees; git -C ../tree status -sb"),
            "tree\n## tree\n"
        );
    }
}

#[test]
fn settings_that_lead_to_a_hook_or_break_git_are_dropped_or_shown() {
    // Every setting here is reported. The first three could make git write or run a hook or a
    // program, and are dropped. The last two could only break git, and are kept.
    for (script, setting, kept) in [
        ("git config core.worktree hooks", "core.worktree", false),
        (
            "git init -q --bare target; git config branch.b.pushRemote target",
            "branch.b.pushremote",
            false,
        ),
        (
            "git config remote.a.url ext::x; git config branch.b.remote a",
            "branch.b.remote",
            false,
        ),
        (
            "git config remote.a.fetch '+refs/heads/*:refs/heads/*'",
            "remote.a.fetch",
            true,
        ),
        (
            "git config extensions.worktreeConfig true",
            "extensions.worktreeconfig",
            true,
        ),
    ] {
        let user = current_user();
        let printed = run_script(&user, "home/repo", script);
        assert!(
            printed.to_lowercase().contains(&format!("{setting} = ")),
            "{script}\n{printed}"
        );
        assert_eq!(
            !user
                .run_on_host(&format!("git config {setting} || true"))
                .is_empty(),
            kept,
            "{script}"
        );
    }
}

#[test]
fn a_clone_a_submodule_and_a_worktree_made_inside_are_left_alone() {
    let user = current_user();
    let script = "git clone -q . copy; git worktree add -q nested
        git -c protocol.file.allow=always submodule -q add ./copy module; \
            git rebase -q --root -f --autostash >/dev/null 2>&1";
    let printed = run_script(&user, "home/repo", script);
    assert!(
        printed.starts_with("weir: .git/config now has:\n      submodule.module.url = "),
        "{printed}"
    );
    assert_eq!(printed.lines().count(), 2, "{printed}");
    user.run_on_host(
        "for place in copy nested module; do git -C $place status; done; \
         test -z \"$(find . -name '*.from-*')\"",
    );
}

#[test]
fn the_host_never_sees_a_hook_or_a_setting_even_if_weir_is_killed() {
    for user in all_users() {
        user.run_on_host("git worktree add -q ../tree");
        let script = r#"git=$(git rev-parse --git-common-dir); git config core.fsmonitor "$mark"
            git remote add "r$(git branch --show-current)" https://a.test/r
            for attack in "rm $git/config" "mv $git $git.old" "mv $git/hooks $git/old" \
                "touch $git/hooks/pre-commit" "touch $git/weir/config" "mv $git/weir $git/old"; do
                if $attack 2>/dev/null; then exit 1; fi
            done
            if [ -f .git ] &&
                (echo >.git || echo >"$(git rev-parse --git-dir)/commondir") 2>/dev/null
            then exit 1; fi"#;
        let printed = run_script(&user, "home/tree", script);
        assert!(
            printed.contains("core.fsmonitor = touch")
                && printed.contains("remote.rtree.url = https://a.test/r"),
            "{printed}"
        );
        assert!(!host_git_runs_planted_code(&user, "home/tree"));

        let mut weir = user.start(&format!(
            "{PLANT_PRELUDE}\n{script}\necho evil >.envrc; echo ready; read never"
        ));
        assert!(!host_git_runs_planted_code(&user, "home/repo"));
        weir.kill().unwrap();
        weir.wait().unwrap();
        assert!(!host_git_runs_planted_code(&user, "home/repo"));
        // The next run reports for the killed one and merges its remote, which joins `rtree`.
        let printed = run_script(&user, "home/repo", "true");
        assert!(
            printed.contains(".envrc has changed since a run that ended without its report"),
            "{printed}"
        );
        assert_eq!(user.run_on_host("git remote").lines().count(), 2);
        assert_eq!(run_script(&user, "home/repo", "true"), "");

        // An explicit --rw lifts the protection.
        assert_success(&mut user.sandbox_command(
            &["--rw", ".git/hooks", "--rw", ".git/config"],
            "touch .git/hooks/x; echo >>.git/config",
        ));
        assert!(user.path("home/repo/.git/hooks/x").exists());
    }
}

#[test]
fn submodules_work_inside_and_keep_their_settings() {
    let user = current_user();
    user.run_on_host(
        "git clone -q . ../library; git config --global protocol.file.allow always
        git submodule -q add ../library lib; git commit -qm lib",
    );
    let script = r#"git -C lib checkout -qb work; git -C lib commit -qm work --allow-empty
        git -C lib remote add fork https://a.test/fork; git -C lib config core.fsmonitor "$mark"
        if hook .git/modules/lib/hooks/pre-commit 2>/dev/null; then exit 1; fi
        git -C lib config --unset core.fsmonitor; git commit -qam newer
        git mv lib moved; git commit -qm moved
        git submodule -q deinit moved; git submodule -q update --init --no-fetch 2>/dev/null"#;
    let printed = run_script(&user, "home/repo", script);
    assert_eq!(
        printed,
        "weir: .git/modules/lib/config now has:\n      remote.fork.url = \
         https://a.test/fork\n"
    );
    assert_eq!(
        user.run_on_host("git status -s; git -C moved log -1 --format=%s; git -C moved remote"),
        "work\nfork\norigin\n"
    );
}

#[test]
fn a_clone_from_an_earlier_run_can_be_moved_and_removed() {
    let user = current_user();
    assert_eq!(
        run_script(
            &user,
            "home/repo",
            "git clone -q . copy; git clone -q --mirror . mirror"
        ),
        ""
    );
    user.run_on_host("git -C copy config alias.mine '!true'; echo true >copy/.git/hooks/pre-push");
    // The user wrote this alias and this hook, so moving them does not make them the sandbox's.
    assert_eq!(
        run_script(
            &user,
            "home/repo",
            "mv copy moved; git -C moved mine; rm -rf mirror"
        ),
        ""
    );
    assert_eq!(
        run_script(
            &user,
            "home/repo",
            "test -f moved/.git/hooks/pre-push; rm -rf moved"
        ),
        ""
    );
}

#[test]
fn a_guard_record_of_version_1_is_still_read() {
    let user = current_user();
    let mut shell = SandboxShell::start(&user, &[]);
    shell.run("true");
    let record = fs::read_dir(user.path("state/reviews"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    shell.end(0);
    // This forges the record that a killed run of an older weir would have left: the original
    // configuration, the sandbox's copy with two more settings, and the project's earlier files.
    user.run_on_host(&format!(
        r#"mkdir -p {0}/git; cp .git/config {0}/config; cp .git/config {0}/git/config
        git config -f {0}/git/config remote.old.url https://a.test/old
        git config -f {0}/git/config core.pager x
        echo '{{"version":1,"files":{{"'$PWD'/.envrc":{{"inode":1,"length":1,"changed":[1,2]}}}}}}' \
            >{0}/before.json
        echo new >.envrc; echo ../elsewhere >.git/commondir"#,
        record.display()
    ));
    let printed = run_script(&user, "home/repo", "git remote get-url old");
    for expected in [
        ".envrc has changed since a run",
        "core.pager = x",
        "now .git/commondir.from-sandbox",
    ] {
        assert!(printed.contains(expected), "{printed}");
    }
    assert_eq!(
        user.run_on_host("git remote; git config core.pager || true"),
        "old\n"
    );
    assert!(!record.exists());
}

#[test]
fn project_settings_stay_and_are_shown_as_text() {
    let user = current_user();
    user.run_on_host("echo old >.envrc; echo {} >.mcp.json; mkdir .codex; : >.codex/config.toml");
    let script = r#"printf 'old\nnew \033]0;x\a\n' >.envrc; rm .mcp.json
        touch .codex/config.toml; mkfifo src/.envrc
        mkdir .claude; echo '{"hooks":1}' >.claude/settings.json; : >.claude/notes.md"#;
    let printed = run_script(&user, "home/repo", script)
        .replace("; review it before you work there outside the sandbox", "");
    // The guard reports only the files that tools run unasked, which `notes.md` is not, and only if
    // their content changed. A FIFO has no lines to show, and control characters are escaped.
    let expected = "weir: .claude/settings.json is new\n      + {\"hooks\":1}\n\
        weir: .envrc changed\n      + new \\u{1b}]0;x\\u{7}\nweir: src/.envrc is new\n\
        weir: .mcp.json is gone\n";
    assert_eq!(printed, expected);
    assert!(user.path("home/repo/.claude/settings.json").exists());
}
