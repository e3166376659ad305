//! Finding one deployment's sandboxes, and deciding when one is really not there.
//!
//! No single answer proves that. A delete frees the name while the sandbox still runs, a listing
//! lags, and a read answers 404 also for a delete that failed, or when a check inside Daytona did.
//! So a sandbox is absent only if a read, then a listing, then another read all miss it.

use std::time::Duration;

use leasehold_sdk::{self as sdk, Error, Page, PageRequest, Ref, Result, SandboxState};
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use crate::accounts::Account;
use crate::policy::Policy;
use crate::wire::{Api, Labels, Phase, Sandbox, Toolbox};

/// Of sandboxes and snapshots alike.
pub(crate) const NAME_PREFIX: &str = "leasehold-";

pub(crate) mod label {
    pub(crate) const DEPLOYMENT: &str = "leasehold/deployment";
    pub(crate) const SANDBOX: &str = "leasehold/sandbox";
    pub(crate) const WORK_DIR: &str = "leasehold/work-dir";
    /// The template that it was last asked to capture.
    pub(crate) const CAPTURE: &str = "leasehold/capture";
    /// It had failed before it was deleted. Daytona then lists it just like a delete that failed.
    pub(crate) const WRITTEN_OFF: &str = "leasehold/written-off";
}

/// More than one sandbox has an id only if a create landed while another was being deleted.
const MAX_TWINS: usize = 100;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// The sandboxes of one deployment in one account.
pub(crate) struct Sandboxes<'a> {
    pub(crate) account: Account,
    pub(crate) deployment: Uuid,
    pub(crate) policy: &'a Policy,
}

/// A [`Ref`] that the worker can also make itself.
pub(crate) struct Wanted {
    pub(crate) id: Uuid,
    pub(crate) handle: Option<String>,
}

impl From<Ref> for Wanted {
    fn from(Ref { id, handle, .. }: Ref) -> Self {
        Self { id, handle }
    }
}

pub(crate) enum Presence {
    /// As a read has just shown it.
    Here(Sandbox),
    /// As the listing has it, although a read does not find it.
    OnlyListed(Sandbox),
    Absent,
}

/// Which sandboxes a search with a handle accepts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Match {
    Exact,
    OrTwin,
}

impl Sandboxes<'_> {
    pub(crate) fn api(&self) -> &Api {
        &self.account.api
    }

    /// The deployment's label, and one more.
    pub(crate) fn labels(&self, name: &str, id: Uuid) -> Labels {
        let pairs = [(label::DEPLOYMENT, self.deployment), (name, id)];
        pairs.map(|(name, id)| (name.into(), id.to_string())).into()
    }

    /// The id that the core knows a sandbox by, if it is of this deployment and anything is left.
    fn id_of(&self, sandbox: &Sandbox) -> Option<Uuid> {
        let is_over = match sandbox.phase() {
            Phase::DeletedInError => sandbox.label(label::WRITTEN_OFF).is_some(),
            phase => phase == Phase::Gone,
        };
        let id = |name| Uuid::try_parse(sandbox.label(name)?).ok();
        id(label::SANDBOX).filter(|_| !is_over && id(label::DEPLOYMENT) == Some(self.deployment))
    }

    /// One read, by Daytona's id or by name. None is weak evidence.
    pub(crate) async fn read(&self, id: Uuid, id_or_name: &str) -> Result<Option<Sandbox>> {
        Ok(self.api().sandbox(id_or_name).await?.filter(|it| self.id_of(it) == Some(id)))
    }

    pub(crate) async fn search(&self, wanted: &Wanted, accepted: Match) -> Result<Presence> {
        let handle = wanted.handle.as_deref().map(parse_handle).transpose()?;
        let (id, name) = (wanted.id, name(wanted.id));
        let key = handle.map_or(name.as_str(), |(_, key)| key);
        if let Some(found) = self.read(id, key).await? {
            return Ok(Presence::Here(found));
        }
        let takes_twins = handle.is_none() || accepted == Match::OrTwin;
        let labels = self.labels(label::SANDBOX, id);
        let mut listed = self.api().sandboxes(&labels, MAX_TWINS, None).await?.items;
        listed.retain(|it| self.id_of(it) == Some(id) && (takes_twins || it.id == key));

        let mut keys: Vec<_> = listed.iter().map(|it| it.id.as_str()).collect();
        keys.extend([key].into_iter().chain(takes_twins.then_some(name.as_str())));
        keys.dedup();
        for key in keys {
            if let Some(found) = self.read(id, key).await? {
                return Ok(Presence::Here(found));
            }
        }
        if let Some((organization, _)) = handle {
            self.check_organization(organization).await?;
        }
        Ok(listed.pop().map_or(Presence::Absent, Presence::OnlyListed))
    }

    /// Where the server does not say whose a key is, any sandbox that the key sees does.
    async fn check_organization(&self, expected: &str) -> Result<()> {
        let actual = match &self.account.organization {
            Some(known) => Some(known.clone()),
            None => (self.api().sandboxes(&Labels::new(), 1, None).await?.items.pop())
                .map(|any| any.organization_id),
        };
        match actual.filter(|actual| actual != expected) {
            Some(actual) => Err(Error::account_mismatch(format!(
                "the sandbox is in the organization {expected:?}, but the key is of {actual:?}"
            ))),
            None => Ok(()),
        }
    }

    /// The sandbox as it is now.
    pub(crate) async fn find(&self, wanted: &Wanted) -> Result<Sandbox> {
        let id = wanted.id;
        match self.search(wanted, Match::Exact).await? {
            Presence::Here(found) => Ok(found),
            Presence::OnlyListed(it) if it.phase() == Phase::DeletedInError => Ok(it),
            Presence::OnlyListed(_) => Err(Error::transient(format!(
                "Daytona does not find sandbox {id}, but still lists it"
            ))),
            Presence::Absent => Err(Error::not_found(format!("Daytona has no sandbox {id}"))),
        }
    }

    pub(crate) async fn find_running(&self, wanted: &Wanted) -> Result<Sandbox> {
        match self.find(wanted).await? {
            found if found.phase() == Phase::Running => Ok(found),
            found => Err(Error::not_running(format!(
                "sandbox {} is not running; its state is `{}`",
                wanted.id,
                found.state()
            ))),
        }
    }

    /// Waits for a turn, and reads the sandbox again.
    pub(crate) async fn poll(&self, poll: &mut Poll, sandbox: &Sandbox) -> Result<Sandbox> {
        poll.pause(self.api(), || format!("the sandbox is still `{}`", sandbox.state())).await?;
        let id = self.id_of(sandbox).ok_or_else(|| Error::not_found("the sandbox has gone"))?;
        self.find(&Wanted { id, handle: Some(handle(sandbox)) }).await
    }

    pub(crate) fn toolbox(&self, sandbox: &Sandbox) -> Result<Toolbox> {
        let given = sandbox.toolbox_proxy_url.as_deref().unwrap_or_default();
        Ok(self.api().toolbox(self.policy.toolbox(self.api().url(), given)?, &sandbox.id))
    }

    pub(crate) async fn list(&self, page: PageRequest) -> Result<Page<sdk::Sandbox>> {
        let labels = [(label::DEPLOYMENT.into(), self.deployment.to_string())].into();
        let page = self.api().sandboxes(&labels, page.size, page.token.as_deref()).await?;
        let items = page.items.iter().filter_map(|it| Some(describe(self.id_of(it)?, it)));
        Ok(Page::new(items.collect(), page.next_cursor.filter(|it| !it.is_empty())))
    }
}

