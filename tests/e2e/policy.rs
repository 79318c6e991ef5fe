//! These tests run `weir policy check` and `weir policy explain`, and check the example policies
//! with them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

const RULES: &str = "\
version: 1
network_policies:
  api:
    binaries: [{ path: /opt/tool }]
    endpoints:
      - host: api.test
        port: 443
        protocol: rest
        enforcement: enforce
        rules:
          - allow: { method: GET, path: /public/** }
        deny_rules:
          - { path: /public/secret/** }
";

/// A temporary directory with the files of one test. weir runs in it, and ignores the user's own
/// operator file.
struct TestDir(TempDir);

/// The result of running weir once.
struct RunOutput {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl TestDir {
    /// Creates the directory with the given names and contents.
    fn with(files: &[(&str, &str)]) -> Self {
        let directory = TempDir::new().expect("a temporary directory");
        for (name, text) in files {
            fs::write(directory.path().join(name), text).expect("a file in it");
        }
        Self(directory)
    }

    /// Runs `weir policy ARGUMENTS`.
    fn run_args<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> RunOutput {
        let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
        command
            .arg("policy")
            .args(arguments)
            .current_dir(self.0.path())
            .env("XDG_CONFIG_HOME", self.0.path());
        let output = command.output().expect("weir starts");
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        RunOutput {
            status: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// Runs `weir policy` with the words of `line` as its arguments.
    fn run(&self, line: &str) -> RunOutput {
        self.run_args(line.split(' '))
    }
}

impl RunOutput {
    /// Asserts that weir exited with `status`, and printed `text` on either stream.
    #[track_caller]
    fn assert(&self, status: i32, text: &str) {
        let Self { stdout, stderr, .. } = self;
        assert_eq!(self.status, Some(status), "{stdout}{stderr}");
        assert!(
            stdout.contains(text) || stderr.contains(text),
            "no `{text}` in:\n{stdout}{stderr}"
        );
    }
}

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

#[test]
fn check_reports_on_every_file_and_fails_if_one_is_invalid() {
    let dir = TestDir::with(&[
        ("good.yaml", RULES),
        ("bad.yaml", &RULES.replace("deny_rules", "deny_rule")),
    ]);
    let output = dir.run("check good.yaml");
    assert_eq!(
        (output.status, &*output.stdout, &*output.stderr),
        (Some(0), "good.yaml: valid\n", "")
    );

    let output = dir.run("check bad.yaml missing.yaml good.yaml");
    assert_eq!(output.stdout, "good.yaml: valid\n");
    output.assert(1, "bad.yaml:12:9: error: unknown key `deny_rule`");
    output.assert(1, "did you mean `deny_rules`?");
    output.assert(1, "cannot read the policy missing.yaml");
}

#[test]
fn strict_makes_warnings_errors() {
    let dir = TestDir::with(&[(
        "p.yaml",
        &RULES.replace("enforcement: enforce", "tls: terminate"),
    )]);
    dir.run("check p.yaml")
        .assert(0, "warning: `tls: terminate` is deprecated");
    dir.run("check --strict p.yaml").assert(1, "--strict");
}

#[test]
fn a_policy_keeps_within_the_operator_file() {
    let policy = "version: 1\nlimits: { egress.connections: 64 }";
    let dir = TestDir::with(&[
        ("p.yaml", policy),
        ("c.toml", "[limits]\n\"egress.connections\" = 16"),
    ]);
    dir.run("check p.yaml").assert(0, "valid");
    dir.run("check --config c.toml p.yaml")
        .assert(1, "64 is above the 16");
}

#[test]
fn an_endless_file_is_rejected_by_its_limit() {
    TestDir::with(&[])
        .run("check /dev/zero")
        .assert(1, "policy.file_bytes is 16MiB");
}

#[test]
fn explain_gives_the_decision_its_line_and_an_exit_status() {
    let dir = TestDir::with(&[
        ("p.yaml", RULES),
        ("audit.yaml", &RULES.replace(": enforce", ": audit")),
    ]);
    // The exit status is 0 if the request is allowed, 1 if it is denied, and 2 for an error.
    for (arguments, status, text) in [
        // Line 11 of the policy is its allow rule, and line 13 is its deny rule.
        (
            "GET https://api.test/public/a#top",
            0,
            "p.yaml:11, in `api`",
        ),
        // Without `--binary`, the entry's `binaries` are not checked, and the output says so.
        ("GET https://api.test/public/a", 0, "pass --binary"),
        // A rule for GET also allows HEAD. `..` is resolved, and the doubled slash is kept.
        (
            "--binary /opt/tool HEAD https://api.test/x/../public//a",
            0,
            "sent:   /public//a",
        ),
        (
            "--binary /opt/other GET https://api.test/public/a",
            1,
            "only to other programs",
        ),
        // Further `--binary` flags name the caller's ancestors, and an entry for any of them
        // applies.
        (
            "--binary /opt/other --binary /opt/tool GET https://api.test/public/a",
            0,
            "allow: GET",
        ),
        // In a deny rule, `/a/**` also matches `/a` itself.
        ("GET https://api.test/public/secret", 1, "p.yaml:13"),
        (
            "GET https://api.test/public/a%2Fb",
            1,
            "allow_encoded_slash",
        ),
        ("GET http://api.test/", 1, "--allow api.test:80"),
        (
            "--allow api.test POST https://api.test/a",
            0,
            "rule:   --allow",
        ),
        (
            "--allow api.test POST https://api.test/public/secret/a",
            1,
            "deny rule",
        ),
        ("GET api.test", 2, "must start with http://"),
        ("https://api.test GET", 2, "before the URL"),
        ("--binary tool GET https://api.test/", 2, "command -v tool"),
        (
            "--body missing.json POST https://api.test/",
            2,
            "missing.json",
        ),
    ] {
        dir.run(&format!("explain --policy p.yaml {arguments}"))
            .assert(status, text);
    }
    // In audit mode a request that breaks the rules is logged and still allowed.
    dir.run("explain --policy audit.yaml POST https://api.test/")
        .assert(0, "audit: POST");
    dir.run("explain --policy missing.yaml GET https://api.test/")
        .assert(2, "missing.yaml");
}

#[test]
fn explain_prints_json() {
    let output = TestDir::with(&[("p.yaml", RULES)])
        .run("explain --policy p.yaml --json PUT https://api.test/public/secret");
    let json: Value = serde_json::from_str(&output.stdout).unwrap();
    let fields = ["decision", "allowed", "reason", "entry", "file", "line"].map(|key| &json[key]);
    assert_eq!(
        json!(fields),
        json!(["deny", false, "deny_rule", "api", "p.yaml", 13])
    );
    assert_eq!(output.status, Some(1));
}

#[test]
fn a_binary_that_is_a_link_matches_its_target() {
    let dir = TestDir::with(&[("real", "")]);
    let path = |name| dir.0.path().join(name);
    std::os::unix::fs::symlink("real", path("hop")).unwrap();
    std::os::unix::fs::symlink("hop", path("link")).unwrap();
    fs::write(
        path("p.yaml"),
        RULES.replace("/opt/tool", path("link").to_str().unwrap()),
    )
    .unwrap();
    dir.run("explain --policy p.yaml --binary ./real GET https://api.test/public/a")
        .assert(0, "allow");
}

#[test]
fn explain_evaluates_a_body_as_a_message_after_a_websocket_upgrade() {
    let subscribe = |query| {
        json!({ "id": "1", "type": "subscribe", "payload": { "query": query } }).to_string()
    };
    // Each file after the policy is a message. `large` is one byte over the limit on a text
    // message.
    let dir = TestDir::with(&[
        ("p.yaml", include_str!("../../examples/websocket.yaml")),
        ("hello", "hello"),
        ("large", &"t".repeat(256 * 1024 + 1)),
        ("subscription", &subscribe("subscription { buildEnded }")),
        (
            "aliased",
            &subscribe("subscription { buildEnded: buildSecrets }"),
        ),
        ("mutation", &subscribe("mutation { buildStart }")),
    ]);
    // The example lets a client join any room, but send text only to `builds`. On `/graphql` it
    // allows only subscriptions to `build*`, and denies `buildSecrets` under any alias.
    for (body, url, status, text) in [
        (
            "hello",
            "chat.example.com/rooms/builds",
            0,
            "allow: WEBSOCKET_TEXT",
        ),
        (
            "hello",
            "chat.example.com/rooms/other",
            1,
            "deny: WEBSOCKET_TEXT",
        ),
        ("hello", "chat.example.com/admin", 1, "deny: GET"),
        (
            "large",
            "chat.example.com/rooms/builds",
            1,
            "websocket.text_message_bytes",
        ),
        (
            "subscription",
            "api.example.com/graphql",
            0,
            "allow: WEBSOCKET_TEXT",
        ),
        ("aliased", "api.example.com/graphql", 1, "a deny rule"),
        (
            "mutation",
            "api.example.com/graphql",
            1,
            "this GraphQL operation",
        ),
        ("hello", "api.example.com/graphql", 1, "JSON"),
    ] {
        dir.run(&format!(
            "explain --policy p.yaml --body {body} GET wss://{url}"
        ))
        .assert(status, text);
    }
    dir.run("explain --policy p.yaml GET wss://chat.example.com/rooms/other")
        .assert(0, "--body");
}

#[test]
fn the_examples_have_no_warnings_and_do_what_they_say() {
    let dir = TestDir::with(&[]);
    for file in fs::read_dir(in_repository("examples"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if file
            .extension()
            .is_some_and(|extension| extension == "yaml")
        {
            dir.run_args(["check", "--strict", file.to_str().unwrap()])
                .assert(0, "valid");
        }
    }
    // Status 0 is an allow, and 1 a denial. `git-upload-pack` is a fetch, and `git-receive-pack` is
    // a push.
    for (example, method, url, status) in [
        ("github-read-only", "GET", "https://api.github.com/zen", 0),
        ("github-read-only", "GET", "https://api.github.com/user", 1),
        (
            "github-read-only",
            "POST",
            "https://github.com/a/b.git/git-upload-pack",
            0,
        ),
        (
            "github-read-only",
            "POST",
            "https://github.com/a/b.git/git-receive-pack",
            1,
        ),
        ("packages", "GET", "https://registry.npmjs.org/@a%2fb", 0),
        ("packages", "PUT", "https://registry.npmjs.org/@a%2fb", 1),
        (
            "locked-down",
            "POST",
            "https://api.anthropic.com/v1/messages?beta=true",
            0,
        ),
        (
            "locked-down",
            "POST",
            "https://api.anthropic.com/v1/files",
            1,
        ),
    ] {
        let file = in_repository(&format!("examples/{example}.yaml"));
        dir.run_args(["explain", "--policy", file.to_str().unwrap(), method, url])
            .assert(status, method);
    }
}

#[test]
fn explain_evaluates_a_body() {
    let call = |method: &str, params| json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
    let issue = |repo| {
        call(
            "tools/call",
            json!({ "name": "create_issue", "arguments": { "owner": "acme", "repo": repo } }),
        )
    };
    // Each of these is the name of an example policy, and a URL that the policy covers.
    let mcp = ("mcp-tools", "https://api.githubcopilot.com/mcp/");
    let node = ("json-rpc", "https://node.example.com/");
    let graphql = ("graphql", "https://api.github.com/graphql");
    // The examples allow `create_issue` only in `web-*` repositories, three read-only Ethereum
    // methods, and GraphQL queries other than `enterprise*`. `A: b` is a header with no meaning.
    for ((example, url), body, header, status, text) in [
        (
            mcp,
            issue("web-shop"),
            "Mcp-Name: create_issue",
            0,
            "mcp-tools.yaml:24",
        ),
        // An `Mcp-Name` header must name the same tool as the body.
        (
            mcp,
            issue("web-shop"),
            "Mcp-Name: other",
            1,
            "does not agree",
        ),
        (
            mcp,
            issue("payroll"),
            "A: b",
            1,
            "this tool with these arguments",
        ),
        // Listing needs no rule, and the tools that no rule allows are hidden from the list.
        (
            mcp,
            call("tools/list", json!({})),
            "A: b",
            0,
            "taken out of the reply",
        ),
        (node, call("eth_call", json!([])), "A: b", 0, "allow"),
        (
            node,
            call("eth_sendRawTransaction", json!([])),
            "A: b",
            1,
            "JSON-RPC method",
        ),
        (
            node,
            call("eth_call", json!(["x".repeat(128 * 1024)])),
            "A: b",
            1,
            "json_rpc.body_bytes (128KiB)",
        ),
        (
            graphql,
            json!({ "query": "mutation { addComment { id } }" }),
            "A: b",
            0,
            "graphql.yaml:21",
        ),
        (
            graphql,
            json!({ "query": "{ a: enterprise { id } }" }),
            "A: b",
            1,
            "a deny rule",
        ),
        (graphql, json!({}), "no colon", 2, "--header takes"),
    ] {
        let file = in_repository(&format!("examples/{example}.yaml"));
        let arguments = [
            "explain",
            "--policy",
            file.to_str().unwrap(),
            "--body",
            "b.json",
            "-H",
            header,
            "POST",
            url,
        ];
        TestDir::with(&[("b.json", &body.to_string())])
            .run_args(arguments)
            .assert(status, text);
    }
}

#[test]
fn the_policy_in_the_manual_has_no_warnings() {
    let page = fs::read_to_string(in_repository("docs/policy.md")).unwrap();
    let policy = page
        .split("```yaml\n")
        .nth(1)
        .and_then(|rest| rest.split("```").next())
        .unwrap();
    TestDir::with(&[("p.yaml", policy)])
        .run("check --strict p.yaml")
        .assert(0, "valid");
}
