//! `weir template`, and making a sandbox from one.

use serde_json::{Value, json};
use weir_backend::Spec;
use weir_gateway::proto::{NewTemplate, Workload};

use super::table::{seconds, show};
use super::{Remote, Workspace, call, pages};
use crate::Failure;
use crate::output::emit;

#[derive(clap::Subcommand)]
#[command(after_help = "\
Example:
  weir template create small --image default --cpu 1 --memory 512Mi --env CI=1
  weir sandbox create --template small --backend vm")]
pub(crate) enum Command {
    /// Make a template
    #[command(after_help = "Example:\n  weir template create small --image default --cpu 1 --memory 512Mi")]
    Create(Create),
    /// List the templates
    #[command(after_help = "Example:\n  weir template ls --workspace research")]
    Ls {
        #[command(flatten)]
        within: Workspace,
        /// As a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Print a template, as JSON
    #[command(after_help = "Example:\n  weir template show small")]
    Show(Name),
    /// Remove a template. Sandboxes that were made from it stay as they are
    #[command(after_help = "Example:\n  weir template rm small")]
    Rm(Name),
}

#[derive(clap::Args)]
pub(crate) struct Name {
    /// Up to 19 of a to z, digits and single hyphens
    name: String,
    #[command(flatten)]
    within: Workspace,
}

#[derive(clap::Args)]
pub(crate) struct Create {
    #[command(flatten)]
    name: Name,
    /// The image of a VM. A native sandbox can use only a template that has none
    #[arg(long)]
    image: Option<String>,
    /// Set a variable
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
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
    pub(crate) async fn run(self, remote: &Remote) -> Result<(), Failure> {
        match self {
            Self::Create(create) => call!(remote, create_template, create.request()).map(drop)?,
            Self::Rm(Name { name, within }) => call!(remote, delete_template, within.named(&name)).map(drop)?,
            Self::Show(Name { name, within }) => {
                let template = call!(remote, get_template, within.named(&name))?;
                let Workload { image, environment, cpu, memory, gpus, driver_config } =
                    template.workload.unwrap_or_default();
                emit(&json!({
                    "name": template.name,
                    "created": seconds(template.created),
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
                    async |listing| call!(remote, list_templates, listing).map(|page| (page.templates, page.next));
                let rows = pages(&within.name(), page).await?.into_iter().map(|template| {
                    let image = template.workload.unwrap_or_default().image;
                    json!({ "name": template.name, "created": seconds(template.created), "image": image })
                });
                show(rows.collect(), &["name", "created", "image"], json);
            }
        }
        Ok(())
    }
}

impl Create {
    fn request(self) -> NewTemplate {
        let [image, cpu, memory, driver_config] =
            [self.image, self.cpu, self.memory, self.driver_config].map(Option::unwrap_or_default);
        let environment = self.env.into_iter().collect();
        let workload = Workload { image, environment, cpu, memory, gpus: self.gpu, driver_config };
        NewTemplate { workspace: self.name.within.name(), name: self.name.name, workload: Some(workload) }
    }
}

/// Puts the template `name` into `spec`, which records its name and version.
pub(crate) async fn apply(name: &str, spec: &mut Spec) -> Result<(), Failure> {
    let (remote, within) = (Remote::new()?, Workspace { workspace: spec.workspace.clone() });
    let template = call!(remote, get_template, within.named(name))?;
    let workload = weir_backend::Workload::from(template.workload.unwrap_or_default());
    spec.template = Some(format!("{name}@{}", template.created));
    workload.apply(spec).map_err(Failure::to(format!("use the template {name}")))
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("it is NAME=VALUE")
}
