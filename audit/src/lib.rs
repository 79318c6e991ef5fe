//! Audit records, their OCSF form and the bounded queue that writes them.
