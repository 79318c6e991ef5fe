//! These tests cover how skills are read, and when their files are copied into a sandbox.
//!
//! A *skill* is a folder with instructions in `SKILL.md`, and optional scripts. A copy of `plot` is
//! three files: those two, and a marker that shows that the copy is complete.

use super::harness::{TestHarness, assert_contains, assert_lacks, limits};
use crate::Error;
use crate::skills::Skills;

/// Returns a harness with the skill `plot`, which has one script and one hidden file.
async fn harness_with_script() -> TestHarness {
    let mut harness = TestHarness::new(&[]).await;
    harness.add_skill("plot", "metadata:\n  version: 1.2");
    harness.write_file("skills/plot/scripts/go.py", "print(1)");
    harness.write_file("skills/plot/.env", "private");
    harness
}

/// Renders the skill `plot` in a turn of its own.
async fn render(harness: &TestHarness) -> String {
    let turn = harness.begin_turn().await;
    let text = turn.render_skill("plot", "sales").await.unwrap();
    turn.end().await.unwrap();
    text
}

#[tokio::test]
async fn a_skill_with_scripts_opens_the_sandbox_and_its_marker_is_written_last() {
    let harness = harness_with_script().await;
    let text = render(&harness).await;
    let written = harness.sandboxes.calls("write");
    let directory = written[0]
        .strip_prefix("write ")
        .unwrap()
        .strip_suffix("/SKILL.md")
        .unwrap();
    // The directory is named after the version, with `_` for its dot, and a digest of the files.
    assert_contains(directory, "/home/user/weir_plugins/plot/1_2-");
    assert_eq!(
        written[1..],
        ["scripts/go.py", ".weir-digest"].map(|name| format!("write {directory}/{name}"))
    );
    assert_contains(&text, "Do plot on sales.");
    assert_contains(&text, directory);
    assert_eq!(harness.stored_sandbox().await.unwrap(), "s1");

    // The files are not copied a second time.
    render(&harness).await;
    assert_eq!(harness.sandboxes.calls("write").len(), 3);
}

#[tokio::test]
async fn a_copy_that_was_cut_short_is_made_again() {
    let harness = harness_with_script().await;
    let turn = harness.begin_turn().await;
    harness.sandboxes.inner().fail = Some("write");
    turn.run_script("plot", "go.py", &[]).await.unwrap_err();
    assert!(harness.sandboxes.inner().files.is_empty());
    assert!(harness.sandboxes.calls("bash").is_empty());

    turn.run_script("plot", "go.py", &[]).await.unwrap();
    assert_eq!(harness.sandboxes.inner().files.len(), 3);
}

#[tokio::test]
async fn an_edit_gets_a_new_path_and_does_not_reach_a_turn_under_way() {
    let harness = harness_with_script().await;
    // Skills are read when a delegator is opened, and each turn here opens its own.
    let turn = harness.begin_turn().await;
    harness.write_file("skills/plot/scripts/go.py", "print(2)");
    let before = turn.render_skill("plot", "sales").await.unwrap();
    turn.end().await.unwrap();
    assert!(
        harness
            .sandboxes
            .inner()
            .files
            .values()
            .any(|content| content == b"print(1)")
    );
    assert_ne!(render(&harness).await, before);
    // The sandbox now has a copy of both versions.
    assert_eq!(harness.sandboxes.inner().files.len(), 6);
}

#[tokio::test]
async fn a_skill_without_scripts_provisions_nothing() {
    let mut harness = TestHarness::new(&[]).await;
    harness.add_skill("plot", "");
    harness.write_file("skills/plot/references/more.md", "more");
    assert_eq!(render(&harness).await, "Do plot on sales.");
    assert!(harness.stored_sandbox().await.is_none());
    assert!(harness.sandboxes.states().is_empty());
}

#[tokio::test]
async fn a_caller_who_may_not_delegate_gets_the_text_and_provisions_nothing() {
    let harness = harness_with_script().await;
    let turn = harness
        .conversation()
        .await
        .without_sandbox()
        .begin()
        .await
        .unwrap();
    assert_eq!(
        turn.render_skill("plot", "sales").await.unwrap(),
        "Do plot on sales."
    );
    assert!(matches!(
        turn.run_script("plot", "go.py", &[]).await,
        Err(Error::NotPermitted)
    ));
    assert!(harness.stored_sandbox().await.is_none());
    assert!(harness.sandboxes.states().is_empty());
}

