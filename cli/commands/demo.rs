//! `weir demo`: the main job from end to end, against an origin on loopback.

use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::{fs, io};

use tokio::net::{TcpListener, TcpStream};
use weir_l7::Host;
use weir_limits::{Buffers, Limits};
use weir_net::{Ca, Wire, accept_tls};

use crate::runtime::runtime;
use crate::{Failure, print};

const HOST: &str = "api.example.test";
const REPLY: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 40\r\n\r\n[{\"id\": 7, \"title\": \"It got through.\"}]\n";

pub(crate) fn run() -> Result<ExitCode, Failure> {
    if Command::new("curl").arg("--version").stdout(Stdio::null()).status().is_err() {
        return Err(Failure::new("the demo runs curl, which is not on PATH; install it and try again"));
    }
    let limits = Limits::default();
    let (ca, host) = (Ca::new("demo origin", &limits).map_err(Failure::new)?, Host::parse(HOST).map_err(Failure::new)?);
    let runtime = runtime()?;
    let origin = runtime.block_on(TcpListener::bind("127.0.0.1:0")).map_err(Failure::to("start the origin"))?;
    let port = origin.local_addr().map_err(Failure::to("start the origin"))?.port();
    let scratch = tempfile::tempdir().map_err(Failure::to("make a scratch directory"))?;
    let policy = policy(port);
    furnish(scratch.path(), &policy, &ca).map_err(Failure::to("write the demo's files"))?;
    std::thread::spawn(move || {
        runtime.block_on(async {
            while let Ok((stream, _)) = origin.accept().await {
                answer(stream, &ca, &host, &limits).await;
            }
        });
    });

    let indented: String = policy.lines().map(|line| format!("    {line}\n")).collect();
    print(
        io::stdout(),
        &format!("A pretend API is listening on loopback, with TLS. The policy lets curl only read it:\n\n{indented}"),
    );
    let allowed = curl(scratch.path(), &[&format!("https://{HOST}:{port}/notes")])?;
    let refused = curl(scratch.path(), &["-X", "DELETE", &format!("https://{HOST}:{port}/notes/7")])?;
    if !(allowed.contains("It got through.") && refused.contains("policy_denied")) {
        return Err(Failure::new("the demo did not go as it should; `weir doctor` may say why"));
    }
    print(io::stdout(), "\nThe first request got through. The second never left the supervisor.\n");
    print(io::stdout(), "Now try your own: weir run --allow example.com -- curl https://example.com\n");
    Ok(ExitCode::SUCCESS)
}

fn policy(port: u16) -> String {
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

fn furnish(scratch: &Path, policy: &str, origin_ca: &Ca) -> io::Result<()> {
    let work = scratch.join("work");
    fs::create_dir(&work)?;
    fs::write(work.join("policy.yaml"), policy)?;
    fs::create_dir(scratch.join("weir"))?;
    fs::write(scratch.join("weir/origin-ca.pem"), origin_ca.certificate_pem())?;
    let config = format!("[network]\nextra_ca = [\"origin-ca.pem\"]\nhosts = {{ \"{HOST}\" = \"127.0.0.1\" }}\n");
    fs::write(scratch.join("weir/config.toml"), config)
}

/// Runs curl under `weir run`, shows what happened, and gives its output.
fn curl(scratch: &Path, arguments: &[&str]) -> Result<String, Failure> {
    let arguments = [&["run", "--policy", "policy.yaml", "--", "curl", "-sS"], arguments].concat();
    print(io::stdout(), &format!("\n$ weir {}\n", arguments.join(" ")));
    let mut weir = Command::new(std::env::current_exe().map_err(Failure::to("find weir"))?);
    weir.args(arguments).current_dir(scratch.join("work")).stdin(Stdio::null());
    weir.env("XDG_CONFIG_HOME", scratch).env("WEIR_STATE_DIR", scratch.join("state")).env_remove("WEIR_GATEWAY");
    let output = weir.output().map_err(Failure::to("run weir"))?;
    let body = String::from_utf8_lossy(&output.stdout).into_owned();
    let shown = match serde_json::from_str::<serde_json::Value>(&body) {
        Ok(refusal) if refusal["error"].is_string() => {
            format!("{{\"error\": {}, \"detail\": {}, ...}}\n", refusal["error"], refusal["detail"])
        }
        _ => body.clone(),
    };
    print(io::stdout(), &format!("{shown}{}", String::from_utf8_lossy(&output.stderr)));
    Ok(body)
}

async fn answer(stream: TcpStream, ca: &Ca, host: &Host, limits: &Limits) -> Option<()> {
    let mut wire = accept_tls(Wire::new(stream, &Buffers::new(limits)), ca, host, || false).await.ok()?.wire;
    wire.reader.fill().await.ok()?;
    wire.writer.staged().extend_from_slice(REPLY);
    wire.close(true).await;
    Some(())
}
