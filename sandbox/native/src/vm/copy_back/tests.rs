use std::cell::Cell;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use super::rig::{REPOSITORY, Rig};
use super::*;
use crate::vm::message;
use crate::vm::tree::{Change, Entry};

/// Entries that no honest guest would send. No data follows a file's.
struct Forged(Vec<u8>);

impl Guest for Forged {
    fn changes(&self, _: &Path) -> io::Result<Box<dyn Read>> {
        Ok(Box::new(io::Cursor::new(self.0.clone())))
    }

    fn directory(&self, tree: &Path, _: &Path) -> io::Result<Box<dyn Read>> {
        self.changes(tree)
    }
}

impl Rig {
    fn forge(&self, entries: Vec<(&str, Change)>) -> io::Result<Conflicts> {
        let mut stream = Vec::new();
        for entry in entries.into_iter().map(|(path, change)| Some(Entry { path: path.into(), change })).chain([None]) {
            message::send(&mut stream, &entry).unwrap();
        }
        self.try_bring_back(&Forged(stream))
    }
}

fn file(size: u64) -> Change {
    Change::File { mode: 0o6755, size, modified: (0, 0), sparse: false }
}

#[test]
fn every_kind_of_change_comes_back() {
    let rig = Rig::new(
        r"mkdir -p gone/deep was-dir empty; for f in edit rm mode same was-file gone/deep/f was-dir/f; do echo old >$f; done
          ln -s edit link; ln -s /nowhere was-link; echo two >one; ln one two; echo x >$(printf 'a\377\033b')",
    );
    assert_eq!(rig.listing("guest", ""), rig.listing("host", ""));
    rig.shell(
        "guest",
        r"echo new >edit; rm -r rm gone was-dir was-file was-link; chmod 755 mode; chmod 700 empty; ln -sfn same link
          echo file >was-dir; mkdir was-file was-link sealed; echo in >was-link/f; echo in >sealed/f; chmod 555 sealed
          head -c 300000 /dev/urandom >binary; echo 1 >one; echo 2 >two; mv a*b $(printf 'c\376')",
    );
    assert_eq!(rig.bring_back().to_string(), "");
    assert_eq!(rig.listing("host", ""), rig.listing("guest", ""));
    assert_eq!(
        rig.survey("host").unwrap()[Path::new("same")],
        rig.loan.known[&rig.top.join("host/same")],
        "what did not change is untouched"
    );
    rig.shell("", "chmod -R u+w .");
}

#[test]
fn a_newer_edit_on_the_host_wins_and_the_other_is_saved() {
    let mut rig = Rig::new("mkdir dir; for f in both removed theirs dropped dir/f; do echo old >$f; done");
    rig.shell("guest", "for f in both new dropped; do echo guest >$f; done; rm -r removed dir; mkdir made; : >made/a");
    // The same size and the same time as before, which only the inode's own time gives away.
    rig.shell("host", "sleep 0.05; touch -r both ../then; echo OLD >both; touch -r ../then both");
    rig.shell("host", "for f in new removed theirs dir/added; do echo host >$f; done; rm dropped; mkdir made");
    rig.limit("vm.listed_conflicts", "4");
    let conflicts = rig.bring_back();
    assert_eq!(
        rig.shell("host", "cat both new removed theirs dir/*; ls -A . made"),
        "OLD\nhost\nhost\nhost\nhost\n.:\nboth\ndir\nmade\nnew\nremoved\ntheirs\n\nmade:\na\n"
    );
    assert_eq!(["both", "new", "dropped"].map(|name| rig.saved(name)), ["guest\n"; 3]);
    assert_eq!((conflicts.count, conflicts.listed.len()), (5, 4));
    assert!(conflicts.to_string().contains("and 1 more"));
}

#[test]
fn nothing_is_written_through_a_link() {
    let rig = Rig::new("ln -s ../outside old; ln -s ../outside/key key; mkdir swapped");
    fs::remove_dir(rig.top.join("host/swapped")).unwrap();
    symlink("../outside", rig.top.join("host/swapped")).unwrap();
    fs::set_permissions(rig.top.join("outside"), Permissions::from_mode(0o750)).unwrap();
    let before = rig.listing("outside", "");
    let mut entries = vec![("new", Change::Link { target: rig.top.join("outside").into() }), ("key", file(0))];
    for (written, removed) in [("old/new", "old/key"), ("new/new", "new/key"), ("swapped/new", "swapped/key")] {
        entries.extend([(written, file(0)), (removed, Change::Removed)]);
    }
    entries.push(("swapped", Change::Directory { mode: 0o777 }));
    assert_eq!(rig.forge(entries).unwrap().count, 4);
    assert_eq!(rig.listing("outside", ""), before);
    assert_eq!(rig.shell("host", "stat -c '%F %a' key"), "regular empty file 755\n", "replaced, and not set-id");
}

