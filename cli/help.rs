//! This module lists the commands in `weir --help` under headings.
//!
//! clap can only show subcommands as one list, so the list is written into the help template
//! instead. The subcommands themselves are unchanged, so the man pages and the completions still
//! include every one.

/// Each heading, with the commands under it, in the order in which they are shown.
pub(crate) const COMMAND_GROUPS: [(&str, &[&str]); 6] = [
    (
        "Running programs",
        &["run", "demo", "proxy", "image", "recover"],
    ),
    ("Policy", &["policy", "middleware", "answer", "proposals"]),
    ("Monitoring", &["top", "logs"]),
    (
        "Long-lived sandboxes and delegation",
        &["sandbox", "delegate", "mcp", "thread", "reap"],
    ),
    ("Fleet", &["gateway", "template", "workspace", "token"]),
    (
        "Reference",
        &["doctor", "limits", "schema", "completions", "man", "help"],
    ),
];

/// The description of the `help` subcommand, which clap does not add until it parses the arguments.
const HELP_ABOUT: &str = "Print this message, or the help of a command";

/// Returns `command` with a help template that groups its subcommands as in [`COMMAND_GROUPS`].
pub(crate) fn group_commands(command: clap::Command) -> clap::Command {
    let header = *command.get_styles().get_header();
    let literal = *command.get_styles().get_literal();
    let width = COMMAND_GROUPS
        .iter()
        .flat_map(|(_, names)| *names)
        .map(|name| name.len())
        .max()
        .unwrap_or(0);

    // Formatting a style starts it, and formatting it with `#` ends it.
    let mut template = "{about-with-newline}\n{usage-heading} {usage}\n\n".to_owned();
    for (heading, names) in COMMAND_GROUPS {
        template += &format!("{header}{heading}:{header:#}\n");
        for name in names {
            let about = command
                .find_subcommand(name)
                .and_then(clap::Command::get_about);
            let about = about.map_or_else(|| HELP_ABOUT.to_owned(), ToString::to_string);
            template += &format!("  {literal}{name:width$}{literal:#}  {about}\n");
        }
        template += "\n";
    }
    template += &format!("{header}Options:{header:#}\n{{options}}{{after-help}}");
    command.help_template(template)
}
