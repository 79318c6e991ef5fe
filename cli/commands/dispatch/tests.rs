//! These tests check that the help, the man pages and the completions cover the whole command line.

use clap::Parser;
use clap_complete::Shell;

use super::*;
use crate::help::COMMAND_GROUPS;

/// Returns the names of the top-level commands that are not hidden.
fn command_names() -> Vec<String> {
    let definition = definition();
    let visible = definition
        .get_subcommands()
        .filter(|command| !command.is_hide_set());
    visible
        .map(|command| command.get_name().to_owned())
        .collect()
}

/// Returns the arguments of each call of weir on an indented line of `help`, without the shell
/// syntax around it.
fn examples(help: &str) -> Vec<Vec<String>> {
    let help = help
        .replace("\\\n", "")
        .replace("$(", " ")
        .replace(')', " ");
    // An indented line that starts with a quote is an example of JSON, so it is skipped.
    let lines = help
        .lines()
        .filter(|line| line.starts_with("  ") && !line.starts_with("  \""));
    let parse_call = |line| {
        let words = shlex::split(line)
            .unwrap()
            .into_iter()
            .skip_while(|word| word != "weir");
        words
            .take_while(|word| !["|", "<", ">", "&"].contains(&word.as_str()))
            .collect::<Vec<_>>()
    };
    lines
        .map(parse_call)
        .filter(|words| !words.is_empty())
        .collect()
}

#[test]
fn every_command_has_an_example_of_itself_and_every_example_parses() {
    let mut pending = vec![(vec!["weir".to_string()], definition())];
    let mut problems = Vec::new();
    let mut command_count = 0;
    while let Some((path, command)) = pending.pop() {
        command_count += 1;
        let examples = examples(
            &command
                .get_after_help()
                .map(ToString::to_string)
                .unwrap_or_default(),
        );
        if !examples.iter().any(|words| words.starts_with(&path)) {
            problems.push(format!("{} has no example", path.join(" ")));
        }
        for words in examples {
            if let Err(error) = Command::try_parse_from(&words) {
                problems.push(format!("{words:?}: {error}"));
            }
        }
        for child in command
            .get_subcommands()
            .filter(|child| !child.is_hide_set())
        {
            pending.push((
                [&path[..], &[child.get_name().into()]].concat(),
                child.clone(),
            ));
        }
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
    // This guards against a walk that misses the nested subcommands, and so checks too little.
    assert!(
        command_count > 50,
        "only {command_count} commands were found"
    );
}

#[test]
fn the_help_lists_every_command_once_under_a_heading() {
    let mut grouped: Vec<_> = COMMAND_GROUPS
        .iter()
        .flat_map(|(_, names)| names.iter().copied())
        .collect();
    let mut expected = command_names();
    // clap adds the `help` command only when it builds the definition, so it is not among the
    // names.
    expected.push("help".into());
    grouped.sort_unstable();
    expected.sort_unstable();
    assert_eq!(grouped, expected);

    let help = definition().render_help().to_string();
    for (heading, names) in COMMAND_GROUPS {
        let section = help
            .split("\n\n")
            .find(|section| section.starts_with(&format!("{heading}:\n")))
            .unwrap();
        let listed: Vec<_> = section
            .lines()
            .skip(1)
            .map(|line| line.split_whitespace().next().unwrap())
            .collect();
        assert_eq!(listed, names, "{help}");
    }
    for text in [
        "Usage: weir <COMMAND>",
        "Run a command in a new sandbox",
        "--version",
        "Examples:",
    ] {
        assert!(help.contains(text), "{text:?} is not in:\n{help}");
    }
}

#[test]
fn the_man_pages_and_the_completions_include_every_command() {
    let dir = tempfile::tempdir().unwrap();
    let Command::Man(args) = Command::parse_from(["weir", "man", dir.path().to_str().unwrap()])
    else {
        unreachable!()
    };
    assert!(args.run(definition()).is_ok());
    let index = std::fs::read_to_string(dir.path().join("weir.1")).unwrap();
    let completions = reference::completion_script(Shell::Fish, definition());

    for name in command_names() {
        assert!(
            dir.path().join(format!("weir-{name}.1")).exists(),
            "{name} has no man page"
        );
        // A man page's source writes a hyphen as `\-`.
        assert!(
            index.contains(&format!("weir\\-{name}(1)")),
            "weir.1 does not refer to {name}"
        );
        // A fish script offers a word for completion with `-a`.
        assert!(
            completions.contains(&format!("-a \"{name}\"")),
            "{name} is not completed"
        );
    }
}

#[test]
fn no_command_is_described_by_the_doc_comment_of_its_arguments() {
    let mut pending = vec![definition()];
    while let Some(command) = pending.pop() {
        // A doc comment of an arguments struct starts with "The", whereas a command's description
        // starts with a verb.
        for about in [command.get_about(), command.get_long_about()]
            .into_iter()
            .flatten()
        {
            assert!(
                !about.to_string().starts_with("The "),
                "{}: {about}",
                command.get_name()
            );
        }
        pending.extend(
            command
                .get_subcommands()
                .filter(|child| !child.is_hide_set())
                .cloned(),
        );
    }
}
