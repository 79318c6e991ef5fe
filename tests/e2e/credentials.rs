//! These tests check that start-up validates credential providers and the corporate proxy, and
//! never reveals a secret.
//!
//! A provider supplies the secrets of one service. The sandbox gets a placeholder for each secret,
//! which weir replaces in outgoing requests. Providers are configured with `--provider`, or in the
//! operator file, `config.toml`.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::user::EXIT_WEIR_FAILED;

/// The secret that every run has in its environment, as `GH_TOKEN` and as `COPY`.
const SECRET: &str = "canary-0123456789";
const PROVIDER: &str = "[[provider]]\nname = 'work'\nprofile = 'github'\n";

/// A temporary directory whose subdirectory `project` is the working directory for weir.
struct Project(TempDir);

/// The result of running weir once.
struct RunOutput {
    status: i32,
    /// Holds standard output, followed by standard error.
    printed: String,
}

impl Project {
    fn new() -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        fs::create_dir(project.0.path().join("project")).unwrap();
        project.write("config.toml", "");
        project.write("policy.yaml", "version: 1\n");
        project
    }

    /// Writes a file at a path that is relative to the working directory.
    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join("project").join(name), text).unwrap();
    }

    /// Runs weir with the words of `command` and then `extra_args`.
    ///
    /// It also asserts that the output does not contain the secret.
    fn weir(&self, command: &str, extra_args: &[&str]) -> RunOutput {
        let mut weir = Command::new(env!("CARGO_BIN_EXE_weir"));
        weir.args(command.split_whitespace())
            .args(extra_args)
            .current_dir(self.0.path().join("project"));
        weir.env("WEIR_STATE_DIR", self.0.path().join("state"))
            .env("XDG_CONFIG_HOME", self.0.path());
        weir.env_remove("GITHUB_API_URL")
            .env_remove("OPENAI_BASE_URL")
            .env_remove("OPENAI_API_BASE");
        let output = weir
            .env("GH_TOKEN", SECRET)
            .env("COPY", SECRET)
            .env_remove("OPENAI_API_KEY")
            .output()
            .unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(!printed.contains(SECRET), "{printed}");
        RunOutput {
            status: output.status.code().unwrap(),
            printed,
        }
    }

    /// Asserts that `weir run`, with `config` as its operator file, fails with `cause` before it
    /// starts the command.
    fn assert_startup_fails(&self, config: &str, flags: &[&str], cause: &str) {
        self.write("config.toml", config);
        let flags = flags.join(" ");
        let RunOutput { status, printed } = self.weir(
            &format!("run --config config.toml {flags} -- echo started"),
            &[],
        );
        assert!(
            status == EXIT_WEIR_FAILED && printed.contains(cause) && !printed.contains("started"),
            "{config} {flags} gave: {printed}"
        );
    }
}

#[test]
fn the_provider_flag_needs_no_operator_file_and_gives_the_same_placeholder_in_every_run() {
    let project = Project::new();
    for flags in ["", "--env GH_TOKEN"] {
        let output = project.weir(
            &format!("run --provider github {flags} -- printenv GH_TOKEN"),
            &[],
        );
        assert_eq!(
            (output.status, &*output.printed),
            (0, "openshell:resolve:env:v1_GH_TOKEN\n")
        );
    }
    assert!(
        project
            .weir("run --provider github --dry-run -- true", &[])
            .printed
            .contains("  api.github.com:443\n")
    );
    let explained = project.weir(
        "policy explain --provider openai POST https://api.openai.com/v1/responses",
        &[],
    );
    assert_eq!(explained.status, 0);
}

