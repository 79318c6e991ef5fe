//! These tests check that git in the sandbox has the user's settings from the host, apart from any
//! secrets in them.

use super::harness::{all_users, current_user, run_script, stderr_of};
use crate::user::assert_success;

#[test]
fn a_globally_ignored_file_is_neither_committed_nor_cleaned() {
    for setup in [
        "mkdir -p ~/.config/git; echo .env >~/.config/git/ignore",
        "echo .env >~/.ignored; git config --global core.excludesFile '~/.ignored'",
        "mkdir ~/dots; echo .env >~/dots/ignored; ln -s dots/ignored ~/.ignored; \
         git config -f ~/dots/more core.excludesFile '~/.ignored'
        git config --global include.path dots/more",
        "echo .env >$TOP/ignored; git config -f ~/work core.excludesFile $TOP/ignored
        git config --global includeIf.gitdir:./repo/.path work",
    ] {
        for user in all_users() {
            // This first run creates the home. The settings must be computed at each start, not
            // only for a new home.
            run_script(&user, "home/repo", "true");
            user.run_on_host(&format!("{setup}; echo secret >.env"));
            for flags in [&[][..], &["--ephemeral"]] {
                let script = "git add -A; git clean -fdq; git ls-files; cat .env";
                assert_eq!(
                    assert_success(&mut user.sandbox_command(flags, script)),
                    "src/main.txt\nsecret\n",
                    "{setup}"
                );
            }
        }
    }
}

#[test]
fn settings_are_read_inside_as_they_are_outside() {
    let user = current_user();
    user.run_on_host(
        r#"mkdir -p ~/.config/git; git config -f ~/.config/git/config pull.rebase true
        git config -f ~/work user.email work@example.test; git config -f ~/other user.name Other
        git config --global includeIf.gitdir:~/repo/.path '~/work'
        git config --global includeIf.onbranch:other.path other
        git config --global alias.lg 'log --format="%h # %s"'
        git config --global --add a.list 1; git config --global --add a.list 2"#,
    );
    let script = "git config user.email; git config user.name; git config pull.rebase; \
         git config alias.lg
        git config --get-all a.list; git config from.variable";
    let variables = [
        ("GIT_CONFIG_COUNT", "1"),
        ("GIT_CONFIG_KEY_0", "from.variable"),
        ("GIT_CONFIG_VALUE_0", "yes"),
    ];
    let outside = assert_success(user.command("sh").args(["-ec", script]).envs(variables));
    assert!(outside.starts_with("work@example.test\nA\n"), "{outside}");
    assert_eq!(
        assert_success(user.sandbox_command(&[], script).envs(variables)),
        outside
    );
}

#[test]
fn settings_made_inside_persist_and_the_rest_follow_the_host() {
    let user = current_user();
    run_script(&user, "home/repo", "true");
    // This puts the home in the state in which version 0.1 left it.
    user.run_on_host(
        r"cd $TOP/state/homes/*/home; rm .gitconfig-from-host
        printf '[user]\n\tname = Old\n[own]\n\tearly = 1\n' >.gitconfig",
    );
    run_script(
        &user,
        "home/repo",
        "git config --global own.late 2; git config --global user.email own@example.test",
    );
    user.run_on_host(
        "git config --global user.name New; git config --global user.email new@example.test",
    );
    let list = assert_success(&mut user.sandbox_command(&[], "git config --global --list | sort"));
    // The `[user]` name that 0.1 copied in gives way to the host's new one. Whatever was set inside
    // stays, and wins over the host.
    assert_eq!(
        list,
        "http.version=HTTP/1.1\nown.early=1\nown.late=2\nuser.email=own@example.test\n\
         user.name=New\n"
    );
}

#[test]
fn git_uses_http1_unless_the_user_has_chosen() {
    let user = current_user();
    let version = || assert_success(&mut user.sandbox_command(&[], "git config http.version"));
    assert_eq!(version(), "HTTP/1.1\n");
    user.run_on_host("git config --global http.version HTTP/2");
    assert_eq!(version(), "HTTP/2\n");
}

#[test]
fn secrets_are_left_out_and_named_once() {
    let user = current_user();
    user.run_on_host(
        "git config --global github.token canary; \
         git config --global credential.helper store
        git config --global url.https://u:canary@a.test/.insteadOf a:
        git config http.https://a.test/.extraHeader canary; \
            git remote add a https://u:canary@a.test/a",
    );
    let script = "test $(git remote get-url a) = https://a.test/a; git remote add b /b
        if git config --list | grep canary || grep -rs canary ~ /.weir/git*; then exit 1; fi";
    let printed = run_script(&user, "home/repo", script);
    for name in [
        "github.token",
        "credential.helper",
        "url.https://a.test/.insteadof",
        "extraheader",
        "log-in in remote.a.url",
    ] {
        assert!(
            printed.contains(name) && !printed.contains("canary"),
            "{name}\n{printed}"
        );
    }
    assert_eq!(run_script(&user, "home/repo", "true"), "");
    assert_eq!(
        user.run_on_host("git remote get-url a; git config http.https://a.test/.extraHeader"),
        "https://u:canary@a.test/a\ncanary\n"
    );
}

