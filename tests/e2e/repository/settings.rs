//! git inside has the settings that it has outside.

use super::{me, report, said, succeed, users};

#[test]
fn a_globally_ignored_file_is_neither_committed_nor_cleaned() {
    for setup in [
        "mkdir -p ~/.config/git; echo .env >~/.config/git/ignore",
        "echo .env >~/.ignored; git config --global core.excludesFile '~/.ignored'",
        "mkdir ~/dots; echo .env >~/dots/ignored; ln -s dots/ignored ~/.ignored; git config -f ~/dots/more core.excludesFile '~/.ignored'
        git config --global include.path dots/more",
        "echo .env >$TOP/ignored; git config -f ~/work core.excludesFile $TOP/ignored
        git config --global includeIf.gitdir:./repo/.path work",
    ] {
        for user in users() {
            // The settings are worked out at each start, not only for a new home.
            report(&user, "home/repo", "true");
            user.outside(&format!("{setup}; echo secret >.env"));
            for flags in [&[][..], &["--ephemeral"]] {
                let script = "git add -A; git clean -fdq; git ls-files; cat .env";
                assert_eq!(succeed(&mut user.shell(flags, script)), "src/main.txt\nsecret\n", "{setup}");
            }
        }
    }
}

#[test]
fn settings_are_read_inside_as_they_are_outside() {
    let user = me();
    user.outside(
        r#"mkdir -p ~/.config/git; git config -f ~/.config/git/config pull.rebase true
        git config -f ~/work user.email work@example.test; git config -f ~/other user.name Other
        git config --global includeIf.gitdir:~/repo/.path '~/work'; git config --global includeIf.onbranch:other.path other
        git config --global alias.lg 'log --format="%h # %s"'; git config --global --add a.list 1; git config --global --add a.list 2"#,
    );
    let script = "git config user.email; git config user.name; git config pull.rebase; git config alias.lg
        git config --get-all a.list; git config from.variable";
    let variables = [("GIT_CONFIG_COUNT", "1"), ("GIT_CONFIG_KEY_0", "from.variable"), ("GIT_CONFIG_VALUE_0", "yes")];
    let outside = succeed(user.command("sh").args(["-ec", script]).envs(variables));
    assert!(outside.starts_with("work@example.test\nA\n"), "{outside}");
    assert_eq!(succeed(user.shell(&[], script).envs(variables)), outside);
}

#[test]
fn what_is_set_inside_lasts_and_the_rest_follows_the_host() {
    let user = me();
    report(&user, "home/repo", "true");
    // As version 0.1 left the home.
    user.outside(r"cd $TOP/state/homes/*/home; rm .gitconfig-from-host; printf '[user]\n\tname = Old\n[own]\n\tearly = 1\n' >.gitconfig");
    report(&user, "home/repo", "git config --global own.late 2; git config --global user.email own@example.test");
    user.outside("git config --global user.name New; git config --global user.email new@example.test");
    let list = succeed(&mut user.shell(&[], "git config --global --list | sort"));
    assert_eq!(list, "http.version=HTTP/1.1\nown.early=1\nown.late=2\nuser.email=own@example.test\nuser.name=New\n");
}

#[test]
fn git_speaks_http1_unless_the_user_has_chosen() {
    let user = me();
    let version = || succeed(&mut user.shell(&[], "git config http.version"));
    assert_eq!(version(), "HTTP/1.1\n");
    user.outside("git config --global http.version HTTP/2");
    assert_eq!(version(), "HTTP/2\n");
}

