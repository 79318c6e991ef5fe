//! The places around the project: the directories that lead to it, the home, secrets and the audit log.

use std::fs;

use super::{Session, me, said, succeed, users};

#[test]
fn a_write_beside_the_project_fails_and_the_advice_works() {
    for user in users() {
        user.outside("mkdir -p ~/code/a $TOP/work; git clone -q . ~/code/a/repo; git clone -q . $TOP/work/repo");
        for (project, flags) in
            [("home/code/a/repo", &[][..]), ("home/code/a/repo", &["--ephemeral"]), ("work/repo", &[])]
        {
            for script in ["git worktree add -q --detach ../feature", "git clone -q . ../x", "touch ../../x"] {
                let done = user.shell(flags, script).current_dir(user.path(project)).output().unwrap();
                let said = String::from_utf8_lossy(&done.stderr);
                assert!(
                    !done.status.success() && said.contains("Read-only") && said.contains("--rw"),
                    "{script}\n{said}"
                );
            }
        }
        user.outside("mkdir ~/code/a/feature");
        let mut weir = user.shell(&["--rw", "../feature"], "git worktree add -q ../feature");
        succeed(weir.current_dir(user.path("home/code/a/repo")));
        user.outside("git -C ~/code/a/feature status");
    }
}

#[test]
fn what_an_earlier_version_left_beside_the_project_stays_in_sight() {
    let user = me();
    user.outside(
        "git clone -q . ~/code/repo; cd ~/code/repo; $WEIR run -- true
        cd $TOP/state/homes/*/home/code; mkdir feature; echo work >feature/file",
    );
    assert_eq!(succeed(user.shell(&[], "cat ../feature/file").current_dir(user.path("home/code/repo"))), "work\n");
}

#[test]
fn a_repository_made_in_the_private_home_is_kept_and_named() {
    for user in users() {
        for flags in [&["--ephemeral"][..], &[]] {
            let kept = said(&mut user.shell(flags, "git clone -q . ../x; echo work >../x/new"), 0);
            let path = kept.split_once("is kept in ").unwrap().1.split_once(". To").unwrap().0;
            assert_eq!(user.outside(&format!("git -C {path} status --short")), "?? new\n");
        }
    }
}

#[test]
fn a_home_without_permissions_does_not_stop_the_next_run() {
    for user in users() {
        user.outside("git clone -q . ~/code/repo");
        let run = |script| succeed(user.shell(&[], script).current_dir(user.path("home/code/repo")));
        run("chmod 644 ~/.pki; chmod -R 644 ~ 2>/dev/null || true");
        run("git status; touch ~/new");
    }
}

fn provider(user: &crate::confinement::User, file: &str) -> [&'static str; 2] {
    let config = format!("[[provider]]\nname = 'a'\nprofile = 'github'\ncredentials.token.file = '{file}'\n");
    fs::write(user.path("config.toml"), config).unwrap();
    ["--config", "../../config.toml"]
}

#[test]
fn a_secret_in_or_reached_through_the_project_is_refused() {
    let user = me();
    user.outside("echo canary-0123456789 | tee token >$TOP/token; ln -s $TOP/token link");
    for file in ["home/repo/token", "home/repo/link"] {
        assert!(said(&mut user.shell(&provider(&user, file), "echo ran"), 125).contains("move the file out"));
    }
}

#[test]
fn a_secret_in_a_read_only_directory_stays_hidden_when_it_is_rotated() {
    for user in users() {
        user.outside(
            "mkdir -p $TOP/keys/first; cd $TOP/keys; echo public >note; echo canary-0123456789 | tee plain >first/linked
            ln -s first data; ln -s data/linked linked",
        );
        for (file, rotate) in [
            ("plain", "echo canary-9876543210 >new; mv new plain"),
            ("linked", "mkdir second; echo canary-9876543210 >second/linked; ln -s second new; mv -T new data"),
        ] {
            let flags = [provider(&user, &format!("keys/{file}")), ["--ro", "../../keys"]].concat();
            let mut session = Session::start(&user, &flags);
            user.outside(&format!("cd $TOP/keys; {rotate}"));
            session.run(&format!("cd $TOP/keys; grep -q public note; if cat {file} || cat second/*; then exit 1; fi"));
            assert!(!session.end(0).contains("canary"));
        }
    }
}

#[test]
fn rotated_logs_in_the_project_are_out_of_reach() {
    for user in users() {
        let mut session = Session::start(&user, &["--audit-log", "audit.log"]);
        user.outside("echo record >audit.log.d/rotated");
        session.run("test ! -e audit.log.d/rotated; if touch audit.log.d/a || mv audit.log.d b || rm audit.log; then exit 1; fi");
        session.end(0);
        user.outside("ln -s ~/.ssh/key linked.log; ln -s ~/.ssh other.log.d");
        for log in ["linked.log", "other.log"] {
            said(&mut user.shell(&["--audit-log", log], "true"), 125);
        }
        assert_eq!(user.outside("cat ~/.ssh/key"), "secret");
    }
}
