//! This file names every released public item of `weir-delegate`, as a program that depends on the
//! crate would. It has nothing to run: it stops compiling if a name, field, variant or signature
//! changes.
//!
//! The crate re-exports some types under their released names, so a rename in another crate can
//! break this too.
#![expect(dead_code, reason = "these functions only have to compile")]

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use weir_delegate::{
    Api, Config, Conversation, Delegator, Error, FileCheck, Kind, Limits, Local, ModelConfig,
    ModelError, Output, Pass, Placement, Reaped, ReaperConfig, Sandboxes, Secret, ServerError,
    Task, Thread, ThreadKey, Threads, ToolServer, Transport, Turn, printable, serve,
};

/// Builds each configuration struct from all of its fields, so that adding a field fails too.
fn configuration(check_file: fn(&Path) -> io::Result<()>) {
    let secrets = [
        Secret::Env(String::new()),
        Secret::File(PathBuf::new()),
        Secret::Command(Vec::<String>::new()),
    ];
    let _: String = secrets[0].describe(Path::new(""));

    let model = ModelConfig {
        api: Api::OpenAi,
        base_url: Some(String::new()),
        name: String::new(),
        api_key: None,
    };
    let (Api::OpenAi | Api::Anthropic) = model.api;

    let stdio = Transport::Stdio {
        command: Vec::<String>::new(),
        env: BTreeMap::<String, Secret>::new(),
    };
    let _ = Transport::Http {
        url: String::new(),
        token: None::<Secret>,
    };
    let server = ToolServer::new("name", stdio);
    let _: (&String, &Transport, &Vec<String>) =
        (&server.name, &server.transport, &server.treat_as_read_only);

    let config = Config {
        model: Some(model),
        tool_servers: vec![server],
        core_tools: Vec::<String>::new(),
        progressive_disclosure: true,
        skills: Vec::<PathBuf>::new(),
        persist: true,
        direct_tools: true,
        backend: Kind::default(),
        policy: None::<PathBuf>,
        deployment: String::new(),
        store: None::<String>,
        file: None::<PathBuf>,
        check_file: Some::<FileCheck>(check_file),
    };
    let (Kind::Native | Kind::Vm) = config.backend;
    let _: Result<Kind, &'static str> = config.backend.to_string().parse();
    let _: bool = Config::default().needs_named_tools();
    let _: Vec<&Secret> = config.secrets().collect();
    let _: Vec<PathBuf> = config.protected_paths();
    let _ = ReaperConfig {
        enabled: true,
        untagged: ReaperConfig::default().untagged,
    };
}

async fn delegator(sandboxes: Arc<dyn Sandboxes>) -> Result<(), Error> {
    let delegator: Delegator = Delegator::open(
        Config::default(),
        &Limits::default(),
        Path::new(""),
        sandboxes,
    )
    .await?;
    let _: &Threads = delegator.threads();
    let conversation: Conversation = delegator
        .clone()
        .conversation("owner", "id")?
        .attached()
        .without_sandbox();
    let _: Option<String> = conversation.digest().await?;
    let _: Turn = conversation.begin().await?;
    serve(
        conversation.clone(),
        tokio::io::empty(),
        tokio::io::sink(),
        async {},
    )
    .await?;
    delegator.close().await;
    Ok(())
}

async fn turn(turn: Turn, other: Turn) -> Result<(), Error> {
    let task = Task {
        task: Task::new("task").task,
        context: None::<String>,
        tools: Task::default().tools,
    };
    let _: String = turn.open().await?;
    let _: String = turn.delegate(&task, &|_: &str| {}).await?;
    let _: Output = turn.run_python("code").await?;
    let _: Output = turn.read_file("path").await?;
    let _: Output = turn.write_file("path", b"content", Some("purpose")).await?;
    let _: Output = turn.list_files(Some("path")).await?;
    let _: String = turn.render_skill("name", "arguments").await?;
    let Output { text, failed } = turn.run_script("skill", "script", &[String::new()]).await?;
    let _: (String, bool) = (printable(&text), failed);
    let _: Vec<String> = turn.notices();
    turn.end().await?;
    other.fail().await
}

