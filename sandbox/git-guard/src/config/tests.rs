//! These tests compare the configuration parser and writer with the real `git config`.

use std::io::Write;
use std::process::{Command, Stdio};

use super::*;

/// Returns one line for each value, sorted, as git itself reads the text.
fn by_git(text: &[u8]) -> Option<Vec<String>> {
    let mut command = Command::new("git");
    command
        .args(["config", "-z", "--list", "--file", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut git = command.stderr(Stdio::null()).spawn().unwrap();
    git.stdin.take().unwrap().write_all(text).unwrap();
    let output = git.wait_with_output().unwrap();
    if !output.status.success() {
        return None;
    }
    let listed = output.stdout;
    let mut lines: Vec<_> = String::from_utf8_lossy(&listed)
        .split_terminator('\0')
        .map(String::from)
        .collect();
    lines.sort();
    Some(lines)
}

/// Returns the same lines as [`by_git`], from our parser.
fn by_us(text: &[u8]) -> Option<Vec<String>> {
    let mut lines = Vec::new();
    for (key, values) in Config::parse(text)?.settings() {
        let shown = |value: Vec<u8>| format!("{key}\n{}", String::from_utf8_lossy(&value));
        lines.extend(
            values
                .into_iter()
                .map(|value| value.map_or_else(|| key.to_string(), shown)),
        );
    }
    lines.sort();
    Some(lines)
}

#[test]
fn a_file_is_read_as_git_reads_it() {
    for text in [
        // git accepts these three. They have CRLF, quotes, comments, escapes and continued lines.
        "[Core]\r\n\tBare\r\n a = \" b \" c ; d\r\n",
        "[a] b = 1 # [c]\n[a \"x\\\"]\\y\"] [d.E]f=\\\n g\\n\\\\\n",
        "[a]\n# b = 1 \\\nc = 2\nc =\nd = x ; \\\ne = \"#\"",
        // git rejects these: an open quote, an unknown escape, a missing `=`, a blank before `]`,
        // and a digit as a name.
        "[a]\nb = \"c\n[d]\ne\"",
        "[a]\nb = \\x",
        "[a]\nb c",
        "[a \"b\" ]\nc",
        "[a]\n1 = 2",
    ] {
        assert_eq!(by_us(text.as_bytes()), by_git(text.as_bytes()), "{text}");
        if let Some(config) = Config::parse(text.as_bytes()) {
            assert_eq!(
                by_git(&write(&config.entries())),
                by_git(text.as_bytes()),
                "{text}"
            );
        }
    }
}

#[test]
fn a_change_leaves_the_rest_of_the_text_alone() {
    let settings = |text: &str| Config::parse(text.as_bytes()).unwrap().settings();
    let mut changes =
        settings("[core]\nb = \"x\\n[evil] #\"\n[remote \"o\\\"\"]\nurl = u\nurl = v\n");
    // A setting with no values is removed, and so is a section that this leaves empty. The text is
    // parsed only to get the key.
    changes.extend(
        settings("[branch \"old\"]\nremote")
            .into_keys()
            .map(|key| (key, Vec::new())),
    );
    let before = "# mine\n[core]\n  a = 1 ; why\n  b = 2\n[branch \"old\"]\n\tremote = o\n[z]\ny";

    let after = String::from_utf8(
        Config::parse(before.as_bytes())
            .unwrap()
            .with_changes(&changes),
    )
    .unwrap();
    let expected = "# mine\n[core]\n  a = 1 ; why\n\tb = \"x\\n[evil] #\"\n[z]\ny\n\
                    [remote \"o\\\"\"]\n\turl = u\n\turl = v\n";
    assert_eq!(after, expected);
    assert_eq!(by_us(after.as_bytes()), by_git(after.as_bytes()));
}
