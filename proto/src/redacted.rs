//! `Debug` for the messages that hold secrets: it shows the fields listed here and no others.

#[cfg(any(feature = "api", feature = "provider"))]
macro_rules! debug_only {
    ($($message:ident { $($field:ident),* })*) => {$(
        impl std::fmt::Debug for $message {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($message))
                    $(.field(stringify!($field), &self.$field))*
                    .finish_non_exhaustive()
            }
        }
    )*};
}

#[cfg(feature = "api")]
mod api {
    use crate::v1::{
        Command, CreateKeyResponse, CreateProviderRequest, SetSecretRequest, SshAccess,
        UpdateProviderRequest,
    };

    debug_only! {
        Command { argv, cwd, secret_env, timeout }
        CreateKeyResponse { key }
        CreateProviderRequest { name, endpoints }
        SetSecretRequest { name, tenant }
        SshAccess { host, port, expire_time }
        UpdateProviderRequest { name, endpoints, update_mask }
    }
}

#[cfg(feature = "provider")]
mod provider {
    use crate::provider::v1::{ExecStart, Scope, SshAccess, ValidateConfigRequest};

    debug_only! {
        Scope { deployment_id, config, account }
        ValidateConfigRequest { config }
        ExecStart { scope, sandbox, argv, cwd, timeout, pty }
        SshAccess { host, port, expire_time }
    }
}
