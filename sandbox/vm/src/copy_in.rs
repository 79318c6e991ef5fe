//! Carries out a [`CopyPlan`]: scans the host's trees (the directories and files that the command
//! may see), and sends copies of them to a guest.

use std::io;

use weir_limits::Limits;
use weir_native::mount_table::Access;

use crate::copy_back::{Manifest, WritableTree};
use crate::copy_plan::CopyPlan;
use crate::error::{ErrorContext, VmError};
use crate::message::{self, HostCall};
use crate::tree::{self, TreeListing};
use crate::vm::Vm;

/// The host's trees, scanned and ready to be copied into a guest.
pub struct CopyIn {
    pub(crate) plan: CopyPlan,
    /// The entries to send for each of the plan's trees, in the same order.
    listings: Vec<TreeListing>,
    /// The original state of the writable trees, which is needed to copy their changes back.
    pub(crate) manifest: Manifest,
}

impl CopyIn {
    /// Scans the trees of `plan`. This needs no guest, so it can be done while the guest boots.
    pub fn scan(plan: CopyPlan, limits: &Limits) -> Result<CopyIn, VmError> {
        plan.native
            .home
            .create()
            .map_err(io::Error::other)
            .context("prepare the home")?;
        let mut manifest = Manifest::default();
        manifest.exempt_paths = plan.exempt_git_paths.clone();

        let mut listings = Vec::new();
        for (guest_root, copied) in &plan.layout.trees {
            let host_root = &copied.host_path;
            let include = |path: &_| plan.is_copied(guest_root, copied, path);
            let mut listing =
                tree::scan(host_root, include, limits).context_at("copy", host_root)?;
            if copied.access == Access::Write {
                let writable = plan.write_boundaries(guest_root, copied);
                let tree = WritableTree {
                    guest_path: guest_root.clone(),
                    root: host_root.clone(),
                    writable,
                };
                manifest.add_tree(tree, &listing, limits);
            }

            // A git configuration is left out of the tree, and sent separately without its secrets.
            // The project's git directory is always in a tree that keeps its path.
            if guest_root == host_root {
                let config_paths: Vec<_> = listing
                    .keys()
                    .filter(|path| path.ends_with("config"))
                    .cloned()
                    .collect();
                for relative_path in config_paths {
                    let path = tree::join_relative(host_root, &relative_path);
                    if let Some(text) = plan.sanitized_git_config(&path, limits) {
                        listing.remove(&relative_path);
                        manifest.substitutes.insert(path, text);
                    }
                }
            }
            listings.push(listing);
        }
        Ok(CopyIn {
            plan,
            listings,
            manifest,
        })
    }

    /// Copies everything into the guest, and has the guest record a baseline of each writable tree,
    /// from which it later finds its changes.
    pub fn send(&self, vm: &Vm) -> Result<(), VmError> {
        // If the guest's disk has failed, any other error is only a symptom of that.
        self.send_all(vm)
            .map_err(|error| vm.disk_failure().unwrap_or(error))
    }

    fn send_all(&self, vm: &Vm) -> Result<(), VmError> {
        let layout = &self.plan.layout;
        for path in &layout.empty_directories {
            vm.call(&HostCall::MakeDirectory(path.into()))
                .context_at("make, in the VM,", path)?;
        }
        for ((guest_root, copied), listing) in layout.trees.iter().zip(&self.listings) {
            vm.call_with_body(&HostCall::Unpack(guest_root.into()), |stream| {
                tree::send_whole(&copied.host_path, listing, stream)
            })
            .context_at("copy", &copied.host_path)?;
        }
        for (path, text) in &self.manifest.substitutes {
            vm.call_with_body(&HostCall::Substitute(path.into()), |stream| {
                tree::send_single_file(text, stream)
            })
            .context_at("copy", path)?;
        }

        for WritableTree { guest_path, .. } in &self.manifest.trees {
            vm.call(&HostCall::TakeBaseline(guest_path.into()))
                .context_at("list, in the VM,", guest_path)?;
        }
        for file in &layout.generated_files {
            vm.call_with_body(&HostCall::CreateFile, |stream| message::send(stream, file))
                .context("write a file in the VM")?;
        }
        for path in &layout.read_only_paths {
            vm.call(&HostCall::MakeReadOnly(path.into()))
                .context_at("make read-only, in the VM,", path)?;
        }
        vm.call(&HostCall::SaveBaselines)
            .context("save, in the VM, the list of its files")
    }
}
