//! The trait that a plugin implements, and what its calls answer.

use std::time::{Duration, SystemTime};

use schemars::JsonSchema;
use secrecy::SecretString;
use serde::Serialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;

use crate::{
    ArchiveInput, ArchiveOutput, Capability, Capture, Command, Create, Error, ExecInput,
    ExecOutput, Exit, Hash, NotAfter, PageRequest, Place, Ref, RelPath, Result, Rules,
    SandboxState, Scope, Secrets, TemplateState, Tree, Violation,
};

/// One kind of backend. Write each method as an `async fn`; `provider.proto` has its rules.
///
/// Implement the optional methods whose [`Capability`] you declare. When the caller goes away, the
/// future of its call is dropped, except for that of [`exec`](Self::exec).
#[allow(unused_variables)]
pub trait Provider: Send + Sync + 'static {
    /// What a tenant writes in an environment. Use `#[serde(deny_unknown_fields)]`, and give
    /// defaults with `#[serde(default)]`: the config is stored as it serializes.
    type Config: DeserializeOwned + Serialize + JsonSchema + Send + Sync;

    /// Says what this provider can do.
    fn describe(&self) -> Description;

    /// Checks a config that has the right shape, and may fill in the worker's defaults.
    fn validate_config(
        &self,
        config: &mut Self::Config,
        secrets: &Secrets,
    ) -> impl Future<Output = Result<Validation>> + Send;

    /// Creates a sandbox, and answers once it runs.
    fn create(
        &self,
        scope: Scope<Self::Config>,
        request: Create,
    ) -> impl Future<Output = Result<Sandbox>> + Send;

    /// Reports a sandbox of which any part is left.
    fn get(
        &self,
        scope: Scope<Self::Config>,
        sandbox: Ref,
    ) -> impl Future<Output = Result<Sandbox>> + Send;

    /// Removes a sandbox. One that does not exist is gone, not an error.
    fn destroy(
        &self,
        scope: Scope<Self::Config>,
        sandbox: Ref,
    ) -> impl Future<Output = Result<DestroyOutcome>> + Send;

    /// Says where a config points, if that can be known. This is asked before every call, which is
    /// refused if it names another account.
    fn account(
        &self,
        config: &Self::Config,
        secrets: &Secrets,
    ) -> impl Future<Output = Result<Option<String>>> + Send {
        async { Ok(None) }
    }

    /// Answers health checks. While this is false the core sends no work and counts no failures.
    fn is_serving(&self) -> impl Future<Output = bool> + Send {
        async { true }
    }

    /// Lists the deployment's sandboxes.
    fn list(
        &self,
        scope: Scope<Self::Config>,
        page: PageRequest,
    ) -> impl Future<Output = Result<Page<Sandbox>>> + Send {
        unsupported("list sandboxes")
    }

    /// Makes a sandbox run, and answers once it does.
    fn start(
        &self,
        scope: Scope<Self::Config>,
        sandbox: Ref,
    ) -> impl Future<Output = Result<Started>> + Send {
        unsupported("start sandboxes")
    }

    /// Ends a sandbox's processes and keeps its files.
    fn stop(
        &self,
        scope: Scope<Self::Config>,
        sandbox: Ref,
        not_after: NotAfter,
    ) -> impl Future<Output = Result<()>> + Send {
        unsupported("stop sandboxes")
    }

    /// Resets the backend's idle timer.
    fn keep_alive(
        &self,
        scope: Scope<Self::Config>,
        sandbox: Ref,
    ) -> impl Future<Output = Result<()>> + Send {
        unsupported("keep sandboxes alive")
    }

    /// Lets a person into a running sandbox by SSH, for `ttl`.
    fn get_access(
        &self,
        scope: Scope<Self::Config>,
        sandbox: Ref,
        ttl: Duration,
    ) -> impl Future<Output = Result<SshAccess>> + Send {
        unsupported("give access by SSH")
    }

    /// Runs a command: call [`ExecOutput::started`], relay input and output, and return the exit.
    ///
    /// This future always runs to its end, so that it can clean up. Kill the command and its
    /// descendants when its timeout passes, and when [`ExecOutput::disconnected`] completes.
    fn exec(
        &self,
        scope: Scope<Self::Config>,
        sandbox: Ref,
        command: Command,
        input: ExecInput,
        output: ExecOutput,
    ) -> impl Future<Output = Result<Exit>> + Send {
        unsupported("run commands")
    }

    /// Unpacks an archive, and changes nothing unless it arrives whole. Without this and the next
    /// two, the core does their work over [`exec`](Self::exec). If the sandbox's files are on this
    /// machine, [`DirectorySync`](crate::DirectorySync) does it all.
    fn sync_in(
        &self,
        scope: Scope<Self::Config>,
        place: Place,
        input: ArchiveInput,
    ) -> impl Future<Output = Result<()>> + Send {
        unsupported("unpack archives")
    }

    /// Sends `paths` and all below them as an archive, and returns its SHA-256.
    fn sync_out(
        &self,
        scope: Scope<Self::Config>,
        place: Place,
        paths: Vec<RelPath>,
        output: ArchiveOutput,
    ) -> impl Future<Output = Result<Hash>> + Send {
        unsupported("pack archives")
    }

    /// Lists and hashes all below a directory.
    fn scan(
        &self,
        scope: Scope<Self::Config>,
        place: Place,
        rules: Rules,
    ) -> impl Future<Output = Result<Tree>> + Send {
        unsupported("scan directories")
    }

    /// Begins to capture a sandbox's files as a template.
    fn capture_template(
        &self,
        scope: Scope<Self::Config>,
        request: Capture,
    ) -> impl Future<Output = Result<Template>> + Send {
        unsupported("capture templates")
    }

    /// As [`get`](Self::get), for a template.
    fn get_template(
        &self,
        scope: Scope<Self::Config>,
        template: Ref,
    ) -> impl Future<Output = Result<Template>> + Send {
        unsupported("keep templates")
    }

    /// As [`list`](Self::list), for templates.
    fn list_templates(
        &self,
        scope: Scope<Self::Config>,
        page: PageRequest,
    ) -> impl Future<Output = Result<Page<Template>>> + Send {
        unsupported("list templates")
    }

    /// As [`destroy`](Self::destroy), for a template.
    fn destroy_template(
        &self,
        scope: Scope<Self::Config>,
        template: Ref,
    ) -> impl Future<Output = Result<DestroyOutcome>> + Send {
        unsupported("destroy templates")
    }
}

