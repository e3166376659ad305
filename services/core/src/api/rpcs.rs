//! Each RPC's policy, in one table. An RPC that has no row here is refused, and fails the test below.

use Class::*;
use Reads::*;

use crate::caller::{Grant, Scope};
use crate::states::Role::{self, Admin, Caller, Operator};

/// The RPC, the least role that may call it, and how `load` and `reads` bound it.
const POLICIES: &[(&str, Role, Class, Reads)] = &[
    ("EnvironmentService/GetEnvironment", Caller, Quick, Few),
    ("EnvironmentService/ListEnvironments", Caller, Quick, Many),
    ("EnvironmentService/CreateEnvironment", Admin, Long, Few),
    ("EnvironmentService/ValidateEnvironment", Admin, Long, Few),
    ("EnvironmentService/UpdateEnvironment", Admin, Long, Few),
    ("EnvironmentService/ProbeEnvironment", Admin, Long, Few),
    ("EnvironmentService/GetDeleteImpact", Admin, Quick, Many),
    ("EnvironmentService/DeleteEnvironment", Admin, Cleanup, Few),
    ("EventService/ListEvents", Admin, Quick, Many),
    ("EventService/FollowEvents", Admin, Data, Few),
    ("ExecService/Exec", Caller, Data, Few),
    ("ExecService/Run", Caller, Data, Few),
    ("ExecService/StartExec", Caller, Data, Few),
    ("ExecService/GetExec", Caller, Data, Few),
    ("ExecService/ListExecs", Caller, Data, Few),
    ("ExecService/SignalExec", Caller, Cleanup, Few),
    ("ExecService/WriteExec", Caller, Data, Few),
    ("ExecService/ResizeExec", Caller, Data, Few),
    ("ExecService/RemoveExec", Caller, Cleanup, Few),
    ("ExecService/AttachExec", Caller, Data, Few),
    ("FileService/SyncIn", Caller, Data, Few),
    ("FileService/SyncOut", Caller, Data, Few),
    ("FileService/Scan", Caller, Data, Few),
    ("FileService/ReadFile", Caller, Data, Few),
    ("FileService/WriteFile", Caller, Data, Few),
    ("FileService/DownloadFile", Caller, Data, Few),
    ("FileService/UploadFile", Caller, Data, Few),
    ("FileService/StatFile", Caller, Data, Few),
    ("FileService/ListFiles", Caller, Data, Few),
    ("FileService/MakeDirectory", Caller, Data, Few),
    ("FileService/MoveFile", Caller, Data, Few),
    ("FileService/RemoveFile", Caller, Data, Few),
    ("FileService/WatchFiles", Caller, Data, Few),
    ("FileService/CreateWatch", Caller, Data, Few),
    ("FileService/ReadWatch", Caller, Data, Few),
    ("FileService/RemoveWatch", Caller, Cleanup, Few),
    ("FileService/ReadPushRecord", Caller, Data, Few),
    ("KeyService/CreateKey", Operator, Quick, Few),
    ("KeyService/ListKeys", Operator, Quick, Many),
    ("KeyService/RevokeKey", Operator, Cleanup, Few),
    ("LeaseService/AcquireLease", Caller, Long, Few),
    ("LeaseService/ForkLease", Caller, Long, Few),
    ("LeaseService/ResumeLease", Caller, Long, Few),
    ("LeaseService/WaitLease", Caller, Long, Few),
    ("LeaseService/GetLease", Caller, Quick, Few),
    ("LeaseService/ListLeases", Caller, Quick, Many),
    ("LeaseService/RenewLease", Caller, Renewal, Few),
    ("LeaseService/ReleaseLease", Caller, Cleanup, Few),
    ("LeaseService/ReleaseHolderLeases", Caller, Cleanup, Few),
    ("LeaseService/GetAccess", Caller, Long, Few),
    ("PortService/ConnectPort", Caller, Data, Few),
    ("PortService/ListPorts", Caller, Data, Few),
    ("PortService/WaitPort", Caller, Data, Few),
    ("PortService/CreatePreview", Caller, Quick, Few),
    ("PortService/ListPreviews", Caller, Quick, Few),
    ("PortService/RevokePreviews", Caller, Cleanup, Few),
    ("ProviderService/ListProviders", Admin, Quick, Few),
    ("ProviderService/CreateProvider", Operator, Quick, Few),
    ("ProviderService/UpdateProvider", Operator, Quick, Few),
    ("ProviderService/DeleteProvider", Operator, Quick, Few),
    ("SandboxService/GetSandbox", Caller, Quick, Few),
    ("SandboxService/ListSandboxes", Caller, Quick, Many),
    ("SandboxService/DestroySandbox", Caller, Cleanup, Few),
    ("SandboxService/ListCleanups", Admin, Cleanup, Many),
    ("SandboxService/GetCleanup", Admin, Cleanup, Few),
    ("SandboxService/RetryCleanup", Admin, Cleanup, Few),
    ("SandboxService/AbandonCleanup", Operator, Cleanup, Few),
    ("SandboxService/AbandonAccount", Operator, Long, Few),
    ("SandboxService/RunInventory", Operator, Long, Few),
    ("SandboxService/ListOrphans", Operator, Quick, Many),
    ("SandboxService/DeclareCopy", Operator, Quick, Few),
    ("SecretService/SetSecret", Admin, Quick, Few),
    ("SecretService/UpdateSecret", Admin, Quick, Few),
    ("SecretService/ListSecrets", Admin, Quick, Many),
    ("SecretService/DeleteSecret", Admin, Quick, Few),
    ("SecretService/ReencryptSecrets", Operator, Long, Few),
    ("SessionService/CreateSignIn", Caller, Quick, Few),
    ("SessionService/SignIn", Caller, Quick, Few),
    ("SessionService/GetSession", Caller, Quick, Few),
    ("SessionService/EndSession", Caller, Cleanup, Few),
    ("ShareService/CreateShare", Caller, Quick, Few),
    ("ShareService/GetShare", Caller, Quick, Few),
    ("ShareService/ListShares", Caller, Quick, Many),
    ("ShareService/DeleteShare", Caller, Cleanup, Few),
    ("ShareService/OpenShare", Caller, Long, Few),
    ("StatusService/GetStatus", Admin, Cleanup, Few),
    ("TemplateService/GetTemplate", Caller, Quick, Few),
    ("TemplateService/ListTemplates", Caller, Quick, Many),
    ("TemplateService/CaptureTemplate", Caller, Long, Few),
    ("TemplateService/DeleteTemplate", Caller, Cleanup, Few),
    ("TenantService/ListTenants", Operator, Quick, Many),
    ("TenantService/SetTenantQuota", Operator, Quick, Few),
    ("UsageService/GetUsage", Admin, Quick, Many),
    ("UsageService/SetBudget", Admin, Quick, Many),
    ("UsageService/ListBudgets", Admin, Quick, Many),
    ("UsageService/DeleteBudget", Admin, Quick, Few),
];

