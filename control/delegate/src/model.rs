//! Asking a model for its next step, in either wire format.

mod anthropic;
mod openai;

use std::time::{Duration, SystemTime};

use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Response, Url};
use serde_json::{Map, Value, json};
use weir_limits::delegate::{MODEL_REPLY_BYTES, MODEL_REPLY_TOKENS, MODEL_RETRIES};
use weir_limits::{Deadline, Limits};
use weir_secrets::{ExposeSecret, SecretString};

use crate::host_environment::HostEnvironment;
use crate::text::{estimate_tokens, excerpt};
use crate::{Api, ModelConfig, ModelError, Output, http_client};

pub(crate) type Arguments = Map<String, Value>;

/// A tool, as a model is told of it.
#[derive(Clone, Debug)]
pub(crate) struct ToolSpec {
    pub(crate) name: String,
    pub(crate) description: String,
    pub(crate) schema: Value,
}

impl ToolSpec {
    /// One of weir's own tools. A parameter is a string unless its name ends in `[]` or `{}`, and is required unless
    /// its name starts with `?`.
    pub(crate) fn new(name: &str, description: &str, parameters: &[(&str, &str)]) -> Self {
        let (mut properties, mut required) = (Map::new(), Vec::new());
        for &(written, description) in parameters {
            let name = written.trim_matches(['?', '[', ']', '{', '}']);
            let mut property = match written.chars().last() {
                Some(']') => json!({"type": "array", "items": {"type": "string"}}),
                Some('}') => json!({"type": "object"}),
                _ => json!({"type": "string"}),
            };
            property["description"] = description.into();
            properties.insert(name.into(), property);
            required.extend((!written.starts_with('?')).then_some(name));
        }
        let schema = json!({"type": "object", "properties": properties, "required": required});
        Self { name: name.into(), description: description.into(), schema }
    }
}

/// One call that a model asks for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ToolCall {
    pub(crate) id: String,
    pub(crate) name: String,
    /// `None` if they are not a JSON object.
    pub(crate) arguments: Option<Arguments>,
}

/// What a model said.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ModelReply {
    /// As it must be sent back: it may hold signed reasoning.
    pub(crate) message: Value,
    pub(crate) text: String,
    pub(crate) calls: Vec<ToolCall>,
    /// It stopped at `model.reply_tokens`.
    pub(crate) truncated: bool,
    /// Those sent and received.
    pub(crate) tokens: usize,
}

/// A reply that made calls, with their results in the same order.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Exchange {
    pub(crate) reply: ModelReply,
    pub(crate) results: Vec<Output>,
}

/// One request, in the order in which it is sent: what changes most often comes last, and spoils no cached prefix.
pub(crate) struct Prompt<'a> {
    pub(crate) tools: &'a [ToolSpec],
    pub(crate) system: &'a str,
    pub(crate) task: &'a str,
    pub(crate) exchanges: &'a [Exchange],
    pub(crate) note: Option<&'a str>,
}

pub(crate) struct ModelClient {
    api: Api,
    name: String,
    url: Url,
    key: Option<SecretString>,
    headers: HeaderMap,
    client: Client,
    limits: Limits,
}

/// A failed attempt, and how long the server asked to be left alone.
struct FailedAttempt(ModelError, Option<Duration>);

impl ModelClient {
    pub(crate) async fn new(
        config: &ModelConfig,
        secrets: &HostEnvironment,
        limits: &Limits,
    ) -> Result<Self, ModelError> {
        let key = match &config.api_key {
            Some(secret) => Some(secrets.read_secret(secret).await.map_err(ModelError::Key)?),
            None => None,
        };
        let mut headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        let base = config.base_url.as_deref().map(|base| base.trim_end_matches('/'));
        let (url, header, prefix) = match config.api {
            Api::OpenAi => (openai::url(base), AUTHORIZATION.as_str(), "Bearer "),
            Api::Anthropic => {
                headers.insert("anthropic-version", HeaderValue::from_static("2023-06-01"));
                (anthropic::url(base), "x-api-key", "")
            }
        };
        if let Some(key) = &key {
            let mut value =
                HeaderValue::from_str(SecretString::from([prefix, key.expose_secret()].concat()).expose_secret())
                    .map_err(|_| ModelError::Key("it holds a character that no header can".into()))?;
            value.set_sensitive(true);
            headers.insert(header, value);
        }
        let unusable = |cause| ModelError::Unreachable { address: "its base_url".into(), cause };
        let url = Url::parse(&url).map_err(|error| unusable(error.to_string()))?;
        let client = http_client::client(&url).map_err(|error| unusable(http_client::root_cause(&error)))?;
        Ok(Self { api: config.api, name: config.name.clone(), url, key, headers, client, limits: limits.clone() })
    }