pub(crate) fn name(id: Uuid) -> String {
    format!("{NAME_PREFIX}{id}")
}

pub(crate) fn handle(sandbox: &Sandbox) -> String {
    format!("{}/{}", sandbox.organization_id, sandbox.id)
}

/// The organization, and Daytona's id.
fn parse_handle(handle: &str) -> Result<(&str, &str)> {
    let parts = handle.split_once('/').filter(|(_, id)| !id.trim_matches('.').is_empty());
    parts.ok_or_else(|| Error::invalid_request(format!("{handle:?} is no handle of this worker's")))
}

pub(crate) fn describe(id: Uuid, sandbox: &Sandbox) -> sdk::Sandbox {
    let (state, reason) = match (cause_of_death(sandbox), sandbox.phase()) {
        (Some(cause), _) => (SandboxState::Unrecoverable, cause),
        (_, Phase::Recoverable) => (SandboxState::Recoverable, sandbox.reason()),
        (_, Phase::Running) => (SandboxState::Running, String::new()),
        (_, Phase::Stopped | Phase::Paused) => (SandboxState::Stopped, String::new()),
        _ => (SandboxState::InTransition, String::new()),
    };
    let mut described = sdk::Sandbox::new(id, state);
    described.handle = handle(sandbox);
    described.reason = reason;
    described.hard_deadline = sandbox.deadline();
    described
}

/// Why a sandbox will never run again, if it will not.
pub(crate) fn cause_of_death(sandbox: &Sandbox) -> Option<String> {
    match sandbox.phase() {
        Phase::Failed | Phase::BuildFailed => Some(sandbox.reason()),
        Phase::Deleting | Phase::Gone => Some("Daytona is deleting it".into()),
        Phase::DeletedInError => Some(format!("Daytona failed to delete it: {}", sandbox.reason())),
        _ => None,
    }
}

/// The pauses of one wait: longer each time, and longer still when many wait.
pub(crate) struct Poll {
    deadline: Instant,
    pause: Duration,
}

impl Poll {
    pub(crate) fn within(limit: Duration) -> Self {
        Self { deadline: Instant::now() + limit, pause: FIRST_PAUSE }
    }

    pub(crate) fn is_over(&self) -> bool {
        Instant::now() >= self.deadline
    }

    /// `still` says what has not changed, should the time be up.
    pub(crate) async fn pause(&mut self, api: &Api, still: impl FnOnce() -> String) -> Result<()> {
        if self.is_over() {
            return Err(Error::transient(format!("gave up waiting: {}", still())));
        }
        sleep(self.pause).await;
        self.pause = LONGEST_PAUSE.min(self.pause * 3 / 2);
        api.await_poll().await;
        Ok(())
    }
}
