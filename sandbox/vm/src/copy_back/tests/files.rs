use std::cell::Cell;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use super::rig::{INIT_REPOSITORY, TestHarness};
use super::*;
use crate::message;
use crate::tree::{Change, TreeEntry};

/// Entries that no honest guest would send. No data follows a file's.
struct ForgedChanges(Vec<u8>);

impl ChangeSource for ForgedChanges {
    fn changes(&self, _: &Path) -> io::Result<Box<dyn Read>> {
        Ok(Box::new(io::Cursor::new(self.0.clone())))
    }

    fn directory(&self, tree: &Path, _: &Path) -> io::Result<Box<dyn Read>> {
        self.changes(tree)
    }
}

impl TestHarness {
    fn copy_back_forged(&self, entries: Vec<(&str, Change)>) -> io::Result<ConflictReport> {
        let mut stream = Vec::new();
        for entry in
            entries.into_iter().map(|(path, change)| Some(TreeEntry { path: path.into(), change })).chain([None])
        {
            message::send(&mut stream, &entry).unwrap();
        }
        self.try_copy_back(&ForgedChanges(stream))
    }
}

fn file(size: u64) -> Change {
    Change::File { mode: 0o6755, size, modified: (0, 0), sparse: false }
}

#[test]
fn every_kind_of_change_is_copied_back() {
    let harness = TestHarness::new(
        r"mkdir -p gone/deep was-dir empty; for f in edit rm mode same was-file gone/deep/f was-dir/f; do echo old >$f; done
          ln -s edit link; ln -s /nowhere was-link; echo two >one; ln one two; echo x >$(printf 'a\377\033b')",
    );
    assert_eq!(harness.listing("guest", ""), harness.listing("host", ""));
    harness.shell(
        "guest",
        r"echo new >edit; rm -r rm gone was-dir was-file was-link; chmod 755 mode; chmod 700 empty; ln -sfn same link
          echo file >was-dir; mkdir was-file was-link sealed; echo in >was-link/f; echo in >sealed/f; chmod 555 sealed
          head -c 300000 /dev/urandom >binary; echo 1 >one; echo 2 >two; mv a*b $(printf 'c\376')",
    );
    assert_eq!(harness.copy_back().to_string(), "");
    assert_eq!(harness.listing("host", ""), harness.listing("guest", ""));
    assert_eq!(
        harness.scan("host").unwrap()[Path::new("same")],
        harness.manifest.known[&harness.top.join("host/same")],
        "what did not change is untouched"
    );
    harness.shell("", "chmod -R u+w .");
}

#[test]
fn a_newer_edit_on_the_host_wins_and_the_other_is_saved() {
    let mut harness = TestHarness::new("mkdir dir; for f in both removed theirs dropped dir/f; do echo old >$f; done");
    harness
        .shell("guest", "for f in both new dropped; do echo guest >$f; done; rm -r removed dir; mkdir made; : >made/a");
    // The same size and the same time as before, which only the inode's own time gives away.
    harness.shell("host", "sleep 0.05; touch -r both ../then; echo OLD >both; touch -r ../then both");
    harness.shell("host", "for f in new removed theirs dir/added; do echo host >$f; done; rm dropped; mkdir made");
    harness.set_limit("vm.listed_conflicts", "4");
    let conflicts = harness.copy_back();
    assert_eq!(
        harness.shell("host", "cat both new removed theirs dir/*; ls -A . made"),
        "OLD\nhost\nhost\nhost\nhost\n.:\nboth\ndir\nmade\nnew\nremoved\ntheirs\n\nmade:\na\n"
    );
    assert_eq!(["both", "new", "dropped"].map(|name| harness.saved(name)), ["guest\n"; 3]);
    assert_eq!((conflicts.count, conflicts.listed.len()), (5, 4));
    assert!(conflicts.to_string().contains("and 1 more"));
}

#[test]
fn nothing_is_written_through_a_link() {
    let harness = TestHarness::new("ln -s ../outside old; ln -s ../outside/key key; mkdir swapped");
    fs::remove_dir(harness.top.join("host/swapped")).unwrap();
    symlink("../outside", harness.top.join("host/swapped")).unwrap();
    fs::set_permissions(harness.top.join("outside"), Permissions::from_mode(0o750)).unwrap();
    let before = harness.listing("outside", "");
    let mut entries = vec![("new", Change::Link { target: harness.top.join("outside").into() }), ("key", file(0))];
    for (written, removed) in [("old/new", "old/key"), ("new/new", "new/key"), ("swapped/new", "swapped/key")] {
        entries.extend([(written, file(0)), (removed, Change::Removed)]);
    }
    entries.push(("swapped", Change::Directory { mode: 0o777 }));
    assert_eq!(harness.copy_back_forged(entries).unwrap().count, 4);
    assert_eq!(harness.listing("outside", ""), before);
    assert_eq!(harness.shell("host", "stat -c '%F %a' key"), "regular empty file 755\n", "replaced, and not set-id");
}

