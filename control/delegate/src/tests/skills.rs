//! Reading skills, and when their files reach a sandbox.

use super::rig::{Rig, has, lacks, limits};
use crate::Error;
use crate::skills::Skills;

async fn with_script() -> Rig {
    let mut rig = Rig::new(&[]).await;
    rig.skill("plot", "metadata:\n  version: 1.2");
    rig.write("skills/plot/scripts/go.py", "print(1)");
    rig.write("skills/plot/.env", "private");
    rig
}

async fn render(rig: &Rig) -> String {
    let turn = rig.conversation().await.begin().await.unwrap();
    let text = turn.render_skill("plot", "sales").await.unwrap();
    turn.end().await.unwrap();
    text
}

#[tokio::test]
async fn a_skill_with_scripts_opens_the_sandbox_and_its_marker_is_written_last() {
    let rig = with_script().await;
    let text = render(&rig).await;
    let written = rig.sandboxes.calls("write");
    let directory = written[0].strip_prefix("write ").unwrap().strip_suffix("/SKILL.md").unwrap();
    has(directory, "/home/user/weir_plugins/plot/1_2-");
    assert_eq!(written[1..], ["scripts/go.py", ".weir-digest"].map(|name| format!("write {directory}/{name}")));
    has(&text, "Do plot on sales.");
    has(&text, directory);
    assert_eq!(rig.stored().await.unwrap(), "s1");
    render(&rig).await;
    assert_eq!(rig.sandboxes.calls("write").len(), 3);
}

#[tokio::test]
async fn a_copy_that_was_cut_short_is_made_again() {
    let rig = with_script().await;
    let turn = rig.conversation().await.begin().await.unwrap();
    rig.sandboxes.world().fail = Some("write");
    turn.run_script("plot", "go.py", &[]).await.unwrap_err();
    assert!(rig.sandboxes.world().files.is_empty() && rig.sandboxes.calls("bash").is_empty());
    turn.run_script("plot", "go.py", &[]).await.unwrap();
    assert_eq!(rig.sandboxes.world().files.len(), 3);
}

#[tokio::test]
async fn an_edit_gets_a_new_path_and_does_not_reach_a_turn_under_way() {
    let rig = with_script().await;
    let turn = rig.conversation().await.begin().await.unwrap();
    rig.write("skills/plot/scripts/go.py", "print(2)");
    let before = turn.render_skill("plot", "sales").await.unwrap();
    turn.end().await.unwrap();
    assert!(rig.sandboxes.world().files.values().any(|content| content == b"print(1)"));
    assert_ne!(render(&rig).await, before);
    assert_eq!(rig.sandboxes.world().files.len(), 6);
}

#[tokio::test]
async fn a_skill_without_scripts_provisions_nothing() {
    let mut rig = Rig::new(&[]).await;
    rig.skill("plot", "");
    rig.write("skills/plot/references/more.md", "more");
    assert_eq!(render(&rig).await, "Do plot on sales.");
    assert!(rig.stored().await.is_none() && rig.sandboxes.states().is_empty());
}

#[tokio::test]
async fn a_caller_who_may_not_delegate_gets_the_text_and_provisions_nothing() {
    let rig = with_script().await;
    let turn = rig.conversation().await.without_sandbox().begin().await.unwrap();
    assert_eq!(turn.render_skill("plot", "sales").await.unwrap(), "Do plot on sales.");
    assert!(matches!(turn.run_script("plot", "go.py", &[]).await, Err(Error::NotPermitted)));
    assert!(rig.stored().await.is_none() && rig.sandboxes.states().is_empty());
}

#[tokio::test]
async fn only_a_skills_own_scripts_run_and_no_shell_sees_their_arguments() {
    let rig = with_script().await;
    let turn = rig.conversation().await.begin().await.unwrap();
    assert!(matches!(turn.run_script("plot", "../SKILL.md", &[]).await, Err(Error::NoScript { .. })));
    turn.run_script("plot", "scripts/go.py", &["$(marker)".into()]).await.unwrap();
    lacks(&rig.sandboxes.calls("bash")[0], "marker");
}

#[tokio::test]
async fn skills_are_bounded_and_hold_no_links() {
    let rig = with_script().await;
    let load = |figures: &[(&str, &str)]| Skills::load(&rig.config, &limits(figures)).map(drop);
    load(&[("skills.files", "4")]).unwrap();
    has(load(&[("skills.files", "3")]).unwrap_err(), "skills.files");
    let folder = rig.directory.path().join("skills/plot");
    let room = 1024 - std::fs::read(folder.join("SKILL.md")).unwrap().len();
    rig.write("skills/plot/scripts/go.py", &"#".repeat(room));
    load(&[("skills.bytes", "1KiB")]).unwrap();
    rig.write("skills/plot/scripts/go.py", &"#".repeat(room + 1));
    has(load(&[("skills.bytes", "1KiB")]).unwrap_err(), "skills.bytes");
    std::os::unix::fs::symlink(".env", folder.join("link")).unwrap();
    has(load(&[]).unwrap_err(), "only folders and plain files");
}

#[tokio::test]
async fn front_matter_is_bounded() {
    let rig = with_script().await;
    let load = |bytes: usize| {
        let start = "---\ndescription: d\n";
        let front = format!("{start}{}\n", "#".repeat(bytes - start.len() - 1));
        rig.write("skills/plot/SKILL.md", &format!("{front}---\n{}", "body ".repeat(20_000)));
        Skills::load(&rig.config, &rig.limits).map(drop)
    };
    load(65_536).unwrap();
    has(load(65_537).unwrap_err(), "skills.front_matter_bytes");
}

#[tokio::test]
async fn front_matter_is_read_as_editors_save_it_and_a_fault_names_its_file() {
    let rig = with_script().await;
    let load = |text: &str| {
        rig.write("skills/plot/SKILL.md", text);
        Skills::load(&rig.config, &rig.limits).map(|mut skills| skills.0.remove(0))
    };
    let skill =
        load("\u{feff}--- \r\ndescription: >\r\n  Two\r\n  lines\r\nallowed-tools: a__b, mcp__c__d\r\n---\r\nBody\r\n")
            .unwrap();
    assert_eq!(
        (skill.name.as_str(), skill.description.as_str(), skill.render("")),
        ("plot", "Two lines", "Body".into())
    );
    assert_eq!(skill.tools, ["a__b", "c__d"]);
    for (text, cause) in [
        ("Body", "it must start with"),
        ("---\nname: a", "its front matter has no closing"),
        ("---\nname: a\n---", "it has no `description`"),
        ("---\nname: ../a\ndescription: d\n---", "a skill's name"),
        ("---\nname: a\ndescription: b: c\n---", "line 3"),
    ] {
        has(load(text).map(drop).unwrap_err(), &format!("plot/SKILL.md: {cause}"));
    }
}
