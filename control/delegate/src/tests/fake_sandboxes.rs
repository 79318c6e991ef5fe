//! This module is an in-memory implementation of `Sandboxes`. It logs every call, and can be made
//! to fail or hang at any of them.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use weir_backend::{
    BashResult, Connected, DirectoryEntry, DirectoryListing, EntryKind, FileContent, PythonResult,
    Sandbox, SandboxError, SandboxSpec, SandboxState, SandboxSummary, Sandboxes, StartKind,
    async_trait,
};

use crate::sandbox_tools::absolute_path;

/// A set of fake sandboxes, which get the ids `s1`, `s2` and so on. Clones share the set.
#[derive(Clone, Default)]
pub(super) struct FakeSandboxes(Arc<Mutex<FakeState>>);

/// The state of the fake, which tests read and change directly.
#[derive(Default)]
pub(super) struct FakeState {
    pub(super) sandboxes: BTreeMap<String, SandboxSummary>,
    pub(super) files: BTreeMap<FileKey, Vec<u8>>,
    /// Every call so far, written as its name and its subject, such as `kill s1`.
    log: Vec<String>,
    /// The next call whose log entry starts with this fails.
    pub(super) fail: Option<&'static str>,
    /// The next call whose log entry starts with this never returns.
    pub(super) hang: Option<&'static str>,
    created_count: usize,
}

/// The location of a file: its sandbox and its absolute path.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FileKey {
    sandbox: String,
    path: String,
}

struct FakeSandbox {
    id: String,
    all: FakeSandboxes,
}

impl FakeSandboxes {
    pub(super) fn inner(&self) -> MutexGuard<'_, FakeState> {
        self.0.lock().unwrap()
    }

    /// Returns each sandbox's id and state, such as `s1 running`.
    pub(super) fn states(&self) -> Vec<String> {
        self.inner()
            .sandboxes
            .values()
            .map(|summary| format!("{} {}", summary.id, summary.state))
            .collect()
    }

    /// Returns the content of the file at `path`, in whichever sandbox has it.
    pub(super) fn file(&self, path: &str) -> String {
        let inner = self.inner();
        let (_, content) = inner
            .files
            .iter()
            .find(|(key, _)| key.path == path)
            .unwrap();
        String::from_utf8(content.clone()).unwrap()
    }

    /// Returns the logged calls that start with `prefix`.
    pub(super) fn calls(&self, prefix: &str) -> Vec<String> {
        self.inner()
            .log
            .iter()
            .filter(|call| call.starts_with(prefix))
            .cloned()
            .collect()
    }

    /// Logs a call, and then hangs or fails if the test has asked for that.
    async fn record_call(&self, name: &str, subject: &str) -> Result<(), SandboxError> {
        let call = format!("{name} {subject}");
        self.inner().log.push(call.clone());
        if self
            .inner()
            .hang
            .take_if(|prefix| call.starts_with(*prefix))
            .is_some()
        {
            std::future::pending::<()>().await;
        }
        match self
            .inner()
            .fail
            .take_if(|prefix| call.starts_with(*prefix))
        {
            Some(_) => Err(SandboxError::Unreachable {
                id: subject.into(),
                cause: "it timed out".into(),
            }),
            None => Ok(()),
        }
    }

    fn state(&self, id: &str) -> Result<SandboxState, SandboxError> {
        self.inner()
            .sandboxes
            .get(id)
            .map(|summary| summary.state)
            .ok_or_else(|| SandboxError::Unknown(id.into()))
    }

    pub(super) fn set_state(&self, id: &str, state: SandboxState) {
        self.inner().sandboxes.get_mut(id).unwrap().state = state;
    }

    fn handle(&self, id: &str) -> Arc<dyn Sandbox> {
        Arc::new(FakeSandbox {
            id: id.into(),
            all: self.clone(),
        })
    }
}

#[async_trait]
impl Sandboxes for FakeSandboxes {
    async fn create(&self, spec: &SandboxSpec) -> Result<Arc<dyn Sandbox>, SandboxError> {
        self.record_call("create", "").await?;
        let mut inner = self.inner();
        inner.created_count += 1;
        let id = format!("s{}", inner.created_count);
        let summary = SandboxSummary {
            id: id.clone(),
            state: SandboxState::Running,
            created: SystemTime::now(),
            spec: spec.clone(),
            pid: None,
        };
        inner.sandboxes.insert(id.clone(), summary);
        Ok(self.handle(&id))
    }

