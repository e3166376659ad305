//! Reads and writes patterns in gitignore syntax, and moves them from one directory to another.

use std::fs;
use std::path::Path;

use crate::RelPath;
use crate::exclude::{compile, decode_ignore_file};

/// The lines of an ignore or attributes file that say something. A missing file has none.
pub(crate) fn read(file: &Path) -> Vec<String> {
    let bytes = fs::read(file).unwrap_or_default();
    let text = decode_ignore_file(&bytes);
    text.lines()
        .filter(|line| !line.trim().is_empty() && !line.starts_with('#'))
        .map(Into::into)
        .collect()
}

/// The pattern that matches just `path`. A byte that no line of text can hold becomes `?`.
pub(crate) fn literal(path: &RelPath) -> String {
    let mut pattern = String::from("/");
    for chunk in path.as_bytes().utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '\n' | '\r' => pattern.push('?'),
                '\\' | '*' | '?' | '[' | ' ' => pattern.extend(['\\', c]),
                _ => pattern.push(c),
            }
        }
        pattern.extend(chunk.invalid().iter().map(|_| '?'));
    }
    pattern
}

/// A pattern as a line of an attributes file begins with it.
pub(crate) fn quoted(pattern: &str) -> String {
    format!("\"{}\"", pattern.replace('\\', r"\\").replace('"', "\\\""))
}

/// Rewrites a pattern of the directory `dir` so that it means the same in the root.
pub(crate) fn to_root(pattern: &str, dir: &RelPath) -> String {
    let (negation, glob) = split_negation(pattern);
    match (dir.is_root(), is_anchored(glob)) {
        (true, _) => pattern.to_owned(),
        (_, true) => format!("{negation}{}/{}", literal(dir), glob.trim_start_matches('/')),
        (_, false) => format!("{negation}{}/**/{glob}", literal(dir)),
    }
}

/// Rewrites a pattern of the root so that it means the same in `dir`. That can take none, or several.
pub(crate) fn to_subdir(pattern: &str, dir: &RelPath) -> Vec<String> {
    dir.names().fold(vec![pattern.to_owned()], |patterns, name| {
        patterns.iter().flat_map(|pattern| descend(pattern, name)).collect()
    })
}

/// Whether a pattern of the root matches the directory `dir`, or one above it.
pub(crate) fn matches_above(pattern: &str, dir: &RelPath) -> bool {
    let compiled = compile([pattern].into_iter(), false, &0.into());
    compiled.is_ok_and(|it| {
        dir.ancestors_and_self().any(|dir| it.matched(dir.as_path(), true).is_ignore())
    })
}

fn descend(pattern: &str, name: &[u8]) -> Vec<String> {
    let (negation, glob) = split_negation(pattern);
    if !is_anchored(glob) {
        return vec![pattern.to_owned()];
    }
    let Some((first, rest)) = glob.trim_start_matches('/').split_once('/') else {
        return Vec::from_iter((glob == "/**").then(|| pattern.to_owned()));
    };
    let matches = || {
        let first = compile([format!("/{first}").as_str()].into_iter(), false, &0.into()).ok()?;
        Some(first.matched(RelPath::parse(name).ok()?.as_path(), true).is_ignore())
    };
    match first {
        "**" => [vec![pattern.to_owned()], descend(&format!("{negation}/{rest}"), name)].concat(),
        _ if rest.trim_end().is_empty() || matches() != Some(true) => vec![],
        _ => vec![format!("{negation}/{rest}")],
    }
}

fn split_negation(pattern: &str) -> (&str, &str) {
    pattern.strip_prefix('!').map_or(("", pattern), |glob| ("!", glob))
}

fn is_anchored(glob: &str) -> bool {
    glob.trim_end().trim_end_matches('/').contains('/')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &[u8]) -> RelPath {
        RelPath::parse(text).unwrap()
    }

    #[test]
    fn a_parents_patterns_keep_their_meaning_in_a_subdirectory() {
        for (pattern, expected) in [
            ("*.log", &["*.log"][..]),
            ("out/", &["out/"]),
            ("/out", &[]),
            ("/app/", &[]),
            ("/**", &["/**"]),
            ("app/out/", &["/out/"]),
            ("!/a*/x/y", &["!/x/y"]),
            ("lib/out", &[]),
            ("**/app/out", &["**/app/out", "/out"]),
        ] {
            assert_eq!(to_subdir(pattern, &path(b"app")), expected, "{pattern}");
        }
    }

    #[test]
    fn a_subdirectorys_patterns_keep_their_meaning_in_the_root() {
        for (pattern, expected) in
            [("*.log", r"/a\*/**/*.log"), ("!/x/", r"!/a\*/x/"), ("x/y", r"/a\*/x/y")]
        {
            assert_eq!(to_root(pattern, &path(b"a*")), expected);
        }
    }

    #[test]
    fn any_name_can_be_matched_literally() {
        assert_eq!(literal(&path(b"a [b]/\xff\n?")), r"/a\ \[b]/??\?");
    }
}