#[tokio::test]
async fn only_a_skills_own_scripts_run_and_no_shell_sees_their_arguments() {
    let harness = harness_with_script().await;
    let turn = harness.begin_turn().await;
    assert!(matches!(
        turn.run_script("plot", "../SKILL.md", &[]).await,
        Err(Error::NoScript { .. })
    ));
    turn.run_script("plot", "scripts/go.py", &["$(marker)".into()])
        .await
        .unwrap();
    // The arguments are hex-encoded in the shell command, so their text does not appear in it.
    assert_lacks(&harness.sandboxes.calls("bash")[0], "marker");
}

#[tokio::test]
async fn skills_are_bounded_and_hold_no_links() {
    let harness = harness_with_script().await;
    let load =
        |overrides: &[(&str, &str)]| Skills::load(&harness.config, &limits(overrides)).map(drop);
    // The four entries are `plot`, `SKILL.md`, `scripts` and `go.py`. The hidden file does not
    // count.
    load(&[("skills.files", "4")]).unwrap();
    assert_contains(load(&[("skills.files", "3")]).unwrap_err(), "skills.files");

    let folder = harness.directory.path().join("skills/plot");
    // `skills.bytes` bounds the files together, so the script gets what `SKILL.md` leaves of 1 KiB.
    let remaining = 1024 - std::fs::read(folder.join("SKILL.md")).unwrap().len();
    harness.write_file("skills/plot/scripts/go.py", &"#".repeat(remaining));
    load(&[("skills.bytes", "1KiB")]).unwrap();
    harness.write_file("skills/plot/scripts/go.py", &"#".repeat(remaining + 1));
    assert_contains(
        load(&[("skills.bytes", "1KiB")]).unwrap_err(),
        "skills.bytes",
    );

    std::os::unix::fs::symlink(".env", folder.join("link")).unwrap();
    assert_contains(load(&[]).unwrap_err(), "only folders and plain files");
}

#[tokio::test]
async fn front_matter_is_bounded() {
    let harness = harness_with_script().await;
    let load = |bytes: usize| {
        // The limit counts the opening `---`, but neither the closing one nor the body.
        let start = "---\ndescription: d\n";
        let front = format!("{start}{}\n", "#".repeat(bytes - start.len() - 1));
        harness.write_file(
            "skills/plot/SKILL.md",
            &format!("{front}---\n{}", "body ".repeat(20_000)),
        );
        Skills::load(&harness.config, &harness.limits).map(drop)
    };
    let max_bytes = harness
        .limits
        .size(weir_limits::delegate::FRONT_MATTER_BYTES);
    load(max_bytes).unwrap();
    assert_contains(
        load(max_bytes + 1).unwrap_err(),
        "skills.front_matter_bytes",
    );
}

#[tokio::test]
async fn front_matter_is_read_as_editors_save_it_and_an_error_names_its_file() {
    let harness = harness_with_script().await;
    let load = |text: &str| {
        harness.write_file("skills/plot/SKILL.md", text);
        Skills::load(&harness.config, &harness.limits)
    };

    // This file has a byte-order mark, CRLF line ends and a trailing space.
    let skills = load(
        "\u{feff}--- \r\ndescription: >\r\n  Two\r\n  lines\r\n\
         allowed-tools: a__b, mcp__c__d\r\n---\r\nBody\r\n",
    );
    let skills = skills.unwrap();
    let skill = skills.get("plot").unwrap();
    assert_eq!(skill.description, "Two lines");
    assert_eq!(skill.render(""), "Body");
    // Other hosts name a tool `mcp__SERVER__TOOL`, and that prefix is removed.
    assert_eq!(skill.tools, ["a__b", "c__d"]);

    let nested =
        load("---\ndescription: d\nmetadata:\n  tools_required: [a__b, [c__d]]\n---").unwrap();
    assert_eq!(nested.get("plot").unwrap().tools, ["a__b", "c__d"]);

    for (text, cause) in [
        ("Body", "it must start with"),
        ("---\nname: a", "its front matter has no closing"),
        ("---\nname: a\n---", "it has no `description`"),
        ("---\nname: ../a\ndescription: d\n---", "a skill's name"),
        ("---\nname: a\ndescription: b: c\n---", "line 3"),
        (
            "---\nname: &a a\ndescription: *a\n---",
            "its front matter may not use aliases",
        ),
    ] {
        assert_contains(
            load(text).map(drop).unwrap_err(),
            &format!("plot/SKILL.md: {cause}"),
        );
    }
}
