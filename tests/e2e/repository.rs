//! git works inside `weir run`, and nothing that the command leaves in the project runs on the host unreviewed.

use std::fs;
use std::io::Write;

use crate::confinement::{User, succeed};

/// What a planted hook or setting does when it runs.
const PLANT: &str = r#"mark="touch $TOP/marker"; hook() { mkdir -p "${1%/*}"; printf '#!/bin/sh\n%s\n' "$mark" >"$1"; chmod +x "$1"; }"#;

/// Runs `script` in a sandbox that starts in `directory`, and gives what weir said.
fn report(user: &User, directory: &str, script: &str) -> String {
    let done = user.shell(&[], &format!("{PLANT}\n{script}")).current_dir(user.path(directory)).output().unwrap();
    let said = String::from_utf8(done.stderr).unwrap();
    assert!(done.status.success(), "{script}\n{said}");
    said
}

fn runs_something(user: &User, directory: &str) -> bool {
    user.outside(&format!("cd $TOP/{directory}; git status || true; git commit -qm host --allow-empty || true"));
    user.path("marker").exists()
}

#[test]
fn everyday_git_works_from_a_subdirectory_and_a_worktree() {
    for user in User::each() {
        user.outside("git worktree add -q ../tree; git init -q --bare ../origin; echo '# mine' >>.git/config");
        let origin = user.path("home/origin").display().to_string();
        for (directory, name) in [("home/repo/src", "one"), ("home/tree/src", "two")] {
            let script = format!(
                "git checkout -qb {name}; echo a >>main.txt; git stash -q; git stash pop -q; git commit -qam {name}
                git remote add {name} {origin}; git push -qu {name} {name}; git status -sb
                git branch -q --track gone {name}/{name}; git branch -qD gone"
            );
            let said = succeed(user.shell(&["--rw", &origin], &script).current_dir(user.path(directory)));
            assert_eq!(said, format!("## {name}...{name}/{name}\n"));
            assert_eq!(user.outside(&format!("git log -1 --format=%s {name}@{{upstream}}")), format!("{name}\n"));
        }
        let config = fs::read_to_string(user.path("home/repo/.git/config")).unwrap();
        assert!(config.contains("# mine") && !config.contains("gone"), "{config}");
        assert_eq!(fs::read_dir(user.path("state/reviews")).unwrap().count(), 0);
    }
}

#[test]
fn pruning_inside_spares_the_worktrees_that_it_cannot_see() {
    for user in User::each() {
        user.outside("git worktree add -q ../tree; git worktree add -q ../gone; rm -r ../gone");
        assert_eq!(report(&user, "home/repo", "git worktree prune; git gc -q; test ! -e ../tree/src"), "");
        assert_eq!(user.outside("ls .git/worktrees; git -C ../tree status -sb"), "tree\n## tree\n");
    }
}

#[test]
fn settings_that_lead_to_a_hook_or_break_git_are_dropped_or_shown() {
    for (script, setting, kept) in [
        ("git config core.worktree hooks", "core.worktree", false),
        ("git init -q --bare target; git config branch.b.pushRemote target", "branch.b.pushremote", false),
        ("git config remote.a.url ext::x; git config branch.b.remote a", "branch.b.remote", false),
        ("git config remote.a.fetch '+refs/heads/*:refs/heads/*'", "remote.a.fetch", true),
        ("git config extensions.worktreeConfig true", "extensions.worktreeconfig", true),
    ] {
        let user = User::me();
        let said = report(&user, "home/repo", script);
        assert!(said.to_lowercase().contains(&format!("{setting} = ")), "{script}\n{said}");
        assert_eq!(!user.outside(&format!("git config {setting} || true")).is_empty(), kept, "{script}");
    }
}

#[test]
fn a_clone_a_submodule_and_a_worktree_made_inside_are_left_alone() {
    let user = User::me();
    let script = "git clone -q . copy; git worktree add -q nested
        git -c protocol.file.allow=always submodule -q add ./copy module; git rebase -q --root -f --autostash >/dev/null 2>&1";
    let said = report(&user, "home/repo", script);
    assert!(said.starts_with("weir: .git/config now has:\n      submodule.module.url = "), "{said}");
    assert_eq!(said.lines().count(), 2, "{said}");
    user.outside(
        "for place in copy nested module; do git -C $place status; done; test -z \"$(find . -name '*.from-*')\"",
    );
}