    /// Tries again after a failure that may pass, unless the wait would outlast `deadline`.
    pub(crate) async fn complete(
        &self,
        prompt: &Prompt<'_>,
        deadline: &Deadline<'_>,
    ) -> Result<ModelReply, ModelError> {
        let max_tokens = self.limits.get(MODEL_REPLY_TOKENS);
        let body = match self.api {
            Api::OpenAi => openai::request(&self.name, max_tokens, prompt),
            Api::Anthropic => anthropic::request(&self.name, max_tokens, prompt),
        };
        let (body, mut retries) = (body.to_string(), 0);
        let received = loop {
            let FailedAttempt(error, asked) = match self.post(body.clone()).await {
                Ok(received) => break received,
                Err(failed) => failed,
            };
            let is_transient = match error {
                ModelError::Status { status, .. } => matches!(status, 408 | 409 | 425 | 429 | 500 | 502..),
                ModelError::Unreachable { .. } => true,
                _ => false,
            };
            if !is_transient || self.limits.check(MODEL_RETRIES, retries + 1).is_err() {
                return Err(error);
            }
            let delay = asked.unwrap_or_else(|| backoff(retries));
            if delay >= deadline.remaining() {
                return Err(match (error, asked) {
                    (ModelError::Status { status, .. }, Some(_)) => {
                        ModelError::Busy { status, seconds: delay.as_secs() }
                    }
                    (error, _) => error,
                });
            }
            tokio::time::sleep(delay).await;
            retries += 1;
        };
        let json = serde_json::from_slice(&received).map_err(|_| ModelError::Malformed("it is not JSON"))?;
        let reply = match self.api {
            Api::OpenAi => openai::parse_reply(json),
            Api::Anthropic => anthropic::parse_reply(json),
        };
        let mut reply = reply.map_err(ModelError::Malformed)?;
        if reply.tokens == 0 {
            reply.tokens = estimate_tokens(body.len() + received.len());
        }
        Ok(reply)
    }

    async fn post(&self, body: String) -> Result<Vec<u8>, FailedAttempt> {
        let sending = self.client.post(self.url.clone()).headers(self.headers.clone()).body(body).send();
        let response = sending.await.map_err(|error| FailedAttempt(self.unreachable(&error), None))?;
        let status = response.status();
        let asked = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
        let asked = asked.and_then(|value| retry_after(value, SystemTime::now()));
        let received = self.read(response).await;
        if status.is_success() {
            return received.map_err(|error| FailedAttempt(error, None));
        }
        let message = self.error_message(&received.unwrap_or_default());
        Err(FailedAttempt(ModelError::Status { status: status.as_u16(), message }, asked))
    }

    async fn read(&self, mut response: Response) -> Result<Vec<u8>, ModelError> {
        let mut received = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| self.unreachable(&error))? {
            self.limits.check(MODEL_REPLY_BYTES, received.len() + chunk.len()).map_err(ModelError::TooLong)?;
            received.extend_from_slice(&chunk);
        }
        Ok(received)
    }

    /// The words of an error's body. Some servers quote the key that they refuse.
    fn error_message(&self, body: &[u8]) -> String {
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        let text = json["error"]["message"].as_str().map_or_else(|| String::from_utf8_lossy(body), Into::into);
        excerpt(
            &self.key.as_ref().map_or_else(|| text.to_string(), |key| text.replace(key.expose_secret(), "[key]")),
            &self.limits,
        )
    }

    fn unreachable(&self, error: &reqwest::Error) -> ModelError {
        ModelError::Unreachable {
            address: self.url.origin().ascii_serialization(),
            cause: http_client::root_cause(error),
        }
    }
}

/// Half a second, doubling, less up to a quarter so that parallel steps part company.
fn backoff(retries: usize) -> Duration {
    Duration::from_millis(fastrand::u64(375..=500) << retries.min(6))
}

/// `Retry-After` is seconds or a date.
pub(crate) fn retry_after(value: &str, now: SystemTime) -> Option<Duration> {
    match value.trim().parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => Some(httpdate::parse_http_date(value.trim()).ok()?.duration_since(now).unwrap_or_default()),
    }
}

/// The sum of those `keys` that `usage` has.
fn sum_usage(sum_usage: &Value, keys: &[&str]) -> usize {
    let counts = keys.iter().filter_map(|key| sum_usage[key].as_u64());
    counts.fold(0, u64::saturating_add).try_into().unwrap_or(usize::MAX)
}
