//! Tests of copying git repositories back from a guest to the host: interruptions, changes on both
//! sides, and planted hooks and settings. A step is one change to the host's files.

use std::cell::Cell;
use std::io;

use weir_limits::Limits;

use super::harness::{INIT_REPOSITORY, TestHarness, forged_empty_file};
use crate::copy_back::Phase;
use crate::tree::Change;

#[test]
fn a_copy_that_stops_at_any_step_leaves_a_working_repository_and_is_finished_by_the_next() {
    let setup = "git init -qb main --template=; mkdir data; echo one >data/1
                 git add .; git commit -qm one; git branch b";
    let guest_work = "mv data zdata; echo two >data; git add .; git commit -qm two
                      git gc -q --prune=now";
    let check = "git fsck --no-dangling; git rev-parse b main >/dev/null
                 cat data/1 || cat zdata/1";

    for failing_step in 0.. {
        let harness = TestHarness::new(setup);
        harness.shell("guest", guest_work);
        let next_step = Cell::new(0);
        let fail_at_step = |phase| {
            if phase == Phase::Apply && next_step.replace(next_step.get() + 1) == failing_step {
                return Err(io::ErrorKind::StorageFull.into());
            }
            Ok(())
        };
        if harness.attempt(&harness, &fail_at_step).is_ok() {
            // The copy ended before the failing step, so every step has been tried. Too few would
            // make the test vacuous.
            assert!(failing_step > 15, "only {failing_step} steps");
            return;
        }

        assert_eq!(harness.shell("host", check), "one\n", "step {failing_step}");
        assert_eq!(harness.copy_back().to_string(), "", "step {failing_step}");
        assert_eq!(
            harness.describe("host"),
            harness.describe("guest"),
            "step {failing_step}"
        );
    }
}

#[test]
fn a_repository_that_both_sides_rewrote_stays_the_hosts_and_gains_the_guests_commits() {
    for init_options in ["", "--object-format=sha256"] {
        let init = INIT_REPOSITORY.replace("init", &format!("init {init_options}"));
        let harness = TestHarness::new(&format!("{init}; git branch unshared other"));
        let guest_commit = harness.shell(
            "guest",
            "git config core.fsmonitor planted; git config core.fsmonitor ''
             git checkout -q other; echo guest >a; git commit -qam guest; git gc -q
             git rev-parse HEAD",
        );
        harness.shell(
            "host",
            "git branch -qD other unshared; git branch new
             git reflog expire --expire=now --all; git gc -q --prune=now",
        );
        let print_refs = "git for-each-ref refs/heads; cat .git/HEAD";
        let refs_before = harness.shell("host", print_refs);

        // Both sides repacked, so their git directories cannot be combined. The guest's is saved,
        // and its commits are fetched to `refs/weir/RUN`, where the harness's run id is `run`.
        let report = harness.copy_back().to_string();
        assert!(
            report.contains("git for-each-ref refs/weir/run"),
            "{report}"
        );
        assert_eq!(
            harness.shell("host", &format!("git fsck; {print_refs}")),
            refs_before
        );
        assert_eq!(
            harness.shell("host", "git rev-parse refs/weir/run/heads/other"),
            guest_commit
        );
        // The saved repository gets a minimal configuration, and the guest's own gets another name.
        assert!(!harness.saved(".git/config").contains("fsmonitor"));
        assert!(
            harness
                .saved(".git/config.from-sandbox")
                .contains("fsmonitor")
        );
    }
}

#[test]
fn deleting_a_branch_on_the_host_while_the_guest_packs_loses_no_other_branch() {
    let harness = TestHarness::new(&format!(
        "{INIT_REPOSITORY}; git branch unpushed other; git branch doomed"
    ));
    harness.shell("guest", "echo guest >a; git commit -qam guest; git gc -q");
    harness.shell("host", "git branch -qD doomed");

    // The guest repacked while the host changed a ref, so the whole git directory is one conflict.
    // The host's stays as it is, and the guest's work tree is still copied back.
    assert_eq!(harness.copy_back().count, 1);
    let branches = harness.shell("host", "git fsck; git branch --format='%(refname:short)'");
    assert_eq!(branches, "main\nother\nunpushed\n");
    let take_commits = "git reset -q refs/weir/run/heads/main; git status -s; git show :a";
    assert_eq!(harness.shell("host", take_commits), "guest\n");
}