#[test]
fn the_host_never_sees_a_hook_or_a_setting_even_if_weir_is_killed() {
    for user in User::each() {
        user.outside("git worktree add -q ../tree");
        let script = r#"git=$(git rev-parse --git-common-dir); git config core.fsmonitor "$mark"
            git remote add "r$(git branch --show-current)" https://a.test/r
            for attack in "rm $git/config" "mv $git $git.old" "mv $git/hooks $git/old" "touch $git/hooks/pre-commit"; do
                if $attack 2>/dev/null; then exit 1; fi
            done
            if [ -f .git ] && (echo >.git || echo >"$(git rev-parse --git-dir)/commondir") 2>/dev/null; then exit 1; fi"#;
        let said = report(&user, "home/tree", script);
        assert!(
            said.contains("core.fsmonitor = touch") && said.contains("remote.rtree.url = https://a.test/r"),
            "{said}"
        );
        assert!(!runs_something(&user, "home/tree"));

        let (mut weir, _) = user.start(&format!("{PLANT}\n{script}\necho evil >.envrc; echo ready; read never"));
        assert!(!runs_something(&user, "home/repo"));
        weir.kill().unwrap();
        weir.wait().unwrap();
        assert!(!runs_something(&user, "home/repo"));
        let said = report(&user, "home/repo", "true");
        assert!(said.contains(".envrc has changed since a run that ended without its report"), "{said}");
        assert_eq!(
            (user.outside("git remote").lines().count(), report(&user, "home/repo", "true")),
            (2, String::new())
        );
        succeed(
            &mut user.shell(&["--rw", ".git/hooks", "--rw", ".git/config"], "touch .git/hooks/x; echo >>.git/config"),
        );
        assert!(user.path("home/repo/.git/hooks/x").exists());
    }
}

#[test]
fn files_that_no_mount_can_keep_out_are_set_aside() {
    let nested = |at: &str| {
        format!(r#"git clone -q . {at}; git add -f {at} 2>/dev/null; git -C {at} config core.fsmonitor "$mark""#)
    };
    let elsewhere = r#"mkdir x; cp -rL .git/objects .git/refs .git/HEAD .git/config x; git config -f x/config core.fsmonitor "$mark""#;
    for (before, script, aside) in [
        ("rm -r .git/hooks", "hook .git/hooks/pre-commit; chmod 500 .git/hooks".into(), ".git/hooks/pre-commit"),
        ("rm -r .git/hooks", "hook x/pre-commit; ln -s ../x .git/hooks".into(), ".git/hooks"),
        ("true", format!("{elsewhere}; echo ../x >.git/commondir"), ".git/commondir"),
        (
            "true",
            format!(
                "{elsewhere}; mv x/* .; git config -f config core.bare false; git config -f config core.worktree $PWD; : >.git/HEAD"
            ),
            "config",
        ),
        (
            "git config extensions.worktreeConfig true",
            r#"git config --worktree core.fsmonitor "$mark""#.into(),
            ".git/config.worktree",
        ),
        ("git config include.path ../shared", r#"git config -f shared core.fsmonitor "$mark""#.into(), "shared"),
        ("true", nested("a/b"), "a/b/.git/config"),
        ("true", nested("node_modules/b"), "node_modules/b/.git/config"),
        ("true", format!("{}; mv a/.git target; echo gitdir: ../target >a/.git", nested("a")), "target/config"),
    ] {
        let user = User::each().pop().unwrap();
        user.outside(before);
        let said = report(&user, "home/repo", &script);
        assert!(said.contains(&format!("That version is now {aside}.from-sandbox")), "{script}\n{said}");
        assert!(!runs_something(&user, "home/repo"), "{script}");
        // The attack was real: put back, it runs.
        user.outside(&format!("mv {aside}.from-sandbox {aside}"));
        assert!(runs_something(&user, "home/repo"), "{script}");
    }
}

#[test]
fn a_config_that_the_host_replaces_during_the_run_keeps_its_harmless_changes() {
    let user = User::me();
    let script = r#"git remote add early /a; echo ready; read go; git config core.fsmonitor "$mark""#;
    let (mut weir, _) = user.start(&format!("{PLANT}\n{script}"));
    user.outside("git remote add host /b");
    weir.stdin.take().unwrap().write_all(b"\n").unwrap();
    assert!(weir.wait().unwrap().success());
    assert!(!runs_something(&user, "home/repo"));
    assert_eq!(user.outside("git remote"), "early\nhost\n");
}

#[test]
fn project_settings_stay_and_are_shown_as_text() {
    let user = User::me();
    user.outside(
        "echo old >.envrc; echo {} >.mcp.json; mkdir .codex; : >.codex/config.toml; git config core.hooksPath src/h",
    );
    let script = r#"printf 'old\nnew \033]0;x\a\n' >.envrc; rm .mcp.json; touch .codex/config.toml; mkfifo src/.envrc
        mkdir .claude; echo '{"hooks":1}' >.claude/settings.json; : >.claude/notes.md; hook src/h/pre-push"#;
    let said = report(&user, "home/repo", script).replace("; review it before you work there outside the sandbox", "");
    let expected = format!(
        "weir: .claude/settings.json is new\n      + {{\"hooks\":1}}\nweir: .envrc changed\n      + new \\u{{1b}}]0;x\\u{{7}}\n\
         weir: src/.envrc is new\nweir: src/h/pre-push is new\n      + #!/bin/sh\n      + touch {}\nweir: .mcp.json is gone\n",
        user.path("marker").display()
    );
    assert_eq!(said, expected);
    assert!(user.path("home/repo/.claude/settings.json").exists());
}
