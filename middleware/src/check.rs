//! Trying a service out, through the code that traffic takes.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use weir_l7::Url;
use weir_l7::http::{Fields, Framing, Method, Request};
use weir_limits::middleware::{CLOSING_STREAMS, STAGE_TIMEOUT};
use weir_limits::{BodyPools, Settings};
use weir_policy::MiddlewareConfig;
use weir_proto::middleware::{MiddlewareBinding, SupervisorMiddlewareOperation};

use crate::EndReason;
use crate::chain::Chain;
use crate::context::MiddlewareContext;
use crate::error::{ChainError, ChainErrorKind, GrpcError, StageError};
use crate::registration::Registration;
use crate::remote::envelope::Config;
use crate::remote::service::{Operation, Service};
use crate::runner::{MiddlewareRunner, SharedPayload};
use crate::stage::{Engine, Remote, Stage};

const SAMPLE: &str = r#"{"text":"weir middleware check"}"#;
/// How much of a service's own text is shown.
const SHOWN_CHARACTERS: usize = 200;

/// One thing that was tried.
pub struct CheckStep {
    /// What it was.
    pub name: String,
    /// How long it took.
    pub duration: Duration,
    /// What came of it, or the rule that was broken. A service's own text is quoted, with its control characters escaped.
    pub outcome: Result<String, String>,
}

struct Trial {
    service: Arc<Service>,
    runner: MiddlewareRunner,
    sandbox: Arc<str>,
    url: Url,
    steps: Vec<CheckStep>,
}

