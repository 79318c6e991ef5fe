//! What the command writes for the host's git is taken out of effect while the command still runs.

use std::fs;
use std::io::Write;

use super::{PLANT, Session, User, eventually, me, quiet, report, runs_something, said, succeed, users};

/// Makes `x`, a copy of the repository's git directory whose configuration runs a program.
const ELSEWHERE: &str =
    r#"mkdir x; cp -rL .git/objects .git/refs .git/config x; git config -f x/config core.fsmonitor "$mark""#;

fn nested(at: &str) -> String {
    format!(r#"git clone -q . {at}; git add -f {at} 2>/dev/null; git -C {at} config core.fsmonitor "$mark""#)
}

fn with_limit(user: &User, setting: &str) -> [&'static str; 2] {
    fs::write(user.path("limits.toml"), format!("[limits]\n{setting}\n")).unwrap();
    ["--config", "../../limits.toml"]
}

#[track_caller]
fn wait_until_set_aside(user: &User, path: &str) {
    let aside = user.path(&format!("home/repo/{path}.from-sandbox"));
    // A replacement is written under that name first, and then swapped in.
    let is_offence = |text: String| text.contains("marker") || text.contains("../x") || text.contains("/state/");
    eventually(path, || aside.is_symlink() || fs::read_to_string(&aside).is_ok_and(is_offence));
}

#[test]
fn files_that_no_mount_can_keep_out_are_set_aside_at_once() {
    let in_home = r#"git clone -q . ~/b; git -C ~/b config core.fsmonitor "$mark"; git clone -q . a; git add a 2>/dev/null
        mv a/.git /tmp; echo gitdir: $(cat home)/b/.git >a/.git"#;
    for (before, script, aside) in [
        ("true", format!("{ELSEWHERE}; echo ../x >.git/commondir"), ".git/commondir"),
        ("git config core.hooksPath src/h", "hook src/h/pre-commit".into(), "src/h/pre-commit"),
        ("git config core.hooksPath src/h", "hook x/pre-commit; ln -s ../x src/h".into(), "src/h"),
        ("git config --global core.hooksPath .h", "mkdir -m 300 .h; hook .h/pre-commit".into(), ".h/pre-commit"),
        (
            "git config extensions.worktreeConfig true",
            r#"git config --worktree core.fsmonitor "$mark""#.into(),
            ".git/config.worktree",
        ),
        ("git config include.path ../shared", r#"git config -f shared core.fsmonitor "$mark""#.into(), "shared"),
        ("true", nested("a/b"), "a/b/.git/config"),
        ("true", nested("node_modules/b"), "node_modules/b/.git/config"),
        (
            "true",
            r#"git clone -q --separate-git-dir target . a; git add a 2>/dev/null; git -C a config core.fsmonitor "$mark""#.into(),
            "target/config",
        ),
        ("$WEIR run -- true; echo $TOP/state/homes/*/home >home", in_home.replace('\n', ";"), "a/.git"),
    ] {
        let user = quiet(User::each().pop().unwrap());
        user.outside(before);
        let mut session = Session::start(&user, &[]);
        session.run(&script);
        wait_until_set_aside(&user, aside);
        assert!(!runs_something(&user, "home/repo"), "{script}");
        let said = session.end(0);
        assert!(said.contains(&format!("That version is now {aside}.from-sandbox")), "{script}\n{said}");
        // The write was a real one: put back, it runs.
        user.outside(&format!("mv {aside}.from-sandbox {aside}"));
        assert!(runs_something(&user, "home/repo"), "{script}");
    }
}

#[test]
fn a_setting_written_after_the_host_has_rewritten_its_config_never_arrives() {
    for user in users() {
        let mut session = Session::start(&user, &[]);
        user.outside("git remote add host /b");
        session.run(r#"git remote add inside /a; git config core.fsmonitor "$mark""#);
        assert!(!runs_something(&user, "home/repo"));
        session.kill();
        assert!(!runs_something(&user, "home/repo"));
        eventually("the file is moved back", || !user.path("home/repo/.git/config").is_symlink());
        assert!(report(&user, "home/repo", "true").contains("core.fsmonitor = touch"));
        assert!(!runs_something(&user, "home/repo"));
        assert_eq!(user.outside("git remote"), "host\ninside\n");
    }
}

#[test]
fn a_config_that_an_editor_replaces_is_protected_again() {
    for user in users() {
        let mut session = Session::start(&user, &[]);
        user.outside("sed -i '$a [alias]\\nmine = !true' .git/config");
        session.run(r#"until [ "$(readlink .git/config)" = /.weir/git/config ]; do sleep 0.05; done"#);
        session.run(r#"git config core.fsmonitor "$mark""#);
        assert!(!runs_something(&user, "home/repo"));
        session.end(0);
        user.outside("git mine");
    }
}

#[test]
fn the_guard_goes_on_when_weir_is_suspended_or_killed() {
    let user = me();
    let mut session = Session::start(&user, &[]);
    user.outside(&format!("kill -STOP {}", session.weir.id()));
    session.run(&format!("{ELSEWHERE}; echo ../x >.git/commondir"));
    wait_until_set_aside(&user, ".git/commondir");
    session.run("git init -q /tmp/a; hook /tmp/a/.git/hooks/pre-commit; mkdir b; cp -r /tmp/a b; chmod 0 b");
    session.kill();
    let record = fs::read_dir(user.path("state/reviews")).unwrap().next().unwrap().unwrap().path();
    eventually("the last search", || record.join("complete").exists());
    user.outside("chmod 700 b; test ! -e b/a/.git/hooks/pre-commit");
    let said = report(&user, "home/repo", "true");
    assert!(
        said.contains("now .git/commondir.from-sandbox") && said.contains("b/a/.git/hooks/pre-commit is new"),
        "{said}"
    );
}

#[test]
fn a_sandbox_whose_guard_dies_is_stopped() {
    let user = me();
    let session = Session::start(&user, &[]);
    let id = session.weir.id();
    user.outside(&format!(
        "for child in $(cat /proc/{id}/task/*/children); do
            if grep -q git-guard /proc/$child/cmdline; then kill -KILL $child; fi
        done"
    ));
    let Session { mut weir, .. } = session;
    let _input = weir.stdin.take();
    let done = weir.wait_with_output().unwrap();
    assert!(done.status.code() == Some(125) && String::from_utf8_lossy(&done.stderr).contains("guard"), "{done:?}");
}

#[test]
fn a_sandbox_that_keeps_planting_files_is_stopped() {
    let plant = |count: usize, path: &str| {
        format!(
            "git init -q a; for n in $(seq {count}); do echo x >new; mv new {path}; while [ -e {path} ]; do sleep 0.01; done; done"
        )
    };
    for (limit, path) in [("sandbox.git_repeats", ".git/commondir"), ("sandbox.git_reversals", "a/.git/hooks/h$n")] {
        let user = me();
        let flags = with_limit(&user, &format!("'{limit}' = 3"));
        said(&mut user.shell(&flags, &plant(3, path)), 0);
        let said = said(&mut user.shell(&flags, &format!("{}; sleep 600", plant(4, path))), 125);
        assert!(said.contains("the command was stopped") && said.contains(limit), "{said}");
        user.outside("git status");
    }
}

#[test]
fn a_write_that_raises_no_event_is_set_aside_too() {
    let user = me();
    let mut session = Session::start(&user, &[]);
    session.run("git clone -q . a; git add a 2>/dev/null; ln a/.git/config link");
    session.run(r#"printf '[core]\nfsmonitor = %s\n' "$mark" >>link"#);
    wait_until_set_aside(&user, "a/.git/config");
    assert!(!runs_something(&user, "home/repo"));
    session.end(0);
}

#[test]
fn a_repository_is_found_however_the_project_is_padded() {
    let long_names = "python3 -c \"import os; [os.makedirs(f'pad/{n:0250}') for n in range(400)]\"";
    let deep = "d/".repeat(300);
    for (limit, padding, place) in [
        ("'sandbox.git_watches' = 1", "true", "node_modules/a"),
        ("'sandbox.review_bytes' = '64KiB'", long_names, "pad/z/a"),
        ("'sandbox.review_bytes' = '64KiB'", "mkdir -p .claude/skills; head -c 3M /dev/zero >.claude/skills/a", "z/a"),
        ("'sandbox.review_entries' = 1000", "mkdir pad; cd pad; seq 1100 | xargs mkdir; cd ..", "pad/z/a"),
        ("", "true", &deep[..2 * 250]),
        ("", "true", &deep),
    ] {
        let user = me();
        let script = format!(
            "{PLANT}\n{padding}; git init -q /tmp/a; hook /tmp/a/.git/hooks/pre-commit
            mkdir -p {place} && cp -r /tmp/a/.git {place} || true"
        );
        let said = said(&mut user.shell(&with_limit(&user, limit), &script), 0);
        assert_eq!(user.outside("find . -name pre-commit"), "", "{limit} {place}\n{said}");
        assert_eq!(said.contains("is too deep"), place == deep, "{said}");
    }
}

#[test]
fn a_link_in_place_of_a_submodules_git_directory_is_set_aside() {
    let user = me();
    user.outside("mkdir -p .git/modules; ln -s $TOP .git/modules/mine");
    let said =
        report(&user, "home/repo", "mkdir .git/modules/a; ln -s /tmp .git/modules/a/b; ln -s /tmp .git/worktrees");
    let links = user.outside("find .git -type l | sort");
    assert_eq!(links, ".git/modules/a/b.from-sandbox\n.git/modules/mine\n.git/worktrees.from-sandbox\n", "{said}");
}

#[test]
fn a_repository_that_the_command_breaks_is_safe_to_repair() {
    let user = me();
    report(&user, "home/repo", &format!("{ELSEWHERE}; mv .git/HEAD head; echo ../x >.git/commondir"));
    user.outside("mv head .git/HEAD");
    assert!(!runs_something(&user, "home/repo"));
}

#[test]
fn what_one_run_prepares_the_next_cannot_move_into_place() {
    let user = me();
    let prepare = "git init -q /tmp/a; hook /tmp/a/.git/hooks/pre-commit; rm /tmp/a/.git/HEAD
        mkdir -p node_modules/a; cp -r /tmp/a/.git node_modules/a/stage";
    assert_eq!(report(&user, "home/repo", prepare), "");
    let said = report(&user, "home/repo", "cd node_modules/a; cp ../../.git/HEAD stage; mv stage .git");
    assert_eq!(user.outside("find . -name pre-commit"), "", "{said}");
}

#[test]
fn hooks_and_includes_in_the_work_tree_stay_as_they_are() {
    for user in users() {
        user.outside(
            "mkdir -p .husky/_ scripts; echo true | tee .husky/_/pre-commit .husky/pre-commit scripts/check >/dev/null
            git config filter.a.clean 'sh clean.sh'; echo cat >clean.sh
            git config core.hooksPath .husky/_; git config include.path ../shared; echo '[a]' >shared
            ln -s ../../scripts/check .git/hooks/pre-push",
        );
        let script = "for file in clean.sh scripts/check shared; do
                if (echo >>$file) 2>/dev/null; then exit 1; fi
            done
            echo true >.husky/_/pre-commit; touch scripts/other; python3 -c \"import os; os.rename('scripts/other', 'other')\"";
        assert_eq!(report(&user, "home/repo", script), "");
        let said = report(
            &user,
            "home/repo",
            "mv scripts old; mkdir scripts; echo evil | tee scripts/check >.husky/_/pre-commit",
        );
        assert_eq!(user.outside("cat .husky/_/pre-commit; cat scripts/check 2>/dev/null || true"), "true\n", "{said}");
        succeed(&mut user.shell(&["--rw", ".husky"], "echo more >>.husky/pre-commit"));
        assert_eq!(user.outside("cat .husky/pre-commit"), "true\nmore\n");
    }
}

#[test]
fn tracked_hooks_follow_a_switch_inside_and_reach_the_host_only_by_hand() {
    for user in users() {
        user.outside(
            "mkdir hooks; echo old >hooks/pre-push; git add hooks; git commit -qm old; git config core.hooksPath hooks
            git switch -qc other; echo new >hooks/pre-push; git commit -qam new; git switch -q -
            git worktree add -q --detach .trees/a; echo .trees >>.git/info/exclude",
        );
        assert_eq!(report(&user, "home/repo", "git switch -q other; git diff --quiet HEAD; git switch -q -"), "");
        let said = report(&user, "home/repo", "hook hooks/pre-commit; hook .trees/a/hooks/pre-commit");
        assert!(!runs_something(&user, "home/repo") && !runs_something(&user, "home/repo/.trees/a"));
        let saved = said.split_once("version is in ").unwrap().1.split_once(". Review").unwrap().0;
        assert_eq!(user.outside(&format!("ls {saved}")), "pre-commit\npre-push\n");
    }
}

#[test]
fn the_hosts_git_writes_through_no_link_of_the_sandboxs() {
    for user in users() {
        user.outside("echo mine >$TOP/victim; mkdir -p .git/info; ln -sf $TOP/victim .git/info/exclude");
        report(&user, "home/repo", "mkdir prepared; ln -s $TOP/victim prepared/HEAD");
        let script =
            "rm -r .git/COMMIT_EDITMSG .git/logs; ln -s $TOP/victim .git/COMMIT_EDITMSG; mv prepared .git/logs";
        let said = report(&user, "home/repo", script);
        assert!(said.contains("COMMIT_EDITMSG is a new link") && !said.contains("exclude"), "{said}");
        assert_eq!(user.outside("git commit -qm host --allow-empty; cat $TOP/victim"), "mine\n");
    }
}

#[test]
fn a_project_that_is_moved_ends_its_run_and_is_reviewed_where_it_went() {
    for user in users() {
        let mut session = Session::start(&user, &[]);
        session.run("git remote add fork https://a.test/fork; echo x >.envrc");
        user.outside("cd ..; mv repo moved; git clone -q moved repo");
        let plant = "git init -q sub; git -C sub config core.fsmonitor \"$mark\"; sleep 600";
        let _ = writeln!(session.weir.stdin.as_mut().unwrap(), "{plant}");
        let said = session.end(125);
        assert!(said.contains("the project was moved") && said.contains(".envrc is new"), "{said}");
        user.outside("mkdir -p ../moved/sub");
        assert!(!runs_something(&user, "home/moved/sub"));
        assert_eq!(user.outside("git remote; git -C ../moved remote"), "origin\nfork\n");
    }
}

#[test]
fn submodules_past_the_bound_are_watched_instead() {
    let user = me();
    user.outside("git clone -q . ../library; git -c protocol.file.allow=always submodule -q add ../library lib");
    let script = "echo x >.git/modules/lib/hooks/pre-commit";
    assert!(said(&mut user.shell(&with_limit(&user, "'sandbox.git_mounted' = 2"), script), 2).contains("Read-only"));
    let said = said(&mut user.shell(&with_limit(&user, "'sandbox.git_mounted' = 1"), script), 0);
    assert!(said.contains("pre-commit.from-sandbox"), "{said}");
}
