//! This module presents a sandbox's five operations as tools: running Python, running a shell
//! command, and reading, writing and listing files.
//!
//! Each tool returns a bounded text. A failure inside the sandbox is described in that text, and
//! only a failure to reach the sandbox is an error.

use std::io::ErrorKind;

use weir_backend::{
    CapturedText, DirectoryEntry, DirectoryListing, Ending, EntryKind, HOME, Sandbox, SandboxError,
};
use weir_limits::Limits;
use weir_limits::delegate::{INLINE_BYTES, PREVIEW_BYTES};

use crate::error::Error;
use crate::text::{truncate, truncate_after_cut};
use crate::tool::{Arguments, Output, Parameter, ToolSpec, optional_string, required_string};

/// The sandbox directory in which large tool results are saved. It is under the home directory,
/// because `/tmp` is lost when a sandbox restarts, while later turns would still be told of its
/// files.
pub(crate) const RESULTS_DIR: &str = "/home/user/weir_results";

// The sub-agent's tools and the MCP host's tools share these descriptions.
pub(crate) const PYTHON_DESCRIPTION: &str = "Run Python in the sandbox. Variables stay from call to call. \
     Returns what it prints, and the value of its last expression.";
pub(crate) const CODE_PARAMETER: Parameter = Parameter::string("code", "The code");
pub(crate) const PATH_PARAMETER: Parameter =
    Parameter::string("path", "Absolute, or from /home/user");
pub(crate) const CONTENT_PARAMETER: Parameter = Parameter::string("content", "The whole text");
pub(crate) const DIRECTORY_PARAMETER: Parameter =
    Parameter::optional_string("path", "The saved results, if left out");

const STDERR_HEADING: &str = "stderr:\n";
/// Without a timeout of its own, a call gets the sandbox's default one.
const DEFAULT_TIMEOUT: Option<std::time::Duration> = None;

/// The tools of one running sandbox.
pub(crate) struct SandboxTools<'a> {
    pub(crate) sandbox: &'a dyn Sandbox,
    pub(crate) limits: &'a Limits,
}

/// One part of a command's output, such as its standard error.
struct OutputSection<'a> {
    heading: &'static str,
    content: &'a CapturedText,
}