#[test]
fn secrets_are_left_out_and_named_once() {
    let user = me();
    user.outside(
        "git config --global github.token canary; git config --global credential.helper store
        git config --global url.https://u:canary@a.test/.insteadOf a:
        git config http.https://a.test/.extraHeader canary; git remote add a https://u:canary@a.test/a",
    );
    let script = "test $(git remote get-url a) = https://a.test/a; git remote add b /b
        if git config --list | grep canary || grep -rs canary ~ /.weir/git*; then exit 1; fi";
    let said = report(&user, "home/repo", script);
    for name in
        ["github.token", "credential.helper", "url.https://a.test/.insteadof", "extraheader", "log-in in remote.a.url"]
    {
        assert!(said.contains(name) && !said.contains("canary"), "{name}\n{said}");
    }
    assert_eq!(report(&user, "home/repo", "true"), "");
    assert_eq!(
        user.outside("git remote get-url a; git config http.https://a.test/.extraHeader"),
        "https://u:canary@a.test/a\ncanary\n"
    );
}

#[test]
fn git_lfs_and_global_hooks_work() {
    for user in users() {
        user.outside(
            "git lfs install; git lfs track '*.bin'; git init -q --bare ../origin; git remote add origin file://$HOME/origin",
        );
        let script = "echo content >a.bin; git add .; git commit -qm large; git push -q origin HEAD 2>/dev/null
            git clone -q file://$HOME/origin copy 2>/dev/null; cat copy/a.bin; git show HEAD:a.bin | head -c 7";
        let done = user.shell(&["--rw", "../origin"], script).env("GIT_CONFIG_NOSYSTEM", "1").output().unwrap();
        assert!(
            String::from_utf8_lossy(&done.stdout).ends_with("content\nversion") && done.stderr.is_empty(),
            "{done:?}"
        );
        assert!(user.path("home/repo/copy/.git/hooks/pre-push").exists());

        user.outside(
            "mkdir ~/hooks ~/dots; printf '#!/bin/sh\\necho refused; exit 1' >~/dots/check; chmod +x ~/dots/check
            ln -s ../dots/check ~/hooks/pre-commit; git config --global core.hooksPath '~/hooks'",
        );
        assert_eq!(said(&mut user.shell(&[], "test ! -w ~/hooks; git commit -qm a --allow-empty"), 1), "refused\n");
    }
}

#[test]
fn a_repositorys_first_large_file_is_pushed_with_its_content() {
    for user in users() {
        user.outside(
            "git lfs install --skip-repo; git init -q --bare ../origin; git remote add origin file://$HOME/origin",
        );
        let script = "git lfs track '*.bin'; echo content >a.bin; git add .; git commit -qm large
            until [ -x .git/hooks/pre-push ]; do sleep 0.05; done; git push -q origin HEAD";
        let said = said(&mut user.shell(&["--rw", "../origin"], script), 0);
        assert!(said.contains("pre-push was installed for Git LFS"), "{said}");
        let check = "git lfs update >/dev/null; git clone -q file://$HOME/origin ../copy; cat ../copy/a.bin";
        assert_eq!(user.outside(check), "content\n");
    }
}

#[test]
fn signing_without_a_key_is_named_with_fixes_that_work() {
    let user = me();
    user.outside(
        "ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/signing; git config --global gpg.format ssh
        git config --global user.signingKey '~/.ssh/signing.pub'; git config --global commit.gpgSign true",
    );
    let is_signed = || user.outside("git cat-file commit HEAD").contains("BEGIN SSH SIGNATURE");
    let said = report(&user, "home/repo", "git commit -qm unsigned --allow-empty");
    assert!(said.contains("does not sign (commit.gpgsign)") && !is_signed(), "{said}");
    user.outside(&format!("{} 2>&1", said.split('`').nth(1).unwrap().replace("BASE", "HEAD~")));
    assert!(is_signed());
    let flags: Vec<_> = said.split_once("the key with ").unwrap().1.split_whitespace().collect();
    succeed(&mut user.shell(&flags, "git commit -qm signed --allow-empty"));
    assert!(is_signed());
}

#[test]
fn a_project_chooses_no_host_path_to_share() {
    let user = me();
    user.outside(
        "git config core.excludesFile '~/.ssh/key'; git config -f settings core.hooksPath '~/.ssh'
        git config --global include.path '~/repo/settings'",
    );
    let said = report(&user, "home/repo", "test ! -e ~/.ssh; test ! -w settings");
    assert_eq!(said.matches("share it with --ro").count(), 2, "{said}");
}

