//! Generates the Rust code of the protos. It uses protox, so that building needs no `protoc`.

use std::error::Error;
use std::io::Write;
use std::path::PathBuf;
use std::{env, fs};

struct Package {
    name: &'static str,
    /// The messages that hold secrets, each with the only fields that its `Debug` may show.
    redacted: &'static [(&'static str, &'static [&'static str])],
    /// The enums that get `short_name`, each with the prefix of its values.
    short_named: &'static [(&'static str, &'static str)],
}

const API: Package = Package {
    name: "leasehold.v1",
    redacted: &[
        ("Command", &["argv", "cwd", "secret_env", "timeout", "user"]),
        ("CreateKeyResponse", &["key"]),
        ("CreatePreviewResponse", &["preview"]),
        ("CreateProviderRequest", &["name", "endpoints"]),
        ("CreateSignInResponse", &["expire_time"]),
        ("DeleteShareRequest", &[]),
        ("DetachedExec", &["id", "program", "state", "result", "lease_id", "process_id"]),
        ("GetShareRequest", &["with_tokens"]),
        ("OpenShareRequest", &["resume"]),
        ("SetSecretRequest", &["name", "tenant"]),
        ("Share", &["lease", "public_ports", "resume_on_use", "keep_expire_time"]),
        ("ShareTokens", &[]),
        ("SignInResponse", &["expire_time"]),
        ("SignedFile", &["path", "user", "write", "expire_time"]),
        ("SshAccess", &["host", "port", "expire_time"]),
        ("StartExecRequest", &["lease_id", "exec_id", "command", "stdin", "pty"]),
        ("UpdateProviderRequest", &["name", "endpoints", "update_mask"]),
    ],
    short_named: &[("ErrorReason", "ERROR_REASON_")],
};

const PROVIDER: Package = Package {
    name: "leasehold.provider.v1",
    redacted: &[
        ("ExecStart", &["scope", "sandbox", "argv", "cwd", "timeout", "pty", "agent"]),
        ("Scope", &["deployment_id", "config", "account"]),
        ("SshAccess", &["host", "port", "expire_time"]),
        ("ValidateConfigRequest", &["config"]),
    ],
    short_named: &[("ErrorReason", "ERROR_REASON_"), ("Capability", "CAPABILITY_")],
};

const AGENT: Package = Package { name: "leasehold.agent.v1", redacted: &[], short_named: &[] };
const HELPER: Package = Package { name: "leasehold.helper.v1", ..AGENT };

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=leasehold");
    // The first two come before the API's, whose file they would otherwise replace.
    for (is_wanted, package, has_services) in [
        (cfg!(feature = "agent"), AGENT, false),
        (cfg!(feature = "helper"), HELPER, true),
        (cfg!(feature = "messages"), API, cfg!(feature = "api")),
        (cfg!(feature = "provider"), PROVIDER, true),
    ] {
        if is_wanted {
            generate(&package, has_services)?;
        }
    }
    Ok(())
}

fn generate(package: &Package, has_services: bool) -> Result<(), Box<dyn Error>> {
    let Package { name, redacted, short_named } = package;
    let mut files = fs::read_dir(name.replace('.', "/"))?
        .map(|entry| entry.map(|entry| entry.path()))
        .collect::<Result<Vec<_>, _>>()?;
    files.retain(|file| file.extension().is_some_and(|ext| ext == "proto"));
    files.sort();

    let mut compiler = protox::Compiler::new(["."])?;
    // Source info carries the comments into reflection.
    compiler.include_source_info(true).include_imports(true);
    compiler.open_files(files)?;
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out_dir.join(format!("{name}.binpb")), compiler.encode_file_descriptor_set())?;

    let mut config = tonic_prost_build::Config::new();
    config.enable_type_names().bytes(["."]).btree_map(["."]);
    config.skip_debug(redacted.iter().map(|(message, _)| format!(".{name}.{message}")));
    tonic_prost_build::configure()
        .build_client(has_services)
        .build_server(has_services)
        .compile_fds_with_config(compiler.file_descriptor_set(), config)?;

    let mut code = fs::File::options().append(true).open(out_dir.join(format!("{name}.rs")))?;
    for (message, fields) in *redacted {
        writeln!(code, "{}", redacted_debug(message, fields))?;
    }
    for (enumeration, prefix) in *short_named {
        writeln!(code, "{}", short_names(enumeration, prefix))?;
    }
    Ok(())
}

fn redacted_debug(message: &str, fields: &[&str]) -> String {
    let fields: String = fields.iter().map(|it| format!(".field({it:?}, &self.{it})")).collect();
    format!(
        "impl std::fmt::Debug for {message} {{
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {{
                f.debug_struct({message:?}){fields}.finish_non_exhaustive()
            }}
        }}"
    )
}

/// Errors and people name a value without its enum's prefix.
fn short_names(enumeration: &str, prefix: &str) -> String {
    format!(
        "impl {enumeration} {{
            /// This value's name without `{prefix}`.
            pub fn short_name(self) -> &'static str {{
                self.as_str_name().trim_start_matches({prefix:?})
            }}

            /// The inverse of [`short_name`](Self::short_name).
            pub fn from_short_name(name: &str) -> Option<Self> {{
                Self::from_str_name(&[{prefix:?}, name].concat())
            }}
        }}"
    )
}
