//! These tables list every key that a policy may have, with the type of its value.
//!
//! The loader uses them to reject unknown keys, and the JSON Schema is generated from them, so the
//! two always agree.

use self::ValueType::{Any, Boolean, Keyword, List, Map, Matcher, Number, Object, Size, Text};

/// One key of a map in a policy.
pub(crate) struct Key {
    pub(crate) name: &'static str,
    pub(crate) value_type: ValueType,
    pub(crate) is_required: bool,
    /// Holds the text that an editor shows for the key.
    pub(crate) description: &'static str,
}

/// The type of a value, in its usual spelling. The loader also accepts unambiguous variants, such
/// as a quoted number.
pub(crate) enum ValueType {
    Text,
    Boolean,
    Number {
        min: i64,
        max: i64,
    },
    /// The value is a number of bytes, with or without a unit.
    Size,
    /// The value is one of these words.
    Keyword(&'static [&'static str]),
    /// The value is a pattern, or `{ any: [...] }`.
    Matcher,
    List(&'static ValueType),
    /// The value is a map with these keys.
    Object(&'static [Key]),
    /// The value is a map whose keys the author chooses, and whose values have this type.
    Map(&'static ValueType),
    /// The value is a map from limit ids to their values.
    Limits,
    /// The value is a numeric id, or `sandbox`.
    UserOrGroup,
    Any,
}

impl AsRef<str> for Key {
    fn as_ref(&self) -> &str {
        self.name
    }
}

const fn optional(name: &'static str, value_type: ValueType, description: &'static str) -> Key {
    Key {
        name,
        value_type,
        is_required: false,
        description,
    }
}

const fn required(name: &'static str, value_type: ValueType, description: &'static str) -> Key {
    Key {
        name,
        value_type,
        is_required: true,
        description,
    }
}

const TEXT_LIST: ValueType = List(&Text);
const PORT: ValueType = Number {
    min: 1,
    max: 65_535,
};

/// Lists the keys of the top level of a policy.
pub(crate) const POLICY: &[Key] = &[
    required(
        "version",
        Number { min: 1, max: 1 },
        "The version of the format",
    ),
    optional(
        "filesystem_policy",
        Object(FILESYSTEM),
        "What the sandbox sees, in place of the defaults",
    ),
    optional(
        "landlock",
        Object(LANDLOCK),
        "Checked, and otherwise ignored",
    ),
    optional(
        "process",
        Object(PROCESS),
        "The user and group that the command runs as",
    ),
    optional(
        "network_policies",
        Map(&Object(ENTRY)),
        "What may be reached, and by which programs",
    ),
    optional(
        "network_middlewares",
        Map(&Object(MIDDLEWARE)),
        "The stages that traffic passes through",
    ),
    optional(
        "limits",
        ValueType::Limits,
        "Values for limits, no higher than the operator's",
    ),
];

/// Lists the keys of `filesystem_policy`.
pub(crate) const FILESYSTEM: &[Key] = &[
    optional("read_only", TEXT_LIST, "Absolute paths that can be read"),
    optional(
        "read_write",
        TEXT_LIST,
        "Absolute paths that can be read and written",
    ),
    optional(
        "include_workdir",
        Boolean,
        "Whether the working directory is writable",
    ),
];

/// Lists the keys of `landlock`.
pub(crate) const LANDLOCK: &[Key] = &[optional(
    "compatibility",
    Keyword(&["best_effort", "hard_requirement"]),
    "weir always requires Landlock",
)];

/// Lists the keys of `process`.
pub(crate) const PROCESS: &[Key] = &[
    optional(
        "run_as_user",
        ValueType::UserOrGroup,
        "The user, never root",
    ),
    optional(
        "run_as_group",
        ValueType::UserOrGroup,
        "The group, never root's",
    ),
];

/// Lists the keys of an entry of `network_policies`.
pub(crate) const ENTRY: &[Key] = &[
    optional("name", Text, "A label for people, which weir does not use"),
    optional("endpoints", List(&Object(ENDPOINT)), "The destinations"),
    optional(
        "binaries",
        List(&Object(BINARY)),
        "The programs that may reach them, themselves or through a child",
    ),
];

/// Lists the keys of an item of `binaries`.
pub(crate) const BINARY: &[Key] = &[
    required(
        "path",
        Text,
        "An absolute path or a pattern; /** is every program",
    ),
    optional("harness", Boolean, "Ignored"),
];

/// Counts the keys at the start of [`ENDPOINT`] that concern the connection. `protocol: tcp` may
/// have only those.
pub(crate) const TCP_KEYS: usize = 8;

/// Lists the keys of an item of `endpoints`.
pub(crate) const ENDPOINT: &[Key] = &[
    optional(
        "host",
        Text,
        "A name, an address or a pattern such as *.example.com",
    ),
    optional(
        "port",
        Number {
            min: 0,
            max: 65_535,
        },
        "The port",
    ),
    optional("ports", List(&PORT), "Several ports, in place of `port`"),
    optional(
        "protocol",
        Keyword(&[
            "rest",
            "websocket",
            "graphql",
            "json-rpc",
            "mcp",
            "tcp",
            "sql",
        ]),
        "The protocol that the rules apply to",
    ),
    optional(
        "tls",
        Keyword(&["skip", "auto", "terminate", "passthrough"]),
        "`skip` relays the connection without inspection",
    ),
    optional(
        "allowed_ips",
        TEXT_LIST,
        "Ranges that every address of the host must be in",
    ),
    optional(
        "allow_uninspected_credentials",
        Boolean,
        "Accepts a tunnel to a host that a secret is bound to",
    ),
    optional(
        "proposed",
        Boolean,
        "Marks an approved proposal, whose host may have no internal address",
    ),
    optional(
        "path",
        Text,
        "The part of the host that this endpoint is for",
    ),
    optional(
        "enforcement",
        Keyword(&["enforce", "audit"]),
        "`enforce`, the default, denies a violation. \
         `audit` logs it and lets it through",
    ),
    optional(
        "access",
        Keyword(&["read-only", "read-write", "full"]),
        "A preset, in place of `rules`",
    ),
    optional("rules", List(&Object(ALLOW)), "What is allowed"),
    optional(
        "deny_rules",
        List(&Object(RULE)),
        "What is forbidden, whatever allows it",
    ),
    optional(
        "allow_encoded_slash",
        Boolean,
        "Accepts %2F in a path that rules match on",
    ),
    optional(
        "persisted_queries",
        Keyword(&["deny", "allow_registered"]),
        "How to treat a GraphQL query sent by its id",
    ),
    optional(
        "graphql_persisted_queries",
        Map(&Object(OPERATION)),
        "What each known id stands for",
    ),
    optional(
        "graphql_max_body_bytes",
        Size,
        "The largest GraphQL request",
    ),
    optional(
        "json_rpc",
        Object(JSON_RPC),
        "Settings for `protocol: json-rpc`",
    ),
    optional("mcp", Object(MCP), "Settings for `protocol: mcp`"),
    optional("git", Object(GIT), "What may be pushed"),
    optional(
        "websocket_credential_rewrite",
        Boolean,
        "Replaces placeholders with secrets in text messages",
    ),
    optional(
        "request_body_credential_rewrite",
        Boolean,
        "Replaces placeholders with secrets in request bodies",
    ),
    optional(
        "credential_signing",
        Keyword(&["sigv4", "sigv4:body", "sigv4:no_body"]),
        "Signs requests for AWS",
    ),
    optional(
        "signing_service",
        Text,
        "The AWS service to sign for, such as s3",
    ),
    optional(
        "signing_region",
        Text,
        "The region, where the host does not say it",
    ),
    optional(
        "credential_binding",
        Object(BINDING),
        "Binds a provider's secrets to this endpoint",
    ),
];

/// Lists the keys of an endpoint's `json_rpc`.
pub(crate) const JSON_RPC: &[Key] = &[optional("max_body_bytes", Size, "The largest request")];

/// Lists the keys of an endpoint's `mcp`.
pub(crate) const MCP: &[Key] = &[
    optional("max_body_bytes", Size, "The largest request"),
    optional(
        "strict_tool_names",
        Boolean,
        "Denies a tool name that MCP does not allow; on by default",
    ),
    optional(
        "allow_all_known_mcp_methods",
        Boolean,
        "Allows every method of MCP",
    ),
    optional(
        "versions",
        TEXT_LIST,
        "The revisions that a client may speak, by date",
    ),
];

/// Lists the keys of an endpoint's `git`.
pub(crate) const GIT: &[Key] = &[
    required(
        "push",
        TEXT_LIST,
        "Patterns for the refs that may be pushed",
    ),
    optional(
        "delete",
        TEXT_LIST,
        "Patterns for the refs that may be deleted",
    ),
];

/// Lists the keys of an endpoint's `credential_binding`.
pub(crate) const BINDING: &[Key] = &[required("provider", Text, "The provider's name")];

/// Lists the keys of an item of `rules`.
pub(crate) const ALLOW: &[Key] = &[required("allow", Object(RULE), "One rule")];

const OPERATION_TYPE: Key = optional(
    "operation_type",
    Keyword(&["query", "mutation", "subscription", "*"]),
    "The type of a GraphQL operation",
);
const OPERATION_NAME: Key = optional("operation_name", Text, "The name of a GraphQL operation");
const FIELDS: Key = optional(
    "fields",
    TEXT_LIST,
    "The root fields of a GraphQL operation",
);

/// Lists the keys of an entry of `graphql_persisted_queries`.
pub(crate) const OPERATION: &[Key] = &[OPERATION_TYPE, OPERATION_NAME, FIELDS];

/// Lists the keys of an allow rule or a deny rule.
pub(crate) const RULE: &[Key] = &[
    optional(
        "method",
        Text,
        "An HTTP, JSON-RPC or MCP method, WEBSOCKET_TEXT, or *",
    ),
    optional("path", Text, "A pattern such as /repos/*/issues or /v1/**"),
    optional("query", Map(&Matcher), "Parameters of the query"),
    OPERATION_TYPE,
    OPERATION_NAME,
    FIELDS,
    optional("tool", Matcher, "The name of an MCP tool"),
    optional("params", Object(PARAMS), "Another way to name the tool"),
    optional(
        "arguments",
        Map(&Matcher),
        "The tool's arguments, each by a dotted path",
    ),
    optional("command", Text, "For `protocol: sql`, which is not parsed"),
];

/// Lists the keys of a rule's `params`.
pub(crate) const PARAMS: &[Key] = &[optional("name", Matcher, "The name of an MCP tool")];

/// Lists the keys of a matcher that has several patterns.
pub(crate) const ANY: &[Key] = &[required(
    "any",
    TEXT_LIST,
    "Patterns, of which one must match",
)];

/// Lists the keys of an entry of `network_middlewares`.
pub(crate) const MIDDLEWARE: &[Key] = &[
    optional("name", Text, "A label for people, which weir does not use"),
    required(
        "middleware",
        Text,
        "A built-in, or the name of a [[middleware]] in the operator file",
    ),
    optional(
        "order",
        Number {
            min: i32::MIN as i64,
            max: i32::MAX as i64,
        },
        "Its position in the chain",
    ),
    optional("config", Map(&Any), "What the middleware is given"),
    optional(
        "on_error",
        Keyword(&["fail_closed", "fail_open"]),
        "Whether traffic is allowed when it fails",
    ),
    required(
        "endpoints",
        Object(SELECTORS),
        "The hosts whose traffic it sees",
    ),
];

/// Lists the keys of a middleware entry's `endpoints`.
pub(crate) const SELECTORS: &[Key] = &[
    required("include", TEXT_LIST, "Host patterns; ** is every host"),
    optional("exclude", TEXT_LIST, "Host patterns to leave out"),
];