#[test]
fn a_secret_that_is_missing_or_would_leak_stops_start_up() {
    let project = Project::new();
    let source = |source: &str| format!("{PROVIDER}credentials = {{ GH_TOKEN = {source} }}");
    project.assert_startup_fails("", &["--provider", "openai"], "set OPENAI_API_KEY");
    project.assert_startup_fails(
        "",
        &["--provider", "gitlub"],
        "there is no profile `gitlub`",
    );
    project.assert_startup_fails(&source("{ file = 'absent' }"), &[], "absent: No such file");
    project.assert_startup_fails(
        &source("{ command = ['false'] }"),
        &[],
        "`false`: it ended with",
    );
    // A source is a table, so the secret itself is an error on line 4, quoted or not.
    project.assert_startup_fails(&source(&format!("'{SECRET}'")), &[], "config.toml:4:");
    project.assert_startup_fails(&source(SECRET), &[], "config.toml:4:");
    // `COPY` has the same value as the provider's secret.
    project.assert_startup_fails(PROVIDER, &["--env", "COPY"], "--env COPY would hand");
    let RunOutput { status, printed } = project.weir(
        "run --provider github -- echo",
        &[&format!("Bearer {SECRET}")],
    );
    assert!(
        status == EXIT_WEIR_FAILED && printed.contains("the command holds a provider's secret"),
        "{printed}"
    );
}

#[test]
fn a_secrets_file_is_hidden_and_a_commands_script_is_read_only() {
    let project = Project::new();
    // A byte order mark and a line ending are not part of the secret.
    project.write("../token", &format!("\u{feff}{SECRET}\r\n"));
    project.write("get.sh", "echo \"$COPY\"");
    let route = "[[inference.route]]\nname = 'r'\nendpoint = 'https://m.test'\nmodel = 'm'\n\
                 protocols = ['model_discovery']\napi_key = { command = ['sh', 'get.sh'] }";
    project.write(
        "config.toml",
        &format!("{PROVIDER}credentials = {{ token = {{ file = '../token' }} }}\n{route}"),
    );
    let script = "! cat ../token && ! (echo >> get.sh) && cat get.sh";
    let RunOutput { status, printed } =
        project.weir("run --config config.toml -- sh -c", &[script]);
    assert_eq!(status, 0, "{printed}");
    // So the file's secret equals `COPY`, which weir must recognize.
    let config = format!("{PROVIDER}credentials.token.file = '../token'");
    project.assert_startup_fails(&config, &["--env", "COPY"], "--env COPY would hand");
}

#[test]
fn a_secret_file_that_the_sandbox_could_later_read_is_rejected() {
    let project = Project::new();
    project.write("token", SECRET);
    project.write("login", &format!("u:{SECRET}"));
    let proxy = "[network]\nupstream_proxy = 'http://proxy.test:3128'\n\
         upstream_proxy_auth_allow_insecure = true\n";
    // These files are in the project, which is writable. weir could not keep one hidden there once
    // it is replaced or, like `not-yet`, created.
    for (config, file) in [
        (
            format!("{PROVIDER}credentials.token.file = 'token'"),
            "token",
        ),
        (
            format!("{PROVIDER}credentials.token.command = ['cat', 'token']"),
            "token",
        ),
        (
            format!("{proxy}upstream_proxy_auth_file = 'login'"),
            "login",
        ),
        (
            "[delegate.model]\napi = 'openai'\nname = 'm'\napi_key.file = 'not-yet'".into(),
            "not-yet",
        ),
    ] {
        project.assert_startup_fails(&config, &[], file);
    }
}

#[test]
fn the_scripts_and_skills_of_delegation_are_read_only() {
    let project = Project::new();
    for folder in ["project/skills/plot", "project/linked", "shelf"] {
        fs::create_dir_all(project.0.path().join(folder)).unwrap();
    }
    std::os::unix::fs::symlink("../project/linked", project.0.path().join("shelf/linked")).unwrap();
    let files = [
        "key.sh",
        "server.py",
        "token.sh",
        "skills/plot/SKILL.md",
        "linked/SKILL.md",
    ];
    for file in files {
        project.write(file, "text");
    }
    // This program is too large for weir to keep a copy of it.
    fs::File::create(project.0.path().join("project/server"))
        .unwrap()
        .set_len(17 << 20)
        .unwrap();
    let config = "[delegate]\nskills = ['skills', '../shelf']\n\
                  model = { api = 'openai', name = 'm', api_key.command = ['sh', '-c', \
                  './key.sh | head -1'] }\n\
                  [[delegate.tool_server]]\nname = 's'\n\
                  command = ['./server', '--script=server.py']\n\
                  env.TOKEN.command = ['sh', 'token.sh']";
    project.write("config.toml", config);
    // The script prints the name of each file that it can append to or replace.
    let script = format!(
        "for f in {} server skills/new; \
         do (echo >>$f || (touch x && mv x $f)) 2>/dev/null && echo $f; done; touch ok",
        files.join(" ")
    );
    let output = project.weir("run --config config.toml -- sh -c", &[&script]);
    assert_eq!((output.status, &*output.printed), (0, ""));
}

