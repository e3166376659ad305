//! The `leasehold` binary.

fn main() -> std::process::ExitCode {
    leasehold::main()
}
