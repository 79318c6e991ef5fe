//! This module implements `weir demo`, which shows one request being allowed and another denied,
//! without a network.
//!
//! It serves a small HTTPS API on loopback, and calls that API with curl under `weir run`.

use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::{fs, io};

use tokio::net::{TcpListener, TcpStream};
use weir_daemon::runtime::new_runtime;
use weir_l7::Host;
use weir_limits::{BufferPool, Limits};
use weir_net::{BufferedStream, CertificateAuthority, accept_tls};

use crate::error::CliError;
use crate::output::print;

const HOST: &str = "api.example.test";
const RESPONSE: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 40\r\n\r\n\
                          [{\"id\": 7, \"title\": \"It got through.\"}]\n";

/// Runs the demo. It fails if either request does not have the expected outcome.
pub(crate) fn run() -> Result<ExitCode, CliError> {
    if Command::new("curl")
        .arg("--version")
        .stdout(Stdio::null())
        .status()
        .is_err()
    {
        return Err(CliError::new(
            "the demo runs curl, which is not on PATH; install it and try again",
        ));
    }

    let limits = Limits::default();
    let ca = CertificateAuthority::new("demo origin", &limits).map_err(CliError::new)?;
    let host = Host::parse(HOST).map_err(CliError::new)?;
    let runtime = new_runtime()?;
    let origin = runtime
        .block_on(TcpListener::bind("127.0.0.1:0"))
        .map_err(CliError::cannot("start the origin"))?;
    let port = origin
        .local_addr()
        .map_err(CliError::cannot("start the origin"))?
        .port();

    let scratch = tempfile::tempdir().map_err(CliError::cannot("make a scratch directory"))?;
    let policy = demo_policy(port);
    write_demo_files(scratch.path(), &policy, &ca)
        .map_err(CliError::cannot("write the demo's files"))?;
    std::thread::spawn(move || {
        runtime.block_on(async {
            while let Ok((stream, _)) = origin.accept().await {
                serve_connection(stream, &ca, &host, &limits).await;
            }
        });
    });

    let indented: String = policy.lines().map(|line| format!("    {line}\n")).collect();
    let intro = "A pretend API is listening on loopback, with TLS. \
                 The policy lets curl only read it:";
    print(io::stdout(), &format!("{intro}\n\n{indented}"));

    let allowed = run_curl(scratch.path(), &[&format!("https://{HOST}:{port}/notes")])?;
    let denied = run_curl(
        scratch.path(),
        &["-X", "DELETE", &format!("https://{HOST}:{port}/notes/7")],
    )?;
    if !(allowed.contains("It got through.") && denied.contains("policy_denied")) {
        return Err(CliError::new(
            "the demo did not go as it should; `weir doctor` may say why",
        ));
    }
    print(
        io::stdout(),
        "\nThe first request got through. The second never left the supervisor.\n",
    );
    print(
        io::stdout(),
        "Now try your own: weir run --allow example.com -- curl https://example.com\n",
    );
    Ok(ExitCode::SUCCESS)
}

fn demo_policy(port: u16) -> String {
    format!(
        "version: 1
network_policies:
  notes:
    binaries: [{{ path: \"/**/curl\" }}]
    endpoints:
      - host: {HOST}
        port: {port}
        protocol: rest
        enforcement: enforce
        rules:
          - allow: {{ method: GET, path: /notes }}
"
    )
}

/// Writes the policy into `work/`, and into `weir/` an operator file that trusts the API's CA and
/// maps its name to loopback.
fn write_demo_files(
    scratch: &Path,
    policy: &str,
    origin_ca: &CertificateAuthority,
) -> io::Result<()> {
    let work = scratch.join("work");
    fs::create_dir(&work)?;
    fs::write(work.join("policy.yaml"), policy)?;

    fs::create_dir(scratch.join("weir"))?;
    fs::write(
        scratch.join("weir/origin-ca.pem"),
        origin_ca.certificate_pem(),
    )?;
    let config = format!(
        "[network]\nextra_ca = [\"origin-ca.pem\"]\n\
         hosts = {{ \"{HOST}\" = \"127.0.0.1\" }}\n"
    );
    fs::write(scratch.join("weir/config.toml"), config)
}

/// Runs curl under `weir run`, prints the command and its output, and returns the response body.
fn run_curl(scratch: &Path, arguments: &[&str]) -> Result<String, CliError> {
    let arguments = [
        &["run", "--policy", "policy.yaml", "--", "curl", "-sS"],
        arguments,
    ]
    .concat();
    print(io::stdout(), &format!("\n$ weir {}\n", arguments.join(" ")));

    let mut weir = Command::new(std::env::current_exe().map_err(CliError::cannot("find weir"))?);
    weir.args(arguments)
        .current_dir(scratch.join("work"))
        .stdin(Stdio::null());
    weir.env("XDG_CONFIG_HOME", scratch)
        .env("WEIR_STATE_DIR", scratch.join("state"))
        .env_remove("WEIR_GATEWAY");
    let output = weir.output().map_err(CliError::cannot("run weir"))?;

    // A denial's body is long, so only its first two fields are shown.
    let body = String::from_utf8_lossy(&output.stdout).into_owned();
    let shown = match serde_json::from_str::<serde_json::Value>(&body) {
        Ok(denial) if denial["error"].is_string() => {
            format!(
                "{{\"error\": {}, \"detail\": {}, ...}}\n",
                denial["error"], denial["detail"]
            )
        }
        _ => body.clone(),
    };
    print(
        io::stdout(),
        &format!("{shown}{}", String::from_utf8_lossy(&output.stderr)),
    );
    Ok(body)
}

/// Answers one HTTPS request with [`RESPONSE`]. Returns `None` if the client fails, which the
/// demo's output will show.
async fn serve_connection(
    stream: TcpStream,
    ca: &CertificateAuthority,
    host: &Host,
    limits: &Limits,
) -> Option<()> {
    let stream = BufferedStream::new(stream, &BufferPool::new(limits));
    let admit_http2 = || false;
    let mut tls = accept_tls(stream, ca, host, admit_http2).await.ok()?.stream;
    // The response is always the same, so the request is awaited but not parsed.
    tls.reader.fill().await.ok()?;
    tls.writer.staged().extend_from_slice(RESPONSE);
    // Lingering discards the unread request, which would otherwise make the kernel reset the
    // connection.
    let linger = true;
    tls.close(linger).await;
    Some(())
}