#[test]
fn no_error_quotes_a_secret_that_was_written_into_a_file() {
    let project = Project::new();
    let model = "[delegate.model]\napi = 'openai'\nname = 'm'\n";
    let server = "[[delegate.tool_server]]\nname = 's'\n";
    for config in [
        format!("{model}api_key = '{SECRET}'"),
        format!("{model}api_key = {SECRET}"),
        format!("{model}api_key = {{ value = '{SECRET}' }}"),
        model.replace("openai", SECRET),
        format!("{server}url = 'https://s.test'\ntoken = '{SECRET}'"),
        format!("{server}command = ['s']\nenv = {{ PAT = '{SECRET}' }}"),
        format!("{server}command = ['s']\nenv = 'PAT={SECRET}'"),
        format!("{server}command = 's --pat {SECRET}'"),
        format!("{server}command = [\n  's', '--pat',\n  '{SECRET}' 1]"),
        format!("{PROVIDER}credentials = '{SECRET}'"),
        format!("provider = '{SECRET}'"),
    ] {
        project.assert_startup_fails(&config, &[], "config.toml:");
    }
    // `env` takes a variable's name, and the hyphen shows that this is not one.
    project.assert_startup_fails(
        &format!("{PROVIDER}credentials.token.env = '{SECRET}'"),
        &[],
        "a name, not a key",
    );

    let key = "ghp_16C7e42F292c6912E7710c838347Ae178B4a";
    let part_of_key = &key["ghp_".len()..][..16];
    for text in [
        format!("GH_TOKEN={key}"),
        format!("version: 1\nlimits: {key}"),
        format!("version: {key}"),
    ] {
        project.write("policy.yaml", &text);
        let RunOutput { status, printed } = project.weir("policy check policy.yaml", &[]);
        assert!(
            status == 1 && printed.contains("policy.yaml:") && !printed.contains(part_of_key),
            "{printed}"
        );
    }
}

#[test]
fn endless_and_blocking_files_are_rejected() {
    let project = Project::new();
    let pipe = project.0.path().join("pipe");
    let mode = rustix::fs::Mode::RUSR | rustix::fs::Mode::WUSR;
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, mode).unwrap();
    let proxy = "[network]\nupstream_proxy = 'http://proxy.test:3128'\n\
         upstream_proxy_auth_allow_insecure = true\n";
    for path in ["/dev/zero", pipe.to_str().unwrap()] {
        for config in [
            format!("{PROVIDER}credentials.token.file = '{path}'"),
            format!("[network]\nextra_ca = ['{path}']"),
            format!(
                "[[middleware]]\nname = 'm'\ngrpc_endpoint = 'https://m.test'\n\
                 max_payload_bytes = 1\ntls_ca_cert_path = '{path}'"
            ),
            PROVIDER.replace("'github'", &format!("'{path}'")),
            format!("{proxy}upstream_proxy_auth_file = '{path}'"),
        ] {
            project.assert_startup_fails(&config, &[], &format!("{path}: it is"));
        }
        for command in [
            format!("run --config {path} -- true"),
            format!("run --policy {path} -- true"),
            format!("policy check {path}"),
            format!("policy confirm {path}"),
            format!("policy explain --policy policy.yaml --body {path} POST https://a.test/"),
            format!("proxy --policy policy.yaml --listen 127.0.0.1:0 --client-token-file {path}"),
        ] {
            let RunOutput { status, printed } = project.weir(&command, &[]);
            assert!(
                status != 0 && printed.contains(&format!("{path}: ")),
                "{command} gave: {printed}"
            );
        }
    }
}