#[test]
fn a_path_that_leaves_the_tree_ends_the_copy() {
    let harness = TestHarness::new("mkdir a");
    for path in ["../outside/key", "/tmp/x", "a/../../outside/key", "a//b", "./a", "a/", "a\0b"] {
        assert_eq!(
            harness.copy_back_forged(vec![(path, file(0))]).unwrap_err().kind(),
            io::ErrorKind::InvalidData,
            "{path}"
        );
    }
    assert_eq!(harness.shell("outside", "cat key"), "secret\n");
}

#[test]
fn read_only_paths_and_the_root_are_not_changed() {
    let harness = TestHarness::new("mkdir frozen; echo old >frozen/hook");
    let before = harness.listing("host", "");
    let link = Change::Link { target: "/".into() };
    let entries = vec![("frozen/hook", file(0)), ("frozen/new", file(0)), ("frozen", Change::Removed), ("", link)];
    let conflicts = harness.copy_back_forged(entries).unwrap();
    assert_eq!(conflicts.listed.iter().filter(|(_, conflict)| matches!(conflict, Conflict::ReadOnly)).count(), 4);
    assert_eq!(harness.listing("host", ""), before);
}

#[test]
fn a_truncated_copy_leaves_the_old_file_intact() {
    let harness = TestHarness::new("echo old >file");
    let before = harness.listing("host", "");
    assert_eq!(harness.copy_back_forged(vec![("file", file(1000))]).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    assert_eq!(harness.listing("host", ""), before);
}

#[test]
fn a_tree_is_limited_in_entries_and_bytes() {
    let mut harness = TestHarness::new(": >a; : >b");
    let scan_error = |harness: &TestHarness| harness.scan("host").err().map(|error| error.to_string());
    harness.set_limit("vm.tree_entries", "3");
    assert_eq!(scan_error(&harness), None);
    assert!(
        harness.copy_back_forged(vec![("a", Change::Removed), ("c", file(0)), ("d", file(0)), ("e", file(0))]).is_ok()
    );
    assert!(scan_error(&harness).unwrap().contains("vm.tree_entries"));
    let error = harness.copy_back_forged(["f", "g", "h", "i"].map(|name| (name, file(0))).into()).unwrap_err();
    assert!(error.to_string().contains("vm.tree_entries"));

    harness.set_limit("resources.disk", "64MiB");
    harness.shell("host", "fallocate -l 64M b; truncate -s 1G a");
    assert_eq!(scan_error(&harness), None);
    harness.shell("host", "printf x >c");
    assert!(scan_error(&harness).unwrap().contains("resources.disk"));
    assert!(
        harness
            .copy_back_forged(vec![("big", file((64 << 20) + 1))])
            .unwrap_err()
            .to_string()
            .contains("resources.disk")
    );
}

#[test]
fn nothing_changes_unless_every_change_fits_the_limits() {
    let mut harness =
        TestHarness::new(&format!("{INIT_REPOSITORY}; mkdir data; for n in $(seq 20); do echo $n >data/$n; done"));
    let before = harness.listing("host", "");
    harness.shell("guest", "git gc -q; mv data zdata; mkdir zz; cd zz; seq 200 | xargs touch");
    harness.set_limit("vm.tree_entries", "200");
    assert!(harness.try_copy_back(&harness).unwrap_err().to_string().contains("vm.tree_entries"));
    assert_eq!(harness.listing("host", ""), before);
}

#[test]
fn holes_stay_holes_both_ways_and_do_not_count() {
    let harness = TestHarness::new("truncate -s 9G given; echo end >>given");
    harness.shell(
        "guest",
        "mv given moved; echo start >made; truncate -s 9G made; echo middle >>made; truncate -s 10G made",
    );
    assert_eq!(harness.copy_back().to_string(), "");
    for (name, size) in [("moved", (9 << 30) + 4), ("made", 10 << 30)] {
        let found = harness.top.join("host").join(name).metadata().unwrap();
        assert!(found.len() == size && found.blocks() < 4096, "{found:?}");
    }
    assert_eq!(
        harness.shell("host", "tail -c4 moved; head -c6 made; tail -c1G made | head -c7"),
        "end\nstart\nmiddle\n"
    );
}

#[test]
fn a_copy_that_stops_at_any_step_leaves_a_working_repository_and_is_finished_by_the_next() {
    let script =
        "git init -qb main --template=; mkdir data; echo one >data/1; git add .; git commit -qm one; git branch b";
    let work = "mv data zdata; echo two >data; git add .; git commit -qm two; git gc -q --prune=now";
    for step in 0.. {
        let harness = TestHarness::new(script);
        harness.shell("guest", work);
        let steps_left = Cell::new(step);
        let fault = |phase| match phase {
            Phase::Apply if steps_left.replace(steps_left.get() - 1) == 0 => Err(io::ErrorKind::StorageFull.into()),
            _ => Ok(()),
        };
        if harness.attempt(&harness, &fault).is_ok() {
            return assert!(step > 15, "only {step} steps");
        }
        let check = "git fsck --no-dangling; git rev-parse b main >/dev/null; cat data/1 || cat zdata/1";
        assert_eq!(harness.shell("host", check), "one\n", "step {step}");
        assert_eq!(harness.copy_back().to_string(), "", "step {step}");
        assert_eq!(harness.listing("host", ""), harness.listing("guest", ""), "step {step}");
    }
}

#[test]
fn a_repository_that_both_sides_rewrote_stays_the_hosts_and_gains_the_guests_commits() {
    for options in ["", "--object-format=sha256"] {
        let harness = TestHarness::new(&format!(
            "{}; git branch unshared other",
            INIT_REPOSITORY.replace("init", &format!("init {options}"))
        ));
        let work = "git checkout -q other; echo guest >a; git commit -qam guest; git gc -q; git rev-parse HEAD";
        let commit =
            harness.shell("guest", &format!("git config core.fsmonitor planted; git config core.fsmonitor ''; {work}"));
        harness.shell("host", "git branch -qD other unshared; git branch new; git reflog expire --expire=now --all");
        let before = harness.shell("host", "git gc -q --prune=now; git for-each-ref refs/heads; cat .git/HEAD");
        let report = harness.copy_back().to_string();
        assert!(report.contains("git for-each-ref refs/weir/run"), "{report}");
        assert_eq!(harness.shell("host", "git fsck; git for-each-ref refs/heads; cat .git/HEAD"), before);
        assert_eq!(harness.shell("host", "git rev-parse refs/weir/run/heads/other"), commit);
        assert!(!harness.saved(".git/config").contains("fsmonitor"));
        assert!(harness.saved(".git/config.from-sandbox").contains("fsmonitor"));
    }
}

#[test]
fn deleting_a_branch_on_the_host_while_the_guest_packs_loses_no_other_branch() {
    let harness = TestHarness::new(&format!("{INIT_REPOSITORY}; git branch unpushed other; git branch doomed"));
    harness.shell("guest", "echo guest >a; git commit -qam guest; git gc -q");
    harness.shell("host", "git branch -qD doomed");
    assert_eq!(harness.copy_back().count, 1);
    assert_eq!(harness.shell("host", "git fsck; git branch --format='%(refname:short)'"), "main\nother\nunpushed\n");
    assert_eq!(harness.shell("host", "git reset -q refs/weir/run/heads/main; git status -s; git show :a"), "guest\n");
}

#[test]
fn work_on_the_host_that_does_not_touch_the_guests_is_no_conflict() {
    for version in ["2", "4"] {
        let harness = TestHarness::new(&format!("{INIT_REPOSITORY}; git update-index --index-version {version}"));
        harness.shell("guest", "echo guest >new; git add new; git commit -qm guest; git remote add a https://a.test");
        let fetch = "git update-ref refs/remotes/b/x $(git commit-tree -m fetched other^{tree})";
        harness.shell("host", &format!("touch a; git status; git config commit.gpgsign true; {fetch}"));
        assert_eq!(harness.copy_back().to_string(), "");
        let state = "git fsck; git status -s; git log -1 --format=%s; git config commit.gpgsign; git remote";
        assert_eq!(harness.shell("host", state), "guest\ntrue\na\n");
    }
    let harness = TestHarness::new(INIT_REPOSITORY);
    harness.shell("guest", "git status; : >.git/index.lock");
    harness.shell("host", "echo host >a; git commit -qam host");
    assert_eq!(harness.copy_back().to_string(), "");
    assert_eq!(harness.shell("host", "git status -s; git add a"), "");
}

#[test]
fn no_hook_or_unsafe_setting_of_the_guests_reaches_the_host_at_any_step() {
    let harness = TestHarness::new(&format!(
        "{INIT_REPOSITORY}; mkdir early; printf '[core]\\nfsmonitor = early\\n' >early/config"
    ));
    let work = r#"
        git init -q --bare bare; git init -q node_modules/deep; git init -q --separate-git-dir=apart linked
        for git in .git bare node_modules/deep/.git apart; do
            git --git-dir=$git config core.fsmonitor planted; git --git-dir=$git remote add a https://a.test
            echo planted >$git/hooks/post-checkout
        done
        printf '[core]\nfsmonitor = planted\n' >.git/config.worktree; echo ../planted >.git/commondir
        mkdir .git/rebase-merge; echo exec planted >.git/rebase-merge/git-rebase-todo; ln -s ../planted .git/modules
        mkdir early/objects early/refs; cp .git/HEAD early; mkdir via; ln -s ../apart via/.git"#;
    harness.shell("guest", work);
    let find_planted =
        "grep -rl planted . --exclude-dir='.weir-*' || :; find . -type l -o -path ./early/HEAD -o -name .git -type f";
    let check_each_step = |phase| {
        if phase == Phase::Apply {
            assert_eq!(harness.shell("host", find_planted), "");
        }
        Ok(())
    };
    let report = harness.attempt(&harness, &check_each_step).unwrap().to_string();
    assert!(report.contains("core.fsmonitor") && report.contains("post-checkout"), "{report}");
    assert_eq!(harness.shell("host", "git remote; git -C bare remote; git -C node_modules/deep remote"), "a\na\na\n");
    assert_eq!(harness.saved("bare/hooks/post-checkout.from-sandbox"), "planted\n");
    assert_eq!(harness.saved("via/.git.symlink"), "../apart");
}

#[test]
fn a_submodule_that_the_guest_adds_works_on_the_host() {
    let harness = TestHarness::new(&format!("{INIT_REPOSITORY}; git clone -q . ../outside/library"));
    let add =
        format!("git -c protocol.file.allow=always submodule -q add {:?} lib", harness.top.join("outside/library"));
    harness.shell("guest", &format!("{add}; git commit -qm library"));
    assert_eq!(harness.copy_back().to_string(), "");
    assert_eq!(
        harness.shell("host", "git status -s; git -C lib rev-parse --show-prefix; git -C lib log --format=%s"),
        "\nfirst\n"
    );
}

#[test]
fn a_symlink_cannot_replace_the_parent_of_a_read_only_path() {
    let mut harness = TestHarness::new("");
    harness.manifest.trees[0].writable.insert(harness.top.join("host/.husky/_"), false);
    harness.shell("guest", "mkdir -p elsewhere/_; ln -s elsewhere .husky");
    assert_eq!(harness.copy_back().count, 1);
    assert_eq!(harness.shell("host", "ls -A"), "elsewhere\n");
}

#[test]
fn a_configuration_over_its_limit_is_saved_and_not_applied() {
    let max_bytes = weir_git_guard::max_config_bytes(&Limits::default());
    for (size, conflicts, remotes) in [(max_bytes, 0, "a\n"), (max_bytes + 1, 1, "")] {
        let harness = TestHarness::new(INIT_REPOSITORY);
        let pad = format!("head -c $(({size} - $(wc -c <.git/config))) /dev/zero | tr '\\0' '#' >>.git/config");
        harness.shell("guest", &format!("git remote add a https://a.test; {pad}"));
        assert_eq!((harness.copy_back().count, &*harness.shell("host", "git remote")), (conflicts, remotes));
    }
}

#[test]
fn withheld_settings_survive_when_the_guest_moves_the_repository() {
    let mut harness = TestHarness::new(&format!("{INIT_REPOSITORY}; git config http.extraHeader secret"));
    harness.manifest.substitutes.insert(harness.top.join("host/.git/config"), Vec::new());
    harness.shell("guest", ": >.git/config; mkdir moved; mv .git moved");
    assert_eq!(harness.copy_back().count, 1);
    assert_eq!(harness.shell("host", "git config -f .git/config http.extraHeader"), "secret\n");
}

#[test]
fn a_failed_step_sets_its_repository_aside_and_other_files_are_still_copied_back() {
    // No check sees that the file system refuses a name in a directory that is yet to be made.
    let harness = TestHarness::new(INIT_REPOSITORY);
    let long = format!(".git/new/{}", "x".repeat(300));
    let entries = vec![(".git/new", Change::Directory { mode: 0o755 }), (&long, file(0)), (".git/HEAD", file(0))];
    let conflicts = harness.copy_back_forged(entries.into_iter().chain([("work", file(0))]).collect()).unwrap();
    assert_eq!((conflicts.count, conflicts.failed), (1, 1), "{conflicts}");
    assert_eq!(harness.shell("host", "git fsck; git status -s"), "?? work\n");

    let harness = TestHarness::new(INIT_REPOSITORY);
    let commit = harness.shell("guest", "echo guest >a; git commit -qam guest; git rev-parse HEAD");
    let has_committed = Cell::new(false);
    let commit_meanwhile = |phase| {
        if phase == Phase::Apply && !has_committed.replace(true) {
            harness.shell("host", "git commit -qm host --allow-empty");
        }
        Ok(())
    };
    assert!(harness.attempt(&harness, &commit_meanwhile).unwrap().to_string().contains("at most some"));
    assert_eq!(harness.shell("host", "git fsck --no-dangling; git log -1 --format=%s; cat a"), "host\nguest\n");
    assert_eq!(harness.shell("host", "git rev-parse refs/weir/run/heads/main"), commit);
}
