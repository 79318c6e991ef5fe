//! What `weir run` does about traffic that no rule allows: deny it, learn it, or ask.

use std::path::Path;

use weir_advisor::Mode;
use weir_supervisor::Supervisor;

use super::ask::Asker;
use super::learn::Lesson;
use crate::Failure;

pub(crate) enum Guide {
    Deny,
    Learn(Lesson),
    Ask(Asker),
}

impl Guide {
    /// Says what will happen, before the sandbox can write to the terminal.
    pub(crate) fn prepare(learn: Option<&Path>, ask: bool, has_console: bool) -> Result<Self, Failure> {
        match learn {
            Some(out) => Lesson::prepare(out).map(Self::Learn),
            None if ask => Asker::prepare(has_console).map(Self::Ask),
            None => Ok(Self::Deny),
        }
    }

    /// `command` must not have started.
    pub(crate) async fn beside<T>(&self, supervisor: &Supervisor, command: impl Future<Output = T>) -> T {
        let advisor = supervisor.advisor();
        match self {
            Self::Deny => {}
            Self::Learn(_) => advisor.begin(Mode::Learn),
            Self::Ask(asker) => {
                advisor.begin(Mode::Ask);
                return tokio::select! {
                    ended = command => ended,
                    never = asker.serve(advisor) => never,
                };
            }
        }
        command.await
    }

    /// Once the command's last connection has been decided.
    pub(crate) fn finish(&self, supervisor: &Supervisor) -> Result<(), Failure> {
        if let Self::Learn(lesson) = self { lesson.finish(supervisor.advisor()) } else { Ok(()) }
    }
}
