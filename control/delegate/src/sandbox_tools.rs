//! The sandbox's five operations as tools: bounded text out, with whatever went wrong said in it.

use weir_backend::{CapturedText, Ending, EntryKind, HOME, Sandbox};
use weir_limits::Limits;
use weir_limits::delegate::{INLINE_BYTES, PREVIEW_BYTES};

use crate::Error;
use crate::agent::result_router::RESULTS_DIR;
use crate::model::{Arguments, ToolSpec};
use crate::text::truncate_with_note;

/// What a tool returned.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Output {
    /// For a model to read. It comes from a sandbox or a tool server, and is not to be trusted.
    pub text: String,
    /// Whether it tells of an error, such as an exception in the code.
    pub failed: bool,
}

impl Output {
    pub(crate) fn ok(text: impl Into<String>) -> Self {
        Self { text: text.into(), failed: false }
    }

    pub(crate) fn error(cause: impl ToString) -> Self {
        Self { text: cause.to_string(), failed: true }
    }
}

pub(crate) const PYTHON_DESCRIPTION: &str = "Run Python in the sandbox. Variables stay from call to call. Returns what it prints, \
                                 and the value of its last expression.";

pub(crate) struct SandboxTools<'a> {
    pub(crate) sandbox: &'a dyn Sandbox,
    pub(crate) limits: &'a Limits,
}

