//! This module is the client for the sub-agent's model. It sends a prompt over HTTP, retries
//! transient failures, and returns the reply.
//!
//! `openai` and `anthropic` convert between the types in `types` and each API's JSON.

mod anthropic;
mod openai;
mod types;

use std::time::{Duration, SystemTime};

use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Response, Url};
use serde_json::Value;
use weir_limits::delegate::{MODEL_REPLY_BYTES, MODEL_REPLY_TOKENS, MODEL_RETRIES};
use weir_limits::{Deadline, Limits};
use weir_secrets::{ExposeSecret, SecretString};

pub(crate) use self::types::{Exchange, ModelReply, Prompt, ToolCall};
use crate::config::{Api, ModelConfig};
use crate::error::ModelError;
use crate::host_environment::HostEnvironment;
use crate::http_client::{HttpClientFactory, root_cause};
use crate::text::{estimate_tokens, excerpt};

/// The delay between retries stops doubling after this many.
const MAX_BACKOFF_DOUBLINGS: usize = 6;

/// A client for one model, which is used for one delegation.
pub(crate) struct ModelClient {
    api: Api,
    model_name: String,
    url: Url,
    /// The API key, which is kept so that it can be redacted from error messages.
    api_key: Option<SecretString>,
    headers: HeaderMap,
    http: Client,
    limits: Limits,
}

/// The failure of one HTTP request.
struct FailedAttempt {
    error: ModelError,
    /// The delay that the server asked for with `Retry-After`.
    retry_after: Option<Duration>,
}

impl From<ModelError> for FailedAttempt {
    fn from(error: ModelError) -> Self {
        Self {
            error,
            retry_after: None,
        }
    }
}

impl ModelClient {
    /// Reads the API key and prepares the client, without contacting the model.
    pub(crate) async fn new(
        config: &ModelConfig,
        host: &HostEnvironment,
        http: &HttpClientFactory,
        limits: &Limits,
    ) -> Result<Self, ModelError> {
        let api_key = match &config.api_key {
            Some(source) => Some(
                host.read_secret(source)
                    .await
                    .map_err(|error| ModelError::Key(error.to_string()))?,
            ),
            None => None,
        };
        let headers = request_headers(config.api, api_key.as_ref())?;

        let base_url = config
            .base_url
            .as_deref()
            .map(|base| base.trim_end_matches('/'));
        let url = match config.api {
            Api::OpenAi => openai::url(base_url),
            Api::Anthropic => anthropic::url(base_url),
        };
        let bad_base_url = |cause| ModelError::Unreachable {
            address: "its base_url".into(),
            cause,
        };
        let url = Url::parse(&url).map_err(|error| bad_base_url(error.to_string()))?;
        let http = http
            .client_for(&url)
            .await
            .map_err(|error| bad_base_url(root_cause(&error)))?;

        let model_name = config.name.clone();
        Ok(Self {
            api: config.api,
            model_name,
            url,
            api_key,
            headers,
            http,
            limits: limits.clone(),
        })
    }

    /// Sends a prompt and returns the model's reply. A transient failure is retried, unless the
    /// wait would outlast `deadline`.
    pub(crate) async fn complete(
        &self,
        prompt: &Prompt<'_>,
        deadline: &Deadline<'_>,
    ) -> Result<ModelReply, ModelError> {
        let max_tokens = self.limits.get(MODEL_REPLY_TOKENS);
        let request = match self.api {
            Api::OpenAi => openai::request(&self.model_name, max_tokens, prompt),
            Api::Anthropic => anthropic::request(&self.model_name, max_tokens, prompt),
        };
        let request = request.to_string();
        let response = self.post_with_retries(&request, deadline).await?;

        let json = serde_json::from_slice(&response)
            .map_err(|_| ModelError::Malformed("it is not JSON"))?;
        let mut reply = match self.api {
            Api::OpenAi => openai::parse_reply(&json)?,
            Api::Anthropic => anthropic::parse_reply(&json)?,
        };
        // Some servers report no usage.
        if reply.tokens == 0 {
            reply.tokens = estimate_tokens(request.len() + response.len());
        }
        Ok(reply)
    }

    async fn post_with_retries(
        &self,
        body: &str,
        deadline: &Deadline<'_>,
    ) -> Result<Vec<u8>, ModelError> {
        let mut retries = 0;
        loop {
            let FailedAttempt { error, retry_after } = match self.post(body.to_owned()).await {
                Ok(response) => return Ok(response),
                Err(failure) => failure,
            };
            if !is_transient(&error) || self.limits.check(MODEL_RETRIES, retries + 1).is_err() {
                return Err(error);
            }

            let delay = retry_after.unwrap_or_else(|| backoff(retries));
            if delay >= deadline.remaining() {
                return Err(match error {
                    ModelError::Status { status, .. } if retry_after.is_some() => {
                        ModelError::Busy {
                            status,
                            seconds: delay.as_secs(),
                        }
                    }
                    error => error,
                });
            }
            tracing::debug!(
                retries,
                ?delay,
                "a call to the model failed, and will be retried"
            );
            tokio::time::sleep(delay).await;
            retries += 1;
        }
    }

