//! `weir middleware check`: tests a service by sending it samples through the same code that real
//! traffic takes.

pub(crate) mod report;

use std::sync::Arc;

use weir_l7::Url;
use weir_l7::http::{Fields, Framing, Method, Request};
use weir_limits::middleware::STAGE_TIMEOUT;
use weir_limits::{BodyPools, Settings};
use weir_policy::MiddlewareConfig;
use weir_proto::middleware::WebSocketSessionEndReason as EndReason;

use self::report::{CheckError, CheckReport, CheckStep, describe_verdict, quote};
use crate::chain::Chain;
use crate::context::MiddlewareContext;
use crate::error::{GrpcError, StageError};
use crate::payload::SharedPayload;
use crate::registration::Registration;
use crate::remote::RemoteStage;
use crate::remote::envelope::EncodedConfig;
use crate::remote::manifest::Operation;
use crate::remote::service::ServiceClient;
use crate::runner::MiddlewareRunner;
use crate::stage::{Stage, StageImplementation};

const SAMPLE_URL: &[u8] = b"https://check.weir.invalid/sample";
const SAMPLE_PAYLOAD: &str = r#"{"text":"weir middleware check"}"#;

/// Connects to a service and fetches its manifest, in which it describes itself. Then, with the
/// config of each of `entries`, sends it a small and a maximal sample of each kind of traffic that
/// the manifest lists. Returns the steps that were run.
pub async fn check_service(
    registration: &Arc<Registration>,
    entries: &[&MiddlewareConfig],
    settings: &Settings,
    context: &MiddlewareContext,
) -> Vec<CheckStep> {
    let limits = &context.limits;
    let checker = ServiceChecker {
        service: Arc::new(ServiceClient::new(registration, settings, context)),
        runner: MiddlewareRunner::new(limits, &BodyPools::new(limits)),
        sandbox_id: Arc::clone(&context.sandbox_id),
        url: Url::parse(SAMPLE_URL, limits).expect("the sample is a URL"),
    };
    let mut report = CheckReport::default();
    if report.run_step("connect", checker.connect()).await
        && report.run_step("Describe", checker.describe()).await
    {
        for entry in entries {
            checker.check_entry(entry, &mut report).await;
        }
    }
    // The process is about to exit, and the service must still receive each `session_end`. This
    // wait is bounded.
    checker.runner.closing_streams.wait_until_closed().await;
    report.steps
}

/// Runs the steps of one check. A step that succeeds returns a description of what the service did.
struct ServiceChecker {
    service: Arc<ServiceClient>,
    runner: MiddlewareRunner,
    sandbox_id: Arc<str>,
    /// The URL that the samples pretend to go to.
    url: Url,
}

impl ServiceChecker {
    async fn connect(&self) -> Result<String, CheckError> {
        self.service.connect().await.map_err(StageError::Call)?;
        let registration = &self.service.registration;
        let token = if registration.is_authenticated() {
            "with a caller token"
        } else {
            "with no caller token"
        };
        Ok(format!("{}, {token}", registration.endpoint()))
    }

    async fn describe(&self) -> Result<String, CheckError> {
        let described = self.within_timeout(self.service.describe()).await?;
        let manifest = self
            .service
            .validate_manifest(&described)
            .map_err(StageError::Manifest)?;

        let mut lines = vec![format!(
            "{}, version {}",
            quote(&described.name),
            quote(&described.service_version)
        )];
        for binding in &described.bindings {
            let (traffic, operation) = match Operation::of(binding) {
                Some(Operation::WebSocket) => ("WebSocket messages", Operation::WebSocket),
                _ => ("HTTP requests", Operation::Http),
            };
            let millis = manifest.timeout(operation).unwrap_or_default().as_millis();
            let timeout = STAGE_TIMEOUT.quantity(u64::try_from(millis).unwrap_or(u64::MAX));
            let offered = binding.max_payload_bytes;
            let registered = self.service.registration.max_payload_bytes;
            lines.push(format!(
                "offers {traffic} of up to {offered} bytes; \
                 gets up to {registered} bytes and {timeout} for each"
            ));
        }
        Ok(lines.join("\n"))
    }

