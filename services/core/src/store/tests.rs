//! The store alone, on a real Postgres. How statements are planned is tested in `tests/e2e/plans`.

use std::sync::Arc;
use std::time::Duration;

use leasehold_postgres::Postgres;
use sqlx::{Connection, Executor, PgConnection};

use super::claims::{Claimed, Created, Queue, RecordedCall};
use super::environments::{Environment, Prices, Spec, Validation};
use super::lease_ends::{Cleaner, Demand, Disposition, LeaseEnd, Selection};
use super::leases::{EndingLease, Lease};
use super::paging::Page;
use super::placement::{NewLease, Placed, Placement, Reuse};
use super::providers::Provider;
use super::resources::Resource;
use super::revisions::NewRevision;
use super::sourcing::{Kept, SandboxPlan};
use super::templates::{NewTemplate, Purpose};
use super::*;
use crate::states::ResourceState::*;
use crate::states::{EndReason, KeepMode, Origin};

const HOUR: Duration = Duration::from_hours(1);

struct Fixture {
    store: Store,
    environment: Arc<Environment>,
    cleaner: Arc<Collector>,
    postgres: Postgres,
}

/// Takes every cleanup of one account.
struct Collector(crate::ids::AccountId, parking_lot::Mutex<Vec<Claimed>>);

impl Cleaner for Collector {
    fn demand(&self, _: usize) -> Demand {
        Demand { accounts: vec![self.0], claim_ttl: HOUR }
    }

    fn start(self: Arc<Self>, rows: Vec<Claimed>) {
        self.1.lock().extend(rows);
    }
}

fn revision(spec: Spec, validation: Validation) -> NewRevision {
    let spec = Spec { provider: "p".into(), ..spec };
    NewRevision { number: 1, generation: 1, account_id: None, spec, validation }
}

fn keyed(key: &str) -> NewLease {
    NewLease { reuse_key: Some(key.into()), ..NewLease::default() }
}

fn ending(sandbox: Disposition) -> impl Fn(&EndingLease) -> LeaseEnd<'static> {
    let reason = EndReason::Released;
    move |_| LeaseEnd { actor: "test", reason, detail: None, error: None, sandbox }
}

impl Fixture {
    async fn new(max_sandboxes: Option<i32>) -> Self {
        let postgres = Postgres::throwaway().await.unwrap();
        let database = Database::from_url(postgres.url(), false).unwrap();
        let store = Store::open(&database, 8).await.unwrap();
        let provider = Provider { endpoints: vec!["a".into()], ..Provider::named("p".into()) };
        store.insert_provider("test", provider).await.unwrap();
        let spec = Spec { max_sandboxes, keep_duration: HOUR, ..Spec::default() };
        let revision = revision(spec, Validation::default());
        let environment = store.insert_environment("test", "t", "e", &revision).await.unwrap();
        let cleaner = Collector(environment.revision.account_id, Default::default()).into();
        Self { store, environment: environment.into(), cleaner, postgres }
    }

    async fn place(
        &self,
        lease: NewLease,
        reuse: fn(&Kept, &Placement) -> Reuse,
    ) -> Result<Placed> {
        self.store.place_lease(self.placement(lease, reuse)).await
    }

    fn placement(&self, lease: NewLease, reuse: fn(&Kept, &Placement) -> Reuse) -> Placement {
        let plan = SandboxPlan {
            environment: self.environment.clone(),
            recipe: Default::default(),
            fits_pool: true,
            lifetime: 24 * HOUR,
            margin: HOUR,
            max_use_without_key: HOUR,
            keep_alive_interval: Some(HOUR),
            settle_window: HOUR,
            acquire_timeout: HOUR,
            claim_ttl: HOUR,
        };
        let (id, actor, ttl, needed) = (LeaseId::generate(), "test".into(), HOUR, HOUR);
        Placement {
            id,
            actor,
            trace_parent: None,
            plan,
            lease,
            ttl,
            needed,
            position: super::UNQUEUED,
            reuse,
        }
    }

