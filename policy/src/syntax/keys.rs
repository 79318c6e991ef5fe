//! Every key that a policy may have, and the type of its value. The loader takes what it knows from here, and so
//! does the JSON Schema.

use self::Type::{Any, Flag, List, Map, Matcher, Named, Number, Size, Text, Word};

/// One key of a map.
pub(crate) struct Key {
    pub(crate) name: &'static str,
    pub(crate) value: Type,
    pub(crate) required: bool,
    pub(crate) about: &'static str,
}

/// What a value is, in its usual spelling. The loader also takes others that can mean only the same.
pub(crate) enum Type {
    Text,
    Flag,
    /// From the first to the second.
    Number(i64, i64),
    /// Bytes, as a number or with a unit.
    Size,
    Word(&'static [&'static str]),
    /// A pattern, or `{ any: [...] }`.
    Matcher,
    List(&'static Type),
    Map(&'static [Key]),
    /// A map with keys of the author's choosing.
    Named(&'static Type),
    /// Rows of the limits table.
    Limits,
    /// A user or a group.
    Id,
    Any,
}

impl AsRef<str> for Key {
    fn as_ref(&self) -> &str {
        self.name
    }
}

const fn key(name: &'static str, value: Type, about: &'static str) -> Key {
    Key { name, value, required: false, about }
}

const fn required(name: &'static str, value: Type, about: &'static str) -> Key {
    Key { name, value, required: true, about }
}

const TEXTS: Type = List(&Text);
const PORT: Type = Number(1, 65_535);

pub(crate) const POLICY: &[Key] = &[
    required("version", Number(1, 1), "The version of the format"),
    key("filesystem_policy", Map(FILESYSTEM), "What the sandbox sees, in place of the defaults"),
    key("landlock", Map(LANDLOCK), "Checked, and otherwise ignored"),
    key("process", Map(PROCESS), "Who the command is inside"),
    key("network_policies", Named(&Map(ENTRY)), "What may be reached, and by which programs"),
    key("network_middlewares", Named(&Map(MIDDLEWARE)), "The stages that traffic passes through"),
    key("limits", Type::Limits, "Figures below the operator's"),
];

pub(crate) const FILESYSTEM: &[Key] = &[
    key("read_only", TEXTS, "Absolute paths that can be read"),
    key("read_write", TEXTS, "Absolute paths that can be read and written"),
    key("include_workdir", Flag, "Whether the working directory is writable"),
];

pub(crate) const LANDLOCK: &[Key] =
    &[key("compatibility", Word(&["best_effort", "hard_requirement"]), "weir always requires Landlock")];

pub(crate) const PROCESS: &[Key] =
    &[key("run_as_user", Type::Id, "The user, never root"), key("run_as_group", Type::Id, "The group, never root's")];

pub(crate) const ENTRY: &[Key] = &[
    key("name", Text, "For people"),
    key("endpoints", List(&Map(ENDPOINT)), "The destinations"),
    key("binaries", List(&Map(BINARY)), "The programs that may reach them, themselves or through a child"),
];

pub(crate) const BINARY: &[Key] =
    &[required("path", Text, "An absolute path or a pattern; /** is every program"), key("harness", Flag, "Ignored")];

/// How many keys at the start of [`ENDPOINT`] are all that `protocol: tcp` may have.
pub(crate) const TCP_KEYS: usize = 8;

pub(crate) const ENDPOINT: &[Key] = &[
    key("host", Text, "A name, an address or a pattern such as *.example.com"),
    key("port", Number(0, 65_535), "The port"),
    key("ports", List(&PORT), "Several ports, in place of `port`"),
    key("protocol", Word(&["rest", "websocket", "graphql", "json-rpc", "mcp", "tcp", "sql"]), "What the rules judge"),
    key("tls", Word(&["skip", "auto", "terminate", "passthrough"]), "`skip` relays the connection unseen"),
    key("allowed_ips", TEXTS, "Ranges that every address of the host must be in"),
    key("allow_uninspected_credentials", Flag, "Accepts a tunnel to a host that a secret is bound to"),
    key("proposed", Flag, "Marks an approved proposal, whose host may have no internal address"),
    key("path", Text, "The part of the host that this endpoint is for"),
    key(
        "enforcement",
        Word(&["enforce", "audit"]),
        "`enforce`, the default, refuses a violation. `audit` logs it and lets it through",
    ),
    key("access", Word(&["read-only", "read-write", "full"]), "A preset, in place of `rules`"),
    key("rules", List(&Map(ALLOW)), "What is allowed"),
    key("deny_rules", List(&Map(RULE)), "What is forbidden, whatever allows it"),
    key("allow_encoded_slash", Flag, "Lets a path that rules judge hold %2F"),
    key("persisted_queries", Word(&["deny", "allow_registered"]), "What becomes of a GraphQL query sent by its id"),
    key("graphql_persisted_queries", Named(&Map(OPERATION)), "What each known id stands for"),
    key("graphql_max_body_bytes", Size, "The largest GraphQL request"),
    key("json_rpc", Map(JSON_RPC), "Settings for `protocol: json-rpc`"),
    key("mcp", Map(MCP), "Settings for `protocol: mcp`"),
    key("git", Map(GIT), "What may be pushed"),
    key("websocket_credential_rewrite", Flag, "Swaps placeholders in text messages"),
    key("request_body_credential_rewrite", Flag, "Swaps placeholders in request bodies"),
    key("credential_signing", Word(&["sigv4", "sigv4:body", "sigv4:no_body"]), "Signs requests for AWS"),
    key("signing_service", Text, "Such as s3"),
    key("signing_region", Text, "The region, where the host does not say it"),
    key("credential_binding", Map(BINDING), "Binds a provider's secrets to this endpoint"),
];

pub(crate) const JSON_RPC: &[Key] = &[key("max_body_bytes", Size, "The largest request")];

pub(crate) const MCP: &[Key] = &[
    key("max_body_bytes", Size, "The largest request"),
    key("strict_tool_names", Flag, "Refuses a tool's name that MCP does not allow; on by default"),
    key("allow_all_known_mcp_methods", Flag, "Allows every method of MCP"),
    key("versions", TEXTS, "The revisions that a client may speak, by date"),
];

pub(crate) const GIT: &[Key] = &[
    required("push", TEXTS, "Patterns for the refs that may be pushed"),
    key("delete", TEXTS, "Patterns for the refs that may be deleted"),
];

pub(crate) const BINDING: &[Key] = &[required("provider", Text, "The provider's name")];

pub(crate) const ALLOW: &[Key] = &[required("allow", Map(RULE), "One rule")];

const OPERATION_TYPE: Key = key("operation_type", Word(&["query", "mutation", "subscription", "*"]), "For GraphQL");
const OPERATION_NAME: Key = key("operation_name", Text, "The name of a GraphQL operation");
const FIELDS: Key = key("fields", TEXTS, "The root fields of a GraphQL operation");

pub(crate) const OPERATION: &[Key] = &[OPERATION_TYPE, OPERATION_NAME, FIELDS];

pub(crate) const RULE: &[Key] = &[
    key("method", Text, "An HTTP, JSON-RPC or MCP method, WEBSOCKET_TEXT, or *"),
    key("path", Text, "A pattern such as /repos/*/issues or /v1/**"),
    key("query", Named(&Matcher), "Parameters of the query"),
    OPERATION_TYPE,
    OPERATION_NAME,
    FIELDS,
    key("tool", Matcher, "The name of an MCP tool"),
    key("params", Map(PARAMS), "Another way to name the tool"),
    key("arguments", Named(&Matcher), "The tool's arguments, each by a dotted path"),
    key("command", Text, "For `protocol: sql`, which is not parsed"),
];

pub(crate) const PARAMS: &[Key] = &[key("name", Matcher, "The name of an MCP tool")];

pub(crate) const ANY: &[Key] = &[required("any", TEXTS, "Patterns, of which one must match")];

pub(crate) const MIDDLEWARE: &[Key] = &[
    key("name", Text, "For people"),
    required("middleware", Text, "A built-in, or the name of a [[middleware]] in the operator file"),
    key("order", Number(i32::MIN as i64, i32::MAX as i64), "Its place in the chain"),
    key("config", Named(&Any), "What the middleware is given"),
    key("on_error", Word(&["fail_closed", "fail_open"]), "Whether traffic goes on when it fails"),
    required("endpoints", Map(SELECTORS), "The hosts whose traffic it sees"),
];

pub(crate) const SELECTORS: &[Key] = &[
    required("include", TEXTS, "Host patterns; ** is every host"),
    key("exclude", TEXTS, "Host patterns to leave out"),
];