#[test]
fn git_lfs_and_global_hooks_work() {
    for user in all_users() {
        user.run_on_host(
            "git lfs install; git lfs track '*.bin'; git init -q --bare ../origin; \
             git remote add origin file://$HOME/origin",
        );
        let script = "echo content >a.bin; git add .; git commit -qm large; \
             git push -q origin HEAD 2>/dev/null
            git clone -q file://$HOME/origin copy 2>/dev/null; cat copy/a.bin; \
                git show HEAD:a.bin | head -c 7";
        let output = user
            .sandbox_command(&["--rw", "../origin"], script)
            .env("GIT_CONFIG_NOSYSTEM", "1")
            .output()
            .unwrap();
        // Git stores only an LFS pointer, whose text starts with `version`.
        assert!(
            String::from_utf8_lossy(&output.stdout).ends_with("content\nversion")
                && output.stderr.is_empty(),
            "{output:?}"
        );
        assert!(user.path("home/repo/copy/.git/hooks/pre-push").exists());

        user.run_on_host(
            "mkdir ~/hooks ~/dots; printf '#!/bin/sh\\necho refused; exit 1' >~/dots/check; \
             chmod +x ~/dots/check
            ln -s ../dots/check ~/hooks/pre-commit; git config --global core.hooksPath '~/hooks'",
        );
        assert_eq!(
            stderr_of(
                &mut user.sandbox_command(&[], "test ! -w ~/hooks; git commit -qm a --allow-empty"),
                1
            ),
            "refused\n"
        );
    }
}

#[test]
fn a_repositorys_first_large_file_is_pushed_with_its_content() {
    for user in all_users() {
        user.run_on_host(
            "git lfs install --skip-repo; git init -q --bare ../origin; \
             git remote add origin file://$HOME/origin",
        );
        let script = "git lfs track '*.bin'; echo content >a.bin; git add .; git commit -qm large
            until [ -x .git/hooks/pre-push ]; do sleep 0.05; done; git push -q origin HEAD";
        let printed = stderr_of(&mut user.sandbox_command(&["--rw", "../origin"], script), 0);
        assert!(
            printed.contains("pre-push was installed for Git LFS"),
            "{printed}"
        );
        let check = "git lfs update >/dev/null; git clone -q file://$HOME/origin ../copy; \
             cat ../copy/a.bin";
        assert_eq!(user.run_on_host(check), "content\n");
    }
}

#[test]
fn signing_without_a_key_is_named_with_fixes_that_work() {
    let user = current_user();
    user.run_on_host(
        "ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/signing; \
         git config --global gpg.format ssh
        git config --global user.signingKey '~/.ssh/signing.pub'; \
            git config --global commit.gpgSign true",
    );
    let is_signed = || {
        user.run_on_host("git cat-file commit HEAD")
            .contains("BEGIN SSH SIGNATURE")
    };
    let printed = run_script(&user, "home/repo", "git commit -qm unsigned --allow-empty");
    assert!(
        printed.contains("does not sign (commit.gpgsign)") && !is_signed(),
        "{printed}"
    );
    // The notice offers two fixes: a command in backquotes that signs afterwards on the host, and
    // flags that share the key.
    user.run_on_host(&format!(
        "{} 2>&1",
        printed.split('`').nth(1).unwrap().replace("BASE", "HEAD~")
    ));
    assert!(is_signed());
    let flags: Vec<_> = printed
        .split_once("the key with ")
        .unwrap()
        .1
        .split_whitespace()
        .collect();
    assert_success(&mut user.sandbox_command(&flags, "git commit -qm signed --allow-empty"));
    assert!(is_signed());
}

#[test]
fn a_project_cannot_choose_a_host_path_to_share() {
    let user = current_user();
    // The repository's own configuration and a file in the project could both have come with it, so
    // each of these two paths gets a warning instead of being shared.
    user.run_on_host(
        "git config core.excludesFile '~/.ssh/key'; \
         git config -f settings core.hooksPath '~/.ssh'
        git config --global include.path '~/repo/settings'",
    );
    let printed = run_script(&user, "home/repo", "test ! -e ~/.ssh; test ! -w settings");
    assert_eq!(
        printed.matches("share it with --ro").count(),
        2,
        "{printed}"
    );
}

