//! A stand-in for Daytona, on loopback. Its sandboxes are namespaces with real shells and real
//! files, and it has Daytona's awkward habits on purpose.
//!
//! `.ci/daytona` keeps it honest: it checks the recorded traffic against Daytona's OpenAPI files,
//! and drives it with Daytona's own SDK.

mod api;
mod files;
mod http;
mod machine;
mod server;
mod sessions;
mod terminals;
mod toolbox;
mod world;

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use parking_lot::{Mutex, MutexGuard};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

pub(super) use self::http::Effect;
use self::world::Shared;
pub(super) use self::world::{Capture, KEY, ORGANIZATION, RIGHTS, World};
use crate::harness::scratch;

/// A directory to which each fake writes its traffic.
const TRAFFIC: &str = "LEASEHOLD_TEST_TRAFFIC";

pub(super) struct Fake {
    pub(super) origin: String,
    world: Shared,
    _tasks: JoinSet<()>,
    pub(super) dir: TempDir,
}

impl Fake {
    pub(super) async fn start() -> Self {
        let (dir, listener) = (scratch(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let origin = format!("http://{}", listener.local_addr().unwrap());
        let world = Arc::new(Mutex::new(World::new(&origin, dir.path())));
        let routes = Router::new().fallback(server::handle).layer(DefaultBodyLimit::disable());
        let routes = routes.with_state(world.clone());
        let listener = axum::serve::ListenerExt::tap_io(listener, |it| _ = it.set_nodelay(true));

        let (mut tasks, clock) = (JoinSet::new(), world.clone());
        tasks.spawn(async move { axum::serve(listener, routes).await.unwrap() });
        tasks.spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_millis(20)).await;
                clock.lock().advance();
            }
        });
        Self { origin, world, _tasks: tasks, dir }
    }

    pub(super) fn url(&self) -> String {
        format!("{}/api", self.origin)
    }

    pub(super) fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock()
    }

    /// For the next `times` requests that match a route such as `POST /api/sandbox/*/start`.
    pub(super) fn on(&self, route: &'static str, times: usize, effect: Effect) {
        self.world().faults.push(http::Fault { route, times, effect });
    }

    /// The bodies of the requests so far that match a route.
    pub(super) fn requests(&self, route: &str) -> Vec<serde_json::Value> {
        let world = self.world();
        let matching = world.traffic.iter().filter(|it| it.call.matches(route));
        matching.map(|it| it.call.body.clone()).collect()
    }

    pub(super) fn count(&self, route: &str) -> usize {
        self.world().traffic.iter().filter(|it| it.call.matches(route)).count()
    }
}

impl Drop for Fake {
    fn drop(&mut self) {
        let mut world = self.world();
        world.sandboxes.drain(..).for_each(|mut sandbox| sandbox.erase());
        if let Some(dir) = std::env::var_os(TRAFFIC) {
            let file = tempfile::Builder::new().suffix(".jsonl").tempfile_in(dir).unwrap();
            let mut file = file.keep().unwrap().0;
            for exchange in &world.traffic {
                writeln!(file, "{}", serde_json::json!(exchange)).unwrap();
            }
        }
    }
}