impl SandboxTools<'_> {
    /// Returns the descriptions of the sub-agent's tools.
    ///
    /// Reading a saved result back whole would defeat saving it, so the sub-agent gets
    /// `preview_file` in place of `read_file` unless previews are turned off.
    pub(crate) fn specs(&self) -> Vec<ToolSpec> {
        let read_tool = if self.limits.get(PREVIEW_BYTES) == 0 {
            ToolSpec::new("read_file", "Read a file.", &[PATH_PARAMETER])
        } else {
            ToolSpec::new(
                "preview_file",
                "See the start of a file. Use run_python for the rest.",
                &[PATH_PARAMETER],
            )
        };
        let command_parameter = Parameter::string("cmd", "The command");
        vec![
            ToolSpec::new("run_python", PYTHON_DESCRIPTION, &[CODE_PARAMETER]),
            ToolSpec::new(
                "run_bash",
                "Run a command in a new shell in the sandbox.",
                &[command_parameter],
            ),
            read_tool,
            ToolSpec::new(
                "write_file",
                "Write a text file.",
                &[PATH_PARAMETER, CONTENT_PARAMETER],
            ),
            ToolSpec::new("list_files", "List a directory.", &[DIRECTORY_PARAMETER]),
        ]
    }

    /// Runs the tool called `name`, or returns `None` if that is not one of
    /// [`SandboxTools::specs`].
    pub(crate) async fn call(
        &self,
        name: &str,
        arguments: &Arguments,
    ) -> Result<Option<Output>, Error> {
        let argument = |key| required_string(arguments, key);
        let preview_bytes = self.limits.get(PREVIEW_BYTES);
        let output = match name {
            "run_python" => self.run_python(argument("code")?).await?,
            "run_bash" => self.run_bash(argument("cmd")?).await?,
            "read_file" if preview_bytes == 0 => {
                self.read_file(argument("path")?, self.limits.get(INLINE_BYTES))
                    .await?
            }
            "preview_file" if preview_bytes > 0 => {
                self.read_file(argument("path")?, preview_bytes).await?
            }
            "write_file" => {
                self.write_file(argument("path")?, argument("content")?.as_bytes())
                    .await?
            }
            "list_files" => self.list_files(optional_string(arguments, "path")?).await?,
            _ => return Ok(None),
        };
        Ok(Some(output))
    }

    /// Runs code in the sandbox's long-lived interpreter.
    pub(crate) async fn run_python(&self, code: &str) -> Result<Output, Error> {
        let result = self.sandbox.run_python(code, DEFAULT_TIMEOUT).await?;
        let absent = CapturedText::default();
        let sections = vec![
            OutputSection {
                heading: "",
                content: &result.stdout,
            },
            OutputSection {
                heading: "",
                content: result.value.as_ref().unwrap_or(&absent),
            },
            OutputSection {
                heading: STDERR_HEADING,
                content: &result.stderr,
            },
            OutputSection {
                heading: "",
                content: result.traceback.as_ref().unwrap_or(&absent),
            },
        ];
        let text = self.format_output(sections, result.notices().map(str::to_owned));
        Ok(Output {
            text,
            failed: result.traceback.is_some() || result.ending != Ending::Finished,
        })
    }

    /// Runs a script in a new shell.
    pub(crate) async fn run_bash(&self, script: &str) -> Result<Output, Error> {
        let result = self.sandbox.run_bash(script, DEFAULT_TIMEOUT).await?;
        let failure = match result.ending {
            Ending::Finished if result.status == 0 => None,
            Ending::Finished => Some(format!("exit status {}", result.status)),
            _ if result.suspended => {
                Some("the sandbox was suspended, which stopped the command part way".into())
            }
            _ => Some("the command timed out and was stopped".into()),
        };
        let failed = failure.is_some();
        let sections = vec![
            OutputSection {
                heading: "",
                content: &result.stdout,
            },
            OutputSection {
                heading: STDERR_HEADING,
                content: &result.stderr,
            },
        ];
        Ok(Output {
            text: self.format_output(sections, failure),
            failed,
        })
    }

    /// Joins the sections that are not empty, followed by the notices.
    ///
    /// The sections share `result.inline_bytes` fairly, so that a flood of printing does not push
    /// out the traceback.
    fn format_output(
        &self,
        mut sections: Vec<OutputSection<'_>>,
        notices: impl IntoIterator<Item = String>,
    ) -> String {
        sections.retain(|section| !section.content.text.is_empty());
        let mut shortest_first: Vec<_> = sections.iter().enumerate().collect();
        shortest_first.sort_by_key(|(_, section)| section.content.text.len());

        // Each section gets at most an equal share of what is left, so what a short one does not
        // use goes to the longer ones.
        let mut parts = vec![String::new(); sections.len()];
        let mut remaining_bytes = self.limits.size(INLINE_BYTES);
        let mut remaining_sections = sections.len();
        for (index, OutputSection { heading, content }) in shortest_first {
            let share = content.text.len().min(remaining_bytes / remaining_sections);
            let text = truncate_after_cut(&content.text, share, content.cut);
            parts[index] = format!("{heading}{}", text.trim_end_matches('\n'));
            remaining_bytes -= share;
            remaining_sections -= 1;
        }

        parts.extend(notices.into_iter().map(|notice| format!("[{notice}]")));
        if parts.is_empty() {
            "[no output]".into()
        } else {
            parts.join("\n")
        }
    }

    /// Reads the start of a file. At most `max_bytes` leave the sandbox.
    pub(crate) async fn read_file(&self, path: &str, max_bytes: u64) -> Result<Output, Error> {
        let content = match self.sandbox.read_file(path, 0, max_bytes).await {
            Ok(content) => content,
            Err(error) => return file_error_output(path, error),
        };
        let text = String::from_utf8_lossy(&content.bytes);
        let unread = content.size.saturating_sub(content.bytes.len() as u64);
        Ok(Output::ok(truncate_after_cut(
            &text,
            max_bytes.try_into().unwrap_or(usize::MAX),
            unread,
        )))
    }

    pub(crate) async fn write_file(&self, path: &str, content: &[u8]) -> Result<Output, Error> {
        match self.sandbox.write_file(path, content).await {
            Ok(()) => Ok(Output::ok(format!(
                "wrote {} bytes to {}",
                content.len(),
                absolute_path(path)
            ))),
            Err(error) => file_error_output(path, error),
        }
    }

    /// Lists a directory, or the saved results if `path` is `None`.
    pub(crate) async fn list_files(&self, path: Option<&str>) -> Result<Output, Error> {
        let directory = path.unwrap_or(RESULTS_DIR);
        let listing = match self.sandbox.list_files(directory).await {
            Ok(listing) => listing,
            // The results directory does not exist until the first result is saved.
            Err(SandboxError::Failed(error))
                if path.is_none() && error.kind() == ErrorKind::NotFound =>
            {
                DirectoryListing::default()
            }
            Err(error) => return file_error_output(directory, error),
        };

        let mut lines = vec![format!("{}:", absolute_path(directory))];
        lines.extend(listing.entries.iter().map(format_entry));
        if listing.entries.is_empty() {
            lines.push("[no files]".into());
        }
        if listing.cut > 0 {
            lines.push(format!("[cut: {} more entries]", listing.cut));
        }
        Ok(Output::ok(truncate(
            &lines.join("\n"),
            self.limits.size(INLINE_BYTES),
        )))
    }
}

fn format_entry(entry: &DirectoryEntry) -> String {
    let name = entry.name.replace(char::is_control, "\u{fffd}");
    match entry.kind {
        EntryKind::File => format!("{name} ({} bytes)", entry.size),
        EntryKind::Directory => format!("{name}/"),
        EntryKind::Link => format!("{name} (link)"),
        EntryKind::Other => name,
    }
}

/// Turns a failure inside the sandbox, such as a missing file or a full disk, into the tool's
/// output. Any other failure stays an error.
fn file_error_output(path: &str, error: SandboxError) -> Result<Output, Error> {
    match error {
        SandboxError::Failed(cause) => {
            Ok(Output::error(format!("{}: {cause}", absolute_path(path))))
        }
        error => Err(error.into()),
    }
}

/// Resolves `path` against the sandbox's home directory, and removes `.` and `..` without looking
/// at the file system.
pub(crate) fn absolute_path(path: &str) -> String {
    let base = if path.starts_with('/') { "" } else { HOME };
    let mut components = Vec::new();
    for component in base.split('/').chain(path.split('/')) {
        match component {
            "" | "." => {}
            ".." => {
                components.pop();
            }
            name => components.push(name),
        }
    }
    format!("/{}", components.join("/"))
}