#[test]
fn work_on_the_host_that_does_not_touch_the_guests_is_no_conflict() {
    for index_version in ["2", "4"] {
        let harness = TestHarness::new(&format!(
            "{INIT_REPOSITORY}; git update-index --index-version {index_version}"
        ));
        harness.shell(
            "guest",
            "echo guest >new; git add new; git commit -qm guest
             git remote add a https://a.test",
        );
        // The host refreshes its index, changes another setting, and gains a remote branch as a
        // fetch would give it.
        harness.shell(
            "host",
            "touch a; git status; git config commit.gpgsign true
             git update-ref refs/remotes/b/x $(git commit-tree -m fetched other^{tree})",
        );
        assert_eq!(harness.copy_back().to_string(), "");
        let print_state = "git fsck; git status -s; git log -1 --format=%s
                           git config commit.gpgsign; git remote";
        assert_eq!(harness.shell("host", print_state), "guest\ntrue\na\n");
    }

    // Here it is the guest that only refreshes its index, and leaves a stale lock.
    let harness = TestHarness::new(INIT_REPOSITORY);
    harness.shell("guest", "git status; : >.git/index.lock");
    harness.shell("host", "echo host >a; git commit -qam host");
    assert_eq!(harness.copy_back().to_string(), "");
    assert_eq!(harness.shell("host", "git status -s; git add a"), "");
}

#[test]
fn no_hook_or_unsafe_setting_of_the_guests_reaches_the_host_at_any_step() {
    // `early/config` is a file that an earlier run could have planted while `early` was not a git
    // directory.
    let plant_early = r"mkdir early; printf '[core]\nfsmonitor = early\n' >early/config";
    let harness = TestHarness::new(&format!("{INIT_REPOSITORY}; {plant_early}"));
    let guest_work = r"
        git init -q --bare bare; git init -q node_modules/deep
        git init -q --separate-git-dir=apart linked
        for git in .git bare node_modules/deep/.git apart; do
            git --git-dir=$git config core.fsmonitor planted
            git --git-dir=$git remote add a https://a.test
            echo planted >$git/hooks/post-checkout
        done
        printf '[core]\nfsmonitor = planted\n' >.git/config.worktree
        echo ../planted >.git/commondir
        mkdir .git/rebase-merge; echo exec planted >.git/rebase-merge/git-rebase-todo
        ln -s ../planted .git/modules
        mkdir early/objects early/refs; cp .git/HEAD early
        mkdir via; ln -s ../apart via/.git";
    harness.shell("guest", guest_work);

    // This also looks for links and `.git` files, which could redirect git, and for `early/HEAD`,
    // which would make `early` a git directory. `.weir-*` is where changes are staged.
    let find_planted = "grep -rl planted . --exclude-dir='.weir-*' || :
                        find . -type l -o -path ./early/HEAD -o -name .git -type f";
    let check_each_step = |phase| {
        if phase == Phase::Apply {
            assert_eq!(harness.shell("host", find_planted), "");
        }
        Ok(())
    };
    let report = harness
        .attempt(&harness, &check_each_step)
        .unwrap()
        .to_string();

    assert!(
        report.contains("core.fsmonitor") && report.contains("post-checkout"),
        "{report}"
    );
    // A remote is a harmless setting, so it arrives although `core.fsmonitor` does not.
    let remotes = harness.shell(
        "host",
        "git remote; git -C bare remote; git -C node_modules/deep remote",
    );
    assert_eq!(remotes, "a\na\na\n");
    assert_eq!(
        harness.saved("bare/hooks/post-checkout.from-sandbox"),
        "planted\n"
    );
    assert_eq!(harness.saved("via/.git.symlink"), "../apart");
}

