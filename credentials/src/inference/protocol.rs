//! The model APIs that inference.local serves, and the methods and paths that select each of them.

/// The protocol of Anthropic's Messages API.
pub(super) const ANTHROPIC_MESSAGES: &str = "anthropic_messages";
/// The protocol of Amazon Bedrock's InvokeModel, which has the model in its path.
pub(super) const BEDROCK_INVOKE: &str = "aws_bedrock_invoke";
/// The protocol that lists and describes models.
pub(super) const MODEL_DISCOVERY: &str = "model_discovery";

/// One endpoint of a model API.
pub(super) struct ApiEndpoint {
    /// The name by which a route's `protocols` selects this endpoint.
    pub(super) protocol: &'static str,
    /// The path, or its start for the protocols whose path may name a model.
    path: &'static str,
    /// Whether the endpoint generates text, and so may stream its response.
    pub(super) may_stream: bool,
}

static ENDPOINTS: [ApiEndpoint; 8] = [
    ApiEndpoint {
        protocol: "openai_chat_completions",
        path: "/v1/chat/completions",
        may_stream: true,
    },
    ApiEndpoint {
        protocol: "openai_completions",
        path: "/v1/completions",
        may_stream: true,
    },
    ApiEndpoint {
        protocol: "openai_responses",
        path: "/v1/responses",
        may_stream: true,
    },
    ApiEndpoint {
        protocol: ANTHROPIC_MESSAGES,
        path: "/v1/messages",
        may_stream: true,
    },
    ApiEndpoint {
        protocol: ANTHROPIC_MESSAGES,
        path: "/v1/messages/count_tokens",
        may_stream: false,
    },
    ApiEndpoint {
        protocol: "openai_embeddings",
        path: "/v1/embeddings",
        may_stream: false,
    },
    ApiEndpoint {
        protocol: MODEL_DISCOVERY,
        path: "/v1/models",
        may_stream: false,
    },
    ApiEndpoint {
        protocol: BEDROCK_INVOKE,
        path: "/model/",
        may_stream: false,
    },
];

impl ApiEndpoint {
    /// Returns the endpoint for a request's method and canonical path.
    pub(super) fn find(method: &str, path: &str) -> Option<&'static Self> {
        ENDPOINTS
            .iter()
            .find(|endpoint| endpoint.matches(method, path))
    }

    fn matches(&self, method: &str, path: &str) -> bool {
        let Some(rest) = path.strip_prefix(self.path) else {
            return false;
        };
        match self.protocol {
            MODEL_DISCOVERY => method == "GET" && (rest.is_empty() || rest.starts_with('/')),
            BEDROCK_INVOKE => {
                method == "POST"
                    && rest
                        .strip_suffix("/invoke")
                        .is_some_and(|id| !id.contains('/'))
            }
            _ => method == "POST" && rest.is_empty(),
        }
    }
}

/// Returns the name of each protocol once.
pub(super) fn names() -> Vec<&'static str> {
    let mut names: Vec<_> = ENDPOINTS.iter().map(|endpoint| endpoint.protocol).collect();
    names.dedup();
    names
}