#[derive(Clone, Copy)]
pub(super) struct Policy {
    pub(super) role: Role,
    pub(super) class: Class,
    pub(super) reads: Reads,
    rpc: &'static str,
}

/// Each class has limits of its own, so new work cannot crowd out the calls that keep or end a lease.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    /// A plain read or write: it needs Postgres, and at most a worker's description.
    /// `--request-timeout` bounds it.
    Quick,
    /// It waits for a provider, or does much work. It counts against `--max-streams`, and has no timeout.
    Long,
    /// It streams, or carries a command's output or files, so it can hold large buffers. It also counts
    /// as `Long`.
    Data,
    /// `--request-timeout` bounds it.
    Renewal,
    /// It ends something, or is what an operator needs in an incident.
    Cleanup,
}

/// Calls that read many rows queue for a share of the database's connections. One that waits for
/// workers is always `Few`, since it would hold its place meanwhile.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reads {
    Few,
    Many,
}

impl Policy {
    pub(super) fn of(path: &str) -> Option<Self> {
        let rpc = path.strip_prefix("/leasehold.v1.")?;
        let &(rpc, role, class, reads) = POLICIES.iter().find(|row| row.0 == rpc)?;
        Some(Self { role, class, reads, rpc })
    }

    /// Whether a token that stands in for a key can make the call.
    pub(super) fn admits(&self, scope: &Scope) -> bool {
        let (service, method) = self.rpc.split_once('/').unwrap_or_default();
        match scope {
            Scope::SignIn(_) => method == "SignIn",
            Scope::Share(..) if method == "OpenShare" => true,
            Scope::Preview(..) | Scope::Share(_, Grant::Ports) => method == "ConnectPort",
            Scope::Share(_, Grant::File(file)) => {
                method == if file.write { "UploadFile" } else { "DownloadFile" }
            }
            Scope::Share(_, Grant::Everything) => {
                matches!(service, "ExecService" | "FileService")
                    || matches!(method, "ConnectPort" | "ListPorts" | "WaitPort")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use prost_reflect::DescriptorPool;

    use super::*;

    #[test]
    fn every_rpc_has_exactly_one_policy_that_fits_it() {
        let pool = DescriptorPool::decode(leasehold_proto::v1::FILE_DESCRIPTOR_SET).unwrap();
        let methods: Vec<_> = pool.services().flat_map(|it| Vec::from_iter(it.methods())).collect();
        for method in &methods {
            let path = format!("/{}/{}", method.parent_service().full_name(), method.name());
            let policy = Policy::of(&path).unwrap_or_else(|| panic!("add {path} to POLICIES"));
            let streams = method.is_client_streaming() || method.is_server_streaming();
            assert!(!streams || policy.class == Data, "{path} streams, so its class is Data");
        }
        assert_eq!(POLICIES.len(), methods.len(), "a row is repeated, or names no RPC");
    }
}
