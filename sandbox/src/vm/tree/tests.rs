use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use weir_limits::{Layer, Settings};

use super::*;

/// A host's tree, and a guest's copy of it.
struct Rig {
    _scratch: tempfile::TempDir,
    top: PathBuf,
    host: Survey,
    guest: Survey,
    limits: Limits,
}

impl Rig {
    fn new(script: &str) -> Rig {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().canonicalize().unwrap();
        let mut rig =
            Rig { _scratch: scratch, top, host: Survey::new(), guest: Survey::new(), limits: Limits::default() };
        rig.shell("", "mkdir host outside; echo secret >outside/key");
        rig.shell("host", script);
        rig.host = rig.survey("host");
        let mut stream = Vec::new();
        send(&rig.top.join("host"), &Survey::new(), &rig.host, &mut stream).unwrap();
        assert_eq!(rig.receive("guest", Survey::new(), &stream).unwrap().count, 0);
        rig.guest = rig.survey("guest");
        rig
    }

    fn limit(&mut self, id: &str, figure: &str) {
        let mut settings = Settings::default();
        settings.set(Layer::Operator, id, figure).unwrap();
        self.limits = Limits::new(&settings);
    }

    fn shell(&self, side: &str, script: &str) -> String {
        let output = Command::new("sh").args(["-ec", script]).current_dir(self.top.join(side)).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8_lossy(&output.stdout).into()
    }

    fn listing(&self, side: &str) -> String {
        self.shell(side, r"find . -printf '%p %y %m %l\n' -type f -exec cksum {} \; | sort")
    }

    fn survey(&self, side: &str) -> Survey {
        survey(&self.top.join(side), |_| true, &self.limits).unwrap()
    }

    fn receive(&self, side: &str, known: Survey, stream: &[u8]) -> io::Result<Conflicts> {
        let (root, mut conflicts) = (self.top.join(side), Conflicts::new(self.top.join("saved")));
        let is_writable = &|path: &Path| !path.starts_with(self.top.join("host/frozen"));
        Receiver { root: &root, known, is_writable, owner: None, conflicts: &mut conflicts, limits: &self.limits }
            .receive(stream)?;
        Ok(conflicts)
    }

    fn changes(&self) -> Vec<u8> {
        let mut stream = Vec::new();
        send(&self.top.join("guest"), &self.guest, &self.survey("guest"), &mut stream).unwrap();
        stream
    }

    fn bring_back(&self) -> Conflicts {
        self.receive("host", self.host.clone(), &self.changes()).unwrap()
    }

    /// Applies entries that no honest guest would send. Each file is empty.
    fn forge(&self, entries: Vec<(&str, Change)>) -> io::Result<Conflicts> {
        let mut stream = Vec::new();
        for entry in entries.into_iter().map(|(path, change)| Some(Entry { path: path.into(), change })).chain([None]) {
            message::send(&mut stream, &entry).unwrap();
        }
        self.receive("host", self.host.clone(), &stream)
    }

    fn saved(&self, name: &str) -> String {
        fs::read_to_string(self.top.join("saved").join(self.top.strip_prefix("/").unwrap()).join("host").join(name))
            .unwrap()
    }
}

fn file(size: u64) -> Change {
    Change::File { mode: 0o6755, size, modified: (0, 0) }
}

#[test]
fn every_kind_of_change_comes_back() {
    let rig = Rig::new(
        r"mkdir -p gone/deep was-dir empty; for f in edit rm mode same was-file gone/deep/f was-dir/f; do echo old >$f; done
          ln -s edit link; ln -s /nowhere was-link; echo two >one; ln one two; echo x >$(printf 'a\377\033b')",
    );
    assert_eq!(rig.listing("guest"), rig.listing("host"));
    rig.shell(
        "guest",
        r"echo new >edit; rm -r rm gone was-dir was-file was-link; chmod 755 mode; chmod 700 empty; ln -sfn same link
          echo file >was-dir; mkdir was-file was-link sealed; echo in >was-link/f; echo in >sealed/f; chmod 555 sealed
          head -c 300000 /dev/urandom >binary; echo 1 >one; echo 2 >two; mv a*b $(printf 'c\376')",
    );
    assert_eq!(rig.bring_back().to_string(), "");
    assert_eq!(rig.listing("host"), rig.listing("guest"));
    assert_eq!(rig.survey("host")[Path::new("same")], rig.host[Path::new("same")], "what did not change is untouched");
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
    let before = rig.listing("outside");
    let mut entries = vec![("new", Change::Link { target: rig.top.join("outside").into() }), ("key", file(0))];
    for (link, inside) in [("old", "old/key"), ("new", "new/key"), ("swapped", "swapped/key")] {
        entries.extend([(link, Change::Directory { mode: 0o777 }), (inside, file(0)), (inside, Change::Removed)]);
    }
    assert_eq!(rig.forge(entries).unwrap().count, 9);
    assert_eq!(rig.listing("outside"), before);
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
    let before = rig.listing("host");
    let link = Change::Link { target: "/".into() };
    let entries = vec![("frozen/hook", file(0)), ("frozen/new", file(0)), ("frozen", Change::Removed), ("", link)];
    let conflicts = rig.forge(entries).unwrap();
    assert_eq!(conflicts.listed.iter().filter(|(_, conflict)| matches!(conflict, Conflict::ReadOnly)).count(), 4);
    assert_eq!(rig.listing("host"), before);
}

#[test]
fn a_copy_that_breaks_off_leaves_the_old_file_whole() {
    let rig = Rig::new("echo old >file");
    let before = rig.listing("host");
    assert_eq!(rig.forge(vec![("file", file(1000))]).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    assert_eq!(rig.listing("host"), before);
}

#[test]
fn a_tree_is_held_to_its_entries_and_bytes() {
    let mut rig = Rig::new(": >a; : >b");
    let refusal = |rig: &Rig| survey(&rig.top.join("host"), |_| true, &rig.limits).err().map(|error| error.to_string());
    rig.limit("vm.tree_entries", "3");
    assert_eq!(refusal(&rig), None);
    assert!(rig.forge(vec![("a", Change::Removed), ("c", file(0)), ("d", file(0)), ("e", file(0))]).is_ok());
    assert!(refusal(&rig).unwrap().contains("vm.tree_entries"));
    let error = rig.forge(["f", "g", "h", "i"].map(|name| (name, file(0))).into()).unwrap_err();
    assert!(error.to_string().contains("vm.tree_entries"));

    rig.limit("resources.disk", "64MiB");
    rig.shell("host", "truncate -s 64M b");
    assert_eq!(refusal(&rig), None);
    rig.shell("host", "printf x >c");
    assert!(refusal(&rig).unwrap().contains("resources.disk"));
    assert!(rig.forge(vec![("big", file((64 << 20) + 1))]).unwrap_err().to_string().contains("resources.disk"));
}
