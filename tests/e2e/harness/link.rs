//! A socket proxy that can fail as a load balancer does: it redirects, closes idle connections, or
//! drops all bytes.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use leasehold_postgres::Postgres;
use sqlx::postgres::PgConnectOptions;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

pub(crate) struct Link {
    route: Arc<Mutex<Route>>,
    _accepting: AbortOnDropHandle<()>,
}

#[derive(Clone)]
struct Route {
    to: PathBuf,
    idle_limit: Duration,
    cut: CancellationToken,
    silence: CancellationToken,
}

pub(crate) fn socket_of(postgres: &Postgres) -> PathBuf {
    let options: PgConnectOptions = postgres.url().parse().unwrap();
    options.get_socket().unwrap().join(format!(".s.PGSQL.{}", options.get_port()))
}

impl Link {
    pub(crate) fn new(listen: &Path, to: PathBuf, idle_limit: Duration) -> Self {
        let (cut, silence) = Default::default();
        let route = Arc::new(Mutex::new(Route { to, idle_limit, cut, silence }));
        let (listener, shared) = (UnixListener::bind(listen).unwrap(), route.clone());
        let accepting = tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                let route = shared.lock().unwrap().clone();
                tokio::spawn(route.cut.clone().run_until_cancelled_owned(route.carry(near)));
            }
        });
        Self { route, _accepting: AbortOnDropHandle::new(accepting) }
    }

    /// A link to Postgres that any user can open, for programs that drop root and cannot reach its
    /// own socket.
    pub(crate) fn for_any_user(postgres: &Postgres) -> (TempDir, Self) {
        let (dir, far) = (super::scratch(), socket_of(postgres));
        let near = dir.path().join(far.file_name().unwrap());
        let link = Self::new(&near, far, Duration::MAX);
        for (path, mode) in [(dir.path(), 0o1777), (&near, 0o666)] {
            std::fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
        }
        (dir, link)
    }

    /// Only new connections go there.
    pub(crate) fn redirect(&self, to: PathBuf) {
        self.route.lock().unwrap().to = to;
    }

    /// Closes the connections that are open.
    pub(crate) fn cut(&self) {
        std::mem::take(&mut self.route.lock().unwrap().cut).cancel();
    }

    /// Keeps the open connections open, but stops forwarding their bytes.
    pub(crate) fn silence(&self) {
        std::mem::take(&mut self.route.lock().unwrap().silence).cancel();
    }
}

impl Route {
    async fn carry(self, mut near: UnixStream) -> Option<()> {
        let mut far = UnixStream::connect(&self.to).await.ok()?;
        let (mut up, mut down) = (vec![0; 64 << 10], vec![0; 64 << 10]);
        loop {
            let (size, bytes, to) = tokio::select! {
                biased;
                () = self.silence.cancelled() => std::future::pending().await,
                size = near.read(&mut up) => (size, &up, &mut far),
                size = far.read(&mut down) => (size, &down, &mut near),
                () = tokio::time::sleep(self.idle_limit) => return None,
            };
            to.write_all(&bytes[..size.ok().filter(|size| *size > 0)?]).await.ok()?;
        }
    }
}
