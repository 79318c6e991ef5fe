//! This module spawns a sandbox's first process, init, which builds the sandbox from inside. weir's
//! main process, the supervisor, exchanges messages with it here.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use weir_limits::Limits;
use weir_limits::sandbox::{REPORT_BYTES, SETUP_TIMEOUT};
use weir_sys::message;
use weir_sys::process::ChildProcess;
use weir_sys::spawn::spawn_init;

use super::cgroup::Cgroup;
use crate::error::{Error, StepContext};
use crate::protocol::{FromInit, ToInit};
use crate::setup_step::SetupStep;

/// An exit code of init below this is an `errno`. The range leaves out 101, the code of a panic.
const ERRNO_EXIT_CODE_END: i32 = 100;

/// An init that is spawned early, so that it loads and creates its namespaces while the sandbox is
/// still being planned.
///
/// The default value has no process. Dropping the value kills the process.
#[derive(Default)]
pub struct PrespawnedInit(Option<(ChildProcess, UnixStream)>);

impl PrespawnedInit {
    /// Spawns init. A failure is ignored here, because it recurs in
    /// [`SandboxPlan::start`](crate::SandboxPlan::start), which explains it.
    pub fn spawn() -> Self {
        let Ok((channel, theirs)) = UnixStream::pair() else {
            return Self(None);
        };
        Self(
            spawn_init(&theirs, None)
                .ok()
                .map(|process| (process, channel)),
        )
    }
}

/// A sandbox's first process, and the supervisor's end of the channel to it.
pub(super) struct InitProcess {
    pub(super) process: ChildProcess,
    /// This field comes after `process`, so that the cgroup is empty by the time that it is
    /// dropped.
    pub(super) cgroup: Option<Cgroup>,
    pub(super) channel: UnixStream,
    pub(super) limits: Limits,
}

impl InitProcess {
    /// Returns the `prespawned` init if there is one and no `cgroup` is needed, and otherwise
    /// spawns a new one.
    pub(super) fn spawn(
        prespawned: PrespawnedInit,
        cgroup: Option<Cgroup>,
        limits: &Limits,
    ) -> Result<InitProcess, Error> {
        if let Some((process, channel)) = prespawned.0
            && cgroup.is_none()
        {
            return InitProcess::new(process, channel, limits);
        }

        let (channel, theirs) = UnixStream::pair().during(SetupStep::Channel)?;
        if let Some(cgroup) = cgroup {
            match spawn_init(&theirs, Some(cgroup.directory.as_fd())) {
                Ok(process) => {
                    return Ok(InitProcess {
                        cgroup: Some(cgroup),
                        ..InitProcess::new(process, channel, limits)?
                    });
                }
                // A cgroup that we can create but not enter is not delegated to us.
                Err(error) => tracing::debug!(%error, "cannot start init in its cgroup"),
            }
        }
        InitProcess::new(
            spawn_init(&theirs, None).during(SetupStep::Namespaces)?,
            channel,
            limits,
        )
    }

    fn new(
        process: ChildProcess,
        channel: UnixStream,
        limits: &Limits,
    ) -> Result<InitProcess, Error> {
        let timeout = limits.time(SETUP_TIMEOUT);
        channel
            .set_read_timeout(Some(timeout))
            .during(SetupStep::Channel)?;
        channel
            .set_write_timeout(Some(timeout))
            .during(SetupStep::Channel)?;
        Ok(InitProcess {
            process,
            cgroup: None,
            channel,
            limits: limits.clone(),
        })
    }

    /// Sends a message to init, with `fds` attached.
    pub(super) fn send(&mut self, message: &ToInit, fds: &[OwnedFd]) -> Result<(), Error> {
        let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
        message::send(&self.channel, message, &fds)
            .map_err(|source| self.diagnose(SetupStep::Channel, source))
    }

    /// Receives init's next message. A message that reports a failure is returned as an error.
    pub(super) fn receive(&mut self) -> Result<(FromInit, Vec<OwnedFd>), Error> {
        match message::receive(&self.channel, self.limits.get(REPORT_BYTES)) {
            Ok((FromInit::Failed { step, path, errno }, _)) => Err(step_error(step, path, errno)),
            Ok(message) => Ok(message),
            Err(source) => Err(self.diagnose(SetupStep::Channel, source)),
        }
    }

    /// Kills init after `step` has failed on our side, and returns the best explanation. If init
    /// had failed first, its reason is the real one.
    pub(super) fn diagnose(&mut self, step: SetupStep, source: io::Error) -> Error {
        let exit_code = self.process.kill_and_wait();
        // A socket reports its timeout as `WouldBlock`.
        if source.kind() == io::ErrorKind::WouldBlock {
            return Error::SetupTimeout(self.limits.hit(SETUP_TIMEOUT));
        }
        while let Ok((message, _)) = message::receive(&self.channel, self.limits.get(REPORT_BYTES))
        {
            if let FromInit::Failed { step, path, errno } = message {
                return step_error(step, path, errno);
            }
        }
        match exit_code {
            // Before `exec`, init cannot send messages, so its exit code is the `errno`.
            Some(errno @ 1..ERRNO_EXIT_CODE_END) => step_error(SetupStep::Init, None, errno),
            _ => Error::SetupStep {
                step,
                path: None,
                source,
            },
        }
    }
}

fn step_error(step: SetupStep, path: Option<PathBuf>, errno: i32) -> Error {
    Error::SetupStep {
        step,
        path,
        source: io::Error::from_raw_os_error(errno),
    }
}

#[cfg(test)]
mod tests {
    use weir_limits::{Layer, Settings};
    use weir_sys::spawn::spawn_namespace_holder;

    use super::*;

    #[test]
    fn unresponsive_init_is_killed_at_the_setup_timeout() {
        let mut settings = Settings::default();
        settings
            .set_value(Layer::Operator, SETUP_TIMEOUT, 1)
            .unwrap();
        let (channel, _theirs) = UnixStream::pair().unwrap();
        let mut init = InitProcess::new(
            spawn_namespace_holder().unwrap(),
            channel,
            &Limits::new(&settings),
        )
        .unwrap();

        assert!(matches!(init.receive(), Err(Error::SetupTimeout(_))));
        assert!(rustix::process::test_kill_process(init.process.pid()).is_err());
    }
}