    async fn connect(&self, id: &str) -> Result<Connected, SandboxError> {
        self.record_call("connect", id).await?;
        let start = match self.state(id)? {
            SandboxState::Running => StartKind::Running,
            SandboxState::Suspended => StartKind::Resumed,
            SandboxState::Stopped => StartKind::Cold,
            SandboxState::Broken => return Err(SandboxError::Unknown(id.into())),
        };
        self.set_state(id, SandboxState::Running);
        Ok(Connected {
            backend: self.handle(id),
            start,
        })
    }

    async fn attach(&self, id: &str) -> Result<Arc<dyn Sandbox>, SandboxError> {
        self.record_call("attach", id).await?;
        if self.state(id)? == SandboxState::Running {
            Ok(self.handle(id))
        } else {
            Err(SandboxError::Suspended(id.into()))
        }
    }

    async fn suspend(&self, id: &str) -> Result<(), SandboxError> {
        self.record_call("suspend", id).await?;
        self.state(id)?;
        self.set_state(id, SandboxState::Suspended);
        Ok(())
    }

    /// Removes a sandbox in the same stages as a real backend: first its record and tags, and then
    /// its files. Each stage is logged, so that a test can interrupt it there.
    async fn kill(&self, id: &str) -> Result<(), SandboxError> {
        self.record_call("kill", id).await?;
        self.state(id)?;
        self.set_state(id, SandboxState::Broken);
        self.inner().sandboxes.get_mut(id).unwrap().spec = SandboxSpec::default();
        self.record_call("delete", id).await?;
        self.inner().sandboxes.remove(id);
        self.record_call("killed", id).await
    }

    async fn list(&self) -> Result<Vec<SandboxSummary>, SandboxError> {
        let summaries = self.inner().sandboxes.values().cloned().collect();
        self.record_call("list", "").await?;
        Ok(summaries)
    }
}

impl FakeSandbox {
    fn file_key(&self, path: &str) -> FileKey {
        FileKey {
            sandbox: self.id.clone(),
            path: absolute_path(path),
        }
    }
}

#[async_trait]
impl Sandbox for FakeSandbox {
    fn id(&self) -> &str {
        &self.id
    }

    /// Echoes the code to standard output, without running it.
    async fn run_python(
        &self,
        code: &str,
        _: Option<Duration>,
    ) -> Result<PythonResult, SandboxError> {
        self.all.record_call("python", code).await?;
        Ok(PythonResult {
            stdout: code.into(),
            ..PythonResult::default()
        })
    }

    async fn run_bash(
        &self,
        script: &str,
        _: Option<Duration>,
    ) -> Result<BashResult, SandboxError> {
        self.all.record_call("bash", script).await?;
        Ok(BashResult::default())
    }

    async fn read_file(
        &self,
        path: &str,
        _: u64,
        max_bytes: u64,
    ) -> Result<FileContent, SandboxError> {
        self.all
            .record_call("read", &format!("{max_bytes} {path}"))
            .await?;
        let content = self.all.inner().files.get(&self.file_key(path)).cloned();
        let mut bytes = content.ok_or(SandboxError::Failed(ErrorKind::NotFound.into()))?;
        let size = bytes.len() as u64;
        bytes.truncate(max_bytes.try_into().unwrap());
        Ok(FileContent { bytes, size })
    }

    async fn write_file(&self, path: &str, content: &[u8]) -> Result<(), SandboxError> {
        self.all.record_call("write", path).await?;
        self.all
            .inner()
            .files
            .insert(self.file_key(path), content.into());
        Ok(())
    }

    async fn list_files(&self, path: &str) -> Result<DirectoryListing, SandboxError> {
        let directory = absolute_path(path) + "/";
        let mut entries = Vec::new();
        for (key, content) in &self.all.inner().files {
            if key.sandbox == self.id
                && let Some(name) = key.path.strip_prefix(&directory)
            {
                entries.push(DirectoryEntry {
                    name: name.into(),
                    kind: EntryKind::File,
                    size: content.len() as u64,
                });
            }
        }
        Ok(DirectoryListing { entries, cut: 0 })
    }
}
