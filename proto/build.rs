//! Compiles the protos with protox, so that building needs no `protoc`.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

/// Messages that hold secrets. Their `Debug` is written by hand, in `src/redacted.rs`.
const REDACTED: &[&str] = &[
    ".leasehold.v1.Command",
    ".leasehold.v1.CreateKeyResponse",
    ".leasehold.v1.CreateProviderRequest",
    ".leasehold.v1.SetSecretRequest",
    ".leasehold.v1.SshAccess",
    ".leasehold.v1.UpdateProviderRequest",
    ".leasehold.provider.v1.Scope",
    ".leasehold.provider.v1.ValidateConfigRequest",
    ".leasehold.provider.v1.ExecStart",
    ".leasehold.provider.v1.SshAccess",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=leasehold");
    if env::var_os("CARGO_FEATURE_API").is_some() {
        compile("leasehold/v1", "api.binpb")?;
    }
    if env::var_os("CARGO_FEATURE_PROVIDER").is_some() {
        compile("leasehold/provider/v1", "provider.binpb")?;
    }
    Ok(())
}

fn compile(package_dir: &str, descriptor_file: &str) -> Result<(), Box<dyn Error>> {
    let mut files = fs::read_dir(package_dir)?
        .map(|entry| entry.map(|entry| entry.path()))
        .collect::<Result<Vec<_>, _>>()?;
    files.retain(|file| file.extension().is_some_and(|ext| ext == "proto"));
    files.sort();

    let mut compiler = protox::Compiler::new(["."])?;
    // Source info carries the comments into reflection.
    compiler.include_source_info(true).include_imports(true);
    compiler.open_files(files)?;
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out_dir.join(descriptor_file), compiler.encode_file_descriptor_set())?;

    let mut config = tonic_prost_build::Config::new();
    config.enable_type_names().bytes(["."]).btree_map(["."]).skip_debug(REDACTED);
    tonic_prost_build::configure()
        .compile_fds_with_config(compiler.file_descriptor_set(), config)?;
    Ok(())
}