async fn unsupported<T>(action: &str) -> Result<T> {
    Err(Error::unsupported(format!("this provider cannot {action}")))
}

/// What a provider can do.
#[derive(Clone, Debug, Default)]
pub struct Description {
    /// The kind of backend, such as `local`.
    pub name: String,
    /// The worker's own version.
    pub version: String,
    /// What it can do beyond the required calls.
    pub capabilities: Vec<Capability>,
    /// How long after its `not_after` a request can still take effect unseen. None is 30 minutes.
    pub settle_window: Option<Duration>,
    /// The furthest hard deadline that a create accepts.
    pub max_lifetime: Option<Duration>,
}

/// The verdict on a config. The default says that it is good.
#[derive(Clone, Debug, Default)]
pub struct Validation {
    /// What is wrong with it.
    pub violations: Vec<Violation>,
    /// Declared capabilities that this config or account lacks.
    pub withheld_capabilities: Vec<Capability>,
    /// How often a running sandbox needs a keep-alive. None is every minute.
    pub keep_alive_interval: Option<Duration>,
}

/// A sandbox as the backend has it.
#[derive(Clone, Debug, Default)]
pub struct Sandbox {
    /// The id that it was created with.
    pub id: Uuid,
    /// Whatever helps to find it again. It is stored in clear, and may be empty.
    pub handle: String,
    /// Its state now.
    pub state: SandboxState,
    /// The backend's reason for a recoverable or unrecoverable state.
    pub reason: String,
    /// The directory in which commands start. A create must set it.
    pub work_dir: String,
    /// The path of bash, or else of sh. A create must set it.
    pub shell: String,
    /// When the backend will end it by itself.
    pub hard_deadline: Option<SystemTime>,
}

/// A template as the backend has it.
#[derive(Clone, Debug, Default)]
pub struct Template {
    /// The id that it was captured with.
    pub id: Uuid,
    /// As [`Sandbox::handle`].
    pub handle: String,
    /// Its state now.
    pub state: TemplateState,
    /// The backend's reason for a failed state.
    pub reason: String,
}

/// What a destroy achieved.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DestroyOutcome {
    /// The backend confirmed that nothing is left.
    Gone,
    /// The backend is removing it. The core asks again later.
    InProgress,
    /// The call had no handle, and there is one match. The core stores this handle, and asks again
    /// with it at once.
    Found(String),
}

/// What `ssh -p PORT USER@HOST` needs.
#[derive(Clone, Debug)]
pub struct SshAccess {
    /// A host name or an IP address.
    pub host: String,
    /// Its port.
    pub port: u16,
    /// The user's name, which is the only credential.
    pub user: SecretString,
    /// When it stops letting new connections in.
    pub expire_time: SystemTime,
}

/// One page of a listing.
#[derive(Clone, Debug)]
pub struct Page<T> {
    /// What is on it.
    pub items: Vec<T>,
    /// What to ask for next, unless this page is the last.
    pub next_token: Option<String>,
}

/// How a sandbox came to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Started {
    /// It was running or stopped, and has lost nothing.
    Intact,
    /// It had failed, so recent writes may have been lost.
    Recovered,
}