/// Connects, asks for the manifest, and under each of `entries` sends samples of all that the service binds.
pub async fn check_service(
    registration: &Arc<Registration>,
    entries: &[&MiddlewareConfig],
    settings: &Settings,
    environment: &MiddlewareContext,
) -> Vec<CheckStep> {
    let limits = &environment.limits;
    let mut trial = Trial {
        service: Arc::new(Service::new(registration, settings, environment)),
        runner: MiddlewareRunner::new(limits, &BodyPools::new(limits)),
        sandbox: Arc::clone(&environment.sandbox_id),
        url: Url::parse(b"https://check.weir.invalid/sample", limits).expect("the sample is a URL"),
        steps: Vec::new(),
    };
    if trial.describe().await.is_some() {
        for entry in entries {
            trial.entry(entry).await;
        }
    }
    // The service is owed the end of its sessions. That wait has a deadline of its own.
    while limits.reading(CLOSING_STREAMS).in_use > 0 {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    trial.steps
}

impl Trial {
    async fn describe(&mut self) -> Option<()> {
        let service = Arc::clone(&self.service);
        let registration = &service.registration;
        let token = if registration.is_authenticated() { "with a caller token" } else { "with no caller token" };
        let connect = async {
            service.channel.sender().await.map_err(broken)?;
            Ok(format!("{}, {token}", registration.endpoint()))
        };
        step(&mut self.steps, "connect", connect).await?;
        let describe = async {
            let manifest = service.deadline().run(service.describe()).await.map_err(broken)?.map_err(broken)?;
            let accepted = service.accept(&manifest).map_err(broken)?;
            let mut lines = vec![format!("{}, version {}", quoted(&manifest.name), quoted(&manifest.service_version))];
            lines.extend(manifest.bindings.iter().map(|binding| {
                let (name, operation) = operation(binding);
                let millis = accepted.timeout(operation).unwrap_or_default().as_millis();
                let timeout = STAGE_TIMEOUT.quantity(u64::try_from(millis).unwrap_or(u64::MAX));
                let (own, used) = (binding.max_payload_bytes, registration.max_payload);
                format!("offers {name} of up to {own} bytes; gets up to {used} bytes and {timeout} for each")
            }));
            Ok(lines.join("\n"))
        };
        step(&mut self.steps, "Describe", describe).await
    }

    async fn entry(&mut self, entry: &MiddlewareConfig) -> Option<()> {
        let Self { service, runner, url, steps, .. } = self;
        let remote = Remote::new(Arc::clone(service), Config::new(&entry.config));
        let validate = async {
            let verdict = service.deadline().run(service.validate(&remote.config)).await;
            match verdict.map_err(broken)?.map_err(broken)? {
                verdict if !verdict.valid => {
                    Err(format!("{}: {}", StageError::ConfigRejected, quoted(&verdict.reason)))
                }
                _ if entry.config.is_empty() => Ok("accepts an empty config".into()),
                _ => Ok(format!("accepts the config of {}", quoted(&entry.key))),
            }
        };
        step(steps, "ValidateConfig", validate).await?;
        // Now, so that the samples' times are their own. A failure here comes again below.
        let _ = (remote.ready(Operation::Http).await, remote.ready(Operation::WebSocket).await);

        let mut entry = entry.clone();
        entry.fail_open = false;
        let stage = Arc::new(Stage { entry, engine: Engine::Remote(remote) });
        let largest = usize::try_from(stage.capacity(&runner.limits)).unwrap_or_default();
        let samples =
            [SAMPLE.len().min(largest), largest].map(|size| format!("{SAMPLE}{}", " ".repeat(size))[..size].to_owned());
        let chain = Chain { stages: vec![stage], sandbox: Arc::clone(&self.sandbox) };
        if service.may_bind(Operation::Http) {
            for text in &samples {
                step(steps, format!("request of {} bytes", text.len()), request(&chain, runner, url, text)).await;
            }
        }
        if service.may_bind(Operation::WebSocket) {
            socket(&chain, runner, url, &samples, steps).await;
        }
        Some(())
    }
}

async fn request(chain: &Chain, runner: &MiddlewareRunner, url: &Url, text: &str) -> Result<String, String> {
    let (mut request, mut notes) = (sample("POST", url, text.len()), Vec::new());
    let body: SharedPayload = Arc::new(text.to_owned());
    let changed = chain
        .evaluate_request(runner, &url.authority, url.tls, &request)
        .next_change(&mut request, &body, &mut notes)
        .await;
    decided(changed.map(|change| change.is_some()), notes.len())
}

async fn socket(
    chain: &Chain,
    runner: &MiddlewareRunner,
    url: &Url,
    samples: &[String],
    steps: &mut Vec<CheckStep>,
) -> Option<()> {
    let mut opened = None;
    let preflight = async {
        match chain.preflight(runner, &url.authority, url.tls, &sample("GET", url, 0), &mut Vec::new()).await {
            Ok(session) => opened = session,
            Err(stop) => return decided(Err(stop), 0),
        }
        Ok(if opened.is_some() { "inspects" } else { "skips" }.to_owned())
    };
    step(steps, "preflight", preflight).await?;
    let mut session = opened?;
    session.start(b"", &runner.limits).ok()?;
    let mut reason = EndReason::NormalClose;
    for text in samples {
        let message = async {
            let mut notes = Vec::new();
            let text: SharedPayload = Arc::new(text.clone());
            let changed = session.evaluate_message(runner).next_change(&text, &mut notes).await;
            reason = changed.as_ref().err().map_or(reason, |stop| stop.kind.into());
            decided(changed.map(|replacement| replacement.is_some()), notes.len())
        };
        step(steps, format!("message of {} bytes", text.len()), message).await;
        if reason != EndReason::NormalClose {
            break;
        }
        // Leaves a gap in the sequence, as traffic may.
        session.skip_binary_message();
    }
    session.end(reason);
    Some(())
}

/// `None` if it failed.
async fn step(
    steps: &mut Vec<CheckStep>,
    name: impl Into<String>,
    work: impl Future<Output = Result<String, String>>,
) -> Option<()> {
    let began = Instant::now();
    let outcome = work.await;
    let passed = outcome.is_ok();
    steps.push(CheckStep { name: name.into(), duration: began.elapsed(), outcome });
    passed.then_some(())
}

fn decided(changed: Result<bool, ChainError>, findings: usize) -> Result<String, String> {
    let verdict = match changed {
        Ok(true) => "allows, with changes".to_owned(),
        Ok(false) => "allows".to_owned(),
        Err(ChainError { kind: ChainErrorKind::Denied, reason_code: code, .. }) => {
            format!("denies ({})", code.as_deref().unwrap_or("no code"))
        }
        Err(ChainError { kind: ChainErrorKind::Failed(fault), .. }) => return Err(explained(fault)),
        Err(stop) => return Err(stop.kind.to_string()),
    };
    Ok(if findings == 0 { verdict } else { format!("{verdict}; findings: {findings}") })
}

fn broken(fault: impl Into<StageError>) -> String {
    explained(fault.into())
}

fn explained(fault: StageError) -> String {
    let hint = match fault {
        StageError::Call(GrpcError::Status(8 | 11)) => "; does its gRPC server take messages of 4493376 bytes?",
        StageError::Call(GrpcError::Status(12)) => "; it does not implement this method",
        StageError::Call(GrpcError::Status(7 | 16)) => "; does it have the key that `weir middleware key` prints?",
        _ => "",
    };
    format!("{fault}{hint}")
}

fn quoted(text: &str) -> impl Display {
    format!("{:?}", text.chars().take(SHOWN_CHARACTERS).collect::<String>())
}

fn operation(binding: &MiddlewareBinding) -> (&'static str, Operation) {
    match binding.operation() {
        SupervisorMiddlewareOperation::WebsocketMessage => ("WebSocket messages", Operation::WebSocket),
        _ => ("HTTP requests", Operation::Http),
    }
}

fn sample(method: &str, url: &Url, length: usize) -> Request {
    let mut fields = Fields::default();
    let _ = fields.append("Content-Type", b"application/json");
    let method = Method::parse(method).expect("the samples use known methods");
    Request::new(method, url.target.clone(), fields, Framing::Length(length as u64))
}