    async fn creating(&self, lease: NewLease) -> Claimed {
        let Ok(Placed::Lease(placed)) = self.place(lease, |_, _| Reuse::Leave).await else {
            panic!()
        };
        placed.1.unwrap()
    }

    async fn activate(&self, row: &Claimed) -> Option<Lease> {
        let (handle, work_dir, shell) = ("handle".into(), "/work".into(), "sh".into());
        let created = Created { handle, work_dir, shell, hard_deadline: None, usable_until: None };
        self.store.activate_lease(row, Some(&created)).await.unwrap()
    }

    async fn active(&self, lease: NewLease) -> Lease {
        self.activate(&self.creating(lease).await).await.unwrap()
    }

    async fn end(&self, lease: &Lease, sandbox: Disposition) -> Resource {
        let selection = Selection::Ids { ids: &[lease.id], tenant: None };
        assert_eq!(self.store.end_leases(selection, ending(sandbox)).await.unwrap().len(), 1);
        self.row(lease.sandbox_id).await
    }

    async fn release(&self, lease: &Lease) -> Option<Lease> {
        self.store.release_and_clean_up("test", None, lease.id, self.cleaner.clone()).await.unwrap()
    }

    async fn row(&self, id: ResourceId) -> Resource {
        self.store.resource(id).await.unwrap().unwrap()
    }

    async fn claim(&self, queue: Queue) -> Vec<Claimed> {
        self.store.claim_due(queue, self.environment.revision.account_id, 10, HOUR).await.unwrap()
    }
}

