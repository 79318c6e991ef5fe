//! This benchmark measures one `weir gateway` process under many simulated supervisors. Each
//! supervisor is a real link with its own TLS connection, but has no sandbox.
//!
//! Run it with `cargo bench --bench fleet [-- [--store URL]
//! [SUPERVISORS...]]`. The database at `URL` must be empty.

use std::cell::Cell;
use std::convert::Infallible;
use std::error::Error;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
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
/// A log line of about the size of one request's OCSF record.
const LOG_LINE: [u8; 900] = [b'x'; 900];
const FULL_BATCH_LINES: u32 = 50;
const DEFAULT_FLEET_SIZES: [u32; 2] = [100, 1000];
/// The number of revisions whose rollout is timed.
const ROUNDS: usize = 5;
const MEASUREMENT_TIME: Duration = Duration::from_secs(10);

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let mut store_url = None;
    let mut sizes = Vec::new();
    let mut arguments = std::env::args().skip(1);
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--bench" => {}
            "--store" => store_url = arguments.next(),
            size => sizes.push(size.parse()?),
        }
    }
    if sizes.is_empty() {
        sizes.extend(DEFAULT_FLEET_SIZES);
    }

    // Each supervisor needs a socket.
    let hard_limit = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: hard_limit,
            maximum: hard_limit,
        },
    )?;

    for size in sizes {
        let state_dir = tempfile::tempdir()?;
        let gateway = GatewayProcess::start(state_dir.path(), store_url.as_deref())?;
        let access = GatewayAccess::read(&state_dir.path().join("admin.toml"))?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        LocalSet::new().block_on(&runtime, Benchmark::new(&gateway, access, size)?.run())?;
    }
    Ok(())
}

/// The measurements for one size of fleet, in a workspace of their own.
struct Benchmark<'a> {
    gateway: &'a GatewayProcess,
    access: GatewayAccess,
    admin: Client,
    limits: Limits,
    workspace: String,
    /// The number of supervisors.
    size: u32,
    /// The number of supervisors that have applied the latest revision.
    applied: Rc<Cell<u32>>,
    tasks: JoinSet<()>,
}

impl<'a> Benchmark<'a> {
    fn new(gateway: &'a GatewayProcess, access: GatewayAccess, size: u32) -> Result<Self> {
        let limits = Limits::default();
        let admin = Client::new(&access, &limits)?;
        let workspace = format!("bench-{size}");
        Ok(Self {
            gateway,
            access,
            admin,
            limits,
            workspace,
            size,
            applied: Rc::default(),
            tasks: JoinSet::new(),
        })
    }

    async fn run(mut self) -> Result<()> {
        let workspace = Named {
            name: self.workspace.clone(),
            ..Named::default()
        };
        self.admin
            .call(self.admin.rpc().create_workspace(workspace))
            .await?;
        self.push_policy().await?;

        println!("{} supervisors", self.size);
        let links = self.measure_connecting().await?;
        self.measure_steady_logging(links).await?;
        self.measure_rollout().await?;
        self.tasks.shutdown().await;
        self.measure_log_throughput().await
    }

    /// Starts the supervisors, and prints how much memory they cost the gateway.
    async fn measure_connecting(&mut self) -> Result<Vec<Rc<GatewayLink>>> {
        let idle_mib = self.gateway.resident_mib()?;
        let mut links = Vec::new();
        for number in 0..self.size {
            let accept_any = |_: &_| Ok::<_, Infallible>(());
            let member = FleetMember::join(
                &self.access,
                self.enrollment(number),
                None,
                &self.limits,
                accept_any,
            )
            .await?;
            let link = Rc::new(GatewayLink::new(member, &self.limits)?);
            links.push(Rc::clone(&link));

            let applied = Rc::clone(&self.applied);
            self.tasks.spawn_local(async move {
                let apply = async |_: &_| {
                    applied.set(applied.get() + 1);
                    Ok::<_, Infallible>(())
                };
                link.run(apply, |message| eprintln!("{message}")).await;
            });
        }
        self.wait_until_all_report_loaded().await?;

        let connected_mib = self.gateway.resident_mib()?;
        let kib_each = (connected_mib - idle_mib) * 1024.0 / f64::from(self.size);
        println!("  memory, MiB: {idle_mib:.1} alone, {connected_mib:.1} connected");
        println!("  memory for each supervisor, KiB: {kib_each:.0}");
        Ok(links)
    }

    /// Has each supervisor log one line a second from now on, and prints the gateway's CPU use.
    async fn measure_steady_logging(&mut self, links: Vec<Rc<GatewayLink>>) -> Result<()> {
        for link in links {
            self.tasks.spawn_local(async move {
                // A random offset spreads the supervisors over the second.
                sleep(Duration::from_millis(fastrand::u64(..1000))).await;
                loop {
                    link.log(&LOG_LINE);
                    sleep(Duration::from_secs(1)).await;
                }
            });
        }
        let warm_up = Duration::from_secs(2);
        sleep(warm_up).await;

        let cpu_before = self.gateway.cpu_seconds()?;
        sleep(MEASUREMENT_TIME).await;
        let cores = (self.gateway.cpu_seconds()? - cpu_before) / MEASUREMENT_TIME.as_secs_f64();
        println!(
            "  at a line a second each: {cores:.3} cores, {:.1} MiB",
            self.gateway.resident_mib()?
        );
        Ok(())
    }