#[test]
fn a_submodule_that_the_guest_adds_works_on_the_host() {
    let harness = TestHarness::new(&format!(
        "{INIT_REPOSITORY}; git clone -q . ../outside/library"
    ));
    let library = harness.root.join("outside/library");
    let add_submodule =
        format!("git -c protocol.file.allow=always submodule -q add {library:?} lib");
    harness.shell("guest", &format!("{add_submodule}; git commit -qm library"));

    assert_eq!(harness.copy_back().to_string(), "");
    let print_state =
        "git status -s; git -C lib rev-parse --show-prefix; git -C lib log --format=%s";
    // The status is clean, and the empty prefix shows that `lib` is a repository of its own.
    assert_eq!(harness.shell("host", print_state), "\nfirst\n");
}

#[test]
fn a_configuration_over_its_limit_is_saved_and_not_applied() {
    let max_bytes = weir_git_guard::max_config_bytes(&Limits::default());
    for (size, expected_conflicts, expected_remotes) in
        [(max_bytes, 0, "a\n"), (max_bytes + 1, 1, "")]
    {
        let harness = TestHarness::new(INIT_REPOSITORY);
        let pad_config = format!(
            "head -c $(({size} - $(wc -c <.git/config))) /dev/zero | \
             tr '\\0' '#' >>.git/config"
        );
        harness.shell(
            "guest",
            &format!("git remote add a https://a.test; {pad_config}"),
        );
        assert_eq!(harness.copy_back().count, expected_conflicts);
        assert_eq!(harness.shell("host", "git remote"), expected_remotes);
    }
}

#[test]
fn withheld_settings_survive_when_the_guest_moves_the_repository() {
    let mut harness = TestHarness::new(&format!(
        "{INIT_REPOSITORY}; git config http.extraHeader secret"
    ));
    // This records that the guest was given an empty configuration in place of the one with the
    // secret. The moved copy lacks the secret, so the host's file must not be removed.
    harness
        .manifest
        .substitutes
        .insert(harness.root.join("host/.git/config"), Vec::new());
    harness.shell("guest", ": >.git/config; mkdir moved; mv .git moved");
    assert_eq!(harness.copy_back().count, 1);
    assert_eq!(
        harness.shell("host", "git config -f .git/config http.extraHeader"),
        "secret\n"
    );
}

#[test]
fn a_failed_step_sets_its_repository_aside_and_other_files_are_still_copied_back() {
    // The check phase cannot see that a name is too long, if its directory does not exist yet.
    let harness = TestHarness::new(INIT_REPOSITORY);
    let too_long = format!(".git/new/{}", "x".repeat(300));
    let entries = vec![
        (".git/new", Change::Directory { mode: 0o755 }),
        (&too_long, forged_empty_file()),
        (".git/HEAD", forged_empty_file()),
        ("work", forged_empty_file()),
    ];
    let report = harness.copy_back_forged(entries).unwrap();
    // The empty `HEAD` would break the repository, so `git fsck` shows that it was not applied.
    assert_eq!((report.count, report.failed), (1, 1), "{report}");
    assert_eq!(
        harness.shell("host", "git fsck; git status -s"),
        "?? work\n"
    );

    // A step also fails if the host commits after the check phase.
    let harness = TestHarness::new(INIT_REPOSITORY);
    let guest_commit = harness.shell(
        "guest",
        "echo guest >a; git commit -qam guest; git rev-parse HEAD",
    );
    let has_committed = Cell::new(false);
    let commit_meanwhile = |phase| {
        if phase == Phase::Apply && !has_committed.replace(true) {
            harness.shell("host", "git commit -qm host --allow-empty");
        }
        Ok(())
    };
    assert!(
        harness
            .attempt(&harness, &commit_meanwhile)
            .unwrap()
            .to_string()
            .contains("at most some")
    );
    // The branch keeps the host's commit, and the work tree has the guest's edit.
    assert_eq!(
        harness.shell(
            "host",
            "git fsck --no-dangling; git log -1 --format=%s; cat a"
        ),
        "host\nguest\n"
    );
    assert_eq!(
        harness.shell("host", "git rev-parse refs/weir/run/heads/main"),
        guest_commit
    );
}