#[tokio::test]
async fn every_field_of_a_revision_comes_back_as_it_was_written() {
    let Fixture { store, postgres: _running, .. } = Fixture::new(None).await;
    for name in ["one", "two"] {
        store.insert_secret_version("test", "t", name, b"sealed", false).await.unwrap();
    }
    let spec = Spec {
        provider: "p".into(),
        config: serde_json::from_str(r#"{"cpu": 2}"#).unwrap(),
        secrets: [("a".into(), "one".into())].into(),
        secret_env: [("B".into(), "two".into())].into(),
        default_ttl: HOUR,
        max_ttl: 2 * HOUR,
        keep_duration: 72 * HOUR,
        max_sandboxes: Some(4),
        warm_pool_size: 5,
        template_id: None,
        protected: true,
        settings: serde_json::from_str(r#"{"memory": "1GiB", "egress": "a.org:443"}"#).unwrap(),
        env: [("C".into(), "plain".into())].into(),
        allowed_images: vec!["python:*".parse().unwrap()],
        template_environments: vec!["other".into()],
        max_snapshots: 7,
        max_snapshot_ttl: 8 * HOUR,
        sleep_after: Some(9 * HOUR),
        prices: Prices { sandbox: 0.1, cpu: 0.2, gib: 0.3 },
    };
    let validation = Validation {
        account: Some("account".into()),
        pinned_secrets: vec![6],
        withheld_capabilities: vec!["STOP".into()],
        keep_alive_interval: 7 * HOUR,
    };
    let new = NewRevision { number: 8, generation: 9, ..revision(spec, validation) };
    store.insert_environment("test", "t", "full", &new).await.unwrap();

    let read = store.environment("t", "full").await.unwrap().revision.clone();
    assert_eq!((read.number, read.generation), (8, 9));
    assert_eq!((read.spec, read.validation), (new.spec, new.validation));
    let user = Dependent::Environment { tenant: "t".into(), name: "full".into() };
    let refusal = store.delete_secret("test", "t", "two").await;
    assert_eq!(refusal, Err(Error::InUse { kind: "secret", name: "two".into(), by: user }));
}

#[tokio::test]
async fn no_write_under_a_lost_claim_changes_anything() {
    let it = Fixture::new(None).await;
    let (store, lost) = (&it.store, it.creating(NewLease::default()).await);
    store.extend_claims(&[lost.claim()], Duration::ZERO).await.unwrap();
    let taken = it.claim(Queue::Provision).await.pop().unwrap();
    let before = it.row(lost.id).await.version;

    let writes = [
        store.clear_call(&lost).await,
        store.postpone(&lost, HOUR, 1, None).await,
        store.undo_claim(&lost).await,
        store.set_handle(&lost, "other").await,
        store.finish_keep_alive(&lost).await,
        store.finish_parking(&lost, KeepMode::Stopped, "").await,
        store.finish_capture(&lost).await,
        store.send_claimed_to_cleanup(&lost, "", None).await,
        store.finish_attempt(&lost, None).await,
        store.fail_attempt(&lost, "", HOUR, true).await,
        store.pause_attempt(&lost, HOUR).await,
        store.confirm_gone(&lost).await,
    ];
    assert!(writes.iter().all(|it| *it == Ok(Written::Stale)), "{writes:?}");
    for call in [RecordedCall::Create, RecordedCall::Stop] {
        assert_eq!(store.record_call(&lost, call, HOUR, HOUR).await, Ok(None));
    }
    store.extend_claims(&[lost.claim()], HOUR).await.unwrap();
    let ended = store.end_leases(Selection::Claimed(lost.claim()), ending(Disposition::CleanUp));
    assert!(ended.await.unwrap().is_empty());
    assert_eq!(it.row(lost.id).await.version, before);

    // Also when both claims are in one batch.
    let (by_taken, by_lost) = tokio::join!(it.activate(&taken), it.activate(&lost));
    assert!(by_taken.is_some() && by_lost.is_none());
}

#[tokio::test]
async fn an_ended_leases_sandbox_is_due_in_the_queue_that_fits_its_disposition() {
    let it = Fixture::new(None).await;
    let table = [
        (Disposition::CleanUp, PendingCleanup, Some(Queue::Cleanup), Some(0)),
        (Disposition::Park(KeepMode::Stopped), Parking, Some(Queue::Provision), Some(0)),
        (Disposition::Keep(KeepMode::Running), Idle, Some(Queue::KeepAlive), Some(0)),
        (Disposition::Keep(KeepMode::Stopped), Idle, None, None),
    ];
    for (disposition, state, due_queue, due_in_hours) in table {
        let row = it.end(&it.active(keyed(&format!("{disposition:?}"))).await, disposition).await;
        let due_in = row.due_at.map(|due| (due - row.state_changed_at).whole_hours());
        assert_eq!((row.state, due_in), (state, due_in_hours), "{disposition:?}");
        let lanes = it.store.due_lanes().await.unwrap();
        assert_eq!(lanes.first().map(|lane| lane.0), due_queue, "{disposition:?}");
        for queue in [Queue::Cleanup, Queue::Provision, Queue::KeepAlive] {
            assert_eq!(it.claim(queue).await.len(), usize::from(due_queue == Some(queue)));
        }
    }
}

#[tokio::test]
async fn a_sandbox_is_not_claimed_for_cleanup_while_a_template_is_made_from_it() {
    let it = Fixture::new(None).await;
    let lease = it.active(NewLease::default()).await;
    let new = NewTemplate { label: String::new(), timeout: HOUR, purpose: Purpose::Environment };
    let template = it.store.place_template("test", &lease, &new, HOUR).await.unwrap();
    assert!(it.end(&lease, Disposition::CleanUp).await.has_dependent);
    assert!(it.claim(Queue::Cleanup).await.is_empty());

    it.store.finish_capture(&template.unwrap()).await.unwrap();
    let claimed = it.claim(Queue::Cleanup).await.pop().unwrap();
    assert_eq!(it.store.finish_attempt(&claimed, None).await, Ok(Written::Applied));
    assert_eq!(it.row(lease.sandbox_id).await.state, Destroyed);
    assert_eq!(it.store.attempts(lease.sandbox_id).await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_release_waits_for_its_locked_row_and_holds_up_no_other() {
    let it = Fixture::new(None).await;
    let (locked, free) = (it.active(keyed("a")).await, it.active(keyed("b")).await);
    let mut other = PgConnection::connect(it.postgres.url()).await.unwrap();
    other.execute("BEGIN; SELECT FROM leases WHERE reuse_key = 'a' FOR UPDATE").await.unwrap();
    let release = async |lease: &Lease| it.release(lease).await;
    let (first, second) = tokio::join!(release(&locked), async {
        let second = release(&free).await;
        let waits = "SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted)";
        while !sqlx::query_scalar::<_, bool>(waits).fetch_one(&mut other).await.unwrap() {}
        other.execute("COMMIT").await.unwrap();
        second
    });
    assert!(first.is_some() && second.is_some());
    assert!(release(&locked).await.is_none());
}

#[tokio::test]
async fn a_release_claims_its_cleanup_unless_a_create_may_land_or_a_template_is_being_made() {
    let it = Fixture::new(None).await;
    let (plain, source) = (it.active(keyed("a")).await, it.active(keyed("b")).await);
    let new = NewTemplate { label: String::new(), timeout: HOUR, purpose: Purpose::Environment };
    it.store.place_template("test", &source, &new, HOUR).await.unwrap();
    let creating = it.creating(keyed("c")).await;
    let acquiring = it.store.lease(creating.lease_id.unwrap()).await.unwrap().unwrap();
    for lease in [&plain, &source, &acquiring] {
        it.release(lease).await.unwrap();
    }
    let [claimed] = it.cleaner.1.lock().clone().try_into().unwrap();
    assert_eq!(
        Vec::from_iter(it.claim(Queue::Cleanup).await.iter().map(|it| it.id)),
        [creating.id]
    );
    assert_eq!(it.store.finish_attempt(&claimed, None).await, Ok(Written::Applied));
    assert_eq!(it.store.attempts(plain.sandbox_id).await.unwrap()[0].number, 1);
}

#[tokio::test]
async fn renewals_of_one_lease_at_once_each_get_their_own_answer() {
    let it = Fixture::new(None).await;
    let id = it.active(NewLease::default()).await.id;
    let asked = [("t", 1), ("other", 2), ("t", 3), ("other", 3)];
    let renew = async |(tenant, minutes)| {
        let renewed =
            it.store.renew_lease(Some(tenant), id, Some(Duration::from_mins(minutes))).await;
        renewed.unwrap().map(|lease| lease.ttl.as_secs() / 60)
    };
    assert_eq!(futures::future::join_all(asked.map(renew)).await, [Some(1), None, Some(3), None]);
}

#[tokio::test]
async fn a_renewal_that_gets_no_answer_is_sent_again_before_other_statements_would_give_up() {
    let it = Fixture::new(None).await;
    let id = it.active(NewLease::default()).await.id;
    let mut other = PgConnection::connect(it.postgres.url()).await.unwrap();
    let stall_the_first = "SELECT pg_advisory_lock(1);
        CREATE SEQUENCE tries;
        CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN PERFORM pg_advisory_xact_lock(nextval('tries')); RETURN NULL; END $$;
        CREATE TRIGGER stall BEFORE UPDATE ON leases EXECUTE FUNCTION stall()";
    other.execute(stall_the_first).await.unwrap();

    let renewal = it.store.renew_lease(None, id, Some(2 * HOUR));
    let renewed = connections::with_timeout(renewal).await.unwrap();
    assert_eq!(renewed.unwrap().ttl, 2 * HOUR);
    let stalled = "SELECT FROM pg_locks WHERE objid = 1 AND NOT granted";
    assert_eq!(other.fetch_all(stalled).await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_placement_that_has_waited_long_for_its_environment_adds_no_lease() {
    let it = Fixture::new(None).await;
    let mut other = PgConnection::connect(it.postgres.url()).await.unwrap();
    other.execute("BEGIN; SELECT FROM environments FOR UPDATE").await.unwrap();
    let placements = [it.placement(NewLease::default(), |_, _| Reuse::Leave)];
    let (late, ()) = tokio::join!(it.store.place_children(&placements), async {
        let waited =
            "SELECT FROM pg_locks WHERE waitstart < clock_timestamp() - interval '5 seconds'";
        while other.fetch_all(waited).await.unwrap().is_empty() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        other.execute("COMMIT").await.unwrap();
    });
    assert!(late.unwrap().is_none());
    assert!(other.fetch_all("SELECT FROM leases").await.unwrap().is_empty());
    assert!(it.store.place_children(&placements).await.unwrap().is_some());
}

#[tokio::test]
async fn placements_at_once_fill_a_quota_exactly_and_use_a_request_id_once() {
    let it = Fixture::new(Some(3)).await;
    let place = async |request_id: Option<&str>| {
        let lease = NewLease { request_id: request_id.map(Into::into), ..NewLease::default() };
        it.place(lease, |_, _| Reuse::Leave).await
    };
    let placed = |all: &[_]| all.iter().filter(|it| matches!(it, Ok(Placed::Lease(_)))).count();
    let repeats = futures::future::join_all((0..5).map(|_| place(Some("same")))).await;
    assert!(placed(&repeats) == 1 && repeats.iter().all(Result::is_ok), "{repeats:?}");
    let others = futures::future::join_all((0..5).map(|_| place(None))).await;
    assert_eq!(placed(&others), 2);
    assert_eq!(others.iter().filter(|it| matches!(it, Err(Error::QuotaExceeded(_)))).count(), 3);
}

#[tokio::test]
async fn a_kept_sandbox_stays_kept_unless_the_new_lease_is_placed() {
    let it = Fixture::new(Some(1)).await;
    let kept = it.end(&it.active(keyed("a")).await, Disposition::Keep(KeepMode::Stopped)).await;
    assert!(matches!(it.place(keyed("a"), |_, _| Reuse::Leave).await, Ok(Placed::KeyTaken(_))));
    let replaced = it.place(keyed("a"), |_, _| Reuse::Replace("old")).await;
    assert!(matches!(replaced, Err(Error::QuotaExceeded(_))), "{replaced:?}");
    assert_eq!(it.row(kept.id).await.version, kept.version);

    let Ok(Placed::Lease(placed)) =
        it.place(keyed("a"), |_, _| Reuse::Resume(None, Default::default())).await
    else {
        panic!()
    };
    assert_eq!((placed.0.origin, placed.1.map(|row| row.id)), (Origin::Resumed, Some(kept.id)));
}

#[tokio::test]
async fn pages_hold_each_of_a_tenants_rows_once_newest_first() {
    let Fixture { store, postgres: _running, .. } = Fixture::new(None).await;
    for (tenant, name) in [("u", "a"), ("v", "b"), ("u", "c"), ("u", "d")] {
        let revision = revision(Spec::default(), Validation::default());
        store.insert_environment("test", tenant, name, &revision).await.unwrap();
        store.insert_secret_version("test", tenant, name, b"sealed", false).await.unwrap();
    }
    macro_rules! names {
        ($list:ident, $tenant:expr) => {{
            let (mut names, mut after) = (String::new(), None);
            loop {
                let page = store.$list($tenant.map(String::from), Page { size: 2, after });
                let page = page.await.unwrap();
                names.extend(page.items.iter().map(|it| &*it.name));
                let Some(last) = page.continues_after() else { break names };
                after = Some(last.id);
            }
        }};
    }
    assert_eq!([names!(list_environments, Some("u")), names!(list_secrets, Some("u"))], ["dca"; 2]);
    assert_eq!(names!(list_environments, None::<&str>), "dcbae");
    assert_eq!(names!(list_secrets, None::<&str>), "dcba");
}