    /// Makes one request, and returns the body of a successful response.
    async fn post(&self, body: String) -> Result<Vec<u8>, FailedAttempt> {
        let request = self
            .http
            .post(self.url.clone())
            .headers(self.headers.clone())
            .body(body);
        let response = request
            .send()
            .await
            .map_err(|error| self.unreachable(&error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(self.read_body(response).await?);
        }

        let header = response
            .headers()
            .get(RETRY_AFTER)
            .and_then(|value| value.to_str().ok());
        let retry_after = header.and_then(|value| parse_retry_after(value, SystemTime::now()));
        let message = self.error_message(&self.read_body(response).await.unwrap_or_default());
        Err(FailedAttempt {
            error: ModelError::Status {
                status: status.as_u16(),
                message,
            },
            retry_after,
        })
    }

    /// Reads a response's body, up to `model.reply_bytes`.
    async fn read_body(&self, mut response: Response) -> Result<Vec<u8>, ModelError> {
        let mut body = Vec::new();
        while let Some(chunk) = response
            .chunk()
            .await
            .map_err(|error| self.unreachable(&error))?
        {
            self.limits
                .check(MODEL_REPLY_BYTES, body.len() + chunk.len())
                .map_err(ModelError::TooLong)?;
            body.extend_from_slice(&chunk);
        }
        Ok(body)
    }

    /// Extracts a short message from an error response. The API key is redacted, because some
    /// servers quote the key that they reject.
    fn error_message(&self, body: &[u8]) -> String {
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        let mut message = match json["error"]["message"].as_str() {
            Some(message) => message.to_owned(),
            None => String::from_utf8_lossy(body).into_owned(),
        };
        if let Some(key) = &self.api_key {
            message = message.replace(key.expose_secret(), "[key]");
        }
        excerpt(&message, &self.limits)
    }

    fn unreachable(&self, error: &reqwest::Error) -> ModelError {
        ModelError::Unreachable {
            address: self.url.origin().ascii_serialization(),
            cause: root_cause(error),
        }
    }
}

fn request_headers(api: Api, api_key: Option<&SecretString>) -> Result<HeaderMap, ModelError> {
    let mut headers = HeaderMap::new();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    if api == Api::Anthropic {
        headers.insert(
            "anthropic-version",
            HeaderValue::from_static(anthropic::API_VERSION),
        );
    }
    if let Some(key) = api_key {
        match api {
            Api::OpenAi => headers.insert(AUTHORIZATION, key_header("Bearer ", key)?),
            Api::Anthropic => headers.insert("x-api-key", key_header("", key)?),
        };
    }
    Ok(headers)
}

fn key_header(prefix: &str, key: &SecretString) -> Result<HeaderValue, ModelError> {
    let text = SecretString::from([prefix, key.expose_secret()].concat());
    let mut value = HeaderValue::from_str(text.expose_secret())
        .map_err(|_| ModelError::Key("it holds a character that no header can".into()))?;
    value.set_sensitive(true);
    Ok(value)
}

/// Returns whether a retry may succeed: after a network error, a timeout, a conflict, a rate limit,
/// or any server error except 501.
fn is_transient(error: &ModelError) -> bool {
    match error {
        ModelError::Status { status, .. } => matches!(status, 408 | 409 | 425 | 429 | 500 | 502..),
        ModelError::Unreachable { .. } => true,
        _ => false,
    }
}

/// Returns half a second, doubled for each earlier retry. It is shortened at random by up to a
/// quarter, so that parallel delegations do not retry together.
fn backoff(retries: usize) -> Duration {
    Duration::from_millis(fastrand::u64(375..=500) << retries.min(MAX_BACKOFF_DOUBLINGS))
}

/// Parses a `Retry-After` header, which is either a number of seconds or an HTTP date.
pub(crate) fn parse_retry_after(value: &str, now: SystemTime) -> Option<Duration> {
    let value = value.trim();
    if let Ok(seconds) = value.parse::<f64>() {
        return Duration::try_from_secs_f64(seconds).ok();
    }
    let date = httpdate::parse_http_date(value).ok()?;
    Some(date.duration_since(now).unwrap_or_default())
}
