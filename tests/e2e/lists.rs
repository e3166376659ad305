//! Each filter of a list has an index of its own, and all must give what the whole list has.

use leasehold_client::v1::{EventFilter, ListEventsRequest};
use serde_json::Value;

use crate::cleanup::{LONG_COOLDOWN, failed_cleanup};
use crate::harness::{Deployment, until};

/// A flag, and the field that it filters by with the value that it wants.
type Filter<'a> = (&'a str, &'a str, &'a str);

/// All the items of a list, `size` at a time.
async fn paged(deployment: &Deployment, list: &str, items: &str, size: usize) -> Vec<Value> {
    let (mut all, mut from) = (Vec::new(), String::new());
    loop {
        let page = deployment.json(&format!("{list} --limit {size} {from}")).await;
        all.extend(page[items].as_array().into_iter().flatten().cloned());
        let Some(token) = page["nextPageToken"].as_str() else { return all };
        from = format!("--page-token {token}");
    }
}

/// Tries each filter, and each pair of them.
async fn check(deployment: &Deployment, list: &str, items: &str, filters: &[Filter<'_>]) {
    let whole = paged(deployment, list, items, 1000).await;
    for (n, first) in filters.iter().enumerate() {
        for second in &filters[n..] {
            let has = |item: &Value, (_, field, value): &Filter| {
                item.pointer(field) == Some(&(*value).into())
            };
            let wanted: Vec<_> =
                whole.iter().filter(|it| has(it, first) && has(it, second)).cloned().collect();
            let flags = if first == second {
                assert!(
                    !wanted.is_empty() && wanted.len() < whole.len(),
                    "{first:?} tells nothing"
                );
                first.0.to_owned()
            } else {
                format!("{} {}", first.0, second.0)
            };
            let size = wanted.len() / 3 + 1;
            assert_eq!(
                paged(deployment, &format!("{list} {flags}"), items, size).await,
                wanted,
                "{list} {flags}"
            );
        }
    }
}

#[tokio::test]
async fn every_filter_and_pair_of_filters_pages_through_just_what_matches() {
    let deployment = Deployment::with(LONG_COOLDOWN).await;
    let (sim, _other) = (deployment.simulated("sim").await, deployment.simulated("other").await);
    for name in ["sim", "other"] {
        deployment.ok(&format!("env create {name} --provider sim --tenant b")).await;
    }
    for n in 0..30 {
        let (tenant, environment) = (["default", "b"][n % 2], ["sim", "sim", "other"][n % 3]);
        let flags = format!(
            "--holder h{} --label x={} --label y={} --reuse-key k{}",
            n % 5,
            n % 4,
            n % 7,
            n / 3
        );
        let id = deployment
            .cli(&format!("lease acquire {environment} --tenant {tenant} {flags}"))
            .await
            .stdout;
        if n % 5 < 2 && !id.is_empty() {
            deployment.ok(&format!("lease release {id} --wait {}", ["", "--keep"][n % 5])).await;
        }
    }
    let pending = failed_cleanup(&deployment, &sim, "sim").await;

    let scope = [("--tenant b", "/tenant", "b"), ("--env other", "/environment", "other")];
    let of_leases = [
        ("--holder h2", "/holder", "h2"),
        ("--label x=1", "/labels/x", "1"),
        ("--label y=3", "/labels/y", "3"),
    ];
    for list in ["lease list", "lease list --all"] {
        check(&deployment, list, "leases", &[&scope[..], &of_leases].concat()).await;
    }
    let of_sandboxes = [
        ("--provider sim", "/provider", "sim"),
        ("--reuse-key k2", "/reuseKey", "k2"),
        ("--state idle", "/state", "RESOURCE_STATE_IDLE"),
    ];
    check(&deployment, "sandbox list", "sandboxes", &[&scope[..], &of_sandboxes].concat()).await;
    let (lease, sandbox) =
        (format!("--lease {}", pending.id), format!("--sandbox {}", pending.sandbox_id));
    let of_events = [
        ("--type lease_ended", "/type", "lease_ended"),
        (&*lease, "/leaseId", &*pending.id),
        (&*sandbox, "/resourceId", &*pending.sandbox_id),
    ];
    check(&deployment, "events", "events", &[&scope[..], &of_events].concat()).await;
    check(
        &deployment,
        "events",
        "events",
        &[("--type provider_created", "/type", "provider_created")],
    )
    .await;
}

#[tokio::test]
async fn a_search_by_time_finds_an_event_that_was_begun_before_a_mark_and_committed_after() {
    let deployment = Deployment::start().await;
    let (mut late, mut database) = (deployment.database().await, deployment.database().await);
    let write = "BEGIN; INSERT INTO new_events (type, actor) VALUES ('late', 'test')";
    sqlx::raw_sql(write).execute(&mut late).await.unwrap();
    deployment.set_secret("early", "x").await;
    deployment.ok("events").await;
    let is_marked = "SELECT position = (SELECT max(position) FROM event_marks) FROM event_head";
    until("the log is marked", async || {
        sqlx::query_scalar(is_marked).fetch_one(&mut database).await.unwrap()
    })
    .await;
    sqlx::raw_sql("COMMIT").execute(&mut late).await.unwrap();

    let start_time = deployment.events("late").await[0].create_time;
    let filter = Some(EventFilter { start_time, ..Default::default() });
    let request = ListEventsRequest { filter, ..Default::default() };
    let found = deployment.client.events().list_events(request).await.unwrap().into_inner().events;
    assert_eq!(Vec::from_iter(found.iter().map(|it| &it.r#type)), ["late", "secret_set"]);
}