    /// Prints how long a new revision takes to reach every supervisor, and to be reported as loaded
    /// by all.
    async fn measure_rollout(&self) -> Result<()> {
        let mut applied_ms = Vec::new();
        let mut reported_ms = Vec::new();
        for _ in 0..ROUNDS {
            self.applied.set(0);
            let started = Instant::now();
            self.push_policy().await?;
            while self.applied.get() < self.size {
                sleep(Duration::from_millis(1)).await;
            }
            applied_ms.push(started.elapsed().as_millis());
            self.wait_until_all_report_loaded().await?;
            reported_ms.push(started.elapsed().as_millis());
        }

        for (event, mut times) in [
            ("reaches all", applied_ms),
            ("is reported loaded by all", reported_ms),
        ] {
            times.sort_unstable();
            println!(
                "  meanwhile a revision {event}, ms: median {}, worst {}",
                times[ROUNDS / 2],
                times[ROUNDS - 1]
            );
        }
        Ok(())
    }

    /// Has every supervisor send full batches as fast as the gateway accepts them, and prints the
    /// rate.
    async fn measure_log_throughput(&mut self) -> Result<()> {
        let mut clients = Vec::new();
        for number in 0..self.size {
            let issued = self
                .admin
                .call(self.admin.rpc().enroll(self.enrollment(number)))
                .await?;
            clients.push(Client::new(
                &self.access.with_token(&issued.secret),
                &self.limits,
            )?);
        }

        let lines_stored = Rc::new(Cell::new(0_u32));
        for client in clients {
            let lines_stored = Rc::clone(&lines_stored);
            self.tasks.spawn_local(async move {
                let batch = LogBatch {
                    lines: vec![(&LOG_LINE[..]).into(); FULL_BATCH_LINES as usize],
                    dropped: 0,
                };
                loop {
                    if let Err(error) = client.call(client.rpc().push_logs(batch.clone())).await {
                        eprintln!("{error}");
                        break;
                    }
                    lines_stored.set(lines_stored.get() + FULL_BATCH_LINES);
                }
            });
        }
        let warm_up = Duration::from_secs(3);
        sleep(warm_up).await;

        let lines_before = lines_stored.get();
        let started = Instant::now();
        sleep(MEASUREMENT_TIME).await;
        let rate = f64::from(lines_stored.get() - lines_before) / started.elapsed().as_secs_f64();
        let mib = self.gateway.resident_mib()?;
        println!("  all sending full batches: {rate:.0} lines stored a second, {mib:.1} MiB");
        Ok(())
    }

    fn enrollment(&self, number: u32) -> Enrollment {
        Enrollment {
            workspace: self.workspace.clone(),
            name: format!("s{number}"),
            ..Enrollment::default()
        }
    }

    async fn push_policy(&self) -> Result<()> {
        let push = Push {
            workspace: self.workspace.clone(),
            text: POLICY.into(),
            ..Push::default()
        };
        self.admin.call(self.admin.rpc().push_policy(push)).await?;
        Ok(())
    }

    async fn wait_until_all_report_loaded(&self) -> Result<()> {
        loop {
            let newest = History {
                workspace: self.workspace.clone(),
                size: 1,
                ..History::default()
            };
            let history = self
                .admin
                .call(self.admin.rpc().list_revisions(newest))
                .await?;
            if history.revisions[0].loaded >= self.size.into() {
                return Ok(());
            }
            sleep(Duration::from_millis(20)).await;
        }
    }
}

/// A `weir gateway` child process, which is killed when this is dropped.
struct GatewayProcess(Child);

impl GatewayProcess {
    /// Starts a gateway on a free loopback port, and waits until it is listening.
    fn start(state_dir: &Path, store_url: Option<&str>) -> Result<Self> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
        command
            .args(["gateway", "--listen", "127.0.0.1:0", "--state-dir"])
            .arg(state_dir);
        if let Some(url) = store_url {
            command.args(["--store", url]);
        }
        let mut gateway = Self(command.stderr(Stdio::piped()).spawn()?);

        let stderr = gateway.0.stderr.take().ok_or("no pipe")?;
        let mut messages = BufReader::new(stderr).lines().map_while(|line| line.ok());
        messages
            .find(|line| line.contains("listening"))
            .ok_or("the gateway did not start")?;
        std::thread::spawn(move || messages.for_each(|line| eprintln!("{line}")));
        Ok(gateway)
    }

    fn resident_mib(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let kib = status
            .lines()
            .find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
        Ok(kib.ok_or("no VmRSS")?.trim().parse::<f64>()? / 1024.0)
    }

    /// Returns the user and system CPU time of all the process's threads.
    fn cpu_seconds(&self) -> Result<f64> {
        // These are the positions of `utime` and `stime` among the fields after the command's name.
        const USER_TIME: usize = 11;
        const SYSTEM_TIME: usize = 12;
        const TICKS_PER_SECOND: f64 = 100.0;

        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0.id()))?;
        let (_, after_name) = stat.rsplit_once(')').ok_or("malformed stat file")?;
        let fields: Vec<_> = after_name.split_whitespace().collect();
        let ticks = fields[USER_TIME].parse::<f64>()? + fields[SYSTEM_TIME].parse::<f64>()?;
        Ok(ticks / TICKS_PER_SECOND)
    }
}

impl Drop for GatewayProcess {
    fn drop(&mut self) {
        if self.0.kill().is_ok() {
            let _ = self.0.wait();
        }
    }
}
