//! `weir image` builds, lists and removes the images that VMs boot from.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use weir_daemon::paths::state_dir;
use weir_vm::{ImageSource, ImageStore};

use crate::error::CliError;
use crate::output::{note, print};

// The subcommands of `weir image`. This is not a doc comment, because clap would show one as help
// text.
#[derive(clap::Subcommand)]
#[command(after_help = "Example:\n  weir image build\n  weir run --backend vm -- uname -r")]
pub(crate) enum Command {
    /// Build an image of Debian, with Python, pip, git and curl
    #[command(after_help = "Example:\n  weir image build --include gcc,make")]
    Build {
        /// The name of the image to create or replace
        #[arg(default_value = ImageStore::DEFAULT)]
        name: String,
        /// Install these Debian packages too
        #[arg(long, value_name = "PACKAGE", value_delimiter = ',')]
        include: Vec<String>,
        #[command(flatten)]
        mirror: MirrorArg,
    },
    /// Build an image from a tarball of a root file system
    #[command(
        after_help = "Example:\n  docker export \"$(docker create node:22)\" | \
                            weir image import node -"
    )]
    Import {
        /// The name of the image to create or replace
        name: String,
        /// The tarball, which may be compressed, or - for an uncompressed one on standard input
        tarball: PathBuf,
        #[command(flatten)]
        mirror: MirrorArg,
    },
    /// List the images
    #[command(after_help = "Example:\n  weir image ls")]
    Ls,
    /// Remove an image. Sandboxes that were created from it keep their copy
    #[command(after_help = "Example:\n  weir image rm node")]
    Rm {
        /// The name of the image
        name: String,
    },
}

/// The `--mirror` flag, which `build` and `import` share.
#[derive(clap::Args)]
pub(crate) struct MirrorArg {
    /// Download the kernel and packages from this Debian mirror
    #[arg(long = "mirror", value_name = "URL")]
    url: Option<String>,
}

impl Command {
    /// Runs the subcommand on the images in the state directory.
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let images = ImageStore::new(&state_dir()?);
        match self {
            Self::Build {
                name,
                include,
                mirror,
            } => build(&images, &name, &ImageSource::Debian(include), &mirror)?,
            Self::Import {
                name,
                tarball,
                mirror,
            } => build(&images, &name, &ImageSource::Tarball(tarball), &mirror)?,
            Self::Ls => list(&images),
            Self::Rm { name } => images.remove(&name).map_err(CliError::new)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn build(
    images: &ImageStore,
    name: &str,
    source: &ImageSource,
    mirror: &MirrorArg,
) -> Result<(), CliError> {
    images
        .build(name, source, mirror.url.as_deref(), |step| note(step))
        .map_err(CliError::new)?;
    let image_flag = if name == ImageStore::DEFAULT {
        String::new()
    } else {
        format!(" --image {name}")
    };
    note(format_args!(
        "the image {name} is ready; try `weir run --backend vm{image_flag} -- sh`"
    ));
    Ok(())
}

fn list(images: &ImageStore) {
    let mut table = format!("{:<24} {:>10}  DIGEST\n", "NAME", "SIZE");
    for image in images.list() {
        let mebibytes = image.bytes >> 20;
        table += &format!(
            "{:<24} {mebibytes:>6} MiB  {:.12}\n",
            image.name, image.digest
        );
    }
    print(io::stdout(), &table);
}
