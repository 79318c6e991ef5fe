//! This module implements `weir template`. A template is a named image, environment and resources
//! for new sandboxes.

use serde_json::{Value, json};
use weir_backend::SandboxSpec;
use weir_gateway::proto::{NewTemplate, Workload};

use super::connection::{GatewayConnection, WorkspaceArg, call, collect_pages};
use super::table::{print_table, unix_seconds};
use crate::error::CliError;
use crate::output::print_json;

/// The subcommands of `weir template`.
#[derive(clap::Subcommand)]
#[command(after_help = "\
Example:
  weir template create small --image default --cpu 1 --memory 512Mi --env CI=1
  weir sandbox create --template small --backend vm")]
pub(crate) enum Command {
    /// Create a template
    #[command(
        after_help = "Example:\n  weir template create small --image default --cpu 1 --memory 512Mi"
    )]
    Create(CreateArgs),
    /// List the templates
    #[command(after_help = "Example:\n  weir template ls --workspace research")]
    Ls {
        #[command(flatten)]
        within: WorkspaceArg,
        /// Print the list as a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Print a template as JSON
    #[command(after_help = "Example:\n  weir template show small")]
    Show(NameArgs),
    /// Remove a template. Sandboxes that were created from it are not affected
    #[command(after_help = "Example:\n  weir template rm small")]
    Rm(NameArgs),
}

/// The arguments that identify a template.
#[derive(clap::Args)]
pub(crate) struct NameArgs {
    /// The name of the template: up to 19 lower-case letters, digits and single hyphens
    name: String,
    #[command(flatten)]
    within: WorkspaceArg,
}

/// The arguments of `weir template create`.
#[derive(clap::Args)]
pub(crate) struct CreateArgs {
    #[command(flatten)]
    name: NameArgs,
    /// The image that a VM boots from. A native sandbox can only use a template without an image
    #[arg(long)]
    image: Option<String>,
    /// Set an environment variable
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// The number of CPUs, such as 2
    #[arg(long, value_name = "QUANTITY")]
    cpu: Option<String>,
    /// The amount of memory, such as 512Mi
    #[arg(long, value_name = "QUANTITY")]
    memory: Option<String>,
    /// The number of GPUs. Neither of weir's backends can provide one
    #[arg(long, value_name = "COUNT")]
    gpu: Option<u32>,
    /// Driver settings as a JSON object. Neither of weir's backends reads them
    #[arg(long, value_name = "JSON")]
    driver_config: Option<String>,
}

impl Command {
    /// Runs the subcommand against the gateway.
    pub(crate) async fn run(self, gateway: &GatewayConnection) -> Result<(), CliError> {
        match self {
            Self::Create(create) => {
                call!(gateway, create_template, create.into_request())?;
            }
            Self::Rm(NameArgs { name, within }) => {
                call!(gateway, delete_template, within.named(&name))?;
            }
            Self::Show(NameArgs { name, within }) => {
                let template = call!(gateway, get_template, within.named(&name))?;
                let Workload {
                    image,
                    environment,
                    cpu,
                    memory,
                    gpus,
                    driver_config,
                } = template.workload.unwrap_or_default();
                print_json(&json!({
                    "name": template.name,
                    "created": unix_seconds(template.created),
                    "image": image,
                    "environment": environment,
                    "cpu": cpu,
                    "memory": memory,
                    "gpu": gpus,
                    "driver_config": serde_json::from_str::<Value>(&driver_config).ok(),
                }));
            }
            Self::Ls { within, json } => {
                let fetch_page = async |listing| {
                    call!(gateway, list_templates, listing).map(|page| (page.templates, page.next))
                };
                let templates = collect_pages(&within.name(), fetch_page).await?;
                let rows = templates.into_iter().map(|template| {
                    let image = template.workload.unwrap_or_default().image;
                    json!({ "name": template.name, "created": unix_seconds(template.created), "image": image })
                });
                print_table(rows.collect(), &["name", "created", "image"], json);
            }
        }
        Ok(())
    }
}

impl CreateArgs {
    fn into_request(self) -> NewTemplate {
        let workload = Workload {
            image: self.image.unwrap_or_default(),
            environment: self.env.into_iter().collect(),
            cpu: self.cpu.unwrap_or_default(),
            memory: self.memory.unwrap_or_default(),
            gpus: self.gpu,
            driver_config: self.driver_config.unwrap_or_default(),
        };
        NewTemplate {
            workspace: self.name.within.name(),
            name: self.name.name,
            workload: Some(workload),
        }
    }
}

/// Fetches the template `name` from the gateway and applies it to `spec`, which also records its
/// name and version.
pub(crate) async fn apply(name: &str, spec: &mut SandboxSpec) -> Result<(), CliError> {
    let gateway = GatewayConnection::new()?;
    let within = WorkspaceArg {
        workspace: spec.workspace.clone(),
    };
    let template = call!(gateway, get_template, within.named(name))?;
    let workload = weir_backend::Workload::from(template.workload.unwrap_or_default());
    spec.template = Some(format!("{name}@{}", template.created));
    workload
        .apply(spec)
        .map_err(CliError::cannot(format!("use the template {name}")))
}

fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("it is NAME=VALUE")?;
    Ok((name.into(), value.into()))
}
