//! Compiles the .proto files, with no need of protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=middleware.proto");
    println!("cargo::rerun-if-changed=control.proto");
    let files = protox::compile(["control.proto", "middleware.proto"], ["."])?;
    Ok(prost_build::Config::new().bytes(["."]).btree_map(["."]).compile_fds(files)?)
}
