//! Pages of the docs whose tables are generated, between `<!-- begin NAME -->` and `<!-- end -->`.

use std::path::{Path, PathBuf};

const REWRITE: &str = "LEASEHOLD_TEST_REWRITE";

pub(crate) struct Page {
    path: PathBuf,
    pub(crate) committed: String,
    current: String,
}

impl Page {
    pub(crate) fn open(path: &str) -> Self {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
        let committed = std::fs::read_to_string(&path).unwrap();
        Self { path, current: committed.clone(), committed }
    }

    pub(crate) fn set(&mut self, name: &str, text: &str) {
        let begin = format!("<!-- begin {name} -->\n");
        let start = self.current.find(&begin).expect(&begin) + begin.len();
        let end = start + self.current[start..].find("<!-- end -->").unwrap();
        self.current.replace_range(start..end, &format!("\n{text}\n"));
    }

    pub(crate) fn assert_current(&self) {
        if std::env::var_os(REWRITE).is_some() {
            return std::fs::write(&self.path, &self.current).unwrap();
        }
        assert!(
            self.current == self.committed,
            "{} is stale; rewrite it with `{REWRITE}=1 cargo test --workspace --test e2e page_is_current`",
            self.path.display()
        );
    }
}

pub(crate) fn table<const N: usize>(header: [&str; N], rows: Vec<[String; N]>) -> String {
    let line = |cells: [String; N]| {
        format!("| {} |\n", cells.map(|cell| cell.replace('|', "\\|")).join(" | "))
    };
    let body: String = rows.into_iter().map(line).collect();
    format!("{}{}|\n{body}", line(header.map(String::from)), "|---".repeat(N))
}