#[test]
fn a_bad_proxy_setting_stops_start_up_and_shows_no_password() {
    let project = Project::new();
    let proxy = "[network]\nupstream_proxy = 'http://proxy.test:3128'\n";
    let login = format!("{proxy}upstream_proxy_auth_file = '../login'\n");
    let accepted = format!("{login}upstream_proxy_auth_allow_insecure = true");
    project.assert_startup_fails(
        &proxy.replace("//", &format!("//u:{SECRET}@")),
        &[],
        "config.toml:2:",
    );
    project.assert_startup_fails(
        &proxy.replace(":3128", ""),
        &[],
        "with the port written out",
    );
    project.assert_startup_fails(
        &format!("{proxy}upstream_no_proxy = ['a.test', 'a b']"),
        &[],
        "a no-proxy entry is",
    );
    project.assert_startup_fails(
        "[network]\nupstream_no_proxy = 'a.test'",
        &[],
        "needs `upstream_proxy`",
    );
    // A login would cross an http:// proxy connection in cleartext, so it needs an opt-in.
    project.assert_startup_fails(&login, &[], "upstream_proxy_auth_allow_insecure");
    project.assert_startup_fails(&accepted, &[], "login: No such file");
    project.write("../login", SECRET);
    project.assert_startup_fails(&accepted, &[], "USER:PASSWORD");
    // With `u:`, these files are one byte over the limit of 4096, and exactly at it.
    project.write("../login", &format!("u:{SECRET:4095}"));
    project.assert_startup_fails(&accepted, &[], "upstream_proxy.auth_file_bytes");
    project.write("../login", &format!("u:{SECRET:4094}"));
    // weir now starts, and it is `cat` that fails, because the file is hidden from the sandbox.
    assert_eq!(
        project
            .weir("run --config config.toml -- cat ../login", &[])
            .status,
        1
    );
}

#[test]
fn a_proxy_injects_no_credentials_beyond_loopback_by_default() {
    // No interface has this address, so a proxy that passes the check on credentials then fails to
    // listen.
    let proxy = "proxy --policy policy.yaml --listen 192.0.2.1:3128";
    let project = Project::new();
    project.write("token", "sesame");
    assert!(
        project
            .weir(proxy, &["--provider", "github"])
            .printed
            .contains("--client-token-file")
    );
    for flags in [
        "",
        " --provider github --allow-any-client",
        " --provider github --client-token-file token",
    ] {
        assert!(
            project
                .weir(&format!("{proxy}{flags}"), &[])
                .printed
                .contains("cannot listen")
        );
    }
}

#[test]
fn only_an_operator_file_resolves_a_credential_binding() {
    let project = Project::new();
    let endpoint = "{ host: a.test, port: 443, protocol: rest, enforcement: enforce, access: full, \
                    credential_binding: { provider: work } }";
    let entry = format!("{{ binaries: [{{ path: /bin/a }}], endpoints: [{endpoint}] }}");
    project.write(
        "policy.yaml",
        &format!("version: 1\nnetwork_policies:\n  a: {entry}"),
    );
    // Without an operator file, the provider `work` may yet exist, so it is only a warning. With
    // one that lacks the provider, it is an error.
    let RunOutput { status, printed } = project.weir("policy check policy.yaml", &[]);
    assert!(
        status == 0 && printed.contains("policy.yaml:3: warning"),
        "{printed}"
    );
    assert_eq!(
        project
            .weir("policy check --config config.toml policy.yaml", &[])
            .status,
        1
    );
    project.assert_startup_fails("", &["--policy", "policy.yaml"], "it is not attached");

    // A check reads no secret, so the variable need not be set.
    project.write(
        "own.yaml",
        "{ id: own, display_name: Own, credentials: [{ name: key, env_vars: [UNSET] }] }",
    );
    project.write("config.toml", &PROVIDER.replace("github", "own.yaml"));
    assert_eq!(
        project
            .weir(
                "policy check --strict --config config.toml policy.yaml",
                &[]
            )
            .status,
        0
    );
}
