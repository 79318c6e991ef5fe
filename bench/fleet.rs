//! One gateway under simulated supervisors: each is a real link, with its own TLS connection, and no sandbox.
//!
//! `cargo bench --bench fleet [-- [--store URL] [SUPERVISORS...]]`. The database must be empty.

use std::cell::Cell;
use std::error::Error;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::rc::Rc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::task::{JoinSet, LocalSet};
use tokio::time::{Instant, sleep};
use weir_gateway::proto::{Enrollment, History, LogBatch, Named, Push};
use weir_gateway::{Client, FleetMember, GatewayAccess, GatewayLink};
use weir_limits::Limits;

const POLICY: &str = include_str!("../examples/github-read-only.yaml");
/// About the size of an OCSF record of one request.
const LOG_LINE: [u8; 900] = [b'x'; 900];
const ROUNDS: usize = 5;
const MEASUREMENT_TIME: Duration = Duration::from_secs(10);

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct GatewayProcess(Child);

fn main() -> Result<()> {
    let (mut words, mut store, mut sizes) = (std::env::args().skip(1), None, Vec::new());
    while let Some(word) = words.next() {
        match &*word {
            "--bench" => {}
            "--store" => store = words.next(),
            size => sizes.push(size.parse()?),
        }
    }
    let hard_limit = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: hard_limit, maximum: hard_limit })?;
    for size in if sizes.is_empty() { vec![100, 1000] } else { sizes } {
        let directory = tempfile::tempdir()?;
        let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
        command.args(["gateway", "--listen", "127.0.0.1:0", "--state-dir"]).arg(directory.path());
        let mut gateway =
            GatewayProcess(command.args(store.iter().flat_map(|url| ["--store", url])).stderr(Stdio::piped()).spawn()?);
        let mut stderr = BufReader::new(gateway.0.stderr.take().ok_or("no pipe")?).lines().map_while(|line| line.ok());
        stderr.find(|line| line.contains("listening")).ok_or("the gateway did not start")?;
        std::thread::spawn(move || stderr.for_each(|line| eprintln!("{line}")));
        let access = GatewayAccess::read(&directory.path().join("admin.toml"))?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        LocalSet::new().block_on(&runtime, measure(&gateway, &access, size))?;
    }
    Ok(())
}

async fn measure(gateway: &GatewayProcess, access: &GatewayAccess, size: u32) -> Result<()> {
    let (limits, workspace) = (Limits::default(), format!("bench-{size}"));
    let admin = Client::new(access, &limits)?;
    admin.call(admin.rpc().create_workspace(Named { name: workspace.clone(), ..Named::default() })).await?;
    let push = async || {
        let push = Push { workspace: workspace.clone(), text: POLICY.into(), ..Push::default() };
        admin.call(admin.rpc().push_policy(push)).await
    };
    let all_have_reported = async || -> Result<()> {
        let newest = History { workspace: workspace.clone(), size: 1, ..History::default() };
        while admin.call(admin.rpc().list_revisions(newest.clone())).await?.revisions[0].loaded < size.into() {
            sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    };
    push().await?;
    let enrollment = |name| Enrollment { workspace: workspace.clone(), name, ..Enrollment::default() };
    let (idle_mib, applied, mut links, mut tasks) =
        (gateway.resident_mib()?, Rc::new(Cell::new(0)), Vec::new(), JoinSet::new());
    for number in 0..size {
        let member = FleetMember::join(access, (enrollment(format!("s{number}")), None), &limits, |_| Ok(())).await?;
        let (link, applied) = (Rc::new(GatewayLink::new(member, &limits)?), Rc::clone(&applied));
        links.push(Rc::clone(&link));
        tasks.spawn_local(async move {
            let apply = async |_: &_| {
                applied.set(applied.get() + 1);
                Ok(())
            };
            link.run(apply, |text| eprintln!("{text}")).await;
        });
    }
    all_have_reported().await?;
    let connected = gateway.resident_mib()?;
    println!("{size} supervisors");
    println!("  memory, MiB: {idle_mib:.1} alone, {connected:.1} connected");
    println!("  memory for each supervisor, KiB: {:.0}", (connected - idle_mib) * 1024.0 / f64::from(size));

    // From here on each logs a line a second, and not all at the same moment.
    for link in links {
        tasks.spawn_local(async move {
            sleep(Duration::from_millis(fastrand::u64(..1000))).await;
            loop {
                link.log(&LOG_LINE);
                sleep(Duration::from_secs(1)).await;
            }
        });
    }
    sleep(Duration::from_secs(2)).await;
    let before = gateway.cpu_seconds()?;
    sleep(MEASUREMENT_TIME).await;
    let cores = (gateway.cpu_seconds()? - before) / MEASUREMENT_TIME.as_secs_f64();
    println!("  at a line a second each: {cores:.3} cores, {:.1} MiB", gateway.resident_mib()?);

    let (mut reached, mut reported) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        applied.set(0);
        let started = Instant::now();
        push().await?;
        while applied.get() < size {
            sleep(Duration::from_millis(1)).await;
        }
        reached.push(started.elapsed().as_millis());
        all_have_reported().await?;
        reported.push(started.elapsed().as_millis());
    }
    for (what, mut times) in [("reaches all", reached), ("is reported loaded by all", reported)] {
        times.sort_unstable();
        println!("  meanwhile a revision {what}, ms: median {}, worst {}", times[ROUNDS / 2], times[ROUNDS - 1]);
    }
    tasks.shutdown().await;

    let (stored, mut clients) = (Rc::new(Cell::new(0_u32)), Vec::new());
    for number in 0..size {
        let secret = admin.call(admin.rpc().enroll(enrollment(format!("s{number}")))).await?.secret;
        clients.push(Client::new(&access.with_token(&secret), &limits)?);
    }
    for client in clients {
        let stored = Rc::clone(&stored);
        tasks.spawn_local(async move {
            let batch = LogBatch { lines: vec![(&LOG_LINE[..]).into(); 50], dropped: 0 };
            loop {
                match client.call(client.rpc().push_logs(batch.clone())).await {
                    Ok(_) => stored.set(stored.get() + 50),
                    Err(error) => return eprintln!("{error}"),
                }
            }
        });
    }
    sleep(Duration::from_secs(3)).await;
    let (before, started) = (stored.get(), Instant::now());
    sleep(MEASUREMENT_TIME).await;
    let rate = f64::from(stored.get() - before) / started.elapsed().as_secs_f64();
    println!("  all sending full batches: {rate:.0} lines stored a second, {:.1} MiB", gateway.resident_mib()?);
    Ok(())
}

impl GatewayProcess {
    fn resident_mib(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
        Ok(kib.ok_or("no VmRSS")?.trim().parse::<f64>()? / 1024.0)
    }

    /// Of all its threads. The kernel counts in hundredths.
    fn cpu_seconds(&self) -> Result<f64> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0.id()))?;
        let ticks =
            stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(2).map(str::parse::<f64>);
        Ok(ticks.sum::<std::result::Result<f64, _>>()? / 100.0)
    }
}

impl Drop for GatewayProcess {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
