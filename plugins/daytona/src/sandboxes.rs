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
use crate::names::{handle, label, name, parse_handle};
use crate::policy::Policy;
use crate::wire::{Api, Labels, Phase, Sandbox, Toolbox};

/// Sandboxes share an id only if a create landed while another was being deleted.
const MAX_DUPLICATES: usize = 100;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// The sandboxes of one deployment in one account.
pub(crate) struct Sandboxes<'a> {
    pub(crate) account: Account,
    pub(crate) deployment: Uuid,
    pub(crate) policy: &'a Policy,
}

pub(crate) enum Lookup {
    /// A read has just returned it.
    Present(Sandbox),
    /// The listing has it, but a read does not find it.
    OnlyListed(Sandbox),
    Absent,
}

/// Whether a search by handle also accepts another sandbox with the same Leasehold id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Match {
    Exact,
    OrDuplicate,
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

    /// The core's id for a sandbox, if it belongs to this deployment and is not gone.
    fn id_of(&self, sandbox: &Sandbox) -> Option<Uuid> {
        let is_over = match sandbox.phase() {
            Phase::DeletedInError => sandbox.label(label::WRITTEN_OFF).is_some(),
            phase => phase == Phase::Gone,
        };
        let id = |name| Uuid::try_parse(sandbox.label(name)?).ok();
        id(label::SANDBOX).filter(|_| !is_over && id(label::DEPLOYMENT) == Some(self.deployment))
    }

    /// One read, by Daytona's id or by name. None does not prove that the sandbox is gone.
    pub(crate) async fn read(&self, id: Uuid, id_or_name: &str) -> Result<Option<Sandbox>> {
        Ok(self.api().sandbox(id_or_name).await?.filter(|it| self.id_of(it) == Some(id)))
    }

    pub(crate) async fn search(
        &self,
        id: Uuid,
        handle: Option<&str>,
        accepted: Match,
    ) -> Result<Lookup> {
        let (handle, name) = (handle.map(parse_handle).transpose()?, name(id));
        let key = handle.map_or(name.as_str(), |(_, key)| key);
        if let Some(found) = self.read(id, key).await? {
            return Ok(Lookup::Present(found));
        }
        let any_match = handle.is_none() || accepted == Match::OrDuplicate;
        let labels = self.labels(label::SANDBOX, id);
        let mut listed = self.api().sandboxes(&labels, MAX_DUPLICATES, None).await?.items;
        listed.retain(|it| self.id_of(it) == Some(id) && (any_match || it.id == key));

        let mut keys: Vec<_> = listed.iter().map(|it| it.id.as_str()).collect();
        keys.extend([key].into_iter().chain(any_match.then_some(name.as_str())));
        keys.dedup();
        for key in keys {
            if let Some(found) = self.read(id, key).await? {
                return Ok(Lookup::Present(found));
            }
        }
        if let Some((organization, _)) = handle {
            self.check_organization(organization).await?;
        }
        Ok(listed.pop().map_or(Lookup::Absent, Lookup::OnlyListed))
    }

    /// If the server does not report the key's organization, any listed sandbox shows it.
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
    pub(crate) async fn find(&self, sandbox: &Ref) -> Result<Sandbox> {
        self.find_by(sandbox.id, sandbox.handle.as_deref()).await
    }

    async fn find_by(&self, id: Uuid, handle: Option<&str>) -> Result<Sandbox> {
        match self.search(id, handle, Match::Exact).await? {
            Lookup::Present(found) => Ok(found),
            Lookup::OnlyListed(it) if it.phase() == Phase::DeletedInError => Ok(it),
            Lookup::OnlyListed(_) => Err(Error::transient(format!(
                "Daytona does not find sandbox {id}, but still lists it"
            ))),
            Lookup::Absent => Err(Error::not_found(format!("Daytona has no sandbox {id}"))),
        }
    }

    pub(crate) async fn find_running(&self, wanted: &Ref) -> Result<Sandbox> {
        match self.find(wanted).await? {
            found if found.phase() == Phase::Running => Ok(found),
            found => Err(Error::not_running(format!(
                "sandbox {} is not running; its state is `{}`",
                wanted.id,
                found.state()
            ))),
        }
    }

    /// Waits for the next poll, and rereads the sandbox.
    pub(crate) async fn poll(&self, poll: &mut Poll, sandbox: &Sandbox) -> Result<Sandbox> {
        poll.pause(self.api(), || format!("the sandbox is still `{}`", sandbox.state())).await?;
        let id = self.id_of(sandbox).ok_or_else(|| Error::not_found("the sandbox has gone"))?;
        self.find_by(id, Some(&handle(sandbox))).await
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

pub(crate) fn describe(id: Uuid, sandbox: &Sandbox) -> sdk::Sandbox {
    let (state, reason) = match (fatal_reason(sandbox), sandbox.phase()) {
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
pub(crate) fn fatal_reason(sandbox: &Sandbox) -> Option<String> {
    match sandbox.phase() {
        Phase::Failed | Phase::BuildFailed => Some(sandbox.reason()),
        Phase::Deleting | Phase::Gone => Some("Daytona is deleting it".into()),
        Phase::DeletedInError => Some(format!("Daytona failed to delete it: {}", sandbox.reason())),
        _ => None,
    }
}

/// The delays of one polling loop. They grow each time, and more so when many loops poll at once.
pub(crate) struct Poll {
    deadline: Instant,
    pause: Duration,
}

impl Poll {
    pub(crate) fn within(limit: Duration) -> Self {
        Self { deadline: Instant::now() + limit, pause: FIRST_PAUSE }
    }

    pub(crate) fn is_expired(&self) -> bool {
        Instant::now() >= self.deadline
    }

    /// On a timeout, `still` says what has not changed.
    pub(crate) async fn pause(&mut self, api: &Api, still: impl FnOnce() -> String) -> Result<()> {
        if self.is_expired() {
            return Err(Error::transient(format!("gave up waiting: {}", still())));
        }
        sleep(self.pause).await;
        self.pause = LONGEST_PAUSE.min(self.pause * 3 / 2);
        api.await_poll().await;
        Ok(())
    }
}
