//! Creates, in a guest, the files and links that a native sandbox's init would generate.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{lchown, symlink};
use std::path::Path;

use weir_limits::sandbox::HOME_FILE_BYTES;
use weir_native::home_files::write_home_file;
use weir_native::program::{COMMAND_LINK, find_program};

use crate::account::GuestAccount;
use crate::message::GeneratedFile;

/// Creates one generated file, with its parent directories.
pub(super) fn create(file: GeneratedFile, account: &GuestAccount) -> io::Result<()> {
    match file {
        // The image or a copied tree may already have something at the path, which is then kept.
        GeneratedFile::Link { path, .. }
        | GeneratedFile::InHome {
            path, merge: false, ..
        } if Path::new(&path).symlink_metadata().is_ok() => Ok(()),
        GeneratedFile::Link { path, target } => {
            create_parent(path.as_ref())?;
            symlink(target, path)
        }
        GeneratedFile::File { path, text } => {
            create_parent(path.as_ref())?;
            fs::write(path, text)
        }
        GeneratedFile::InHome { path, text, .. } => {
            write_home_file(path.as_ref(), &text, HOME_FILE_BYTES.row().ceiling)?;
            // Init is root, so the file and the directories above it must be given to the user.
            for ancestor in Path::new(&path)
                .ancestors()
                .take_while(|ancestor| ancestor.starts_with(&account.home))
            {
                lchown(ancestor, Some(account.uid), Some(account.gid))?;
            }
            Ok(())
        }
        GeneratedFile::Command { name, workdir } => {
            let root = File::open("/")?.into();
            match find_program(&root, &name, workdir.as_ref(), &account.env) {
                Some(program) => symlink(program, COMMAND_LINK),
                None => Ok(()),
            }
        }
    }
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
