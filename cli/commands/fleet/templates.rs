//! `weir template`, and making a sandbox from one.

use serde_json::{Value, json};
use weir_backend::SandboxSpec;
use weir_gateway::proto::{NewTemplate, Workload};

use super::table::{print_table, unix_seconds};
use super::{GatewayConnection, WorkspaceArg, call, collect_pages};
use crate::error::CliError;
use crate::output::print_json;

#[derive(clap::Subcommand)]
#[command(after_help = "\
Example:
  weir template create small --image default --cpu 1 --memory 512Mi --env CI=1
  weir sandbox create --template small --backend vm")]
pub(crate) enum Command {
    /// Make a template
    #[command(after_help = "Example:\n  weir template create small --image default --cpu 1 --memory 512Mi")]
    Create(CreateArgs),
    /// List the templates
    #[command(after_help = "Example:\n  weir template ls --workspace research")]
    Ls {
        #[command(flatten)]
        within: WorkspaceArg,
        /// As a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Print a template, as JSON
    #[command(after_help = "Example:\n  weir template show small")]
    Show(NameArgs),
    /// Remove a template. Sandboxes that were made from it stay as they are
    #[command(after_help = "Example:\n  weir template rm small")]
    Rm(NameArgs),
}

#[derive(clap::Args)]
pub(crate) struct NameArgs {
    /// Up to 19 of a to z, digits and single hyphens
    name: String,
    #[command(flatten)]
    within: WorkspaceArg,
}

#[derive(clap::Args)]
pub(crate) struct CreateArgs {
    #[command(flatten)]
    name: NameArgs,
    /// The image of a VM. A native sandbox can use only a template that has none
    #[arg(long)]
    image: Option<String>,
    /// Set a variable
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// Processors, such as 2
    #[arg(long, value_name = "QUANTITY")]
    cpu: Option<String>,
    /// Memory, such as 512Mi
    #[arg(long, value_name = "QUANTITY")]
    memory: Option<String>,
    /// GPUs, which neither of weir's backends can give
    #[arg(long, value_name = "COUNT")]
    gpu: Option<u32>,
    /// A JSON object, which neither of weir's backends reads
    #[arg(long, value_name = "JSON")]
    driver_config: Option<String>,
}

impl Command {
    pub(crate) async fn run(self, gateway: &GatewayConnection) -> Result<(), CliError> {
        match self {
            Self::Create(create) => call!(gateway, create_template, create.into_request()).map(drop)?,
            Self::Rm(NameArgs { name, within }) => call!(gateway, delete_template, within.named(&name)).map(drop)?,
            Self::Show(NameArgs { name, within }) => {
                let template = call!(gateway, get_template, within.named(&name))?;
                let Workload { image, environment, cpu, memory, gpus, driver_config } =
                    template.workload.unwrap_or_default();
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
                let page =
                    async |listing| call!(gateway, list_templates, listing).map(|page| (page.templates, page.next));
                let rows = collect_pages(&within.name(), page).await?.into_iter().map(|template| {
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
        let [image, cpu, memory, driver_config] =
            [self.image, self.cpu, self.memory, self.driver_config].map(Option::unwrap_or_default);
        let environment = self.env.into_iter().collect();
        let workload = Workload { image, environment, cpu, memory, gpus: self.gpu, driver_config };
        NewTemplate { workspace: self.name.within.name(), name: self.name.name, workload: Some(workload) }
    }
}

/// Puts the template `name` into `spec`, which records its name and version.
pub(crate) async fn apply(name: &str, spec: &mut SandboxSpec) -> Result<(), CliError> {
    let (gateway, within) = (GatewayConnection::new()?, WorkspaceArg { workspace: spec.workspace.clone() });
    let template = call!(gateway, get_template, within.named(name))?;
    let workload = weir_backend::Workload::from(template.workload.unwrap_or_default());
    spec.template = Some(format!("{name}@{}", template.created));
    workload.apply(spec).map_err(CliError::cannot(format!("use the template {name}")))
}

fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("it is NAME=VALUE")
}
