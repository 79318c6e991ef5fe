//! This module lists the shared libraries that this process has loaded, so that a VM's initramfs
//! can include them.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// A shared object that this process has loaded.
pub struct Library {
    /// The path by which the object was requested.
    pub path: PathBuf,
    /// Whether the object is the dynamic loader.
    pub is_loader: bool,
}

/// Returns the shared objects of this process. The list is empty if the binary is statically
/// linked.
pub fn loaded_libraries() -> Vec<Library> {
    let mut libraries: Vec<Library> = Vec::new();
    // SAFETY: the pointer has the type that `collect` expects, and is not kept after the call.
    unsafe { libc::dl_iterate_phdr(Some(collect), (&raw mut libraries).cast()) };
    // The first object is the program itself, and the vDSO has no file.
    libraries
        .into_iter()
        .skip(1)
        .filter(|library| library.path.is_absolute())
        .collect()
}

/// Appends one object to the `Vec<Library>` that `list` points to.
unsafe extern "C" fn collect(
    object: *mut libc::dl_phdr_info,
    _size: usize,
    list: *mut c_void,
) -> c_int {
    // SAFETY: the loader passes a valid description whose name is a C string, and our own pointer
    // to the list.
    unsafe {
        let path = OsStr::from_bytes(CStr::from_ptr((*object).dlpi_name).to_bytes()).into();
        let is_loader = (*object).dlpi_addr == libc::getauxval(libc::AT_BASE);
        (*list.cast::<Vec<Library>>()).push(Library { path, is_loader });
    }
    0
}
