//! Staying inside Daytona's rate limits, and obeying it when it says that one is reached.

use std::time::{Duration, Instant, SystemTime};

use futures::future::try_join_all;
use leasehold_proto::provider::v1::CreateRequest;
use leasehold_proto::provider::v1::ErrorReason::{TooLate, Transient};
use tonic_types::StatusExt;

use super::fake::Effect;
use super::rig::{Rig, fails};
use crate::harness::until;

const CREATE: &str = "POST /api/sandbox";
const READ: &str = "GET /api/sandbox/*";
const HEADER: &str = "retry-after-sandbox-create";

#[tokio::test]
async fn a_suffixed_retry_after_holds_back_its_bucket_and_no_other() {
    let rig = Rig::start().await;
    rig.fake.on(CREATE, 1, Effect::Limit(HEADER, 1));
    let sandbox = rig.create().await;
    let times: Vec<_> = rig
        .fake
        .world()
        .traffic
        .iter()
        .filter(|it| it.call.matches(CREATE))
        .map(|it| it.at)
        .collect();
    assert!(times[1] - times[0] >= Duration::from_secs(1));

    // The wait must not carry a create past its time.
    let (not_after, sent) =
        (SystemTime::now() + Duration::from_millis(900), rig.fake.count(CREATE));
    rig.fake.on(CREATE, 1, Effect::Limit(HEADER, 1));
    let hurried = CreateRequest { not_after: Some(not_after.into()), ..rig.create_request() };
    fails(rig.create_with(hurried).await, TooLate, "not_after");
    assert!(rig.fake.count(CREATE) <= sent + 1);

    let sent = rig.fake.count(CREATE);
    rig.fake.world().forget_faults();
    rig.fake.on(CREATE, 1, Effect::Limit(HEADER, 600));
    for _ in 0..2 {
        let status = fails(rig.create_with(rig.create_request()).await, Transient, "rate limit");
        assert!(
            status.get_details_retry_info().unwrap().retry_delay > Some(Duration::from_secs(500))
        );
    }
    assert_eq!(rig.fake.count(CREATE), sent + 1);
    rig.destroy(&sandbox).await;
}

#[tokio::test]
async fn waiting_for_500_sandboxes_stays_inside_the_lowest_tier() {
    const SANDBOXES: usize = 500;
    let rig = Rig::start().await;
    rig.fake.world().is_held = true;
    let sandboxes: Vec<_> = (0..SANDBOXES).map(|_| rig.plant()).collect();
    let began = Instant::now();
    let let_them_start = async {
        until("many were polled", async || rig.fake.count(READ) >= SANDBOXES + 200).await;
        rig.fake.world().is_held = false;
    };
    let starts = try_join_all(sandboxes.iter().map(|it| rig.make_run(it)));
    tokio::join!(starts, let_them_start).0.unwrap();

    // After one read each, the polls must fit 6,000 a minute and a second's burst. The tier allows
    // 10,000, so the rest is left for other work.
    let (polls, took) = (rig.fake.count(READ) - SANDBOXES, began.elapsed());
    assert!(polls as f64 <= 101.0 + 100.0 * took.as_secs_f64(), "{polls} polls in {took:?}");
    assert_eq!(rig.fake.count("GET /api/api-keys/current"), 2);
}
