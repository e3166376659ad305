//! Sets sqlx's macros up.

fn main() {
    // Queries are checked against the data in `.sqlx`, even where `DATABASE_URL` is set.
    println!("cargo::rustc-env=SQLX_OFFLINE=true");
    // The macros cannot tell cargo to notice these.
    for path in ["migrations", ".sqlx", "sqlx.toml"] {
        println!("cargo::rerun-if-changed={path}");
    }
}
