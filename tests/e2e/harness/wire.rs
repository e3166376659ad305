//! A proxy that acts at a given byte of a transfer.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream, unix};
use tokio::sync::Notify;

/// Stands between a client and the core. It counts the bytes of both directions, and can cut or pause.
#[derive(Default)]
pub(crate) struct Wire {
    count: AtomicI64,
    /// Zero means never.
    cut_at: AtomicI64,
    pause_at: AtomicI64,
    paused: Notify,
    resumed: Notify,
}

impl Wire {
    pub(crate) fn between(listen: &Path, core: PathBuf) -> Arc<Self> {
        let (listener, wire) = (UnixListener::bind(listen).unwrap(), Arc::new(Self::default()));
        let shared = wire.clone();
        tokio::spawn(async move {
            while let Ok((mut near, _)) = listener.accept().await {
                let (mut far, wire) = (UnixStream::connect(&core).await.unwrap(), shared.clone());
                tokio::spawn(async move {
                    let ((near_in, near_out), (far_in, far_out)) = (near.split(), far.split());
                    tokio::select! { _ = wire.carry(near_in, far_out) => {}, _ = wire.carry(far_in, near_out) => {} }
                });
            }
        });
        wire
    }

    async fn carry(&self, mut from: unix::ReadHalf<'_>, mut to: unix::WriteHalf<'_>) -> Option<()> {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let size = from.read(&mut buffer).await.ok().filter(|size| *size > 0)?;
            let passed = 1..=self.count.fetch_add(size as i64, SeqCst);
            if passed.contains(&self.pause_at.load(SeqCst)) {
                self.pause_at.store(0, SeqCst);
                self.paused.notify_one();
                self.resumed.notified().await;
            }
            if passed.contains(&self.cut_at.load(SeqCst)) {
                self.cut_at.store(0, SeqCst);
                return None;
            }
            to.write_all(&buffer[..size]).await.ok()?;
        }
    }

    pub(crate) fn take_count(&self) -> i64 {
        self.count.swap(0, SeqCst)
    }

    /// Pauses one connection once this many more bytes have passed, and does `meanwhile`.
    pub(crate) fn pause_after(&self, bytes: i64, meanwhile: impl Future) -> impl Future {
        self.take_count();
        self.pause_at.store(bytes, SeqCst);
        async {
            self.paused.notified().await;
            meanwhile.await;
            self.resumed.notify_one();
        }
    }

    /// Cuts one connection, once this many more bytes have passed.
    pub(crate) fn cut_after(&self, bytes: i64) {
        self.take_count();
        self.cut_at.store(bytes, SeqCst);
    }
}
