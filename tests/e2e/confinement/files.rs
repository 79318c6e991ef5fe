//! These tests check which of the host's files a sandbox can see and change, and how its private
//! home behaves.
//!
//! Each [`User`] has a temporary directory, which scripts know as `$TOP`. Commands run in
//! `$TOP/home/repo`, so `../..` is that directory too. In a Python script, `fails(f)` asserts that
//! `f` raises an `OSError`, and returns the errno's name.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;

use crate::user::{EXIT_WEIR_FAILED, User, assert_fails, assert_success};

const SET_USER_ID_BIT: u32 = 0o4000;

#[test]
fn unlisted_and_root_only_files_are_hidden() {
    for user in User::all() {
        user.write("unlisted", "secret");
        let script = r#"
for path in [os.environ["TOP"] + "/unlisted", os.path.expanduser("~/.ssh/key"),
             os.environ["TOP"] + "/state"]:
    print(fails(lambda: os.stat(path)))
fails(lambda: open("/etc/shadow"))
print(fails(lambda: open("/etc/new", "w")), fails(lambda: open("/usr/new", "w")),
      fails(lambda: open("/new", "w")))
"#;
        assert_eq!(
            user.run_python(&[], script),
            "ENOENT\nENOENT\nENOENT\nEROFS EROFS EROFS\n"
        );
        // Even a shared `/etc` gives the command none of root's rights.
        user.run_in_sandbox(
            &["--ro", "/etc", "--ro", "/"],
            "test -r /etc/passwd; test ! -r /etc/shadow",
        );
    }
}

#[test]
fn root_with_no_other_uid_is_warned_and_still_kept_from_its_files() {
    let user = User::current();
    let weir = r#""$WEIR" run -- sh -c 'id -u; test ! -r /etc/shadow && touch made' 2>&1"#;
    // `unshare -Ur` makes the user root in a namespace that maps no other uid. The command still
    // sees itself as uid 1000.
    let output = assert_success(user.command("unshare").args(["-Ur", "sh", "-c", weir]));
    assert!(
        output.contains("root's uid on the host") && output.ends_with("\n1000\n"),
        "{output}"
    );
}

#[test]
fn what_the_command_writes_belongs_to_the_user() {
    for user in User::all() {
        user.run_in_sandbox(
            &[],
            "mkdir made; echo new >made/file; echo more >>src/main.txt; \
             chmod u+s made/file || true",
        );
        let file = user.path("home/repo/made/file").metadata().unwrap();
        assert_eq!((file.uid(), file.gid()), (user.uid, user.gid));
        assert!(
            file.uid() != 0 || file.mode() & SET_USER_ID_BIT == 0,
            "a set-user-id file of root's"
        );
    }
}

#[test]
fn the_state_directory_and_trusted_files_stay_protected_whatever_is_shared() {
    for user in User::all() {
        user.write("state/secret", "secret");
        let policy = user.write("home/repo/config/policy.yaml", "version: 1\n");
        let script = r#"
top = os.environ["TOP"]
fails(lambda: open(top + "/state/secret"))
fails(lambda: os.rename(top + "/state", top + "/moved"))
for path in ["config/policy.yaml", "audit.log"]:
    fails(lambda: open(path, "a")); fails(lambda: os.unlink(path))
fails(lambda: os.rename("config", "moved"))
open("config/other", "w")
"#;
        user.run_python(
            &[
                "--rw",
                "../..",
                "--policy",
                "config/policy.yaml",
                "--audit-log",
                "audit.log",
            ],
            script,
        );
        assert_eq!(fs::read_to_string(policy).unwrap(), "version: 1\n");
        assert_fails(
            &mut user.sandbox_command(&["--ro", "../../state/secret"], "echo ran"),
            EXIT_WEIR_FAILED,
            "state directory",
        );
    }
}

#[test]
fn a_working_directory_that_exposes_too_much_is_rejected() {
    for user in User::all() {
        // The working directory is shared writable, so it must not be or contain the home. Nor may
        // it contain the state directory.
        for directory in [PathBuf::from("/"), user.path("home")] {
            assert_fails(
                user.sandbox_command(&[], "echo ran").current_dir(directory),
                EXIT_WEIR_FAILED,
                "change to a project directory",
            );
        }
        assert_fails(
            user.sandbox_command(&[], "echo ran")
                .env("WEIR_STATE_DIR", user.path("home/repo/state")),
            EXIT_WEIR_FAILED,
            "WEIR_STATE_DIR",
        );
        assert!(!user.path("home/repo/state").exists());
    }
}

#[test]
fn the_ro_and_rw_flags_share_paths() {
    for user in User::all() {
        user.write("data/file", "data\n");
        user.write("out/old", "");
        let flags = ["--ro", "../../data", "--rw", "../../out", "--ro", "src"];
        let script = "cat $TOP/data/file; touch $TOP/out/new; \
             touch $TOP/data/new || touch src/new || echo refused";
        assert_eq!(user.run_in_sandbox(&flags, script), "data\nrefused\n");
        assert!(user.path("out/new").exists());
        assert_fails(
            &mut user.sandbox_command(&["--ro", "absent"], "echo ran"),
            EXIT_WEIR_FAILED,
            "absent",
        );

        // One run must not be able to choose what the next run's flag shares, so a link that leaves
        // a writable tree is rejected.
        user.run_in_sandbox(&[], "ln -s ~/.ssh planted");
        assert_fails(
            &mut user.sandbox_command(&["--ro", "planted"], "cat planted/key"),
            EXIT_WEIR_FAILED,
            "symbolic link",
        );
    }
}

