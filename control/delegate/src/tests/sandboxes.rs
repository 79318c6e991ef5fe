//! Sandboxes in memory.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use weir_backend::{
    Backend, Bash, Connected, Content, Entry, EntryKind, Error, Listing, Python, Sandboxes, Spec, Start, State,
    Summary, async_trait,
};

use crate::workbench::absolute;

#[derive(Clone, Default)]
pub(super) struct Fakes(Arc<Mutex<World>>);

#[derive(Default)]
pub(super) struct World {
    pub(super) all: BTreeMap<String, Summary>,
    pub(super) files: BTreeMap<(String, String), Vec<u8>>,
    /// Each call, as its name and subject.
    pub(super) log: Vec<String>,
    /// The next call that starts with this fails.
    pub(super) fail: Option<&'static str>,
    /// The next call that starts with this never returns.
    pub(super) hang: Option<&'static str>,
    made: usize,
}

struct Fake(String, Fakes);

impl Fakes {
    pub(super) fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap()
    }

    pub(super) fn states(&self) -> Vec<String> {
        self.world().all.values().map(|one| format!("{} {}", one.id, one.state)).collect()
    }

    pub(super) fn file(&self, path: &str) -> String {
        let world = self.world();
        String::from_utf8(world.files.iter().find(|((_, name), _)| name == path).unwrap().1.clone()).unwrap()
    }

    pub(super) fn calls(&self, prefix: &str) -> Vec<String> {
        self.world().log.iter().filter(|call| call.starts_with(prefix)).cloned().collect()
    }

    async fn step(&self, name: &str, subject: &str) -> Result<(), Error> {
        let call = format!("{name} {subject}");
        self.world().log.push(call.clone());
        if self.world().hang.take_if(|prefix| call.starts_with(*prefix)).is_some() {
            std::future::pending::<()>().await;
        }
        match self.world().fail.take_if(|prefix| call.starts_with(*prefix)) {
            Some(_) => Err(Error::Unreachable { id: subject.into(), cause: "it timed out".into() }),
            None => Ok(()),
        }
    }

    fn state(&self, id: &str) -> Result<State, Error> {
        self.world().all.get(id).map(|one| one.state).ok_or_else(|| Error::Unknown(id.into()))
    }

    pub(super) fn set(&self, id: &str, state: State) {
        self.world().all.get_mut(id).unwrap().state = state;
    }

    fn backend(&self, id: &str) -> Arc<dyn Backend> {
        Arc::new(Fake(id.into(), self.clone()))
    }
}

#[async_trait]
impl Sandboxes for Fakes {
    async fn create(&self, spec: &Spec) -> Result<Arc<dyn Backend>, Error> {
        self.step("create", "").await?;
        let mut world = self.world();
        world.made += 1;
        let (id, created) = (format!("s{}", world.made), SystemTime::now());
        world.all.insert(
            id.clone(),
            Summary { id: id.clone(), state: State::Running, created, spec: spec.clone(), pid: None },
        );
        Ok(self.backend(&id))
    }

    async fn connect(&self, id: &str) -> Result<Connected, Error> {
        self.step("connect", id).await?;
        let start = match self.state(id)? {
            State::Running => Start::Running,
            State::Suspended => Start::Resumed,
            State::Stopped => Start::Cold,
            State::Broken => return Err(Error::Unknown(id.into())),
        };
        self.set(id, State::Running);
        Ok(Connected { backend: self.backend(id), start })
    }

    async fn attach(&self, id: &str) -> Result<Arc<dyn Backend>, Error> {
        self.step("attach", id).await?;
        if self.state(id)? == State::Running { Ok(self.backend(id)) } else { Err(Error::Suspended(id.into())) }
    }

    async fn suspend(&self, id: &str) -> Result<(), Error> {
        self.step("suspend", id).await?;
        self.state(id).map(|_| self.set(id, State::Suspended))
    }

    /// In the same steps as a real one: its record goes, then its files.
    async fn kill(&self, id: &str) -> Result<(), Error> {
        self.step("kill", id).await?;
        self.state(id)?;
        self.set(id, State::Broken);
        self.world().all.get_mut(id).unwrap().spec = Spec::default();
        self.step("delete", id).await?;
        self.world().all.remove(id);
        self.step("killed", id).await
    }

    async fn list(&self) -> Result<Vec<Summary>, Error> {
        let all = self.world().all.values().cloned().collect();
        self.step("list", "").await.map(|()| all)
    }
}

#[async_trait]
impl Backend for Fake {
    fn id(&self) -> &str {
        &self.0
    }

    /// Prints its code.
    async fn run_python(&self, code: &str, _: Option<Duration>) -> Result<Python, Error> {
        self.1.step("python", code).await.map(|()| Python { stdout: code.into(), ..Python::default() })
    }

    async fn run_bash(&self, script: &str, _: Option<Duration>) -> Result<Bash, Error> {
        self.1.step("bash", script).await.map(|()| Bash::default())
    }

    async fn read_file(&self, path: &str, _: u64, most: u64) -> Result<Content, Error> {
        self.1.step("read", &format!("{most} {path}")).await?;
        let found = self.1.world().files.get(&(self.0.clone(), absolute(path))).cloned();
        let mut bytes = found.ok_or(Error::Failed(ErrorKind::NotFound.into()))?;
        let size = bytes.len() as u64;
        bytes.truncate(most.try_into().unwrap());
        Ok(Content { bytes, size })
    }

    async fn write_file(&self, path: &str, content: &[u8]) -> Result<(), Error> {
        self.1.step("write", path).await?;
        self.1.world().files.insert((self.0.clone(), absolute(path)), content.into());
        Ok(())
    }

    async fn list_files(&self, path: &str) -> Result<Listing, Error> {
        let (world, folder) = (self.1.world(), absolute(path) + "/");
        let entries = world.files.iter().filter(|((id, _), _)| *id == self.0).filter_map(|((_, name), bytes)| {
            Some(Entry { name: name.strip_prefix(&folder)?.into(), kind: EntryKind::File, size: bytes.len() as u64 })
        });
        Ok(Listing { entries: entries.collect(), cut: 0 })
    }
}