#[test]
fn a_settings_file_that_is_endless_or_too_large_is_named_and_left_out() {
    let user = me();
    let padded = |size: usize| format!("(echo '[a]b=1'; yes '#') | head -c {size} >~/.config/git/config");
    user.outside(&format!("mkdir -p ~/.config/git; {}", padded(1 << 20)));
    assert_eq!(report(&user, "home/repo", "git config a.b"), "");
    for make in [&padded((1 << 20) + 1), "mkfifo ~/.config/git/config", "ln -s /dev/zero ~/.config/git/config"] {
        user.outside(&format!("rm -rf ~/.config/git/config $TOP/state/notices; {make}"));
        let said = report(&user, "home/repo", "git config user.name; test -z \"$(git config a.b)\"");
        assert!(said.contains("lacks the settings in") && said.contains(".config/git/config"), "{make}\n{said}");
    }
}

#[test]
fn includes_end_at_their_bound() {
    let user = me();
    // The system's file, the two global ones and the included ones.
    user.outside("for n in $(seq 61); do echo \"[a]b=$n\" >~/$n; echo \"[include]path=$n\" >>~/.gitconfig; done");
    let run = || said(user.shell(&[], "test $(git config a.b) = 61").env("GIT_CONFIG_SYSTEM", "/absent"), 0);
    assert_eq!(run(), "");
    user.outside("echo '[include]path=1' >>~/.gitconfig");
    assert!(run().contains("too many files are included"));
}

#[test]
fn no_configuration_in_the_project_shows_a_secret() {
    for user in users() {
        user.outside(
            "printf '[http]\\n\\textraHeader = hush\\n[a]\\n\\tb = kept\\n' >.git/more; git config include.path more
            git config extensions.worktreeConfig true; git config --worktree http.extraHeader hush
            echo '# url = https://me:hush@a.test/a' >>.git/config
            git init -q nested; git -C nested remote add origin https://me:hush@a.test/b
            git init -q odd; printf 'a=1\\n[remote \"a\"]\\nurl = https://me:hush@a.test/c\\n' >odd/.git/config",
        );
        let script = "grep -rs hush . || git config a.b; git -C nested remote get-url origin";
        assert_eq!(succeed(&mut user.shell(&[], script)), "kept\nhttps://a.test/b\n");
    }
}

#[test]
fn a_filter_that_redacts_works_inside_and_one_that_is_withheld_stops_git() {
    let user = me();
    user.outside(
        "git config --global filter.redact.clean 'sed s/password=.*/password=X/'
        git config --global filter.keyed.clean 'sed s/ghp_0123456789abcdefghijklmnop//'
        printf 'a filter=redact\\nb filter=keyed\\n' >.gitattributes; echo password=hush | tee a >b",
    );
    assert_eq!(succeed(&mut user.shell(&[], "git add a; git show :a; ! git add b")), "password=X\n");
}

#[test]
fn a_sandbox_cannot_point_a_global_setting_at_another_file() {
    let user = me();
    user.outside(
        "echo hush >$TOP/key; touch ignore; git config --global core.excludesFile $PWD/ignore; git init -q ../other",
    );
    report(&user, "home/repo", "ln -sf $TOP/key ignore || true");
    user.outside("test ! -L ignore; rm ignore");
    report(&user, "home/repo", "ln -s $TOP/key ignore");
    report(&user, "home/other", "test ! -e $TOP/key");
}

#[test]
fn a_clean_work_tree_is_clean_inside_without_a_refresh() {
    for user in users() {
        user.outside("echo a >a; touch -d '1 hour ago' a; git add a; git commit -qm a");
        assert_eq!(succeed(&mut user.shell(&[], "git diff-files --name-only -- a")), "");
    }
}
