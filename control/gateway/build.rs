//! This script generates the gateway's gRPC code. It is not in `weir-proto`, so that the users of
//! that crate need no gRPC stack.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto/gateway.proto");
    let files = protox::compile(["gateway.proto"], ["../../proto"])?;
    Ok(tonic_prost_build::configure()
        .build_transport(false)
        .bytes(".")
        .btree_map(".")
        .compile_fds(files)?)
}
