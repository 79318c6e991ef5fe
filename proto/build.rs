//! Generates Rust types from the .proto files. It uses protox, so the build does not need protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=middleware.proto");
    println!("cargo::rerun-if-changed=control.proto");
    let files = protox::compile(["control.proto", "middleware.proto"], ["."])?;
    // `Bytes` fields let a payload be decoded without a copy, and sorted maps make the encoding
    // deterministic.
    Ok(prost_build::Config::new()
        .bytes(["."])
        .btree_map(["."])
        .compile_fds(files)?)
}
