//! Confinement: namespaces, mounts, Landlock, seccomp and a private terminal.
