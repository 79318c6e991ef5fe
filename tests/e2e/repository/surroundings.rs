//! These tests cover what surrounds the project: its parent directories, the home, secret files and
//! the audit log.

use std::fs;

use super::harness::{SandboxShell, all_users, current_user, stderr_of};
use crate::user::{EXIT_WEIR_FAILED, User, assert_success};

#[test]
fn a_write_beside_the_project_fails_and_the_advice_works() {
    for user in all_users() {
        user.run_on_host(
            "mkdir -p ~/code/a $TOP/work; git clone -q . ~/code/a/repo; \
             git clone -q . $TOP/work/repo",
        );
        // The project's parents are read-only, because work written there would never reach the
        // host.
        for (project, flags) in [
            ("home/code/a/repo", &[][..]),
            ("home/code/a/repo", &["--ephemeral"]),
            ("work/repo", &[]),
        ] {
            for script in [
                "git worktree add -q --detach ../feature",
                "git clone -q . ../x",
                "touch ../../x",
            ] {
                let output = user
                    .sandbox_command(flags, script)
                    .current_dir(user.path(project))
                    .output()
                    .unwrap();
                let printed = String::from_utf8_lossy(&output.stderr);
                assert!(
                    !output.status.success()
                        && printed.contains("Read-only")
                        && printed.contains("--rw"),
                    "{script}\n{printed}"
                );
            }
        }
        user.run_on_host("mkdir ~/code/a/feature");
        let mut weir =
            user.sandbox_command(&["--rw", "../feature"], "git worktree add -q ../feature");
        assert_success(weir.current_dir(user.path("home/code/a/repo")));
        user.run_on_host("git -C ~/code/a/feature status");
    }
}

#[test]
fn files_that_an_earlier_version_left_beside_the_project_stay_visible() {
    let user = current_user();
    // Earlier versions let the sandbox write beside the project, into its private home.
    user.run_on_host(
        "git clone -q . ~/code/repo; cd ~/code/repo; $WEIR run -- true
        cd $TOP/state/homes/*/home/code; mkdir feature; echo work >feature/file",
    );
    assert_eq!(
        assert_success(
            user.sandbox_command(&[], "cat ../feature/file")
                .current_dir(user.path("home/code/repo"))
        ),
        "work\n"
    );
}

#[test]
fn a_repository_made_in_the_private_home_is_kept_and_named() {
    for user in all_users() {
        // This project is directly in the home, so `..` is the private home, which is writable.
        for flags in [&["--ephemeral"][..], &[]] {
            let printed = stderr_of(
                &mut user.sandbox_command(flags, "git clone -q . ../x; echo work >../x/new"),
                0,
            );
            let path = printed
                .split_once("is kept in ")
                .unwrap()
                .1
                .split_once(". To")
                .unwrap()
                .0;
            assert_eq!(
                user.run_on_host(&format!("git -C {path} status --short")),
                "?? new\n"
            );
        }
    }
}

#[test]
fn a_home_without_permissions_does_not_stop_the_next_run() {
    for user in all_users() {
        user.run_on_host("git clone -q . ~/code/repo");
        let run = |script| {
            assert_success(
                user.sandbox_command(&[], script)
                    .current_dir(user.path("home/code/repo")),
            )
        };
        run("chmod 644 ~/.pki; chmod -R 644 ~ 2>/dev/null || true");
        run("git status; touch ~/new");
    }
}

/// Writes an operator file with a provider whose secret is in `file`, and returns the flags that
/// select it.
fn write_provider_config(user: &User, file: &str) -> [&'static str; 2] {
    let config = format!(
        "[[provider]]\nname = 'a'\nprofile = 'github'\ncredentials.token.file = '{file}'\n"
    );
    fs::write(user.path("config.toml"), config).unwrap();
    ["--config", "../../config.toml"]
}

#[test]
fn a_secret_in_or_reached_through_the_project_is_rejected() {
    let user = current_user();
    user.run_on_host("echo canary-0123456789 | tee token >$TOP/token; ln -s $TOP/token link");
    for file in ["home/repo/token", "home/repo/link"] {
        assert!(
            stderr_of(
                &mut user.sandbox_command(&write_provider_config(&user, file), "echo ran"),
                EXIT_WEIR_FAILED
            )
            .contains("move the file out")
        );
    }
}

#[test]
fn a_secret_in_a_read_only_directory_stays_hidden_when_it_is_rotated() {
    for user in all_users() {
        user.run_on_host(
            "mkdir -p $TOP/keys/first; cd $TOP/keys; echo public >note; \
             echo canary-0123456789 | tee plain >first/linked
            ln -s first data; ln -s data/linked linked",
        );
        // `plain` is rotated by a rename. `linked` is rotated as Kubernetes does it, by pointing
        // the link `data` at a new directory.
        for (file, rotate) in [
            ("plain", "echo canary-9876543210 >new; mv new plain"),
            (
                "linked",
                "mkdir second; echo canary-9876543210 >second/linked; ln -s second new; \
                 mv -T new data",
            ),
        ] {
            let flags = [
                write_provider_config(&user, &format!("keys/{file}")),
                ["--ro", "../../keys"],
            ]
            .concat();
            let mut shell = SandboxShell::start(&user, &flags);
            user.run_on_host(&format!("cd $TOP/keys; {rotate}"));
            shell.run(&format!(
                "cd $TOP/keys; grep -q public note; if cat {file} || cat second/*; \
                 then exit 1; fi"
            ));
            assert!(!shell.end(0).contains("canary"));
        }
    }
}

#[test]
fn rotated_logs_in_the_project_are_inaccessible() {
    for user in all_users() {
        let mut shell = SandboxShell::start(&user, &["--audit-log", "audit.log"]);
        // When the sandbox can write beside a log, the rotated files go in the hidden `LOG.d`.
        user.run_on_host("echo record >audit.log.d/rotated");
        shell.run(
            "test ! -e audit.log.d/rotated; \
             if touch audit.log.d/a || mv audit.log.d b || rm audit.log; then exit 1; fi",
        );
        shell.end(0);
        // A cloned repository could bring such links, to make weir write over the user's files.
        user.run_on_host("ln -s ~/.ssh/key linked.log; ln -s ~/.ssh other.log.d");
        for log in ["linked.log", "other.log"] {
            stderr_of(
                &mut user.sandbox_command(&["--audit-log", log], "true"),
                EXIT_WEIR_FAILED,
            );
        }
        assert_eq!(user.run_on_host("cat ~/.ssh/key"), "secret");
    }
}