#[test]
fn a_dry_run_prints_the_plan_and_makes_nothing() {
    let user = User::current();
    let plan = assert_success(
        user.sandbox_command(&["--dry-run", "--env", "TOKEN"], "touch ran")
            .env("TOKEN", "secret"),
    );
    assert!(
        plan.contains(&format!("writable  {}\n", user.path("home/repo").display())),
        "{plan}"
    );
    assert!(
        plan.contains("TOKEN=") && !plan.contains("secret"),
        "{plan}"
    );
    assert!(!user.path("home/repo/ran").exists() && !user.path("state").exists());
}

#[test]
fn the_home_is_private_and_lasts_for_the_project() {
    for user in User::all() {
        let config = user.run_in_sandbox(
            &[],
            "echo kept >~/note; touch /tmp/gone; git config --global --list",
        );
        // The user's `http.extraHeader` is withheld as a secret, and weir adds `http.version`.
        assert_eq!(
            config,
            "http.version=HTTP/1.1\nuser.name=A\nuser.email=a@example.test\n"
        );
        // A subdirectory belongs to the same project and so has the same home. `/tmp` is new each
        // run.
        let from_subdirectory = &mut user.sandbox_command(&[], "cat ~/note; test ! -e /tmp/gone");
        assert_eq!(
            assert_success(from_subdirectory.current_dir(user.path("home/repo/src"))),
            "kept\n"
        );
        assert!(!user.path("home/note").exists());

        user.write("home/other/file", "");
        assert_success(
            user.sandbox_command(&[], "test ! -e ~/note")
                .current_dir(user.path("home/other")),
        );
        for _ in 0..2 {
            user.run_in_sandbox(&["--ephemeral"], "test ! -e ~/note; touch ~/note");
        }
        user.run_in_sandbox(&["--home", "../../chosen"], "touch ~/here");
        assert!(user.path("chosen/here").exists());
    }
}

#[test]
fn a_policy_lists_the_paths_and_missing_ones_are_made_inside() {
    for user in User::all() {
        user.write("data/file", "data\n");
        user.run_on_host("chmod 755 $TOP/data; chmod 644 $TOP/data/file");
        let top = user.root.display();
        // A listed path that the host lacks becomes an empty directory in memory. This policy does
        // not share the working directory, so the command starts in its home.
        let policy = format!(
            "version: 1\nprocess: {{run_as_user: \"1500\", run_as_group: \"1501\"}}\n\
             filesystem_policy:\n  \
             read_only: [/usr, /proc, /dev/urandom, {top}/data, {top}/absent]\n  \
             read_write: [/tmp, /dev/null, {top}/data/cache, {top}/work/out]\n"
        );
        user.write("policy.yaml", &policy);
        let script = "echo $(id -u):$(id -g); cat $TOP/data/file; \
             touch $TOP/data/cache/a $TOP/work/out/a
            test -d $TOP/absent; test ! -w $TOP/absent; test ! -w $TOP/data; test ! -e ~/repo; \
                test $PWD = ~";
        assert_eq!(
            user.run_in_sandbox(&["--policy", "../../policy.yaml"], script),
            "1500:1501\ndata\n"
        );
        assert!(
            ["absent", "data/cache", "work"]
                .iter()
                .all(|path| !user.path(path).exists())
        );
    }
}

#[test]
fn a_private_directory_fills_at_its_limit() {
    let user = User::current();
    user.write(
        "policy.yaml",
        "version: 1\nlimits:\n  sandbox.scratch_bytes: 1MiB\n",
    );
    let script = "f = open('/tmp/f', 'wb', 0); \
         print(f.write(bytes(1 << 20)), fails(lambda: f.write(b'x')))";
    assert_eq!(
        user.run_python(&["--policy", "../../policy.yaml"], script),
        "1048576 ENOSPC\n"
    );
}

#[test]
fn toolchains_are_followed_to_their_roots_and_no_further() {
    for user in User::all() {
        let program = user.write(
            "home/.tools/lib/node_modules/a/cli",
            "#!/bin/sh\ncat ~/.tools/lib/node_modules/b\n",
        );
        fs::set_permissions(program, fs::Permissions::from_mode(0o755)).unwrap();
        user.write("home/.tools/lib/node_modules/b", "dependency\n");
        user.write("home/.cargo/credentials.toml", "secret");
        user.write("home/.cargo/bin/other", "");
        // weir shares each directory on `PATH`, and the installation that a link there leads to:
        // here all of `node_modules`. It does not share the parent, `~/.cargo`.
        symlink(
            "../../.tools/lib/node_modules/a/cli",
            user.path("home/.cargo/bin/tool"),
        )
        .unwrap();
        // The sandbox can write to this directory on `PATH`, so a link there shares nothing.
        symlink(
            user.path("home/.ssh/key"),
            user.path("home/repo/src/python"),
        )
        .unwrap();
        let script = "bash -lc tool; test ! -e ~/.cargo/credentials.toml; test ! -e ~/.ssh; \
             test ! -w ~/.cargo/bin";
        let path = format!(
            "{0}/.cargo/bin:{0}/repo/src:/usr/bin:/bin",
            user.path("home").display()
        );
        assert_eq!(
            assert_success(user.sandbox_command(&[], script).env("PATH", path)),
            "dependency\n"
        );
    }
}

#[test]
fn the_users_own_cargo_and_python_work() {
    let user = User::current();
    let script = "bash -lc 'cargo new -q --vcs none a && cargo install -q --offline --path a && \
         a && python3 -V'";
    let toolchain = std::env::vars().filter(|(name, _)| {
        ["HOME", "PATH", "CARGO_HOME"].contains(&name.as_str())
            || name.starts_with("RUSTUP_")
            || name.starts_with("PYENV_")
    });
    let output = assert_success(user.sandbox_command(&[], script).envs(toolchain));
    assert!(output.starts_with("Hello, world!\nPython 3"), "{output}");
}
