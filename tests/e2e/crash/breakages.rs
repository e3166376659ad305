//! Shows that the crash test can fail: each test breaks one rule with a database trigger, and expects
//! the violation to be reported.

use super::{Plan, violations};

async fn finds(breakage: &str, expected: &[&str]) {
    let breakage = format!(
        "CREATE FUNCTION breakage() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {breakage}; RETURN NEW; END $$;
        ALTER TABLE resources DROP CONSTRAINT used_sandboxes_never_join_a_pool;
        CREATE TRIGGER breakage BEFORE INSERT OR UPDATE ON resources FOR EACH ROW EXECUTE FUNCTION breakage()"
    );
    let plan = Plan { breakage: Some(breakage), leases: 1000, ..Plan::short(3) };
    let found = violations(plan).await;
    for expected in expected {
        let count = found.iter().filter(|it| it.starts_with(expected)).count();
        println!("{expected}: {count}");
        assert!(count > 0, "no `{expected}` among {found:#?}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "waits out a leak: see docs/guarantees.md"]
async fn forgetting_an_unanswered_create_leaks() {
    finds("NEW.create_settles_at := NULL", &["leaked"]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "one more crash test: see docs/guarantees.md"]
async fn ending_leases_early_destroys_their_sandboxes() {
    let breakage = "IF NEW.state = 'destroyed' THEN
        UPDATE leases SET expires_at = now(), max_expires_at = now() WHERE id = (
            SELECT id FROM leases WHERE state = 'active' ORDER BY random() LIMIT 1 FOR UPDATE SKIP LOCKED);
        END IF";
    finds(breakage, &["destroyed under a live lease", "an acknowledged lease was lost"]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "one more crash test: see docs/guarantees.md"]
async fn metering_that_begins_late_misses_usage() {
    let breakage = "IF TG_OP = 'INSERT' THEN NEW.metered_at := now() + interval '100 ms'; END IF";
    finds(breakage, &["usage has a gap", "usage misses a time"]).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "one more crash test: see docs/guarantees.md"]
async fn pooling_a_kept_sandbox_gives_it_to_a_stranger() {
    let breakage = "IF NEW.state = 'idle' AND OLD.state = 'leased' THEN
        NEW.lease_id := NULL; NEW.reuse_key := NULL; NEW.keep_mode := NULL; END IF";
    finds(breakage, &["a used sandbox reached another key or tenant"]).await;
}