#[test]
fn a_settings_file_that_is_endless_or_too_large_is_named_and_left_out() {
    let user = current_user();
    // weir reads a settings file of up to 1 MiB.
    let padded =
        |size: usize| format!("(echo '[a]b=1'; yes '#') | head -c {size} >~/.config/git/config");
    user.run_on_host(&format!("mkdir -p ~/.config/git; {}", padded(1 << 20)));
    assert_eq!(run_script(&user, "home/repo", "git config a.b"), "");
    for make in [
        &padded((1 << 20) + 1),
        "mkfifo ~/.config/git/config",
        "ln -s /dev/zero ~/.config/git/config",
    ] {
        // A notice is shown once for a project, so its record is removed each time.
        user.run_on_host(&format!(
            "rm -rf ~/.config/git/config $TOP/state/notices; {make}"
        ));
        let printed = run_script(
            &user,
            "home/repo",
            "git config user.name; test -z \"$(git config a.b)\"",
        );
        assert!(
            printed.contains("lacks the settings in") && printed.contains(".config/git/config"),
            "{make}\n{printed}"
        );
    }
}

#[test]
fn includes_end_at_their_bound() {
    let user = current_user();
    // The limit is 64 files: the system's file, the two global files, and these 61 included files.
    user.run_on_host(
        "for n in $(seq 61); do echo \"[a]b=$n\" >~/$n; \
         echo \"[include]path=$n\" >>~/.gitconfig; done",
    );
    let run = || {
        stderr_of(
            user.sandbox_command(&[], "test $(git config a.b) = 61")
                .env("GIT_CONFIG_SYSTEM", "/absent"),
            0,
        )
    };
    assert_eq!(run(), "");
    user.run_on_host("echo '[include]path=1' >>~/.gitconfig");
    // The 65th file is skipped, so `a.b` is still 61.
    assert!(run().contains("too many files are included"));
}

#[test]
fn no_configuration_in_the_project_shows_a_secret() {
    for user in all_users() {
        user.run_on_host(
            "printf '[http]\\n\\textraHeader = hush\\n[a]\\n\\tb = kept\\n' >.git/more; \
             git config include.path more
            git config extensions.worktreeConfig true; \
                git config --worktree http.extraHeader hush
            echo '# url = https://me:hush@a.test/a' >>.git/config
            git init -q nested; git -C nested remote add origin https://me:hush@a.test/b
            git init -q odd; \
                printf 'a=1\\n[remote \"a\"]\\nurl = https://me:hush@a.test/c\\n' \
                >odd/.git/config",
        );
        let script = "grep -rs hush . || git config a.b; git -C nested remote get-url origin";
        assert_eq!(
            assert_success(&mut user.sandbox_command(&[], script)),
            "kept\nhttps://a.test/b\n"
        );
    }
}

#[test]
fn a_filter_that_redacts_works_inside_and_one_that_is_withheld_stops_git() {
    let user = current_user();
    // The second filter's command contains what looks like a token, so weir withholds it. Git must
    // then fail, rather than store `b` unfiltered.
    user.run_on_host(
        "git config --global filter.redact.clean 'sed s/password=.*/password=X/'
        git config --global filter.keyed.clean 'sed s/ghp_0123456789abcdefghijklmnop//'
        printf 'a filter=redact\\nb filter=keyed\\n' >.gitattributes; \
            echo password=hush | tee a >b",
    );
    assert_eq!(
        assert_success(&mut user.sandbox_command(&[], "git add a; git show :a; ! git add b")),
        "password=X\n"
    );
}

#[test]
fn a_sandbox_cannot_point_a_global_setting_at_another_file() {
    let user = current_user();
    user.run_on_host(
        "echo hush >$TOP/key; touch ignore; \
         git config --global core.excludesFile $PWD/ignore; git init -q ../other",
    );
    // A file that a global setting names is read-only.
    run_script(&user, "home/repo", "ln -sf $TOP/key ignore || true");
    user.run_on_host("test ! -L ignore; rm ignore");
    // Once it is gone the sandbox can put a link there, but another project's run must not share
    // the link's target.
    run_script(&user, "home/repo", "ln -s $TOP/key ignore");
    run_script(&user, "home/other", "test ! -e $TOP/key");
}

#[test]
fn a_clean_work_tree_is_clean_inside_without_a_refresh() {
    for user in all_users() {
        // `git diff-files` trusts the metadata in the index, which includes the file's owner.
        user.run_on_host("echo a >a; touch -d '1 hour ago' a; git add a; git commit -qm a");
        assert_eq!(
            assert_success(&mut user.sandbox_command(&[], "git diff-files --name-only -- a")),
            ""
        );
    }
}
