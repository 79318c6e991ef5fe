//! Sandboxes in memory.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use weir_backend::{
    BashResult, Connected, DirectoryEntry, DirectoryListing, EntryKind, FileContent, PythonResult, Sandbox,
    SandboxError, SandboxSpec, SandboxState, SandboxSummary, Sandboxes, StartKind, async_trait,
};

use crate::sandbox_tools::absolute_path;

#[derive(Clone, Default)]
pub(super) struct FakeSandboxes(Arc<Mutex<FakeState>>);

#[derive(Default)]
pub(super) struct FakeState {
    pub(super) sandboxes: BTreeMap<String, SandboxSummary>,
    pub(super) files: BTreeMap<(String, String), Vec<u8>>,
    /// Each call, as its name and subject.
    pub(super) log: Vec<String>,
    /// The next call that starts with this fails.
    pub(super) fail: Option<&'static str>,
    /// The next call that starts with this never returns.
    pub(super) hang: Option<&'static str>,
    created_count: usize,
}

struct FakeSandbox(String, FakeSandboxes);

impl FakeSandboxes {
    pub(super) fn inner(&self) -> MutexGuard<'_, FakeState> {
        self.0.lock().unwrap()
    }

    pub(super) fn states(&self) -> Vec<String> {
        self.inner().sandboxes.values().map(|summary| format!("{} {}", summary.id, summary.state)).collect()
    }

    pub(super) fn file(&self, path: &str) -> String {
        let inner = self.inner();
        String::from_utf8(inner.files.iter().find(|((_, name), _)| name == path).unwrap().1.clone()).unwrap()
    }

    pub(super) fn calls(&self, prefix: &str) -> Vec<String> {
        self.inner().log.iter().filter(|call| call.starts_with(prefix)).cloned().collect()
    }

    async fn record_call(&self, name: &str, subject: &str) -> Result<(), SandboxError> {
        let call = format!("{name} {subject}");
        self.inner().log.push(call.clone());
        if self.inner().hang.take_if(|prefix| call.starts_with(*prefix)).is_some() {
            std::future::pending::<()>().await;
        }
        match self.inner().fail.take_if(|prefix| call.starts_with(*prefix)) {
            Some(_) => Err(SandboxError::Unreachable { id: subject.into(), cause: "it timed out".into() }),
            None => Ok(()),
        }
    }

    fn state(&self, id: &str) -> Result<SandboxState, SandboxError> {
        self.inner().sandboxes.get(id).map(|summary| summary.state).ok_or_else(|| SandboxError::Unknown(id.into()))
    }

    pub(super) fn set_state(&self, id: &str, state: SandboxState) {
        self.inner().sandboxes.get_mut(id).unwrap().state = state;
    }

    fn handle(&self, id: &str) -> Arc<dyn Sandbox> {
        Arc::new(FakeSandbox(id.into(), self.clone()))
    }
}

#[async_trait]
impl Sandboxes for FakeSandboxes {
    async fn create(&self, spec: &SandboxSpec) -> Result<Arc<dyn Sandbox>, SandboxError> {
        self.record_call("create", "").await?;
        let mut inner = self.inner();
        inner.created_count += 1;
        let (id, created) = (format!("s{}", inner.created_count), SystemTime::now());
        inner.sandboxes.insert(
            id.clone(),
            SandboxSummary { id: id.clone(), state: SandboxState::Running, created, spec: spec.clone(), pid: None },
        );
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
        Ok(Connected { backend: self.handle(id), start })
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
        self.state(id).map(|_| self.set_state(id, SandboxState::Suspended))
    }

    /// In the same steps as a real one: its record goes, then its files.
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
        let all = self.inner().sandboxes.values().cloned().collect();
        self.record_call("list", "").await.map(|()| all)
    }
}

#[async_trait]
impl Sandbox for FakeSandbox {
    fn id(&self) -> &str {
        &self.0
    }

    /// Prints its code.
    async fn run_python(&self, code: &str, _: Option<Duration>) -> Result<PythonResult, SandboxError> {
        self.1
            .record_call("python", code)
            .await
            .map(|()| PythonResult { stdout: code.into(), ..PythonResult::default() })
    }

    async fn run_bash(&self, script: &str, _: Option<Duration>) -> Result<BashResult, SandboxError> {
        self.1.record_call("bash", script).await.map(|()| BashResult::default())
    }

    async fn read_file(&self, path: &str, _: u64, max_bytes: u64) -> Result<FileContent, SandboxError> {
        self.1.record_call("read", &format!("{max_bytes} {path}")).await?;
        let found = self.1.inner().files.get(&(self.0.clone(), absolute_path(path))).cloned();
        let mut bytes = found.ok_or(SandboxError::Failed(ErrorKind::NotFound.into()))?;
        let size = bytes.len() as u64;
        bytes.truncate(max_bytes.try_into().unwrap());
        Ok(FileContent { bytes, size })
    }

    async fn write_file(&self, path: &str, content: &[u8]) -> Result<(), SandboxError> {
        self.1.record_call("write", path).await?;
        self.1.inner().files.insert((self.0.clone(), absolute_path(path)), content.into());
        Ok(())
    }

    async fn list_files(&self, path: &str) -> Result<DirectoryListing, SandboxError> {
        let (inner, folder) = (self.1.inner(), absolute_path(path) + "/");
        let entries = inner.files.iter().filter(|((id, _), _)| *id == self.0).filter_map(|((_, name), bytes)| {
            Some(DirectoryEntry {
                name: name.strip_prefix(&folder)?.into(),
                kind: EntryKind::File,
                size: bytes.len() as u64,
            })
        });
        Ok(DirectoryListing { entries: entries.collect(), cut: 0 })
    }
}
