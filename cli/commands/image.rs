//! `weir image`: the images that VMs start from.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use weir_daemon::paths::state_dir;
use weir_vm::{ImageSource, ImageStore};

use crate::error::CliError;
use crate::output::{note, print};

#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  weir image build\n  weir run --backend vm -- uname -r")]
pub(crate) enum Command {
    /// Make an image of Debian, with Python, pip, git and curl
    #[command(after_help = "Example:\n  weir image build --include gcc,make")]
    Build {
        /// The image to make or replace
        #[arg(default_value = ImageStore::DEFAULT)]
        name: String,
        /// Install these Debian packages too
        #[arg(long, value_name = "PACKAGE", value_delimiter = ',')]
        include: Vec<String>,
        #[command(flatten)]
        source: Source,
    },
    /// Make an image of a root file system in a tarball
    #[command(after_help = "Example:\n  docker export \"$(docker create node:22)\" | weir image import node -")]
    Import {
        /// The image to make or replace
        name: String,
        /// The tarball, which may be compressed, or - for a plain one on standard input
        tarball: PathBuf,
        #[command(flatten)]
        source: Source,
    },
    /// List the images
    #[command(after_help = "Example:\n  weir image ls")]
    Ls,
    /// Remove an image. Sandboxes that were made from it keep their copy
    #[command(after_help = "Example:\n  weir image rm node")]
    Rm {
        /// The image
        name: String,
    },
}

#[derive(clap::Args)]
pub(crate) struct Source {
    /// Fetch the kernel and packages from this Debian mirror
    #[arg(long, value_name = "URL")]
    mirror: Option<String>,
}

impl Command {
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let images = ImageStore::new(&state_dir()?);
        match self {
            Self::Build { name, include, source } => make(&images, &name, &ImageSource::Debian(include), &source)?,
            Self::Import { name, tarball, source } => make(&images, &name, &ImageSource::Tarball(tarball), &source)?,
            Self::Rm { name } => images.remove(&name).map_err(CliError::new)?,
            Self::Ls => {
                let rows = images.list().into_iter();
                let rows = rows
                    .map(|image| format!("{:<24} {:>6} MiB  {:.12}\n", image.name, image.bytes >> 20, image.digest));
                print(io::stdout(), &format!("{:<24} {:>10}  DIGEST\n{}", "NAME", "SIZE", rows.collect::<String>()));
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn make(images: &ImageStore, name: &str, recipe: &ImageSource, source: &Source) -> Result<(), CliError> {
    images.build(name, recipe, source.mirror.as_deref(), |step| note(step)).map_err(CliError::new)?;
    let choice = if name == ImageStore::DEFAULT { String::new() } else { format!(" --image {name}") };
    note(format_args!("the image {name} is ready; try `weir run --backend vm{choice} -- sh`"));
    Ok(())
}
