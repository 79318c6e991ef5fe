//! Making the files and links that a native sandbox's init would.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{lchown, symlink};
use std::path::Path;

use weir_limits::sandbox::HOME_FILE_BYTES;

use crate::message::{Fixture, GuestAccount};
use weir_native::home_files;
use weir_native::program::{self, COMMAND_LINK};

pub(super) fn make(fixture: Fixture, account: &GuestAccount) -> io::Result<()> {
    match fixture {
        // The image or a copied tree may have something there already.
        Fixture::Link { path, .. } if Path::new(&path).symlink_metadata().is_ok() => Ok(()),
        Fixture::Link { path, target } => {
            Path::new(&path).parent().map_or(Ok(()), fs::create_dir_all)?;
            symlink(target, path)
        }
        Fixture::File { path, text } => {
            Path::new(&path).parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(path, text)
        }
        Fixture::InHome { path, merge: false, .. } if Path::new(&path).symlink_metadata().is_ok() => Ok(()),
        Fixture::InHome { path, text, .. } => {
            home_files::write_home_file(path.as_ref(), &text, HOME_FILE_BYTES.row().ceiling)?;
            let mut made = Path::new(&path).ancestors().take_while(|part| part.starts_with(&account.home));
            made.try_for_each(|part| lchown(part, Some(account.uid), Some(account.gid)))
        }
        Fixture::Command { name, workdir } => {
            let found = program::find_program(&File::open("/")?.into(), &name, workdir.as_ref(), &account.env);
            found.map_or(Ok(()), |program| symlink(program, COMMAND_LINK))
        }
    }
}