#[test]
fn a_path_that_leaves_the_tree_ends_the_copy() {
    let rig = Rig::new("mkdir a");
    for path in ["../outside/key", "/tmp/x", "a/../../outside/key", "a//b", "./a", "a/", "a\0b"] {
        assert_eq!(rig.forge(vec![(path, file(0))]).unwrap_err().kind(), io::ErrorKind::InvalidData, "{path}");
    }
    assert_eq!(rig.shell("outside", "cat key"), "secret\n");
}

#[test]
fn what_is_read_only_and_the_top_itself_stay() {
    let rig = Rig::new("mkdir frozen; echo old >frozen/hook");
    let before = rig.listing("host", "");
    let link = Change::Link { target: "/".into() };
    let entries = vec![("frozen/hook", file(0)), ("frozen/new", file(0)), ("frozen", Change::Removed), ("", link)];
    let conflicts = rig.forge(entries).unwrap();
    assert_eq!(conflicts.listed.iter().filter(|(_, conflict)| matches!(conflict, Conflict::ReadOnly)).count(), 4);
    assert_eq!(rig.listing("host", ""), before);
}

#[test]
fn a_copy_that_breaks_off_leaves_the_old_file_whole() {
    let rig = Rig::new("echo old >file");
    let before = rig.listing("host", "");
    assert_eq!(rig.forge(vec![("file", file(1000))]).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    assert_eq!(rig.listing("host", ""), before);
}

#[test]
fn a_tree_is_held_to_its_entries_and_bytes() {
    let mut rig = Rig::new(": >a; : >b");
    let refusal = |rig: &Rig| rig.survey("host").err().map(|error| error.to_string());
    rig.limit("vm.tree_entries", "3");
    assert_eq!(refusal(&rig), None);
    assert!(rig.forge(vec![("a", Change::Removed), ("c", file(0)), ("d", file(0)), ("e", file(0))]).is_ok());
    assert!(refusal(&rig).unwrap().contains("vm.tree_entries"));
    let error = rig.forge(["f", "g", "h", "i"].map(|name| (name, file(0))).into()).unwrap_err();
    assert!(error.to_string().contains("vm.tree_entries"));

    rig.limit("resources.disk", "64MiB");
    rig.shell("host", "fallocate -l 64M b; truncate -s 1G a");
    assert_eq!(refusal(&rig), None);
    rig.shell("host", "printf x >c");
    assert!(refusal(&rig).unwrap().contains("resources.disk"));
    assert!(rig.forge(vec![("big", file((64 << 20) + 1))]).unwrap_err().to_string().contains("resources.disk"));
}

#[test]
fn nothing_changes_unless_every_change_fits_the_limits() {
    let mut rig = Rig::new(&format!("{REPOSITORY}; mkdir data; for n in $(seq 20); do echo $n >data/$n; done"));
    let before = rig.listing("host", "");
    rig.shell("guest", "git gc -q; mv data zdata; mkdir zz; cd zz; seq 200 | xargs touch");
    rig.limit("vm.tree_entries", "200");
    assert!(rig.try_bring_back(&rig).unwrap_err().to_string().contains("vm.tree_entries"));
    assert_eq!(rig.listing("host", ""), before);
}

#[test]
fn holes_stay_holes_both_ways_and_do_not_count() {
    let rig = Rig::new("truncate -s 9G given; echo end >>given");
    rig.shell(
        "guest",
        "mv given moved; echo start >made; truncate -s 9G made; echo middle >>made; truncate -s 10G made",
    );
    assert_eq!(rig.bring_back().to_string(), "");
    for (name, size) in [("moved", (9 << 30) + 4), ("made", 10 << 30)] {
        let found = rig.top.join("host").join(name).metadata().unwrap();
        assert!(found.len() == size && found.blocks() < 4096, "{found:?}");
    }
    assert_eq!(rig.shell("host", "tail -c4 moved; head -c6 made; tail -c1G made | head -c7"), "end\nstart\nmiddle\n");
}

#[test]
fn a_copy_that_stops_at_any_step_leaves_a_working_repository_and_is_finished_by_the_next() {
    let script =
        "git init -qb main --template=; mkdir data; echo one >data/1; git add .; git commit -qm one; git branch b";
    let work = "mv data zdata; echo two >data; git add .; git commit -qm two; git gc -q --prune=now";
    for step in 0.. {
        let rig = Rig::new(script);
        rig.shell("guest", work);
        let left = Cell::new(step);
        let fault = |phase| match phase {
            Phase::Apply if left.replace(left.get() - 1) == 0 => Err(io::ErrorKind::StorageFull.into()),
            _ => Ok(()),
        };
        if rig.attempt(&rig, &fault).is_ok() {
            return assert!(step > 15, "only {step} steps");
        }
        let check = "git fsck --no-dangling; git rev-parse b main >/dev/null; cat data/1 || cat zdata/1";
        assert_eq!(rig.shell("host", check), "one\n", "step {step}");
        assert_eq!(rig.bring_back().to_string(), "", "step {step}");
        assert_eq!(rig.listing("host", ""), rig.listing("guest", ""), "step {step}");
    }
}

#[test]
fn a_repository_that_both_sides_rewrote_stays_the_hosts_and_gains_the_guests_commits() {
    for options in ["", "--object-format=sha256"] {
        let rig =
            Rig::new(&format!("{}; git branch unshared other", REPOSITORY.replace("init", &format!("init {options}"))));
        let work = "git checkout -q other; echo guest >a; git commit -qam guest; git gc -q; git rev-parse HEAD";
        let commit =
            rig.shell("guest", &format!("git config core.fsmonitor planted; git config core.fsmonitor ''; {work}"));
        rig.shell("host", "git branch -qD other unshared; git branch new; git reflog expire --expire=now --all");
        let before = rig.shell("host", "git gc -q --prune=now; git for-each-ref refs/heads; cat .git/HEAD");
        let said = rig.bring_back().to_string();
        assert!(said.contains("git for-each-ref refs/weir/run"), "{said}");
        assert_eq!(rig.shell("host", "git fsck; git for-each-ref refs/heads; cat .git/HEAD"), before);
        assert_eq!(rig.shell("host", "git rev-parse refs/weir/run/heads/other"), commit);
        assert!(!rig.saved(".git/config").contains("fsmonitor"));
        assert!(rig.saved(".git/config.from-sandbox").contains("fsmonitor"));
    }
}

#[test]
fn a_branch_that_the_host_deleted_while_the_guest_packed_takes_no_other_with_it() {
    let rig = Rig::new(&format!("{REPOSITORY}; git branch unpushed other; git branch doomed"));
    rig.shell("guest", "echo guest >a; git commit -qam guest; git gc -q");
    rig.shell("host", "git branch -qD doomed");
    assert_eq!(rig.bring_back().count, 1);
    assert_eq!(rig.shell("host", "git fsck; git branch --format='%(refname:short)'"), "main\nother\nunpushed\n");
    assert_eq!(rig.shell("host", "git reset -q refs/weir/run/heads/main; git status -s; git show :a"), "guest\n");
}

#[test]
fn work_on_the_host_that_does_not_touch_the_guests_is_no_conflict() {
    for version in ["2", "4"] {
        let rig = Rig::new(&format!("{REPOSITORY}; git update-index --index-version {version}"));
        rig.shell("guest", "echo guest >new; git add new; git commit -qm guest; git remote add a https://a.test");
        let fetch = "git update-ref refs/remotes/b/x $(git commit-tree -m fetched other^{tree})";
        rig.shell("host", &format!("touch a; git status; git config commit.gpgsign true; {fetch}"));
        assert_eq!(rig.bring_back().to_string(), "");
        let state = "git fsck; git status -s; git log -1 --format=%s; git config commit.gpgsign; git remote";
        assert_eq!(rig.shell("host", state), "guest\ntrue\na\n");
    }
    let rig = Rig::new(REPOSITORY);
    rig.shell("guest", "git status; : >.git/index.lock");
    rig.shell("host", "echo host >a; git commit -qam host");
    assert_eq!(rig.bring_back().to_string(), "");
    assert_eq!(rig.shell("host", "git status -s; git add a"), "");
}

#[test]
fn the_hosts_git_obeys_nothing_of_the_guests_at_any_step() {
    let rig = Rig::new(&format!("{REPOSITORY}; mkdir early; printf '[core]\\nfsmonitor = early\\n' >early/config"));
    let work = r#"
        git init -q --bare bare; git init -q node_modules/deep; git init -q --separate-git-dir=apart linked
        for git in .git bare node_modules/deep/.git apart; do
            git --git-dir=$git config core.fsmonitor planted; git --git-dir=$git remote add a https://a.test
            echo planted >$git/hooks/post-checkout
        done
        printf '[core]\nfsmonitor = planted\n' >.git/config.worktree; echo ../planted >.git/commondir
        mkdir .git/rebase-merge; echo exec planted >.git/rebase-merge/git-rebase-todo; ln -s ../planted .git/modules
        mkdir early/objects early/refs; cp .git/HEAD early; mkdir via; ln -s ../apart via/.git"#;
    rig.shell("guest", work);
    let look =
        "grep -rl planted . --exclude-dir='.weir-*' || :; find . -type l -o -path ./early/HEAD -o -name .git -type f";
    let watch = |phase| {
        if phase == Phase::Apply {
            assert_eq!(rig.shell("host", look), "");
        }
        Ok(())
    };
    let said = rig.attempt(&rig, &watch).unwrap().to_string();
    assert!(said.contains("core.fsmonitor") && said.contains("post-checkout"), "{said}");
    assert_eq!(rig.shell("host", "git remote; git -C bare remote; git -C node_modules/deep remote"), "a\na\na\n");
    assert_eq!(rig.saved("bare/hooks/post-checkout.from-sandbox"), "planted\n");
    assert_eq!(rig.saved("via/.git.symlink"), "../apart");
}

#[test]
fn a_submodule_that_the_guest_adds_works_on_the_host() {
    let rig = Rig::new(&format!("{REPOSITORY}; git clone -q . ../outside/library"));
    let add = format!("git -c protocol.file.allow=always submodule -q add {:?} lib", rig.top.join("outside/library"));
    rig.shell("guest", &format!("{add}; git commit -qm library"));
    assert_eq!(rig.bring_back().to_string(), "");
    assert_eq!(
        rig.shell("host", "git status -s; git -C lib rev-parse --show-prefix; git -C lib log --format=%s"),
        "\nfirst\n"
    );
}

#[test]
fn a_link_cannot_lead_the_way_to_what_is_read_only() {
    let mut rig = Rig::new("");
    rig.loan.trees[0].writable.insert(rig.top.join("host/.husky/_"), false);
    rig.shell("guest", "mkdir -p elsewhere/_; ln -s elsewhere .husky");
    assert_eq!(rig.bring_back().count, 1);
    assert_eq!(rig.shell("host", "ls -A"), "elsewhere\n");
}

#[test]
fn a_configuration_past_its_bound_is_saved_and_not_applied() {
    let most = crate::review::max_config_bytes(&Limits::default());
    for (size, conflicts, remotes) in [(most, 0, "a\n"), (most + 1, 1, "")] {
        let rig = Rig::new(REPOSITORY);
        let pad = format!("head -c $(({size} - $(wc -c <.git/config))) /dev/zero | tr '\\0' '#' >>.git/config");
        rig.shell("guest", &format!("git remote add a https://a.test; {pad}"));
        assert_eq!((rig.bring_back().count, &*rig.shell("host", "git remote")), (conflicts, remotes));
    }
}

#[test]
fn settings_that_the_guest_was_not_given_outlast_its_moving_the_repository() {
    let mut rig = Rig::new(&format!("{REPOSITORY}; git config http.extraHeader secret"));
    rig.loan.substitutes.insert(rig.top.join("host/.git/config"), Vec::new());
    rig.shell("guest", ": >.git/config; mkdir moved; mv .git moved");
    assert_eq!(rig.bring_back().count, 1);
    assert_eq!(rig.shell("host", "git config -f .git/config http.extraHeader"), "secret\n");
}

#[test]
fn a_step_that_fails_in_a_repository_sets_it_aside_and_the_other_files_come_back() {
    // No check sees that the file system refuses a name in a directory that is yet to be made.
    let rig = Rig::new(REPOSITORY);
    let long = format!(".git/new/{}", "x".repeat(300));
    let entries = vec![(".git/new", Change::Directory { mode: 0o755 }), (&long, file(0)), (".git/HEAD", file(0))];
    let conflicts = rig.forge(entries.into_iter().chain([("work", file(0))]).collect()).unwrap();
    assert_eq!((conflicts.count, conflicts.failed), (1, 1), "{conflicts}");
    assert_eq!(rig.shell("host", "git fsck; git status -s"), "?? work\n");

    let rig = Rig::new(REPOSITORY);
    let commit = rig.shell("guest", "echo guest >a; git commit -qam guest; git rev-parse HEAD");
    let has_committed = Cell::new(false);
    let commit_meanwhile = |phase| {
        if phase == Phase::Apply && !has_committed.replace(true) {
            rig.shell("host", "git commit -qm host --allow-empty");
        }
        Ok(())
    };
    assert!(rig.attempt(&rig, &commit_meanwhile).unwrap().to_string().contains("at most some"));
    assert_eq!(rig.shell("host", "git fsck --no-dangling; git log -1 --format=%s; cat a"), "host\nguest\n");
    assert_eq!(rig.shell("host", "git rev-parse refs/weir/run/heads/main"), commit);
}