    async fn check_entry(&self, entry: &MiddlewareConfig, report: &mut CheckReport) {
        let remote = RemoteStage::new(Arc::clone(&self.service), EncodedConfig::new(&entry.config));
        if !report
            .run_step(
                "ValidateConfig",
                self.validate_config(entry, &remote.config),
            )
            .await
        {
            return;
        }
        // The stage is prepared now, so that this does not count towards a sample's time. If it
        // fails, it fails again for the samples, which report it.
        let _ = remote.prepare(Operation::Http).await;
        let _ = remote.prepare(Operation::WebSocket).await;

        // Under `fail_open`, the chain would hide the failures that the check is looking for.
        let mut entry = entry.clone();
        entry.fail_open = false;
        let stage = Arc::new(Stage {
            entry,
            implementation: StageImplementation::Remote(remote),
        });
        let max_bytes =
            usize::try_from(stage.max_payload_bytes(&self.runner.limits)).unwrap_or_default();
        let samples = [SAMPLE_PAYLOAD.len().min(max_bytes), max_bytes].map(sample_payload);
        let chain = Chain {
            stages: vec![stage],
            sandbox_id: Arc::clone(&self.sandbox_id),
        };

        if self.service.may_handle(Operation::Http) {
            for sample in &samples {
                report
                    .run_step(
                        format!("request of {} bytes", sample.len()),
                        self.send_request(&chain, sample),
                    )
                    .await;
            }
        }
        if self.service.may_handle(Operation::WebSocket) {
            self.check_websocket(&chain, &samples, report).await;
        }
    }

    async fn validate_config(
        &self,
        entry: &MiddlewareConfig,
        config: &EncodedConfig,
    ) -> Result<String, CheckError> {
        let response = self
            .within_timeout(self.service.validate_config(config))
            .await?;
        if !response.valid {
            Err(CheckError::ConfigRejected {
                reason: response.reason,
            })
        } else if entry.config.is_empty() {
            Ok("accepts an empty config".into())
        } else {
            Ok(format!("accepts the config of {}", quote(&entry.key)))
        }
    }

    async fn send_request(&self, chain: &Chain, sample: &str) -> Result<String, CheckError> {
        let mut request = self.sample_request("POST", sample.len());
        let body: SharedPayload = Arc::new(sample.to_owned());
        let mut findings = Vec::new();
        let mut evaluation =
            chain.evaluate_request(&self.runner, &self.url.authority, self.url.tls, &request);
        let outcome = evaluation
            .next_change(&mut request, &body, &mut findings)
            .await;
        describe_verdict(outcome, findings.len())
    }

    async fn check_websocket(&self, chain: &Chain, samples: &[String], report: &mut CheckReport) {
        let mut session = None;
        let preflight = async {
            let request = self.sample_request("GET", 0);
            match chain
                .preflight(
                    &self.runner,
                    &self.url.authority,
                    self.url.tls,
                    &request,
                    &mut Vec::new(),
                )
                .await
            {
                Ok(opened) => session = opened,
                Err(error) => return report::describe_error(error),
            }
            Ok(if session.is_some() {
                "inspects"
            } else {
                "skips"
            }
            .to_owned())
        };
        report.run_step("preflight", preflight).await;
        let Some(mut session) = session else { return };
        // Starting fails only for an oversized subprotocol.
        let no_subprotocol = b"";
        if session.start(no_subprotocol, &self.runner.limits).is_err() {
            return;
        }

        let mut end_reason = EndReason::NormalClose;
        for sample in samples {
            let send_message = async {
                let text: SharedPayload = Arc::new(sample.clone());
                let mut findings = Vec::new();
                let outcome = session
                    .evaluate_message(&self.runner)
                    .next_change(&text, &mut findings)
                    .await;
                if let Err(error) = &outcome {
                    end_reason = error.kind.into();
                }
                describe_verdict(outcome, findings.len())
            };
            report
                .run_step(format!("message of {} bytes", sample.len()), send_message)
                .await;
            if end_reason != EndReason::NormalClose {
                break;
            }
            // This leaves a gap in the sequence numbers, as real traffic may.
            session.skip_binary_message();
        }
        session.end(end_reason);
    }

    async fn within_timeout<T>(
        &self,
        call: impl Future<Output = Result<T, GrpcError>>,
    ) -> Result<T, StageError> {
        Ok(self.service.deadline().run(call).await??)
    }

    fn sample_request(&self, method: &str, body_length: usize) -> Request {
        let mut fields = Fields::default();
        fields
            .append("Content-Type", b"application/json")
            .expect("the sample's header is valid");
        let method = Method::parse(method).expect("the samples use known methods");
        Request::new(
            method,
            self.url.target.clone(),
            fields,
            Framing::Length(body_length as u64),
        )
    }
}

/// Returns the sample, truncated or padded with spaces to `size` bytes.
fn sample_payload(size: usize) -> String {
    SAMPLE_PAYLOAD
        .chars()
        .chain(std::iter::repeat(' '))
        .take(size)
        .collect()
}