impl SandboxTools<'_> {
    /// The sub-agent's. Reading a whole file would undo saving it, so it gets a preview unless previews are off.
    pub(crate) fn specs(&self) -> Vec<ToolSpec> {
        let path = ("path", "Absolute, or from /home/user");
        let reading = match self.limits.get(PREVIEW_BYTES) {
            0 => ToolSpec::new("read_file", "Read a file.", &[path]),
            _ => ToolSpec::new("preview_file", "See the start of a file. Use run_python for the rest.", &[path]),
        };
        vec![
            ToolSpec::new("run_python", PYTHON_DESCRIPTION, &[("code", "The code")]),
            ToolSpec::new("run_bash", "Run a command in a new shell in the sandbox.", &[("cmd", "The command")]),
            reading,
            ToolSpec::new("write_file", "Write a text file.", &[path, ("content", "The whole text")]),
            ToolSpec::new("list_files", "List a directory.", &[("?path", "The saved results, if left out")]),
        ]
    }

    /// Runs one of [`SandboxTools::specs`], unless `name` is none of them.
    pub(crate) async fn call(&self, name: &str, arguments: &Arguments) -> Result<Option<Output>, Error> {
        let (text, preview) = (|key| required_string(arguments, key), self.limits.get(PREVIEW_BYTES));
        Ok(Some(match name {
            "run_python" => self.python(text("code")?).await?,
            "run_bash" => self.bash(text("cmd")?).await?,
            "read_file" if preview == 0 => self.read(text("path")?, self.limits.get(INLINE_BYTES)).await?,
            "preview_file" if preview > 0 => self.read(text("path")?, preview).await?,
            "write_file" => self.write(text("path")?, text("content")?.as_bytes()).await?,
            "list_files" => self.list(optional_string(arguments, "path")?).await?,
            _ => return Ok(None),
        }))
    }

    pub(crate) async fn python(&self, code: &str) -> Result<Output, Error> {
        let result = self.sandbox.run_python(code, None).await?;
        let parts = [
            ("", Some(&result.stdout)),
            ("", result.value.as_ref()),
            ("stderr:\n", Some(&result.stderr)),
            ("", result.traceback.as_ref()),
        ];
        let text = self.format_streams(&parts, result.notices().map(str::to_owned));
        Ok(Output { text, failed: result.traceback.is_some() || result.ending != Ending::Finished })
    }

    pub(crate) async fn bash(&self, script: &str) -> Result<Output, Error> {
        let result = self.sandbox.run_bash(script, None).await?;
        let notice = match (result.ending, result.status) {
            (Ending::Finished, 0) => None,
            (Ending::Finished, status) => Some(format!("exit status {status}")),
            _ if result.suspended => Some("the sandbox was suspended, which stopped the command part way".into()),
            _ => Some("the command timed out and was stopped".into()),
        };
        let failed = notice.is_some();
        Ok(Output {
            text: self.format_streams(&[("", Some(&result.stdout)), ("stderr:\n", Some(&result.stderr))], notice),
            failed,
        })
    }

    /// The parts share the bound, so a flood of printing does not push out the traceback.
    fn format_streams(
        &self,
        parts: &[(&str, Option<&CapturedText>)],
        notices: impl IntoIterator<Item = String>,
    ) -> String {
        let parts = parts.iter().filter_map(|(label, part)| Some((*label, part.filter(|part| !part.text.is_empty())?)));
        let mut by_size: Vec<_> = parts.enumerate().collect();
        by_size.sort_by_key(|(_, (_, part))| part.text.len());
        let (mut room, mut shown) = (self.limits.size(INLINE_BYTES), vec![String::new(); by_size.len()]);
        for (done, (place, (label, part))) in by_size.into_iter().enumerate() {
            let share = part.text.len().min(room / (shown.len() - done));
            shown[place] = format!("{label}{}", truncate_with_note(&part.text, share, part.cut).trim_end_matches('\n'));
            room -= share;
        }
        shown.extend(notices.into_iter().map(|notice| format!("[{notice}]")));
        if shown.is_empty() { "[no output]".into() } else { shown.join("\n") }
    }

    /// Only `most` bytes leave the sandbox.
    pub(crate) async fn read(&self, path: &str, max_bytes: u64) -> Result<Output, Error> {
        let content = match self.sandbox.read_file(path, 0, max_bytes).await {
            Ok(content) => content,
            Err(error) => return file_error_output(path, error),
        };
        let (text, lost) =
            (String::from_utf8_lossy(&content.bytes), content.size.saturating_sub(content.bytes.len() as u64));
        Ok(Output::ok(truncate_with_note(&text, max_bytes.try_into().unwrap_or(usize::MAX), lost)))
    }

    pub(crate) async fn write(&self, path: &str, content: &[u8]) -> Result<Output, Error> {
        match self.sandbox.write_file(path, content).await {
            Ok(()) => Ok(Output::ok(format!("wrote {} bytes to {}", content.len(), absolute_path(path)))),
            Err(error) => file_error_output(path, error),
        }
    }

    pub(crate) async fn list(&self, path: Option<&str>) -> Result<Output, Error> {
        let listing = match self.sandbox.list_files(path.unwrap_or(RESULTS_DIR)).await {
            Ok(listing) => listing,
            Err(weir_backend::SandboxError::Failed(error))
                if path.is_none() && error.kind() == std::io::ErrorKind::NotFound =>
            {
                weir_backend::DirectoryListing::default()
            }
            Err(error) => return file_error_output(path.unwrap_or(RESULTS_DIR), error),
        };
        let mut lines = vec![format!("{}:", absolute_path(path.unwrap_or(RESULTS_DIR)))];
        lines.extend(listing.entries.iter().map(|entry| {
            let name = entry.name.replace(char::is_control, "\u{fffd}");
            match entry.kind {
                EntryKind::File => format!("{name} ({} bytes)", entry.size),
                EntryKind::Directory => format!("{name}/"),
                EntryKind::Link => format!("{name} (link)"),
                EntryKind::Other => name,
            }
        }));
        lines.extend(listing.entries.is_empty().then(|| "[no files]".into()));
        lines.extend((listing.cut > 0).then(|| format!("[cut: {} more entries]", listing.cut)));
        Ok(Output::ok(truncate_with_note(&lines.join("\n"), self.limits.size(INLINE_BYTES), 0)))
    }
}

/// A missing file or a full disk is the tool's answer. A sandbox that can't be reached is an error.
fn file_error_output(path: &str, error: weir_backend::SandboxError) -> Result<Output, Error> {
    match error {
        weir_backend::SandboxError::Failed(cause) => Ok(Output::error(format!("{}: {cause}", absolute_path(path)))),
        error => Err(error.into()),
    }
}

/// `path` from the root, without `.` or `..`.
pub(crate) fn absolute_path(path: &str) -> String {
    let mut names = Vec::new();
    for name in (if path.starts_with('/') { "" } else { HOME }).split('/').chain(path.split('/')) {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            name => names.push(name),
        }
    }
    format!("/{}", names.join("/"))
}

pub(crate) fn required_string<'a>(arguments: &'a Arguments, key: &str) -> Result<&'a str, Error> {
    optional_string(arguments, key)?.ok_or_else(|| Error::Arguments(format!("`{key}` is missing")))
}

pub(crate) fn optional_string<'a>(arguments: &'a Arguments, key: &str) -> Result<Option<&'a str>, Error> {
    let given = arguments.get(key).filter(|value| !value.is_null());
    given.map(|value| value.as_str().ok_or_else(|| Error::Arguments(format!("`{key}` must be a string")))).transpose()
}
