//! Writes calls to the functions of `sync.sh`, in which any path stays a path.

use leasehold_workspace::RelPath;

/// A call's paths may all go to one program, so they must fit any system's argument list.
const MAX_CALL_BYTES: usize = 64 << 10;
const MAX_CALL_PATHS: usize = 500;

#[derive(Default)]
pub(super) struct Calls(pub(super) Vec<u8>);

impl Calls {
    /// Calls `function` on `paths`, a batch at a time, and not at all if there are none.
    pub(super) fn add<'a>(
        &mut self,
        function: impl AsRef<[u8]>,
        paths: impl IntoIterator<Item = &'a RelPath>,
    ) {
        let mut paths = paths.into_iter().peekable();
        while paths.peek().is_some() {
            let start = self.0.len();
            self.0.extend_from_slice(function.as_ref());
            for path in paths.by_ref().take(MAX_CALL_PATHS) {
                self.0.extend(argument(path));
                if self.0.len() - start > MAX_CALL_BYTES {
                    break;
                }
            }
            self.0.push(b'\n');
        }
    }
}

/// A space and the quoted path. It begins with a dot, so no program takes it for an option.
pub(super) fn argument(path: &RelPath) -> Vec<u8> {
    let pieces: Vec<_> = path.as_bytes().split(|byte| *byte == b'\'').collect();
    let start: &[u8] = if path.is_root() { b" '." } else { b" './" };
    [start, &pieces.join(&br"'\''"[..]), b"'"].concat()
}