async fn threads(
    sandboxes: Arc<dyn Sandboxes>,
    config: ReaperConfig,
    now: SystemTime,
) -> Result<(), Error> {
    let key = ThreadKey {
        deployment: String::new(),
        owner: String::new(),
        id: String::new(),
    };
    let placement = Placement {
        host: String::new(),
        id: String::new(),
    };
    let thread = Thread {
        key,
        sandbox: Some(placement),
        updated_at: now,
        retiring: false,
    };

    let threads = Threads::open(
        &Config::default(),
        &Limits::default(),
        Path::new(""),
        sandboxes,
    )
    .await?;
    let _: Vec<Thread> = threads.list(Some(&thread.key)).await?;
    let _: bool = threads.remove("owner", "id").await?;
    let _: bool = threads.retire(&thread, now).await?;
    let _: &str = threads.host();
    let _: Vec<String> = threads.hosts_with_claims().await?;
    let _: Pass = threads.claim_idle(config, now).await?;
    let _: Pass = threads.reap_claimed(config, now).await?;
    match threads.reap(config, true, now).await? {
        Pass::Off | Pass::Overlapping => {}
        Pass::Done(results) => {
            let _: Vec<(Reaped, Result<(), Error>)> = results;
        }
    }
    let _ = [Reaped::Thread(thread.key), Reaped::Orphan(String::new())]
        .map(|reaped| reaped.to_string());
    threads.close().await;
    Ok(())
}

async fn sandboxes() -> Result<(), Error> {
    let local = Local::new(PathBuf::new(), Path::new(""))
        .with_warnings(|_: &str| {})
        .with_gateway(None::<PathBuf>);
    let (spec, _): (_, PathBuf) = local.describe("id")?;
    local.connect_unless_suspended("id").await?;
    let _ = Local::exec;

    let sandboxes: &dyn Sandboxes = &local;
    let sandbox = sandboxes.create(&spec).await?;
    let connected = sandboxes.connect(sandbox.id()).await?;
    let _ = (connected.backend, connected.start);
    sandboxes.attach("id").await?;
    sandboxes.suspend("id").await?;
    sandboxes.kill("id").await?;
    sandboxes.list().await?;
    let _: Kind = sandboxes.spec("id").await?.backend;
    Ok(())
}

fn limits() {
    let _ = (
        Limits::new,
        Limits::apply,
        Limits::get,
        Limits::size,
        Limits::time,
    );
    let _ = (
        Limits::check,
        Limits::check_within,
        Limits::hit,
        Limits::level,
        Limits::reading,
        Limits::observe,
    );
}

fn errors(error: Error, model_error: ModelError, server_error: ServerError) {
    let _ = matches!(
        error,
        Error::NoModel
            | Error::Model(_)
            | Error::Server { name: _, cause: _ }
            | Error::SameName(_)
            | Error::Sandbox(_)
            | Error::OtherHost(_)
            | Error::OtherSpec
            | Error::NothingToAttach
            | Error::NotPermitted
            | Error::Ended
            | Error::Store(_)
            | Error::Limit(_)
            | Error::Late {
                limit: _,
                waiting_for: _
            }
            | Error::File { path: _, cause: _ }
            | Error::Skill { path: _, cause: _ }
            | Error::NoSkill(_)
            | Error::NoScript {
                skill: _,
                script: _
            }
            | Error::Arguments(_)
            | Error::Handshake(_)
            | Error::Unfinished { cause: _, work: _ }
    );
    let _ = matches!(
        model_error,
        ModelError::Key(_)
            | ModelError::Unreachable {
                address: _,
                cause: _
            }
            | ModelError::Status {
                status: _,
                message: _
            }
            | ModelError::Busy {
                status: _,
                seconds: _
            }
            | ModelError::TooLong(_)
            | ModelError::Malformed(_)
            | ModelError::MalformedCalls { limit: _, last: _ }
    );
    let _ = matches!(
        server_error,
        ServerError::Secret(_)
            | ServerError::Start(_)
            | ServerError::Unreachable(_)
            | ServerError::Status(_)
            | ServerError::Rpc {
                code: _,
                message: _
            }
            | ServerError::Malformed
            | ServerError::Limit(_)
    );
}
